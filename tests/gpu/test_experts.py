"""Experts and Muon on a GPU: the grouped kernels, NCCL's layouts in BF16, and the host's waits."""

import importlib.util

import pytest
import torch

from tests.gpu.parity import (
    FP32,
    GRADIENT_JOB,
    assert_losses_close,
    gradient_errors,
    launcher,
    worst_error_ratio,
)
from tests.support import assert_ran, assert_same_training, keys, relative_error
from torchtitan_like.model.matmuls import grouped_mm

SPARSE = keys(model__n_experts=8, model__expert_ffn_dim=128, model__n_shared_experts=1)
BIAS = keys(model__balance="bias", model__router_scores="sigmoid")
COMPILE = keys(compile__enable=True, compile__components="model")
FP8 = keys(fp8__enable=True)
QUIET = keys(training__steps=5, metrics__log_freq=10, validation__enable=False)
QUIET |= keys(compile__enable=True, compile__components="optimizer")
MUON = keys(optimizer__name="Muon", optimizer__lr=2e-3, optimizer__beta1=0.9, optimizer__eps=1e-4)
MUON |= keys(validation__enable=False, training__max_norm=0.5)
DENSE_FP8 = keys(model__n_experts=0, model__expert_ffn_dim="", model__n_shared_experts=0)
DENSE_FP8 |= FP8 | MUON | keys(fp8__params=True, debug__deterministic=True)
OFFLOAD = keys(optimizer__offload="cpu")
# With this many tokens, Inductor's kernel for a norm's backward takes 64 rows at a time.
NARROW = keys(model__dim=256, model__n_shared_experts=0, training__global_batch_size=128, batch=128)
NARROW |= keys(validation__enable=False, training__dataset_path="", training__dataset="builtin")
HAS_FP8 = all(map(importlib.util.find_spec, ("transformer_engine", "torchao")))


def routed(settings):
    """Each precision's rounding reroutes some tokens, which would hide a small error."""
    return settings, "decided_routing"


LAYOUTS = {
    "two": {
        "fsdp": keys(batch=4),
        "ep": keys(ep=2, batch=4),
        "ep-tp": keys(ep=2, tp=2),
        "ep-cp-recompute": keys(ep=2, cp=2, recompute="full"),
    },
    "compiled": {"ep-compiled": keys(ep=2, batch=4, recompute="selective") | COMPILE},
    "four": {"ep4": keys(ep=4, batch=2), "ep-fsdp": keys(ep=2, batch=2)},
}
LAUNCHES = {
    "one": (
        1,
        {
            "fp32": routed(FP32),
            "bf16": routed({}),
            "own-fp32": FP32,
            "own-bf16": {},
            "bias-fp32": (FP32 | BIAS, "idle_experts"),
            "syncs": (QUIET, "device_syncs"),
            "muon-fp32": routed(FP32 | MUON),
            "muon-bf16": routed(MUON),
            "fp8": routed(FP8),
            "muon-te": DENSE_FP8,
            "muon-te-offloaded": (DENSE_FP8 | OFFLOAD, "slow_offload"),
            "muon-dense": {k: v for k, v in DENSE_FP8.items() if not k.startswith("fp8")},
        },
    ),
    "one-compiled": (
        1,
        {
            "compiled": routed(COMPILE | keys(validation__enable=False)),
            "muon-compiled": routed(FP32 | MUON | COMPILE | keys(compile__components="optimizer")),
        },
    ),
    "narrow": (1, {"eager": NARROW, "compiled": NARROW | COMPILE}),
    "two": (
        2,
        {name: routed(layout) for name, layout in LAYOUTS["two"].items()}
        | {
            "own-ep": keys(ep=2, batch=4),
            "idle": (FP32 | BIAS | keys(ep=2, batch=4), "idle_experts"),
            "syncs": (QUIET | keys(ep=2, batch=4, recompute="full"), "device_syncs"),
            "muon-ep-tp": routed(FP32 | MUON | keys(ep=2, tp=2)),
            "muon-te-fsdp": DENSE_FP8 | keys(batch=4),
        },
    ),
    "compiled": (2, {name: routed(layout) for name, layout in LAYOUTS["compiled"].items()}),
    "four": (4, {name: routed(layout) for name, layout in LAYOUTS["four"].items()}),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return launcher(tmp_path_factory, LAUNCHES, GRADIENT_JOB | SPARSE)


@pytest.mark.parametrize("sizes", [[0, 5, 0, 0, 301, 1, 77, 0], [0, 0, 0, 64], [0, 0]])
def test_the_grouped_kernels_equal_a_loop(sizes):
    torch.manual_seed(0)
    shapes = (sum(sizes), 128), (len(sizes), 256, 128), (sum(sizes), 256)
    rows, weight, grad = (torch.randn(shape, device="cuda").bfloat16() for shape in shapes)
    ends = torch.tensor(sizes, device="cuda").cumsum(0).int()
    results = []
    for dtype in (torch.bfloat16, torch.float64):
        x, w = (each.to(dtype).detach().requires_grad_() for each in (rows, weight))
        torch.full((2**20,), torch.nan, device="cuda")  # freed, for what is left unwritten to find
        loop = torch.cat([part @ own.T for part, own in zip(x.split(sizes), w, strict=True)])
        out = grouped_mm(x, w.mT, ends) if dtype == torch.bfloat16 else loop
        results.append([out, *torch.autograd.grad(out, (x, w), grad.to(dtype))])
    for ours, exact in zip(*results, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=2**-7, atol=1e-2)


@pytest.mark.parametrize(
    ("launch", "name"),
    [("one-compiled", "compiled")] + [(k, name) for k, each in LAYOUTS.items() for name in each],
)
def test_matches_one_rank(run, launch, name):
    outcome, one = run(launch)[name], run("one")
    errors, allowed = (gradient_errors(each, one["fp32"]) for each in (outcome, one["bf16"]))
    assert all(error < 0.03 for error in errors.values()), errors
    # The three large features are nearly all of a norm's gradient, which makes its ratio chance.
    assert all(errors[x] <= 1.5 * allowed[x] for x in errors if "norm" not in x), (errors, allowed)
    if launch in LAYOUTS:
        assert_losses_close(outcome, one["fp32"], 1e-3)


def test_with_its_own_routing_a_layout_is_as_near_to_fp32_as_one_rank(run):
    outcome, one = run("two")["own-ep"], run("one")
    assert worst_error_ratio(outcome, one["own-bf16"], one["own-fp32"]) <= 1.5
    assert_losses_close(outcome, one["own-fp32"], 1e-3)


def test_a_narrow_compiled_model_reads_no_stale_memory(run):
    assert max(gradient_errors(run("narrow")["compiled"], run("narrow")["eager"]).values()) < 0.3


def test_a_rank_that_receives_no_tokens(run):
    assert_same_training(run("two")["idle"], run("one")["bias-fp32"], tolerance=1e-4)


@pytest.mark.parametrize(("launch", "waits"), [("one", 1), ("two", 1 + 2)])
def test_a_step_waits_once_and_once_more_for_each_split_layer(run, launch, waits):
    assert_ran(outcome := run(launch)["syncs"])
    assert [len(each) for each in outcome.notes[0][1:4]] == [waits] * 3, outcome.notes[0]


@pytest.mark.skipif(not HAS_FP8, reason="needs Transformer Engine and torchao")
def test_fp8_covers_the_dense_matmuls(run):
    errors = gradient_errors(run("one")["fp8"], run("one")["fp32"])
    assert 0.03 < errors["layers.0.shared_experts.w1.weight"] <= max(errors.values()) < 0.25


@pytest.mark.parametrize(
    ("launch", "name"), [("two", "muon-ep-tp"), ("one-compiled", "muon-compiled")]
)
def test_muon_matches_one_rank_in_fp32(run, launch, name):
    assert_same_training(run(launch)[name], run("one")["muon-fp32"], tolerance=1e-4)


def loss_drop(outcome):
    assert_ran(outcome)
    return outcome.metrics[0]["loss"] - outcome.metrics[1]["loss"]


def test_muon_in_bf16_gains_what_it_does_in_fp32(run):
    one = run("one")
    assert loss_drop(one["muon-bf16"]) == pytest.approx(loss_drop(one["muon-fp32"]), rel=0.05)
    momenta = (one[name].tensors["momentum"] for name in ("muon-bf16", "muon-fp32"))
    assert max(map(relative_error, *(each.values() for each in momenta))) < 0.1


@pytest.mark.skipif(not HAS_FP8, reason="needs Transformer Engine and torchao")
def test_muon_with_te_blocks_and_fp8_parameters(run):
    one = run("one")
    assert_same_training(one["muon-te-offloaded"], one["muon-te"], tolerance=0)
    for outcome in (one["muon-te"], run("two")["muon-te-fsdp"]):
        assert loss_drop(outcome) == pytest.approx(loss_drop(one["muon-dense"]), rel=0.1)
