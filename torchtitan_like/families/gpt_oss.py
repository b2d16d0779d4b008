"""gpt-oss (arXiv:2508.10925): attention sinks, and experts with biases and a clamped SwiGLU."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchtitan_like.config import Config
from torchtitan_like.config.families import Family
from torchtitan_like.config.keys import key
from torchtitan_like.config.schema import Model
from torchtitan_like.families.shared import PLAIN_ROPE, all_but_every
from torchtitan_like.formats.hugging_face import mapping
from torchtitan_like.model import Block
from torchtitan_like.model.attention import Attend
from torchtitan_like.model.matmuls import grouped_mm
from torchtitan_like.model.moe import Experts, Router, Stacked
from torchtitan_like.model.styles import Colwise, Plan
from torchtitan_like.model.weights import ZEROS, Init, declare

_SHARPNESS = 1.702  # with this factor inside its sigmoid, SiLU is close to GELU


@dataclass(frozen=True, kw_only=True)
class Keys:
    """gpt-oss's own keys."""

    swiglu_limit: float = key(7.0, "Where both inputs of an expert's SwiGLU are clamped.", above=0)


@dataclass(frozen=True, kw_only=True)
class Shape(Model):
    gpt_oss: Keys


class _RepeatForRows(torch.autograd.Function):
    """Gives each row its expert's bias: [experts, outputs] -> [rows, outputs].

    Autograd's backward would add the rows up with atomic adds in BF16. A matmul sums in fp32.
    """

    @staticmethod
    def forward(ctx: Any, bias: Tensor, ends: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(ends)
        places = torch.arange(rows.shape[0], device=ends.device, dtype=ends.dtype)
        return bias[torch.searchsorted(ends, places, right=True)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        ones = grad.new_ones(grad.shape[0], 8)  # the kernel's narrowest matrix
        return grouped_mm(grad.contiguous().T, ones, *ctx.saved_tensors)[..., 0], None, None


class StackedWithBias(Stacked):
    def __init__(self, experts: int, inputs: int, outputs: int, init: Init) -> None:
        super().__init__(experts, inputs, outputs, init)
        self.bias = declare(nn.Parameter(torch.zeros(experts * outputs)), kind="bias", init=ZEROS)

    def biases(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Return what to add to this module's result."""
        return _RepeatForRows.apply(self.bias.view(-1, self.outputs), ends, rows.detach())


class ClampedExperts(Experts):
    w1: StackedWithBias
    w3: StackedWithBias
    w2: StackedWithBias

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.limit = shape.gpt_oss.swiglu_limit
        self.w1 = StackedWithBias(shape.n_experts, shape.dim, shape.expert_dim, "normal")
        self.w3 = StackedWithBias(shape.n_experts, shape.dim, shape.expert_dim, "depth_scaled")
        self.w2 = StackedWithBias(shape.n_experts, shape.expert_dim, shape.dim, "residual")

    def run(self, rows: Tensor, gates: Tensor, ends: Tensor) -> Tensor:
        switch = (self.w1(rows, ends) + self.w1.biases(rows, ends)).clamp(max=self.limit)
        value = (self.w3(rows, ends) + self.w3.biases(rows, ends)).clamp(-self.limit, self.limit)
        hidden = switch * (_SHARPNESS * switch).sigmoid() * (value + 1)
        return self.w2(hidden * gates, ends) + self.w2.biases(rows, ends) * gates


class GptOssBlock(Block):
    PLAN: ClassVar[Plan] = Block.PLAN | {"attention.attend.sinks": Colwise()}

    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__(shape, layer)
        window = shape.window(layer)
        self.attention.attend = Attend(shape.n_heads, shape.head_dim, window=window, sinks=True)
        if self.moe is not None:
            router = Router(shape.dim, shape.n_experts, bias=True)
            self.moe.router = declare(router, kind="router", init="depth_scaled")
            self.moe.experts = ClampedExperts(shape)


def _problems(config: Config) -> Iterator[str]:
    if not config.model.n_experts:
        yield "model.architecture = gpt_oss has experts in every layer. Set model.n_experts."


def _read(theirs: dict[str, Any]) -> dict[str, Any]:
    mapping.require(theirs, swiglu_alpha=_SHARPNESS)
    return {
        **mapping.read_windows(theirs),
        **mapping.read_attention_bias(theirs),
        **mapping.read_experts(theirs, "num_local_experts", "intermediate_size"),
        "gpt_oss.swiglu_limit": theirs.get("swiglu_limit", Keys.swiglu_limit),
    }


def _write(shape: Shape) -> dict[str, Any]:
    return {
        **mapping.named("gpt_oss", "GptOss"),
        **mapping.write_experts(shape, "num_local_experts", "intermediate_size"),
        "attention_bias": shape.qkv_bias,
        "swiglu_limit": shape.gpt_oss.swiglu_limit,
        "layer_types": mapping.layer_types(shape),
        "sliding_window": shape.sliding_window or mapping.UNUSED_WINDOW,
        "rope_scaling": mapping.rope_scaling(shape) or {"rope_type": "default"},  # or it is YaRN
    }


def _joined(shape: Model, _layer: int) -> dict[str, mapping.Joined]:
    """Their experts are four tensors. The matrices are transposed, and w1 and w3 alternate."""
    experts, width, joined = shape.n_experts, shape.expert_dim, {}
    alternating = {"gate_proj": range(0, 2 * width, 2), "up_proj": range(1, 2 * width, 2)}
    for name, inputs, outputs, parts in (
        ("gate_up_proj", shape.dim, 2 * width, alternating),
        ("down_proj", width, shape.dim, {"down_proj": range(shape.dim)}),
    ):
        matrices, biases = {}, {}
        for part, rows in parts.items():
            for expert in range(experts):
                module = f"mlp.experts.{expert}.{part}"
                matrices[f"{module}.weight"] = mapping.Cut(rows, expert, transposed=True)
                biases[f"{module}.bias"] = mapping.Cut(rows, expert)
        joined[f"mlp.experts.{name}"] = mapping.Joined((experts, inputs, outputs), matrices)
        joined[f"mlp.experts.{name}_bias"] = mapping.Joined((experts, outputs), biases)
    return joined


_NAMES = {"attention.attend": "self_attn", "moe.router": "mlp.router"}
_BASE = PLAIN_ROPE | {"tie_embeddings": False, "norm_eps": 1e-5, "rope_theta": 1.5e5}
_BASE |= {"rope_scaling": "yarn", "rope_scaling_factor": 32.0, "rope_original_seq_len": 4096}
_BASE |= {"rope_truncate": False, "sliding_window": 128, "window_layers": all_but_every(2)}
_BASE |= {"dim": 2880, "ffn_dim": 2880, "n_heads": 64, "n_kv_heads": 8, "head_dim": 64}
_BASE |= {"qkv_bias": True, "wo_bias": True, "experts_per_token": 4, "vocab_size": 201088}

FAMILY = Family(
    block=GptOssBlock,
    shape=Shape,
    fixed=mapping.SOFTMAX_EXPERTS | {"qk_norm": False},
    problems=_problems,
    hugging_face=mapping.HuggingFace(_read, _write, _NAMES, _joined),
    flavors={
        "debugmodel": dict(_BASE, dim=256, n_layers=4, n_heads=8, n_kv_heads=2, ffn_dim=256)
        | {"n_experts": 8, "vocab_size": 2048},
        "20B": dict(_BASE, n_layers=24, n_experts=32),
        "120B": dict(_BASE, n_layers=36, n_experts=128),
    },
)
