"""Muon against torch's, and the plan that deals its matrices to the ranks."""

import math
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import _muon
from torch.utils.flop_counter import FlopCounterMode

from tests.newton_schulz import SPECTRA, exactly, with_spectrum
from tests.support import BASE_JOB, flags, keys, relative_error
from torchtitan_like.cluster.shards import piece
from torchtitan_like.config import load_config
from torchtitan_like.data import Batch
from torchtitan_like.estimate import peak_memory
from torchtitan_like.optim import matrices, muon
from train import build

JOB = BASE_JOB | keys(model__n_layers=2, optimizer__name="Muon")
JOB |= keys(model__n_experts=4, model__expert_ffn_dim=24, model__dense_layers=0)


def steps_beside_torch(changes):
    """Return how far each weight has moved in three steps: here, and under torch's optimizers."""
    trainer = build(load_config(flags(JOB | changes)))
    first = {weight: weight.master.clone() for weight in trainer.weights}
    theirs = {
        weight: [
            torch.nn.Parameter(x.clone()) for x in x.chunk(4 if "experts" in weight.name else 1)
        ]
        for weight, x in first.items()
    }
    muons = [x for weight in theirs if ".w" in weight.name[:-7] for x in theirs[weight]]
    others = [x for weight in theirs if ".w" not in weight.name[:-7] for x in theirs[weight]]
    optimizers = [
        torch.optim.Muon(muons, 1e-2, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 1e-2, (0.9, 0.95), eps=1e-6, weight_decay=0.1),
    ]
    assert len(muons) == 2 * 4 + 3 + 3 * 4
    torch.manual_seed(0)
    for max_norm in (0.1, 100, 0.5):
        text = torch.randint(256, (8, 32))
        trainer.step.forward_backward(Batch(text, text))
        for weight, parts in theirs.items():
            for part, grad in zip(parts, weight.grad.chunk(len(parts)), strict=True):
                part.grad = grad.float().clone()
        torch.nn.utils.clip_grad_norm_(muons + others, max_norm)
        for optimizer in optimizers:
            optimizer.step()
        trainer.optimizer.step(1e-2, trainer.optimizer.grad_norm().item(), max_norm)
        trainer.optimizer.wait()
        trainer.optimizer.zero_grad()
    return [(w.master - x, torch.cat(theirs[w]).detach() - x) for w, x in first.items()]


@pytest.mark.parametrize(("offload", "method"), [("none", "standard"), ("cpu", "gram")])
def test_in_fp32_it_is_torchs_with_an_fp32_iteration(offload, method):
    iterate = _muon._zeropower_via_newtonschulz

    # Some releases of torch cast with the method, and some with the dtype.
    @patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)
    @patch.object(torch, "bfloat16", torch.float32)
    def in_fp32(*arguments):
        return iterate(*arguments)

    with patch.object(_muon, "_zeropower_via_newtonschulz", in_fp32):
        moves = steps_beside_torch(
            keys(optimizer__offload=offload, optimizer__newton_schulz=method)
        )
    # The iteration multiplies a small singular value, and its rounding, by up to 3.4445**5 = 485.
    assert max(relative_error(*pair) for pair in moves) < 485 * 2**-23


def test_in_bf16_it_is_torchs_to_that_precision():
    assert max(relative_error(*x) for x in steps_beside_torch(keys(precision="bfloat16"))) < 0.1


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (32, 24)])
def test_the_gram_method_is_nearer_to_an_fp64_iteration(shape):
    given = torch.stack([with_spectrum(shape, name) for name in SPECTRA]).bfloat16()
    exact = exactly(given)
    in_fp32 = muon.orthogonalise_by_gram(given.float())
    standard, by_gram = muon.orthogonalise(given), muon.orthogonalise_by_gram(given.clone())
    for index, name in enumerate(SPECTRA):
        errors = [relative_error(x[index], exact[index]) for x in (in_fp32, by_gram, standard)]
        assert errors[0] < 1e-4 and errors[1] < min(errors[2] / 2, 0.1), name


def test_the_gram_method_takes_any_size_of_gradient():
    given = with_spectrum((24, 96), "power law").bfloat16()
    scales = torch.tensor([1, 2.0**60, 2.0**-10, 0]).bfloat16()[:, None, None]
    plain, large, small, zero = muon.orthogonalise_by_gram(given * scales)
    assert plain.equal(large) and plain.equal(small) and not zero.any()


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (8, 12), (8, 13)])
def test_the_costs_are_the_matmuls_that_run(shape):
    for by_gram, method in enumerate((muon.orthogonalise, muon.orthogonalise_by_gram)):
        with FlopCounterMode(display=False) as counter:
            method(torch.randn(1, *shape))
        assert counter.get_total_flops() == 2 * muon.newton_schulz_cost(shape, by_gram)


def first_moves(changes):
    """Return each weight's first step from a fixed gradient, and the share of it that decays."""
    job = JOB | keys(model__n_layers=1, model__n_experts=0, model__dense_layers="")
    job = {name: value for name, value in job.items() if "expert" not in name} | changes
    trainer, moves = build(load_config(flags(job))), []
    for start, size in ((0.0, 1.0), (1.0, 0.0)):
        torch.manual_seed(0)
        for weight in trainer.weights:
            weight.master.fill_(start)
            weight.parameters[0].grad = size * torch.randn(weight.shape).sign()
            for moment in weight.state.values():
                moment.zero_()
        trainer.optimizer.step(1e-2, 0.0, 1.0)
        moves.append({weight.name: start - weight.master for weight in trainer.weights})
    return moves


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_base_dim_keeps_what_a_step_can_do_to_a_layer_and_lowers_the_decay(name):
    tuned = keys(optimizer__name=name, optimizer__embedding_lr_scale=1, optimizer__base_dim=64)
    wider = keys(model__dim=256, model__n_heads=16, model__n_kv_heads=8, model__ffn_dim=384)
    (steps, decays), (wide_steps, wide_decays) = first_moves(tuned), first_moves(tuned | wider)
    unscaled = first_moves(tuned | keys(optimizer__base_dim=""))
    for weight, step in steps.items():
        assert step.equal(unscaled[0][weight]) and decays[weight].equal(unscaled[1][weight])
        both = step, wide_steps[weight]
        if step.dim() == 2 and "embeddings" not in weight:  # an output's largest change
            sizes = [each.abs().sum(dim=1).mean() for each in both]
        else:
            sizes = [each.abs().mean() for each in both]
        assert abs(sizes[1] / sizes[0] - 1) < 0.07, weight
        assert wide_decays[weight].mean().item() == pytest.approx(1e-2 * 0.1 / 4, rel=1e-3), weight


@pytest.mark.slow
def test_a_kinds_own_rate_changes_neither_its_decay_nor_any_other_weight():
    scales = keys(optimizer__output_lr_scale=0.25, optimizer__norm_lr_scale=4)
    (steps, decays), (scaled_steps, scaled_decays) = first_moves({}), first_moves(scales)
    for name, step in steps.items():
        factor = 4 if "norm" in name else 0.25 if name == "output.weight" else 1
        torch.testing.assert_close(scaled_steps[name], step * factor)
        torch.testing.assert_close(scaled_decays[name], decays[name], atol=2e-7, rtol=0)


def test_the_estimate_counts_one_moment():
    config = load_config(flags(JOB))
    held = sum(x.nbytes for weight in build(config).weights for x in weight.state.values())
    assert peak_memory(config, 4, 0, 0).optimizer == held


@settings(max_examples=30)
@given(
    replicas=st.integers(1, 3),
    shards=st.integers(1, 5),
    tp=st.integers(1, 2),
    experts=st.sampled_from([1, 4, 6]),
    batch=st.sampled_from([1, 100, 10**6]),
)
def test_each_value_reaches_one_owner_and_comes_back_to_all(replicas, shards, tp, experts, batch):
    ranks = list(range(replicas * shards * tp))
    shapes = {f"layers.{n}.attention.wo.weight": (6, 8) for n in range(7)}
    shapes |= {f"layers.{n}.moe.experts.w1.weight": (3 * experts, 4) for n in range(7)}
    held = {
        shape: {
            rank: (piece(range(shape[0]), shards, rank // tp % shards), columns)
            for rank in ranks
            for columns in [piece(range(shape[1]), tp, rank % tp)]
        }
        for shape in shapes.values()
    }

    def plan_of(rank):
        weights = [
            SimpleNamespace(
                name=name,
                kind="expert" if "experts" in name else "matrix",
                shape=x,
                region=held[x][rank],
                parameters=[x],
            )
            for name, x in shapes.items()
        ]
        with patch.multiple(matrices, regions=held.get, MUON_BATCH_VALUES=batch):
            stacks = list(matrices._stacks(weights, experts, ranks))
            return matrices._plan(matrices._assign_owners(stacks, ranks), rank)

    def sizes(pieces):
        return [[each.stop - each.start for each in where] for _, where in pieces]

    plans, sent, received = [plan_of(rank) for rank in ranks], Counter(), Counter()
    for round in zip(*plans, strict=True):
        for rank, own in enumerate(round):
            filled = torch.zeros(own.rows, own.shape[1])
            for other in ranks:
                assert sizes(own.sent[other]) == sizes(round[other].gathered[rank])
                assert sizes(own.scattered[other]) == sizes(round[other].received[rank])
                for _, where in own.gathered[other]:
                    filled[where] += 1
                for counter, pieces in ((sent, own.sent[other]), (received, own.received[other])):
                    for (weight, _), size in zip(pieces, sizes(pieces), strict=True):
                        counter[weight.name] += math.prod(size)
            assert filled.eq(1).all() and filled.numel() <= max(batch, 48)
    assert sent == {name: math.prod(shape) for name, shape in shapes.items()}
    assert received == {name: replicas * count for name, count in sent.items()}
    if shards <= 3:  # then every rank holds a part of each dense matrix
        dense = [sum(own.rows // 6 for own in plan if own.shape == (6, 8)) for plan in plans]
        assert max(dense) - min(dense) <= 1
