"""A job that loses a rank, or stalls, ends soon, says why, and loses nothing."""

import os
import random
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from torch.distributed import TCPStore

from tests.soak import JOB, last_step, soak, started, wait_until
from tests.support import flags, keys, read_metrics, run_python, small_job, torchrun
from tests.support import torchrun_arguments as under_torchrun
from tests.unit.checkpoint.helpers import listing

pytestmark = pytest.mark.slow

HOST = re.escape(socket.gethostname())
SHORT = JOB | keys(batch=4, training__steps=6, validation__enable=False)
SHORT |= keys(comm__init_timeout_seconds=120, comm__train_timeout_seconds=3)
ASYNC = keys(checkpoint__async_mode="async")
# name -> (settings, the rank and function that stall, on which call, the message)
STALLS = {
    "update": (
        {},
        "1 optim.optimizer:Optimizer.step 3",
        "Rank 1 on {}, in step 3, did not",
    ),
    "pipeline": (
        keys(pp=2),
        "1 runtime.step:Step.forward_backward 3",
        "Rank 1 on {}, in step 3, did not",
    ),
    "save": ({}, "1 checkpoint.files:SummingFile.write 1", "Rank 1 on {}, in step 2, did not"),
    "async save": (ASYNC, "1 checkpoint.files:SummingFile.write 1", "Rank 1 on {}, in step 4, did"),
    "metrics": (
        {},
        "0 runtime.sinks:MetricsFile.write 6",
        "Rank 0 on {}, in step 6, did not arrive",
    ),
}
SCRIPT = '''"""Runs train.py. At some call of a function, one rank does something else first."""
import os, pkgutil, re, runpy, sys, time

if os.environ.get("SHARE_GPU"):  # NCCL refuses two ranks on one GPU, unless they seem two hosts
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], LOCAL_RANK="0")

rank, path, call, action = sys.argv.pop(1).split(maxsplit=3)
owner, name = re.fullmatch(r"(.*?:.*?)\\.?(\\w+)", path).groups()
owner, calls = pkgutil.resolve_name("torchtitan_like." + owner), []
original = getattr(owner, name)

def at_fault(*args, **kwargs):
    calls.append(None)
    if len(calls) == int(call) and os.environ["RANK"] == rank:
        exec(action)
    return original(*args, **kwargs)

setattr(owner, name, at_fault)
runpy.run_path("train.py", run_name="__main__")
'''
BUSY = """
from torchtitan_like.log import heartbeat
for _ in range(16): time.sleep(0.5); heartbeat.tick()
"""
COMPILING = """
import torch
def backend(graph, inputs):
    end = time.monotonic() + 8
    while time.monotonic() < end:
        sum(range(50_000)), time.sleep(0.005)
    return graph
torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
"""
OTHERS = {
    "spinning": ({}, "1 optim.optimizer:Optimizer.step 3 while True: pass"),
    "stopped": ({}, "1 optim.optimizer:Optimizer.step 3 os.kill(os.getpid(), 19)"),
    "slow save": ({}, f"1 checkpoint.files:SummingFile.write 1 {BUSY}"),
    "compiling": ({}, f"1 optim.optimizer:Optimizer.step 3 {COMPILING}"),
}


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    """The jobs mostly sleep, so several run at once."""
    folder = tmp_path_factory.mktemp("stalls")
    (folder / "faulty.py").write_text(SCRIPT)
    cases = {name: (s, f"{at} time.sleep(200)") for name, (s, at, _) in STALLS.items()} | OTHERS

    def run(name):
        settings, fault = cases[name]
        job = small_job(folder / name, SHORT | settings)
        done = torchrun(2, folder / "faulty.py", fault, *flags(job), timeout=100)
        (folder / name / "log.txt").write_text(done.stderr)
        return done

    with ThreadPoolExecutor(3) as pool:
        return dict(zip(cases, pool.map(run, cases), strict=True))


def the_error(done):
    assert done.returncode != 0
    (message,) = re.findall(r"^error: .*\n(?:  .*:\d+ in .*\n)*", done.stderr, re.MULTILINE)
    assert "torchtitan_like/" not in done.stderr.replace(message, ""), done.stderr
    return message


@pytest.mark.parametrize("name", STALLS)
def test_a_stall_ends_the_job_with_the_rank_its_step_and_its_stack(ends, name):
    message = the_error(ends[name])
    assert "no progress for 3 s (comm.train_timeout_seconds)" in message
    assert re.search(STALLS[name][2].format(HOST), message), message
    assert "in at_fault" in message and len(message.splitlines()) < 10


def test_a_busy_loop_is_no_progress(ends):
    assert re.search(f"Rank 1 on {HOST}, in step 3, did not arrive", the_error(ends["spinning"]))


def test_a_stopped_rank_is_named_though_it_cannot_answer(ends):
    assert re.search(f"Rank 1 on {HOST}, in step [34], .* not answer", the_error(ends["stopped"]))


@pytest.mark.parametrize("name", ["slow save", "compiling"])
def test_work_that_makes_progress_may_outlast_the_timeout(ends, name):
    assert ends[name].returncode == 0, ends[name].stderr


def test_a_slice_of_the_soak(tmp_path):
    plan = [("kill", "save"), ("stop", "save"), ("terminate", "step"), ("kill", "start")]
    counts, _ = soak(tmp_path, [*plan, ("kill", "save")], random.Random(1))
    assert sum(count for (_, moment), count in counts.items() if moment == "save") >= 1


def test_torchrun_restarts_a_killed_rank_and_passes_on_sigterm(tmp_path):
    job, log = small_job(tmp_path, SHORT | ASYNC | keys(training__steps=9999)), tmp_path / "log"
    job |= keys(comm__train_timeout_seconds=60)
    command = under_torchrun(2, "--max-restarts=1", "train.py", *flags(job), cold=True)
    with started(log, *command) as agent:
        wait_until(lambda: last_step(job) >= 5, agent, log)
        psutil.Process(agent.pid).children()[-1].kill()
        wait_until(lambda: "Resuming from" in log.read_text(), agent, log)
        goal = last_step(job) + 3
        wait_until(lambda: last_step(job) >= goal, agent, log)
        os.kill(agent.pid, signal.SIGTERM)
        agent.join(60)
    steps = [line["step"] for line in read_metrics(job["job.dump_folder"])]
    assert steps == list(range(1, len(steps) + 1)) and listing(job) == [f"step-{steps[-1]}"]
    assert f"got SIGTERM: saving step {steps[-1]} and stopping" in log.read_text()


def test_ranks_do_not_outlive_their_torchrun(tmp_path):
    job, log = small_job(tmp_path, SHORT | keys(training__steps=9999)), tmp_path / "log"
    (tmp_path / "deaf.py").write_text(  # a forked rank gets SIGINT when its parent dies
        "import runpy, signal\nsignal.signal(2, signal.SIG_IGN)\n"
        "runpy.run_path('train.py', run_name='__main__')"
    )
    with started(log, *under_torchrun(2, tmp_path / "deaf.py", *flags(job))) as agent:
        wait_until(lambda: last_step(job) >= 2, agent, log)
        ranks = psutil.Process(agent.pid).children()
        agent.kill()
        deadline = time.monotonic() + 60
        try:
            while any(r.is_running() and r.status() != psutil.STATUS_ZOMBIE for r in ranks):
                assert time.monotonic() < deadline
                time.sleep(0.1)
        except psutil.NoSuchProcess:
            pass
        finally:
            for rank in filter(psutil.Process.is_running, ranks):
                rank.kill()
    assert "has lost the job's store" in log.read_text()


def test_a_rank_that_never_starts_is_named(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    store = TCPStore("127.0.0.1", int(port), is_master=True, wait_for_workers=False)  # noqa: F841
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": "0", "WORLD_SIZE": "2"}
    job = small_job(tmp_path, SHORT | keys(comm__init_timeout_seconds=1))
    done = run_python("train.py", *flags(job), env=env | {"TORCHELASTIC_USE_AGENT_STORE": "True"})
    assert "Rank 1 is the first that did not" in the_error(done)
