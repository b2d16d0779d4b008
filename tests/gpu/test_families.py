"""The families' kernels in BF16, at their real head sizes, against their plain forms."""

import importlib.util

import pytest
import torch

from tests.families import attention_by_hand, worst_error
from tests.support import flags, keys, relative_error, small_job, write_documents
from tests.theirs import GRADIENT_ONLY
from torchtitan_like.config import load_config
from torchtitan_like.families import delta_rule
from torchtitan_like.fp8.support import import_te
from torchtitan_like.model.attention import causal_attention
from torchtitan_like.model.context import document_mask
from torchtitan_like.model.varlen import FLASH
from train import train

DEVICE = "cuda"
HAS_TE = importlib.util.find_spec("transformer_engine") is not None
needs_fla = pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core")

# (query heads, key heads, key size, value size, has sinks)
HEADS = {
    "gpt-oss": (16, 2, 64, 64, True),
    "gemma3-and-qwen3.5": (4, 2, 256, 256, False),
    "deepseek": (4, 4, 192, 128, False),
}
# (queries, keys, window, masked)
CUTS = {
    "whole": (256, 256, 0, False),
    "window": (250, 250, 128, False),
    "documents": (256, 256, 0, True),
    "piece": (128, 384, 0, False),
    "piece-of-documents": (128, 384, 40, True),
    "sampled-token": (1, 200, 128, False),
}


@pytest.fixture(autouse=True, scope="module")
def transformer_engine_first():
    if HAS_TE:  # it has to load before torch first uses cuDNN
        import_te()


def attention_error(family, cut, kernel):
    (heads, key_heads, key_dim, value_dim, has_sinks) = HEADS[family]
    queries, length, window, masked = CUTS[cut]
    torch.manual_seed(0)
    positions = torch.arange(length, device=DEVICE).repeat(2, 1)
    if masked:
        positions[1] %= 101
    positions = positions[:, -queries:]
    mask = document_mask(positions, 8, length) if masked else None
    sizes = [
        (queries, heads, key_dim),
        (length, key_heads, key_dim),
        (length, key_heads, value_dim),
    ]
    inputs = [torch.randn(2, *size, device=DEVICE).bfloat16() for size in sizes]
    if has_sinks:
        inputs.append(torch.linspace(-1, 6, heads, device=DEVICE).bfloat16())
    return worst_error(
        lambda q, k, v, *sinks: causal_attention(q, k, v, mask, window, kernel, *sinks),
        lambda q, k, v, *sinks: attention_by_hand(q, k, v, positions, window, *sinks),
        inputs,
    )


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("family", HEADS)
def test_attention_is_the_plain_forms_and_never_quadratic(family, cut):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        error = attention_error(family, cut, FLASH)
    ops = sorted({event.name for event in profile.events() if "_attention" in event.name})
    print(f"{family} {cut}: error {error:.4f} with {ops}")
    assert error < 0.015
    assert cut == "sampled-token" or not any("math" in name for name in ops)


@pytest.mark.skipif(not HAS_TE, reason="needs Transformer Engine")
@pytest.mark.parametrize("cut", ["window", "documents", "piece-of-documents"])
def test_sinks_with_transformer_engines_kernel(cut):
    from torchtitan_like.fp8.te_attention import CUDNN

    assert attention_error("gpt-oss", cut, CUDNN) < 0.015


@pytest.fixture
def little_tuning(monkeypatch):
    """Triton would compile every tile for minutes. A run checks the tiles that it has chosen."""
    if importlib.util.find_spec("triton"):
        from triton.runtime.autotuner import Autotuner

        def first_allowed(tuner, arguments, allowed=Autotuner.prune_configs):
            configs = allowed(tuner, arguments)
            return configs[-1:] if "wy_dqkg" in tuner.base_fn.__name__ else configs[:1]

        monkeypatch.setattr(Autotuner, "prune_configs", first_allowed)


@needs_fla
@pytest.mark.usefixtures("little_tuning")
def test_the_delta_rules_kernels_are_the_plain_forms():
    delta_rule.check_kernels(2, 4, 128, 128, torch.device(DEVICE))


SMALL = keys(model__dim=128, model__n_layers=2, model__ffn_dim=128, model__vocab_size=256)
SMALL |= keys(training__seq_len=256, training__global_batch_size=2, batch=2, training__steps=3)
SMALL |= keys(training__document_mask=True, data__eos_id=0, training__loss_chunk_tokens=512)
# Every token takes every expert, so that rounding sends none elsewhere.
ALL_EXPERTS = keys(model__n_experts=4, model__experts_per_token=4, model__balance="none")
ONE_GROUP = keys(model__deepseek_v3__expert_groups=1, model__deepseek_v3__groups_per_token=1)
DELTA = keys(model__qwen3_5__key_heads=2, model__qwen3_5__value_heads=4)
DELTA |= keys(model__qwen3_5__key_dim=128, model__qwen3_5__value_dim=128)
COMPILED = keys(compile__enable=True, compile__components="model", model__n_layers=1)
RUNS = {
    "smollm3": keys(model__head_dim=128, model__smollm3__layers_without_rope=0),
    "olmo": keys(model__head_dim=128, model__sliding_window=50),
    "gemma3": keys(model__head_dim=256, model__sliding_window=50, model__window_layers=0),
    "deepseek_v3": ALL_EXPERTS | ONE_GROUP | keys(model__n_kv_heads=4),
    "gpt_oss": ALL_EXPERTS | COMPILED,
    "qwen3_5": DELTA | COMPILED,
}


@pytest.mark.usefixtures("little_tuning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs_fla if name == "qwen3_5" else ()) for name in RUNS]
)
def test_a_run_in_bf16_has_the_gradients_of_one_in_fp32(name, tmp_path):
    def gradients(precision, **changes):
        settings = SMALL | GRADIENT_ONLY | RUNS[name] | keys(precision=precision, **changes)
        job = small_job(tmp_path / precision, settings | keys(model__name=name))
        write_documents(job["training.dataset_path"], every=90)
        trainer = train(load_config(flags(job)))
        return {weight.name: weight.state["exp_avg"].cpu() for weight in trainer.weights}

    exact, found = gradients("float32", compile__enable=False), gradients("bfloat16")
    errors = {key: relative_error(found[key], exact[key]) for key in exact}
    print(f"{name}: {max(errors.values()):.4f} in {max(errors, key=errors.get)}")
    assert not {key: error for key, error in errors.items() if not error < 0.08}
