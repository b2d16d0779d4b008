"""Checkpoints that torchtitan 0.2.2 wrote, on two ranks. tests/torchtitan/record.py says how."""

import os
import pickle
import tarfile

import numpy as np
import pytest
import torch

from tests.support import ROOT, flags, keys
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.formats.torchtitan.checkpoint import TorchtitanCheckpoint
from torchtitan_like.model import Llama
from torchtitan_like.train import train

pytestmark = pytest.mark.slow

TOKENS = [3, 17, 5, 30, 11, 0, 24, 9]
JOB = keys(model__dim=16, model__n_layers=1, model__n_heads=2, model__n_kv_heads=1)
JOB |= keys(model__vocab_size=32, training__seq_len=8, batch=1, training__max_norm=1e9)
JOB |= keys(optimizer__lr=0.01, optimizer__weight_decay_exempt="", lr_scheduler__warmup_steps=0)
JOB |= keys(lr_scheduler__decay_ratio=0, checkpoint__enable=False)
QWEN = keys(model__name="qwen3", model__head_dim=8, model__ffn_dim=24)
EXPERTS = keys(model__flavor="debugmodel_moe", model__n_experts=4, model__experts_per_token=2)
EXPERTS |= keys(model__expert_ffn_dim=8, model__balance="bias", model__bias_rate=1e-9)
MODELS = {"llama3": keys(model__ffn_dim=48), "qwen3": QWEN, "sparse": QWEN | EXPERTS}
GO_ON = keys(checkpoint__initial_load_model_only=False, training__steps=3)


@pytest.fixture
def job_for(tmp_path):
    with tarfile.open(ROOT / "tests/torchtitan/checkpoints.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    np.save(tmp_path / "tokens.npy", np.array(TOKENS * 9, np.int32))  # all samples are the same
    job = JOB | keys(training__dataset_path=tmp_path / "tokens.npy")
    job |= keys(job__dump_folder=tmp_path / "run")
    return lambda name: job | MODELS[name] | keys(checkpoint__initial_load_path=tmp_path / name)


def logits_of(job):
    trainer = train(load_config(flags(job)))
    (model,) = trainer.parts
    plain = Llama(trainer.config.model)
    plain.load_state_dict(model.state_dict())
    with torch.no_grad():
        return plain(torch.tensor([TOKENS]), torch.arange(8)[None])[0].numpy()


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_torchtitans_also_after_another_step(job_for, tmp_path, name):
    before, after = np.load(tmp_path / name / "logits.npy")
    assert np.abs(after - before).max() > 1e-2
    untrained = logits_of(job_for(name) | keys(training__steps=1, training__skip_steps=1))
    np.testing.assert_allclose(untrained, before, atol=1e-5)
    np.testing.assert_allclose(logits_of(job_for(name) | GO_ON), after, atol=1e-5)


@pytest.mark.parametrize("weight", ["attention.wq", "moe.experts.w2"])
def test_any_rows_are_those_of_the_whole(job_for, tmp_path, weight):
    model, name = "sparse" if "moe" in weight else "llama3", f"layers.0.{weight}.weight"
    config = load_config(flags(job_for(model)))
    tensors = TorchtitanCheckpoint(tmp_path / model / "checkpoint/step-2", config).tensors
    whole = torch.empty(tensors.shapes[name])
    tensors.read(name, tuple(map(range, whole.shape)), whole)
    for start, stop in [(0, 3), (3, 9), (7, 16), (5, 5), (15, len(whole))]:
        tensors.read(name, (range(start, stop), range(2, 7)), part := torch.empty(stop - start, 5))
        assert torch.equal(part, whole[start:stop, 2:7])


@pytest.mark.parametrize("how", [GO_ON, keys(training__freeze="tok_embeddings", training__steps=3)])
def test_a_run_from_it_resumes_from_its_own_checkpoint(job_for, how):
    job = job_for("llama3") | how | keys(checkpoint__enable=True)
    logits_of(job)
    resumed = logits_of(job | keys(training__steps=5))
    whole = logits_of(job | keys(training__steps=5, job__dump_folder=f"{job['job.dump_folder']}2"))
    assert np.array_equal(resumed, whole)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama3", keys(model__dim=32), "Give the config that torchtitan trained it with"),
        ("llama3", keys(model__n_layers=2), "does not fit the model"),
        ("llama3", keys(model__tie_embeddings=True), "model.tie_embeddings = false"),
        ("llama3", GO_ON | keys(training__steps=2), "Raise training.steps"),
        ("llama3", GO_ON | keys(optimizer__name="Muon"), "has the state of AdamW"),
        ("sparse", keys(model__balance="aux_loss", model__bias_rate=1e-3), 'balance = "bias"'),
    ],
)
def test_another_model_or_optimizer_is_refused(job_for, name, changes, message):
    with pytest.raises(UserError, match=message):
        logits_of(job_for(name) | changes)


def test_its_own_folder_is_not_taken_for_a_damaged_run(job_for, tmp_path):
    job = keys(checkpoint__enable=True, job__dump_folder=tmp_path / "llama3")
    with pytest.raises(UserError, match="is a checkpoint of torchtitan"):
        logits_of(job_for("llama3") | job)


def test_no_code_in_it_runs(job_for, tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "llama3/checkpoint/step-2/.metadata").write_bytes(pickle.dumps(Harmful()))
    with pytest.raises(UserError, match="not allowed"):
        logits_of(job_for("llama3"))
    assert not (tmp_path / "ran").exists()
