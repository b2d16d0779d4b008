"""The trainer as people start it: by script, by torchrun on one node or two, and installed."""

import os
import re
import shutil
import signal
import socket
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import takewhile

import pytest

from tests.support import ROOT, flags, keys, read_metrics, run_python, small_job, torchrun

pytestmark = pytest.mark.slow

OFF_GPU = {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def shell(command, cwd, **env):
    env = os.environ | OFF_GPU | env
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=240)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    done = run_python("train.py", *flags(small_job(folder)))
    assert done.returncode == 0, done.stderr
    return read_metrics(folder / "run")


def assert_same_metrics(folder, expected):
    for ours, theirs in zip(read_metrics(folder / "run"), expected, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-5)


def test_the_script_trains_the_debug_model_on_real_text(tmp_path):
    small = ["--training.steps=10", "--training.seq_len=64"]
    done = shell([ROOT / "run_llama_train.sh", *small], tmp_path)
    assert done.returncode == 0, done.stderr
    lines = read_metrics(tmp_path / "outputs" / "debug_model")
    assert lines[-1]["loss"] < lines[0]["loss"] - 2
    assert "warning: Training on the builtin dataset" in done.stderr
    assert "step 10/10  loss" in done.stderr


def test_two_nodes_match_one_process(tmp_path, one_process):
    job, port = flags(small_job(tmp_path, keys(batch=4))), free_port()

    def node(rank):
        agent = f"--nnodes=2 --node_rank={rank} --nproc_per_node=1 --master_addr=127.0.0.1"
        launcher = ["-m", "torch.distributed.run", *agent.split(), f"--master_port={port}"]
        return run_python(*launcher, "--run-path", "--start-method=fork", "train.py", *job)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(node, range(2)):
            assert done.returncode == 0, done.stderr
    assert_same_metrics(tmp_path, one_process)


@pytest.mark.parametrize("saves", [True, False])
def test_the_slurm_script_saves_and_stops_on_the_warning_of_the_time_limit(tmp_path, saves):
    """Slurm's two commands are stand-ins here; everything from torchrun down is real."""
    for name, body in {"srun": 'shift 2; exec "$@"', "scontrol": "echo NodeAddr=127.0.0.1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | OFF_GPU | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    env |= {"SLURM_SUBMIT_DIR": str(ROOT), "SLURMD_NODENAME": "here", "SLURM_JOB_ID": "7"}
    env |= {"SLURM_JOB_NUM_NODES": "1", "MASTER_PORT": str(free_port()), "NGPU": "1"}
    env |= {"CONFIG_FILE": os.devnull, "TMPDIR": str(tmp_path)}
    job = small_job(tmp_path, keys(checkpoint__enable=saves, training__steps=9999))
    command = [ROOT / "scripts" / "train.slurm", *flags(job)]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as script:
        assert any(" 2/9999" in line for line in script.stderr)
        script.send_signal(signal.SIGUSR1)
        if not saves:  # it trains on, where the signal would kill it and start it over
            lines = takewhile(lambda line: " 100/9999" not in line, script.stderr)
            restarted = any(" 1/9999" in line for line in lines)
            os.kill(int((tmp_path / "torchrun-7.pid").read_text()), signal.SIGTERM)
            script.stderr.read()
            assert not restarted
            return
        assert "got SIGUSR1: saving step" in script.stderr.read()
    assert script.returncode == 0
    last = read_metrics(tmp_path / "run")[-1]["step"]
    assert os.listdir(tmp_path / "run/checkpoint") == [f"step-{last}"]


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (keys(tp=4), "parallelism.tensor_parallel_degree"),
        (keys(batch=4, training__dataset_path="nowhere.txt"), "training.dataset_path"),
    ],
)
def test_a_mistake_ends_all_ranks_with_one_message(tmp_path, settings, key):
    done = torchrun(2, "train.py", *flags(small_job(tmp_path, settings)))
    assert done.returncode != 0
    (message,) = (line for line in done.stderr.splitlines() if line.startswith("error: "))
    assert key in message
    assert "torchtitan_like/" not in done.stderr  # no traceback of ours


def test_a_model_too_large_for_the_machine_says_what_it_needs(tmp_path):
    arguments = ["--job.config_file", "llama_8b.toml", "--model.flavor", "405B"]
    done = run_python(ROOT / "train.py", *arguments, cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("error: This job needs at least")
    assert len(done.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_the_benchmark_runs_the_trainer(tmp_path):
    job = flags(small_job(tmp_path, keys(training__steps=8, compile__enable=False)))
    warm_ups = {"bf16": 1, "offload-prefetch": 2}
    options = ["--variants", *warm_ups, "--alone", "--output", tmp_path]
    done = run_python("scripts/benchmark.py", "8b-l8", *options, *job)
    assert done.returncode == 0, done.stderr
    for row, (name, warm_up) in zip(done.stdout.splitlines()[1:], warm_ups.items(), strict=True):
        lines = read_metrics(tmp_path / f"8b-l8-{name}")[warm_up:]
        speed = statistics.median(line["tokens_per_second"] for line in lines)
        assert row.split()[:3] == ["8b-l8", name, f"{speed:,.0f}"]


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
def test_the_deepspeed_peer_trains_the_same_model(tmp_path):
    job = flags(small_job(tmp_path, keys(batch=2, compile__enable=False, training__max_norm=0.1)))
    options = ["--variants", "offload", "--output", tmp_path]
    done = run_python("scripts/benchmark.py", "8b-l8", *options, *job)
    assert done.returncode == 0, done.stderr
    ours, theirs = (read_metrics(tmp_path / f"8b-l8-{n}") for n in ("offload", "deepspeed-bf16"))
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in theirs] == pytest.approx([line[key] for line in ours], 1e-5)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_from_outside_the_checkout(tmp_path, source):
    if source == "wheel":
        built = run_python("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
        assert built.returncode == 0, built.stderr
        (what,) = (tmp_path / "dist").glob("*.whl")  # made from the sdist, so that is whole too
    elif shutil.which("git") and (ROOT / ".git").exists():
        # A commit of the working tree, in a repository of its own.
        git = ["git", f"--git-dir={tmp_path}/repo", f"--work-tree={ROOT}"]
        listed = shell(["git", "ls-files", "-zco", "--exclude-standard"], ROOT).stdout.split("\0")
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        files = [name for name in listed if name and os.path.lexists(ROOT / name)]
        for words in (["init"], ["add", "-f", *files], [*author, "commit", "-m", "test"]):
            assert shell([*git, *words], ROOT).returncode == 0
        what = f"git+{(tmp_path / 'repo').as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    site = tmp_path / "site"
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    installed = run_python("-m", "pip", "install", *options, what)
    assert installed.returncode == 0, installed.stderr
    assert not (site / "torchtitan_like" / "train.py").is_symlink()

    env = {"PYTHONPATH": str(site)}
    found = run_python(
        "-c", "import torchtitan_like as t; print(t.__file__)", env=env, cwd=tmp_path
    )
    assert found.stdout.startswith(str(site))
    job = ["--job.config_file", "debug_model.toml", *flags(small_job(tmp_path))]
    done = run_python("-m", "torchtitan_like.train", *job, env=env, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(read_metrics(tmp_path / "run")) == 3
    assert "prepare_data" in shell([site / "bin" / "torchtitan-like"], tmp_path, **env).stdout


def test_the_launcher_installs_no_untested_torch(tmp_path):
    script = f'ROOT="{tmp_path}"; source "{ROOT}/scripts/environment.sh"; use_environment'
    done = shell(["bash", "-c", script], tmp_path, TORCH_VERSION="2.99.0")
    assert done.returncode == 1 and "2.99.0" in done.stderr and "2.13.0" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_a_run_on_tokens_imports_no_readers_converters_or_advice(tmp_path):
    job = flags(small_job(tmp_path, keys(checkpoint__enable=True)))
    (tmp_path / "listing.py").write_text(
        "import runpy, sys\nrunpy.run_path('train.py', run_name='__main__')\nprint(*sys.modules)"
    )
    done = run_python(tmp_path / "listing.py", *job)
    ours = [name for name in done.stdout.split() if name.startswith("torchtitan_like.")]
    assert "torchtitan_like.checkpoint.save" in ours, done.stderr
    unused = (
        r"\.(tools|prepare|torchtitan|hugging_face\.[cw]|advice|help|documents|text|chat\.|\w+_rec)"
    )
    assert [name for name in ours if re.search(unused, name)] == []
