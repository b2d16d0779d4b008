"""LoRA's gradients in BF16 and FP8 beside fp32's, and what `auto` learns from a real GPU."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from tests.gpu.parity import FP32, GRADIENT_JOB, gradient_errors
from tests.support import Case, keys, launch, small_job
from torchtitan_like.optim import initialize
from torchtitan_like.runtime import auto
from torchtitan_like.runtime.memory import device_capacity

JOB = GRADIENT_JOB | keys(lora__rank=16, validation__enable=False, training__steps=3)
STORAGE, MATMULS = keys(training__frozen_dtype="float8"), keys(fp8__enable=True)
COMPILE = keys(compile__enable=True, compile__components="model")
SPARSE = keys(model__n_experts=4, model__experts_per_token=4, model__expert_ffn_dim=128)
SPARSE |= keys(lora__rank=4)  # which the grouped matmul has to pad. All experts run, so none flips.
REFERENCES = {
    "fp32": FP32,
    "fp32-storage": FP32 | STORAGE,
    "fp32-sparse-storage": FP32 | SPARSE | STORAGE,
}
# name -> (ranks, settings, reference, the largest relative error of a gradient)
CASES = {
    "bf16": (1, {}, "fp32", 0.04),
    "storage": (1, STORAGE | keys(recompute="full"), "fp32-storage", 0.04),
    "sparse-storage": (1, SPARSE | STORAGE, "fp32-sparse-storage", 0.04),
    "fp8": (1, MATMULS | keys(fp8__output=True), "fp32-storage", 0.25),
    "bf16-compiled-graphs": (1, COMPILE | keys(compile__cuda_graphs=True), "fp32", 0.04),
    "fp8-compiled": (1, MATMULS | COMPILE, "fp32-storage", 0.25),
    "fsdp": (2, keys(batch=2), "fp32", 0.04),
    "fsdp-fp8": (2, MATMULS | keys(batch=2), "fp32-storage", 0.25),
}


@contextmanager
def nonzero_adapters():
    """With B at zero, A would have no gradient to compare."""
    distribution = initialize.initial_distribution

    def drawn(shape, weight):
        return (0.0, 0.02) if weight.name.endswith("lora_b") else distribution(shape, weight)

    with patch.object(initialize, "initial_distribution", drawn):
        yield


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    found = {}
    for ranks in (1, 2):
        folder = tmp_path_factory.mktemp(f"lora{ranks}")
        jobs = dict(REFERENCES) if ranks == 1 else {}
        jobs |= {name: case[1] for name, case in CASES.items() if case[0] == ranks}
        around = "tests.gpu.test_lora:nonzero_adapters"
        cases = {name: Case(small_job(folder / name, JOB | jobs[name]), around) for name in jobs}
        found |= launch(ranks, cases, folder, device="cuda")
    return found


@pytest.mark.parametrize("name", CASES)
def test_each_adapters_gradient_is_near_that_of_fp32(outcomes, name):
    _, settings, reference, limit = CASES[name]
    errors = gradient_errors(outcomes[name], outcomes[reference]).values()
    print(f"{name}: {min(errors):.3f} to {max(errors):.3f}")
    assert all(error < limit for error in errors)
    assert "fp8.enable" not in settings or max(errors) > 0.02  # or the matmuls did not round


def test_auto_finds_the_compilers_toolchain():
    assert auto._has_toolchain()


def test_the_capacity_follows_a_cap_on_the_allocator():
    device = torch.device("cuda", torch.cuda.current_device())
    whole = device_capacity(device)
    assert whole == torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(0.25, device)
    try:
        assert device_capacity(device) == pytest.approx(whole / 4, rel=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
