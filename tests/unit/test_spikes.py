"""What a run records of a spike, and the ways back from one."""

import json
import math
import os
import re
import signal
import time
from contextlib import closing, contextmanager
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests import faults
from tests.support import flags, keys, read_metrics, small_job
from tests.unit.checkpoint.helpers import during_step, listing, masters, run, same
from torchtitan_like.checkpoint.save import Saver
from torchtitan_like.data import Corpus
from torchtitan_like.errors import UserError
from torchtitan_like.runtime.step import Step
from torchtitan_like.tools import show_samples

pytestmark = pytest.mark.slow
SAVING = keys(checkpoint__enable=True, checkpoint__interval=1, checkpoint__keep_latest_k=3)


@pytest.fixture
def job(tmp_path):
    return small_job(tmp_path, keys(model__n_layers=1, lr_scheduler__total_steps=20))


def lines_of(job):
    return read_metrics(job["job.dump_folder"])


@contextmanager
def batches_seen(spike_at=0):
    forward_backward, seen = Step.forward_backward, []

    def noted(self, batch):
        seen.append(batch.tokens)
        return forward_backward(self, batch) + 20 * (len(seen) == spike_at)

    with patch.object(Step, "forward_backward", noted):
        yield seen


def test_a_line_summarises_the_steps_since_the_last_also_across_a_resume(job, tmp_path):
    every = job | keys(job__dump_folder=tmp_path / "every", training__steps=10)
    with batches_seen(spike_at=7):
        run(every)
    job |= keys(metrics__log_freq=5, checkpoint__enable=True, checkpoint__interval=8)
    began = time.time()
    with batches_seen(spike_at=7), faults.messages() as said:
        run(job, training__steps=10)
    assert any(re.search(r"step 10/10 .* spike of 25\.\d+ at step 7", line) for line in said)
    steps, (_, fifth, tenth) = lines_of(every), lines_of(job)
    assert tenth["loss_mean"] == pytest.approx(np.mean([x["loss"] for x in steps[5:]]))
    assert (tenth["loss_max"], tenth["loss_max_step"]) == (steps[6]["loss"], 7)
    assert fifth["grad_norm_max"] == max(x["grad_norm"] for x in steps[1:5])
    assert tenth["tokens"] == 10 * 8 * 32 and began < fifth["time"] < tenth["time"] < time.time()

    run(job, training__steps=10, checkpoint__load_step=8)
    assert [(x["step"], x["tokens"] // 256) for x in lines_of(job)[2:]] == [(9, 9), (10, 10)]
    assert lines_of(job)[2]["loss_max_step"] == 7


def test_the_layers_norms_make_up_the_whole(job):
    trainer = run(job, metrics__layer_norms=True, optimizer__lr=0)
    line, layers = lines_of(job)[-1], ["tok_embeddings", "layers.0", "norm", "output"]
    assert math.hypot(*(line[f"grad_norm/{x}"] for x in layers)) == pytest.approx(line["grad_norm"])
    block = torch.cat([w.master.flatten() for w in trainer.weights if "layers.0" in w.name])
    assert line["weight_norm/layers.0"] == pytest.approx(block.norm().item(), rel=1e-5)
    assert line["weight_norm/norm"] == pytest.approx(8)


def test_skipped_steps_leave_the_others_their_batches(job, tmp_path):
    with batches_seen() as every:
        run(job, training__steps=5, job__dump_folder=tmp_path / "every")
    with batches_seen() as some:
        trainer = run(job | SAVING, training__steps=5, training__skip_steps="2,3,5")
    assert torch.stack(some).equal(torch.stack([every[0], every[3]]))
    assert trainer.optimizer.updates == 2 and listing(job)[-1] == "step-5"
    assert [line["step"] for line in lines_of(job) if "loss" in line] == [1, 4]


def test_the_samples_of_any_step_are_shown_after_the_batch_size_changed(job, tmp_path, capsys):
    job |= SAVING
    with batches_seen() as seen:
        run(job, training__steps=2)
        run(job, training__steps=4, training__global_batch_size=16)
    for step, batch in enumerate(seen, start=1):
        show_samples.main([job["job.dump_folder"], "--step", str(step)])
        out = capsys.readouterr().out.splitlines()
        assert all("tokens.npy" in header for header in out[::2])
        assert [list(map(int, row.split()))[:-1] for row in out[1::2]] == batch.tolist()
    np.save(job["training.dataset_path"], np.ones(6000, np.int32))
    with pytest.raises(UserError, match="not what step 1 of"):
        show_samples.main([job["job.dump_folder"]])


def test_shown_text_is_decoded_named_and_inert(job, tmp_path, capsys):
    for name, text in {"a": "plain", "b": "\x1b[2Jwipe"}.items():
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps({'text': text})}\n" * 400)
    del job["training.dataset_path"]
    show_samples.main(
        ["--samples=2", *flags(job), "--data.mixture", *map(str, tmp_path.glob("*l"))]
    )
    out = capsys.readouterr().out
    assert "a.jsonl" in out and "b.jsonl" in out and out.count("--- step 1") == 2
    assert "plain<end of document>\nplain" in out and "\\x1b[2Jwipe" in out and "\x1b" not in out


@pytest.mark.parametrize(("keep", "mode"), [(3, "disabled"), (1, "async")])
def test_the_last_good_checkpoint_survives_a_divergence_and_the_advice_works(
    job, tmp_path, keep, mode
):
    job |= SAVING | keys(checkpoint__keep_latest_k=keep, checkpoint__async_mode=mode)
    whole = run(job, training__steps=7, job__dump_folder=tmp_path / "whole")
    run(job, training__steps=4)
    with pytest.raises(UserError, match=r"trouble began at step 6.*step-4 is the last") as caught:
        run(job, training__steps=20, optimizer__lr=1e10)
    (step,) = re.findall(r"--checkpoint.load_step (\d+)", str(caught.value))
    assert same(masters(run(job, training__steps=7, checkpoint__load_step=step)), masters(whole))


def test_a_finite_spike_keeps_its_checkpoint_across_restarts_until_the_run_recovers(job):
    job |= SAVING | keys(checkpoint__keep_latest_k=2)
    for steps, rate in ((3, 8e-4), (3, 30), (2, 30)):
        with during_step(steps, lambda: os.kill(os.getpid(), signal.SIGTERM)):
            run(job, training__steps=9, optimizer__lr=rate)
    assert listing(job) == ["step-3", "step-7", "step-8"]
    assert all(line["loss"] is not None for line in lines_of(job))


def test_a_higher_loss_on_new_data_is_no_trouble(job, tmp_path):
    np.save(tmp_path / "easy.npy", np.ones(6000, np.int32))
    job |= SAVING | keys(checkpoint__keep_latest_k=2, checkpoint__allow_data_change=True)
    run(job, training__steps=15, training__dataset_path=tmp_path / "easy.npy", optimizer__lr=0.02)
    run(job, training__steps=19)
    assert lines_of(job)[-1]["loss"] > 1.5 * lines_of(job)[14]["loss"] + 1
    assert listing(job) == ["step-15", "step-18", "step-19"]


def test_with_no_good_checkpoint_the_error_says_to_start_over(job):
    with pytest.raises(UserError, match="No checkpoint is from before that: start over"):
        run(job | SAVING, training__steps=20, optimizer__lr=1e10)


def test_a_run_whose_last_step_was_not_finite_fails_also_when_started_again(job):
    for _ in range(2):
        with faults.nan_at_step_3(), pytest.raises(UserError, match=r"up to step 3 \(the last\)"):
            run(job | SAVING)


def test_a_save_comes_before_its_validation_whose_line_a_resume_makes_up_for(job, tmp_path):
    job |= SAVING | keys(validation__enable=True, validation__freq=2, checkpoint__interval=2)
    run(job, job__dump_folder=tmp_path / "whole")
    with patch.object(Step, "summed_loss", side_effect=MemoryError), pytest.raises(MemoryError):
        run(job)
    assert listing(job) == ["step-2"]
    run(job)
    for ours, theirs in zip(lines_of(job), read_metrics(tmp_path / "whole"), strict=True):
        assert [ours.get(x) for x in ("loss", "val_loss")] == [
            theirs.get(x) for x in ("loss", "val_loss")
        ]


def test_saving_by_the_clock(job):
    now, is_due = [0], Saver.is_due

    def a_minute_a_step(self, step, ask_ranks):
        due, now[0] = is_due(self, step, ask_ranks), now[0] + 60
        return due

    with (
        patch("torchtitan_like.checkpoint.save.time", wraps=time) as clock,
        patch.object(Saver, "is_due", a_minute_a_step),
    ):
        clock.monotonic = lambda: now[0]
        run(job, training__steps=8, checkpoint__enable=True, checkpoint__interval_seconds=100)
    assert listing(job) == ["step-3", "step-6", "step-8"]


def test_a_resume_continues_the_same_wandb_run(job, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    env = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}
    for name, value in (env | {f"{x}_DIR": tmp_path for x in ("CONFIG", "CACHE", "DATA")}).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    job |= SAVING | keys(metrics__enable_wandb=True)
    try:
        for steps in (2, 4):
            run(job, training__steps=steps)
            time.sleep(1)  # its folders are named by the second
        run(job, training__steps=1, job__dump_folder=tmp_path / "other")
    finally:
        wandb.teardown()
    first, second = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    (other,) = tmp_path.glob("other/wandb/offline-run-*/*.wandb")
    assert first.name == second.name != other.name
    for line in lines_of(job):  # its binary log holds each value as JSON text
        assert str(line["loss"]).encode() in (first if line["step"] < 3 else second).read_bytes()


@pytest.mark.parametrize("error", [UserError, OSError])
def test_a_batch_that_cannot_be_read_does_not_cost_the_step_before_it(job, error):
    batches = Corpus.batches

    def failing(self, *arguments):
        with closing(batches(self, *arguments)) as good:
            yield from islice(good, 2)
        raise error("The third batch is damaged.")

    job |= SAVING | keys(checkpoint__interval=2)
    with patch.object(Corpus, "batches", failing), pytest.raises(error, match="third batch"):
        run(job)
    assert listing(job) == ["step-2"] and lines_of(job)[-1]["step"] == 2
