"""What frozen weights and adapters hold and compute, on one rank and beside plain torch."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.faults import changing_the_model
from tests.support import BASE_JOB, flags, keys, relative_error
from tests.unit.checkpoint.conftest import one_rank  # noqa: F401
from torchtitan_like import model as llama
from torchtitan_like.config import load_config
from torchtitan_like.config.tuning import matches
from torchtitan_like.data import Batch
from torchtitan_like.errors import UserError
from torchtitan_like.estimate import flops_per_token
from torchtitan_like.model.description import describe
from torchtitan_like.model.frozen_fp8 import hold_in_fp8, round_rows
from torchtitan_like.model.tuning_check import check_tuned_model
from train import build

LORA = keys(lora__rank=4, model__n_layers=2)
CPU = torch.device("cpu")


def config_of(settings):
    return load_config(flags(BASE_JOB | settings), 1)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        *((each, True) for each in ("wq", "attention.wq", "layers.1[0-2]", "layers.*.wq")),
        *((each, False) for each in ("w", "layers.1", "layers.wq")),
    ],
)
def test_a_pattern_matches_whole_parts_of_a_name(pattern, expected):
    assert matches("layers.12.attention.wq.weight", [pattern]) == expected


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        (LORA | keys(lora__targets="q_proj"), "'q_proj', which names no frozen matrix.* wq, wk"),
        (LORA | keys(lora__targets="output"), "'output', which names no frozen matrix"),
        (LORA | keys(lora__train_in_full="layers"), "leaves no matrix"),
        (keys(training__freeze="tok_embedding"), "Did you mean tok_embeddings"),
    ],
)
def test_a_pattern_that_names_nothing_is_refused(settings, match):
    config = config_of(settings)
    with pytest.raises(UserError, match=match):
        describe(config.model, config.tuning)


@pytest.mark.slow
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(("storage", "itemsize"), [("auto", 2), ("float8", 1)])
def test_a_frozen_weight_is_held_once(storage, itemsize):
    job = LORA | keys(
        precision="bfloat16", training__frozen_dtype=storage, optimizer__offload="cpu"
    )
    for weight in (each for each in build(config_of(job)).weights if not each.trainable):
        assert weight.separate_master is None and not weight.state and not weight.offloaded
        assert weight.parameters[0].itemsize == (itemsize if weight.kind == "matrix" else 2)


@pytest.mark.slow
@pytest.mark.usefixtures("one_rank")
def test_an_adapters_initial_values_depend_only_on_the_seed_and_its_name():
    def a_of(**settings):
        weights = build(config_of(LORA | keys(**settings))).weights
        return next(x.master for x in weights if x.name == "layers.1.attention.wv.lora_a")

    assert a_of().equal(a_of(lora__targets="wv", model__init="identity", model__n_layers=3))
    assert not a_of().equal(a_of(debug__seed=1))
    assert a_of().std().item() == pytest.approx((3 * 64) ** -0.5, rel=0.15)


@pytest.mark.slow
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    "settings",
    [
        LORA | keys(model__n_experts=4),
        LORA | keys(training__frozen_dtype="float8", model__tie_embeddings=True),
        keys(training__freeze="tok_embeddings,layers.[01],w2,output"),
    ],
)
def test_the_matmuls_that_run_are_those_that_the_mfu_counts(settings):
    """A frozen weight's gradient would add to them."""
    config = config_of(settings | keys(lora__rank=8) if "lora.rank" in settings else settings)
    step, ids = build(config).step, torch.randint(256, (8, 32))
    ops = torch.ops.torchtitan_like
    counts = {
        ops.adapted_linear: lambda x, w, a, b, low, *_, **__: 2 * x[0] * w[0] * (x[1] + low[1]),
        ops.widened_mm: lambda x, w, *_, **__: 2 * x[0] * w[0] * w[1],
        ops.grouped_mm: lambda a, b, *_, **__: 2 * a[0] * a[1] * b[-1],
        ops.fp32_linear: lambda x, w, **_: 2 * x[0] * w[0] * w[1],
    }
    with (
        patch.object(step.parts[next(iter(step.parts))], "balance", None),
        FlopCounterMode(display=False, custom_mapping=counts) as counter,
    ):
        step.forward_backward(Batch(ids, ids, None))
    by_op = counter.get_flop_counts()["Global"]
    ran = sum(count for op, count in by_op.items() if "attention" not in str(op))
    attention = describe(config.model, config.tuning).mixing_flops(32) // 32
    assert ran == ids.numel() * (flops_per_token(config.model, 32, config.tuning) - attention)


def test_a_rounded_matrix_is_exact_in_bf16_and_rounds_to_itself():
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-12, 4, 200)[:, None]
    matrix = torch.randn(200, 96, generator=generator) * sizes
    matrix[7] = 0
    values, scale = round_rows(matrix)
    rounded = values.float() * scale
    assert ((rounded - matrix).norm(dim=1) <= 0.04 * matrix.norm(dim=1)).all()
    assert (values.bfloat16() * scale.bfloat16()).float().equal(rounded)
    again, its_scale = round_rows(rounded)
    assert (again.float() * its_scale).equal(rounded)


@pytest.mark.parametrize(("multiplies", "least", "most"), [(False, 0, 1e-6), (True, 0.01, 0.05)])
def test_an_fp8_layer_is_the_rounded_one_and_keeps_no_copy(multiplies, least, most):
    torch.manual_seed(0)
    layer, kept = nn.Linear(64, 96), []
    layer.weight.data *= torch.logspace(-1, 1, 96)[:, None]
    hold_in_fp8(layer, multiplies)
    x = (torch.randn(32, 64) * torch.logspace(-3, 3, 32)[:, None]).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        ours = layer(x)
    assert {each.data_ptr() for each in kept} == {
        layer.weight.data_ptr(),
        layer.weight_scale.data_ptr(),
    }
    exact = F.linear(x, layer.weight.float() * layer.weight_scale, layer.bias)
    grad = torch.randn_like(exact) * 1e-7
    gradients = [torch.autograd.grad(out, x, grad)[0] for out in (ours, exact)]
    assert least <= relative_error(ours, exact) < most
    assert least <= relative_error(*gradients) < most


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["smollm3", "olmo", "gemma3", "deepseek_v3", "gpt_oss", "qwen3_5"]
)
def test_each_family_computes_its_merged_model(family):
    words = [f"--model.name={family}", "--lora.rank=2", "--training.frozen_dtype=float8"]
    config = load_config(words, 1, resume=False)
    weights = describe(config.model, config.tuning).weights
    matrices = [
        name for name, x in weights.items() if x.kind in ("matrix", "expert") and not x.trainable
    ]
    assert matrices and all(name.replace(".weight", ".lora_b") in weights for name in matrices)
    check_tuned_model(config.model, config.tuning, CPU)


@contextmanager
def feed_forward(forward):
    with changing_the_model(), patch.object(llama.FeedForward, "forward", forward):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [LORA, keys(training__freeze="w1", training__frozen_dtype="float8")]
)
def test_a_model_that_reads_a_matrix_from_outside_its_layer_is_refused(settings):
    def also_reads_w1(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x) + F.linear(x, self.w1.weight.float()))

    config = config_of(settings)
    with feed_forward(also_reads_w1), pytest.raises(UserError, match=r"layers\.0 would compute"):
        check_tuned_model(config.model, config.tuning, CPU)
    check_tuned_model(config.model, config.tuning, CPU)
