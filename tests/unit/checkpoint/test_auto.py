"""What `auto` chooses for the batches and for compile, under the shipped tuning configs."""

from types import SimpleNamespace

import pytest
import torch

from tests.chats import conversations, write_records, write_tokenizer
from tests.support import flags, keys, read_metrics
from tests.theirs import their_model
from tests.unit.checkpoint.helpers import masters, run, same
from torchtitan_like.config import load_config, to_toml
from torchtitan_like.errors import UserError
from torchtitan_like.estimate import GIB, fit_memory, offload_share, usable_memory, worst_memory
from torchtitan_like.estimate.auto import with_largest_batch
from torchtitan_like.runtime import auto
from torchtitan_like.runtime.datasets import with_batch_of

QWEN = "--job.config_file=chat_tuning.toml --model.name=qwen3 --model.flavor=0.6B"
LLAMA_8B = "--job.config_file=lora_tuning.toml --model.flavor=8B"
FP8_STORAGE = "--training.frozen_dtype=float8"


def config_of(words, ranks=1):
    return load_config(words.split(), ranks, resume=False)


@pytest.mark.parametrize(
    ("words", "ranks", "gib", "size"),
    [
        (QWEN, 1, 80, 8),
        (QWEN, 1, 24, 2),
        (QWEN, 1, 8, 1),
        (QWEN, 4, 80, 2),
        (f"{QWEN} --training.global_batch_size=6", 1, 28, 3),
        (f"{QWEN} --training.local_batch_size=2", 1, 80, 2),
        (f"{QWEN} --parallelism.pipeline_parallel_degree=4", 4, 1, 4),  # which 1F1B needs
    ],
)
def test_the_local_batch_is_the_largest_that_fits_and_divides(words, ranks, gib, size):
    config = with_largest_batch(config_of(words, ranks), 2, gib * GIB)
    assert config.training.local_batch_size == size
    if size > 1 and gib > 1:  # it asks for no recompute and no offload
        assert fit_memory(config, 2, gib * GIB).activation_checkpoint.mode == "none"
        assert offload_share(config, 2, 0, gib * GIB) == 0


@pytest.mark.parametrize(("words", "gib"), [(LLAMA_8B, 23), (f"{LLAMA_8B} {FP8_STORAGE}", 15)])
@pytest.mark.parametrize("compiles", [True, False])
def test_8b_is_estimated_to_tune_on_a_small_gpu(words, gib, compiles):
    config = with_largest_batch(config_of(f"{words} --compile.enable={compiles}"), 2, gib * GIB)
    assert worst_memory(config, 2, gib * GIB).total < usable_memory(config, gib * GIB)


@pytest.mark.parametrize(
    ("words", "device", "toolchain", "compiles"),
    [
        ("--training.steps=2000", "cuda", True, True),
        ("--training.steps=4 --lr_scheduler.total_steps=2000", "cuda", True, True),
        ("--training.steps=20", "cuda", True, False),
        ("--training.steps=20 --compile.enable", "cuda", True, True),
        ("--training.steps=2000", "cuda", False, False),
        ("--training.steps=2000 --optimizer.implementation=foreach", "cuda", True, False),
        ("--training.steps=2000", "cpu", True, False),
    ],
)
def test_compile_needs_a_gpu_and_a_long_run(monkeypatch, words, device, toolchain, compiles):
    monkeypatch.setattr(auto, "compute_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr(auto, "device_capacity", lambda _: 80 * GIB)
    monkeypatch.setattr(auto, "device_name", lambda _: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(auto, "_has_toolchain", lambda: toolchain)
    world = SimpleNamespace(device=torch.device(device), size=1, gather=lambda x: [x])
    config = auto.with_auto_settings(
        config_of(f"{QWEN} {words} --compile.cuda_graphs=auto --optimizer.offload=none"), world
    )
    assert config.compile.covers("model") == bool(config.compile.cuda_graphs) == compiles


def test_auto_is_written_as_auto(tmp_path):
    config = with_largest_batch(config_of(QWEN), 2, 80 * GIB)
    (tmp_path / "again.toml").write_text(text := to_toml(config))
    assert 'local_batch_size = "auto"' in text and 'enable = "auto"' in text
    again = config_of(f"--job.config_file={tmp_path / 'again.toml'}")
    assert with_largest_batch(again, 2, 24 * GIB).training.local_batch_size == 2


def test_a_batch_that_the_ranks_cannot_share_is_refused():
    with pytest.raises(UserError, match=r"only a batch of 2 sample.*Use fewer ranks"):
        with_batch_of(SimpleNamespace(global_batch_size=2), config_of(QWEN, 4))


@pytest.mark.slow
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    ("name", "count", "batch"), [("chat_tuning.toml", 3, 1), ("lora_tuning.toml", 90, 2)]
)
def test_a_small_file_trains_with_the_shipped_config_and_resumes(tmp_path, name, count, batch):
    their_model(tmp_path / "model", vocab_size=320)
    write_tokenizer(tmp_path / "model")
    job = keys(job__config_file=name, checkpoint__initial_load_path=tmp_path / "model")
    job |= keys(training__dataset_path=write_records(tmp_path / "chat.jsonl", conversations(count)))
    job |= keys(job__dump_folder=tmp_path / "run", checkpoint__interval=1)
    trainer = run(job)
    assert trainer.config.training.global_batch_size == batch
    losses = [line["val_loss"] for line in read_metrics(tmp_path / "run") if "val_loss" in line]
    assert losses[-1] < losses[0]
    resumed = job | keys(checkpoint__load_step=trainer.config.training.steps - 1)
    assert load_config(flags(resumed)).training.global_batch_size == batch
    assert same(masters(run(resumed)), masters(trainer))
