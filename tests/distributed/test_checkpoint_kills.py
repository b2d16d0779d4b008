"""kill -9 at any moment loses nothing. CHECKPOINT_KILLS=20 runs that many in each mode."""

import json
import os
import random
import signal
import time
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests import warm
from tests.support import ROOT, Case, flags, keys, launch, read_metrics, small_job
from tests.unit.checkpoint.helpers import SAVING, assert_identical, checkpoints, listing

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("CHECKPOINT_KILLS", "2"))
JOB = SAVING | keys(model__n_layers=2, batch=4, checkpoint__interval=2, checkpoint__keep_latest_k=1)
JOB |= keys(lr_scheduler__total_steps=1000, training__steps=1000)


@contextmanager
def started(log, *arguments):
    process = warm.start(arguments, os.environ | {"CUDA_VISIBLE_DEVICES": ""}, ROOT, log, log)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.join()


def wait_until(condition, process, log):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline, log.read_text()[-4000:]
        time.sleep(0.002)


def logged(job):
    path = Path(job["job.dump_folder"], "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def half_written(job):
    with suppress(FileNotFoundError):
        return any(checkpoints(job).glob(".unfinished-*/*.distcp"))


def frozen_in_a_save(ranks, job):
    if not half_written(job):
        return False
    for rank in ranks:
        rank.suspend()
    time.sleep(0.02)
    if half_written(job):
        return True
    for rank in ranks:
        rank.resume()
    return False


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_kills_at_random_moments(tmp_path, mode):
    job, log = small_job(tmp_path, JOB | keys(checkpoint__async_mode=mode)), tmp_path / "log"
    (tmp_path / "cases.json").write_text(json.dumps([asdict(Case(job))]))
    rng, in_saves = random.Random(mode), 0
    for kill in range(KILLS):
        goal = logged(job) + rng.randint(1, 5) + (4 if kill == 0 else 0)
        with started(log, "-m", "tests.ranks", 2, tmp_path, 180) as launcher:
            wait_until(lambda goal=goal: logged(job) >= goal, launcher, log)
            ranks = psutil.Process(launcher.pid).children()
            if kill % 2 == 0:
                wait_until(partial(frozen_in_a_save, ranks, job), launcher, log)
            else:
                time.sleep(rng.uniform(0, 0.3))
            for rank in rng.sample(ranks, rng.randint(1, 2)):
                with suppress(psutil.NoSuchProcess):  # it has followed the other
                    rank.kill()
            launcher.join(60)
        assert logged(job) < job["training.steps"]
        in_saves += bool(half_written(job))
    assert in_saves >= KILLS / 2

    steps = logged(job) + 3
    job |= keys(training__steps=steps)
    whole = job | keys(job__dump_folder=str(tmp_path / "whole"), checkpoint__enable=False)
    cases = {"killed": Case(job, "tests.faults:messages"), "whole": Case(whole)}
    outcomes = launch(2, cases, tmp_path / "last")
    assert any(line.startswith("Resuming") for line in outcomes["killed"].notes[0])
    assert_identical(outcomes["killed"], outcomes["whole"])
    assert listing(job) == [f"step-{steps}"] and "damaged" not in log.read_text()


def test_torchrun_restarts_a_killed_rank_and_passes_on_sigterm(tmp_path):
    job, log = small_job(tmp_path, JOB | keys(checkpoint__async_mode="async")), tmp_path / "log"
    options = ["--standalone", "--nproc_per_node=2", "--max-restarts=1"]
    with started(log, "-m", "torch.distributed.run", *options, "train.py", *flags(job)) as torchrun:
        wait_until(lambda: logged(job) >= 5, torchrun, log)
        psutil.Process(torchrun.pid).children()[-1].kill()
        wait_until(lambda: "Resuming from" in log.read_text(), torchrun, log)
        goal = logged(job) + 3
        wait_until(lambda: logged(job) >= goal, torchrun, log)
        os.kill(torchrun.pid, signal.SIGTERM)
        torchrun.join(60)
    steps = [line["step"] for line in read_metrics(job["job.dump_folder"])]
    assert steps == list(range(1, len(steps) + 1)) and listing(job) == [f"step-{steps[-1]}"]
    assert f"got SIGTERM: saving step {steps[-1]} and stopping" in log.read_text()
