"""Trains one run through many faults: python -m tests.soak [--faults 300] [--seed 0] [--folder F].

Each start is a real torchrun on a new layout. One of its ranks is killed, stopped or terminated: as
it starts, while it trains, or inside a save. The job has to end in time, and the run has to end
with the weights of one that was never interrupted.

With --bucket the checkpoints are on an S3 server on loopback, which also has outages, and each
start has an empty folder, as on new nodes.
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

from tests import warm
from tests.bucket import Server, serving
from tests.support import (
    ROOT,
    Case,
    assert_ran,
    flags,
    keys,
    launch,
    read_metrics,
    small_job,
    torchrun_arguments,
)

START_TIMEOUT, TIMEOUT, GRACE = 12, 4, 30
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "terminate": signal.SIGTERM}
JOB = keys(
    model__n_layers=2,
    model__tie_embeddings=True,
    training__steps=100_000,
    lr_scheduler__total_steps=100_000,
    # Over a thousand steps, a higher rate would amplify the layouts' rounding.
    optimizer__lr=2e-4,
    optimizer__eps=1e-4,
    checkpoint__enable=True,
    checkpoint__interval=2,
    checkpoint__keep_latest_k=1,
    validation__enable=True,
    validation__freq=4,
    data__holdout="spread",  # also in the runs that it is compared with, which do not validate
    comm__init_timeout_seconds=START_TIMEOUT,
    comm__train_timeout_seconds=TIMEOUT,
)
LAYOUTS = [  # ranks, settings
    (1, {}),
    (2, keys(batch=4)),
    (2, keys(tp=2)),
    (2, keys(cp=2)),
    (2, keys(pp=2, microbatch=4)),
    (2, keys(replicate=2, batch=4, optimizer__offload="cpu")),
    (4, keys(tp=2, batch=4)),
    (4, keys(pp=2, batch=4, microbatch=2)),
    (4, keys(replicate=2, batch=2)),
]


@contextmanager
def started(log, *arguments, env=None):
    """Run a warm process in the background, and leave none of its family behind."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {})
    process = warm.start(arguments, env, ROOT, log, log)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(process.pid).children(recursive=True)
            for each in [*family, process] if process.is_alive() else ():
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.join()


def wait_until(condition, process, log):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline, log.read_text()[-4000:]
        time.sleep(0.004)


def last_step(job):
    with suppress(FileNotFoundError, IndexError, ValueError):
        lines = Path(job["job.dump_folder"], "metrics.jsonl").read_bytes()[-2000:].splitlines()
        return int(lines[-1].partition(b",")[0].partition(b":")[2])
    return 0


def half_written(job, server=None):
    if server:
        names = server.names(job["checkpoint.folder"])
        marked = [name.removeprefix(".unfinished-") for name in names if ".unfinished-" in name]
        return any(name.startswith(f"{step}/") for name in names for step in marked)
    with suppress(FileNotFoundError):
        return any(Path(job["job.dump_folder"]).glob("checkpoint/.unfinished-*/*.distcp"))
    return False


def one_fault(job, kind, moment, rng, log, server):
    """Return when the fault really came, and the seconds that the job then took to end."""
    # A lone rank that is stopped has nobody waiting for it.
    ranks, layout = rng.choice(LAYOUTS[kind == "stop" :])
    layout = layout | keys(checkpoint__async_mode=rng.choice(["disabled", "async"]))
    if server:
        shutil.rmtree(job["job.dump_folder"], ignore_errors=True)
    command = torchrun_arguments(ranks, "train.py", *flags(job | layout))
    with started(log, *command) as torchrun, ExitStack() as outage:
        agent = psutil.Process(torchrun.pid)
        wait_until(lambda: len(agent.children()) >= ranks, torchrun, log)
        victim = rng.choice(agent.children())
        if moment != "start":
            wait_until(lambda: log.read_text().count("tokens/s") >= 2, torchrun, log)
        time.sleep(rng.uniform(0, 1 if moment == "start" else 0.2))
        if moment == "save":
            wait_until(lambda: half_written(job, server), torchrun, log)
        if kind == "outage":
            outage.enter_context(server.outage())
        else:
            victim.send_signal(SIGNALS[kind])
        began = time.monotonic()
        if "tokens/s" not in log.read_text():
            moment = "start"
        else:
            moment = "save" if half_written(job, server) else "step"
        limit = (START_TIMEOUT if moment == "start" else TIMEOUT) + GRACE
        torchrun.join(limit)
        assert not torchrun.is_alive(), f"the job outlived {kind} by {limit} s: see {log}"
        if kind == "terminate" and moment != "start":
            assert torchrun.exitcode == 0 and "and stopping" in log.read_text(), log
    assert "damaged" not in log.read_text() and "SIGABRT" not in log.read_text(), log
    return moment, time.monotonic() - began


def soak(folder, plan, rng, server: Server | None = None):
    """Run a fault for each (kind, moment) of the plan. Return their counts and longest times."""
    job, counts, longest = small_job(folder, JOB), Counter(), Counter()
    if server:
        job |= keys(checkpoint__folder=f"{server.new_bucket()}/soak")
    steps = 0
    for number, (kind, moment) in enumerate(plan, start=1):
        moment, seconds = one_fault(job, kind, moment, rng, folder / f"{number}.log", server)
        steps = max(steps, last_step(job) + 3)
        counts[kind, moment] += 1
        longest[kind, moment] = max(longest[kind, moment], seconds)
        print(f"{number}: {kind} in {moment}, {seconds:.1f} s, step {last_step(job)}", flush=True)

    job |= keys(training__steps=steps)
    alone = job | keys(
        checkpoint__enable=False, checkpoint__folder="none", validation__enable=False
    )
    cases = {
        "soaked": Case(job),
        "whole": Case(alone | keys(job__dump_folder=f"{folder}/whole")),
        "lossy": Case(alone | keys(job__dump_folder=f"{folder}/lossy", training__skip_steps=2)),
    }
    outcomes = launch(1, cases, folder / "last")
    gaps = {}
    for name, outcome in outcomes.items():
        assert_ran(outcome)
        ours, theirs = outcome.tensors["master"], outcomes["whole"].tensors["master"]
        gaps[name] = max((ours[each] - theirs[each]).abs().max().item() for each in theirs)
    print(
        f"After {steps} steps the weights are within {gaps['soaked']:.1e} of an uninterrupted "
        f"run's. One lost batch would move them by {gaps['lossy']:.1e}."
    )
    assert gaps["soaked"] <= 1e-5 < gaps["lossy"] / 5
    lines = read_metrics(job["job.dump_folder"])
    assert [line["step"] for line in lines] == list(range(1, steps + 1))
    assert all("val_loss" in line for line in lines[3::4])
    if server:
        left = {name.partition("/")[0] for name in server.names(job["checkpoint.folder"])}
        assert left == {f"step-{steps}", "lease.json", "metrics.jsonl", "starts.jsonl"}
    else:
        assert os.listdir(folder / "run/checkpoint") == [f"step-{steps}"]
    return counts, longest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="a new one, for the run and each start's log")
    parser.add_argument("--bucket", action="store_true")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    rng = random.Random(args.seed)
    moments = rng.choices(["start", "step", "save"], [1, 4, 4], k=args.faults)
    kinds = [*SIGNALS, "outage"] if args.bucket else list(SIGNALS)
    plan = [(rng.choice(kinds), moment) for moment in moments]
    with serving() if args.bucket else nullcontext() as server:
        counts, longest = soak(args.folder or Path(tempfile.mkdtemp()), plan, rng, server)
    for kind, moment in sorted(counts):
        count, seconds = counts[kind, moment], longest[kind, moment]
        print(f"{kind:<10}{moment:<6}{count:>4} faults, each ended within {seconds:.1f} s")


if __name__ == "__main__":
    main()
