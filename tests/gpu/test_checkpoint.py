"""Checkpoints from a GPU: pinned slabs, copies that do not block, and gloo beside NCCL."""

import pytest
import torch

from tests.support import Case, keys, launch, small_job
from tests.unit.checkpoint.helpers import SAVING, assert_identical
from torchtitan_like.checkpoint.staging import Staging
from torchtitan_like.checkpoint.state import Shard
from torchtitan_like.data import load_tokenizer
from torchtitan_like.tools import generate
from torchtitan_like.tools.trained import open_trained

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

MODES = ["disabled", "async", "async_with_pinned_mem"]


def test_pinned_staging_waits_for_the_device():
    values = torch.zeros(2**26, device="cuda")
    pieces = list(Shard("weights", "w", (2**26,), (range(2**26),), values).pieces())
    staging = Staging(values.device, pinned=True, slab_bytes=2**27)
    staging.copy(pieces)
    for _ in range(200):
        values.add_(1)
    staged = staging.copy(pieces)
    assert staged[-1].values[-1] == 200
    values.zero_()
    assert all((piece.values == 200).all() for piece in staged)
    assert [(slab.is_pinned(), len(slab)) for slab in staging.slabs] == [(True, 2**27)] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resume_is_exact_in_every_mode(tmp_path, ranks):
    job = SAVING | keys(
        precision="bfloat16", batch=4, training__steps=12, debug__deterministic=True
    )
    cases = {"whole": Case(small_job(tmp_path / "whole", job | keys(checkpoint__enable=False)))}
    for mode in MODES:
        saving = small_job(tmp_path / mode, job | keys(checkpoint__async_mode=mode))
        cases[f"{mode} first"] = Case(saving, "tests.unit.checkpoint.helpers:small_pieces")
        cases[mode] = Case(saving | keys(checkpoint__load_step=8))  # from the second of its saves
    outcomes = launch(ranks, cases, tmp_path, device="cuda")
    for mode in MODES:
        assert_identical(outcomes[mode], outcomes["whole"])

    model = generate.load_model(open_trained(tmp_path / "async/run"), torch.device("cuda"))
    ids = torch.tensor([[5, 6, 7]], device="cuda")
    likeliest = model(ids, torch.arange(3, device="cuda")[None])[0, -1].topk(3).indices.tolist()
    samples = generate.sample(model, [5, 6, 7], load_tokenizer(None), 0, 0, 0)
    assert next(samples) in likeliest and 0 <= next(samples, 255) < 256
