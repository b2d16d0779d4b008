"""What one process resumes from, refuses, keeps and removes."""

import shutil
import signal
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import train as entry
from tests import faults
from tests.support import flags, keys, read_metrics, run_python, small_job, write_tokens
from tests.unit.checkpoint.helpers import (
    checkpoints,
    contents,
    during_step,
    flip,
    listing,
    masters,
    run,
    same,
    truncate,
)
from torchtitan_like.checkpoint import prune
from torchtitan_like.checkpoint.folder import lock_folder
from torchtitan_like.checkpoint.tensors import TensorWriter
from torchtitan_like.cluster import machine
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.runtime import memory

pytestmark = pytest.mark.slow


def column(job, name):
    return [line[name] for line in read_metrics(job["job.dump_folder"])]


def assert_refused(job, match, **changes):
    """Before a model is built, and with nothing in the run's folder changed."""
    before = contents(job["job.dump_folder"])
    with patch.object(entry, "build", None), pytest.raises(UserError, match=match):
        run(job, **changes)
    assert before.items() <= contents(job["job.dump_folder"]).items()


@pytest.mark.parametrize(
    ("name", "spoil", "fault"),
    [
        ("weights-0-0.distcp", flip, "does not match its checksum"),
        ("optimizer-0-0.distcp", flip, "does not match its checksum"),
        ("optimizer-0-0.distcp", truncate, "bytes, not"),
        ("weights-0-0.distcp", Path.unlink, "is missing"),
        (".metadata", flip, "does not match its checksum"),
        ("config.toml", flip, "does not match its checksum"),
        ("checkpoint.json", truncate, "is not a checkpoint's manifest"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_and_kept(saved, finished, said, name, spoil, fault):
    spoil(checkpoints(saved) / "step-6" / name)
    assert same(masters(run(saved)), finished[1])
    assert any(f"step-6/{name}" in line and fault in line for line in said.messages)
    assert f"Resuming from {checkpoints(saved)}/step-4" in said.text
    assert listing(saved) == ["step-2", "step-4", "step-6", "step-6.damaged"]
    assert column(saved, "step") == [1, 2, 3, 4, 5, 6]


def test_a_run_with_no_good_checkpoint_does_not_start_over(saved):
    for path in checkpoints(saved).glob("*/weights-*"):
        flip(path)
    assert_refused(saved, "no good checkpoint: .*step-6/weights")
    assert_refused(saved, "load_step 4: .*step-4/weights", checkpoint__load_step=4)


def test_a_newer_format_is_not_taken_for_damage(saved):
    path = checkpoints(saved) / "step-6/checkpoint.json"
    path.write_text(path.read_text().replace('"version": 3', '"version": 4'))
    assert_refused(saved, "format version 4.*Upgrade")


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        (dict(debug__seed=1), "debug.seed was 0 and is 1.*allow_data_change"),
        (dict(training__seq_len=16), "training.seq_len was 32 and is 16"),
        (dict(data__holdout="spread"), "training data differs"),
        (dict(model__n_layers=3), "model.n_layers is 3 here and 2 there"),
        (dict(model__n_heads=8, model__n_kv_heads=4), "model.n_heads is 8"),  # the same tensors
        (dict(model__tie_embeddings=True), "model.tie_embeddings"),
        (dict(training__steps=5), r"past training.steps \(5\)"),
        (dict(checkpoint__load_step=3), r"only the steps \[2, 4, 6\]"),
        (dict(checkpoint__initial_load_path="other"), "asks for other.*did not ask"),
    ],
)
def test_refusals(saved, changes, match):
    assert_refused(saved, match, **changes)


def test_other_data_is_refused_until_it_is_asked_for(saved, said):
    write_tokens(saved["training.dataset_path"], count=5000)
    assert_refused(saved, "training data differs.*checkpoint.allow_data_change")
    run(saved, training__steps=8, checkpoint__allow_data_change=True)
    assert "after step 6, at the start of the new data" in said.text
    run(saved, training__steps=9, checkpoint__allow_data_change=True)
    assert "after step 8 and 16 samples" in said.text


def test_another_tokenizer_is_refused_until_it_is_asked_for(job, tokenizer_files, tmp_path):
    job |= keys(model__vocab_size=400, training__steps=2)
    run(job, model__tokenizer_path=tokenizer_files["sentencepiece"])
    job |= keys(model__tokenizer_path=tokenizer_files["huggingface"], training__steps=3)
    match = r"\(sentencepiece.*\(huggingface.*allow_tokenizer_change"
    assert_refused(job, match, checkpoint__allow_data_change=True)
    start = dict(job__dump_folder=tmp_path / "new", checkpoint__initial_load_path=checkpoints(job))
    assert_refused(job, match, **start)
    run(job, checkpoint__allow_tokenizer_change=True)
    assert column(job, "step") == [1, 2, 3]


def test_a_changed_rate_is_named_and_takes_effect(saved, finished, said):
    assert same(masters(run(saved, training__steps=7, optimizer__lr=0)), finished[1])
    assert "optimizer.lr changed: 0.0008 -> 0.0" in said.text
    assert "training.steps changed: 6 -> 7" in said.text


def test_a_finished_run_is_left_as_it_is(saved, finished, said):
    before = contents(checkpoints(saved))
    assert same(masters(run(saved)), finished[1])
    assert contents(checkpoints(saved)) == before and "Raise training.steps" in said.text


def test_load_step_sets_later_checkpoints_aside(saved):
    later = (checkpoints(saved) / "step-6/weights-0-0.distcp").read_bytes()
    run(saved, checkpoint__load_step=2, training__steps=3)
    assert listing(saved) == ["step-2", "step-3", "step-4.superseded", "step-6.superseded"]
    assert (checkpoints(saved) / "step-6.superseded/weights-0-0.distcp").read_bytes() == later
    assert column(saved, "step") == [1, 2, 3]


def test_retention_removes_only_this_runs_whole_checkpoints(job, finished):
    shutil.copytree(Path(finished[0], "checkpoint/step-2"), checkpoints(job) / "step-2")
    run(job, checkpoint__interval=1, training__steps=7)
    truncate(checkpoints(job) / "step-3/weights-0-0.distcp")
    (checkpoints(job) / "step-4/notes.txt").write_text("the best so far")
    (checkpoints(job) / "step-5").rename(checkpoints(job) / "step-5-kept")
    (checkpoints(job) / f".unfinished-{'0' * 32}").mkdir()
    kept = ["step-2", "step-3", "step-4", "step-5-kept"]
    run(job, checkpoint__keep_latest_k=2, checkpoint__interval=1, training__steps=9)
    assert listing(job) == [*kept, "step-7", "step-8", "step-9"]
    run(job, checkpoint__keep_latest_k=1, checkpoint__interval=1, training__steps=11)
    assert sorted(set(listing(job)) - set(kept)) == ["step-11", "step-7", "step-9"]  # each finished


def test_initial_weights(job, finished):
    job |= keys(checkpoint__initial_load_path=finished[0], training__steps=1, optimizer__lr=0)
    trainer = run(job, debug__seed=5)
    assert same(masters(trainer), finished[1]) and trainer.optimizer.updates == 1
    assert run(job, debug__seed=5, training__steps=2).optimizer.updates == 2
    assert column(job, "step") == [1, 2]


def test_a_whole_initial_checkpoint_continues_its_run(job, finished):
    job |= keys(checkpoint__initial_load_path=f"{finished[0]}/checkpoint/step-2")
    assert same(masters(run(job, checkpoint__initial_load_model_only=False)), finished[1])
    assert column(job, "step") == [3, 4, 5, 6]


def test_missing_or_damaged_initial_weights_stop_the_run(saved, tmp_path):
    flip(checkpoints(saved) / "step-6/weights-0-0.distcp")
    new = saved | keys(job__dump_folder=tmp_path / "new", checkpoint__enable=False)
    assert_refused(new, "does not exist", checkpoint__initial_load_path=tmp_path / "typo")
    assert_refused(new, "has no checkpoint.json", checkpoint__initial_load_path=tmp_path)
    assert_refused(new, "checksum", checkpoint__initial_load_path=checkpoints(saved))


def test_a_last_save_of_only_weights(job, finished):
    job |= keys(checkpoint__last_save_model_only=True, checkpoint__export_dtype="bfloat16")
    run(job, checkpoint__keep_latest_k=1)
    assert listing(job) == ["step-4", "step-6"]
    assert not list(checkpoints(job).glob("step-6/optimizer*"))
    assert same(masters(run(job)), {k: v.bfloat16().float() for k, v in finished[1].items()})
    assert_refused(job, "only weights.*load_step", training__steps=7)


def test_skipped_steps_are_counted_across_a_resume_and_never_saved(job):
    with faults.nan_from_step_3(), pytest.raises(UserError, match=r"2 step.* up to step 4"):
        run(job, training__steps=4)
    with faults._poisoned({1}), pytest.raises(UserError, match=r"3 step.* up to step 5"):
        run(job)
    resumed = run(job, training__steps=5)
    assert resumed.optimizer.updates == 3
    assert all(t.isfinite().all() for w in resumed.weights for t in (w.master, *w.state.values()))


def test_a_background_save_holds_its_own_step(job, finished):
    """The writer is held back until the next update has changed the weights."""
    updated, write = threading.Event(), TensorWriter.write

    def late(*arguments):
        assert updated.wait(60)
        return write(*arguments)

    with patch.object(TensorWriter, "write", late), during_step(4, updated.set):
        run(job, checkpoint__async_mode="async_with_pinned_mem")
    assert read_metrics(job["job.dump_folder"])[2]["checkpoint_stall_seconds"] > 0
    assert same(masters(run(job, checkpoint__load_step=2)), finished[1])


def test_without_memory_for_a_copy_a_save_is_synchronous(job, said):
    with patch.object(memory, "check_memory"), patch.object(machine, "host_memory", lambda: 9999):
        run(job, checkpoint__async_mode="async")
    assert "synchronous despite" in said.text and "background" not in said.text
    assert listing(job) == ["step-2", "step-4", "step-6"]


def test_too_little_disk_is_found_at_the_start(saved):
    nearly_full = shutil.disk_usage(".")._replace(free=1000)
    with patch.object(shutil, "disk_usage", lambda path: nearly_full):
        assert_refused(saved, "A checkpoint needs .* free", training__steps=8)


@pytest.mark.parametrize("enable", [True, False])
def test_a_second_job_in_a_live_folder_is_refused(job, enable):
    def second_job():
        assert_refused(job, "Another job is running.*job.dump_folder", checkpoint__enable=False)

    with during_step(3, second_job):
        run(job, checkpoint__enable=enable)
    assert column(job, "step") == [1, 2, 3, 4, 5, 6]


def test_a_checkpoint_folder_elsewhere_is_locked_too(job, tmp_path):
    with lock_folder(tmp_path / "both", "checkpoint.folder"):
        assert_refused(job, "Another job.*checkpoint.folder", checkpoint__folder=tmp_path / "both")


def test_a_failed_run_leaves_no_lock_thread_or_handler(job):
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]
    with during_step(3, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        run(job, checkpoint__async_mode="async")
    assert listing(job) == ["step-2"]
    assert handlers == [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]
    assert not [each for each in threading.enumerate() if each.name.startswith("checkpoint")]
    assert run(job).optimizer.updates == 6


def test_a_save_does_not_open_every_checkpoint_that_is_kept(tmp_path, monkeypatch):
    opened, open_one = [], prune.Stored
    monkeypatch.setattr(prune, "Stored", lambda path: opened.append(path) or open_one(path))
    job = small_job(tmp_path, keys(model__n_layers=1, checkpoint__enable=True, training__steps=12))
    run(job, checkpoint__interval=1, checkpoint__keep_latest_k=6)
    assert sorted(listing(job)) == sorted(f"step-{step}" for step in range(7, 13))
    assert max(map(opened.count, opened)) == 2  # when it is first counted, and before it goes


def test_a_fake_backend_neither_reads_nor_writes(saved, tmp_path):
    before = contents(checkpoints(saved))
    job = saved | keys(comm__mode="fake_backend", batch=4, training__steps=8)
    job |= keys(checkpoint__folder=checkpoints(saved), job__dump_folder=tmp_path / "fake")
    done = run_python("train.py", *flags(job), env={"WORLD_SIZE": "2"})
    assert done.returncode == 0 and "no checkpoint is read or written" in done.stderr
    assert "step 1/8" in done.stderr and contents(checkpoints(saved)) == before


def test_bfloat16_compute_copies_are_made_from_the_loaded_masters(saved, finished):
    for weight in run(
        saved, precision="bfloat16", training__steps=7, training__skip_steps=7
    ).weights:
        assert torch.equal(weight.copies[0], finished[1][weight.name].bfloat16())


@pytest.mark.parametrize(
    "flag",
    ["load_step=4", "initial_load_in_hf", "initial_load_model_only=false", "export_dtype=float16"],
)
def test_an_option_that_would_do_nothing_is_refused(flag):
    with pytest.raises(UserError, match=f"checkpoint.{flag.partition('=')[0]}"):
        load_config([f"--checkpoint.{flag}", "--checkpoint.no-enable"], 1)
