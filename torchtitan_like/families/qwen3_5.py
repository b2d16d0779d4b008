"""Qwen3.5's text model, dense or sparse: Gated DeltaNet in most layers, and attention in the rest.

The attention has a gate on its result, and RoPE on a part of each head. The norms outside Gated
DeltaNet scale by 1 + weight. A sparse model has one shared expert, with a gate of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config import Config
from torchtitan_like.config.families import Family
from torchtitan_like.config.keys import key
from torchtitan_like.config.schema import Model
from torchtitan_like.families import delta_rule
from torchtitan_like.families.shared import PLAIN_ROPE, OffsetNorm, all_but_every
from torchtitan_like.formats.hugging_face import mapping
from torchtitan_like.model import Attention, Block, BlockOutput, FeedForward, Llama
from torchtitan_like.model.context import Context, ContextBuilder, Mixer
from torchtitan_like.model.moe import MoE
from torchtitan_like.model.rope import rotate
from torchtitan_like.model.styles import Colwise, Plan, Region, Replicated, Rowwise
from torchtitan_like.model.weights import Normal, declare


@dataclass(frozen=True, kw_only=True)
class Keys:
    """Qwen3.5's own keys."""

    delta_layers: tuple[int, ...] = key((), "The layers with Gated DeltaNet, counted from 0.")
    key_heads: int = key(16, "Gated DeltaNet's heads of queries and keys.", at_least=1)
    value_heads: int = key(32, "Gated DeltaNet's heads of values.", at_least=1)
    key_dim: int = key(128, "Size of a head of its queries and keys.", at_least=1, at_most=256)
    value_dim: int = key(128, "Size of a head of its values.", at_least=1)
    conv_taps: int = key(4, "Length of its causal convolution.", at_least=2)
    rope_share: float = key(0.25, "Share of a head of attention with RoPE.", above=0, at_most=1)
    shared_ffn_dim: int = key(512, "Hidden width of a sparse model's shared expert.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class Shape(Model):
    qwen3_5: Keys

    @property
    def rope_dim(self) -> int:
        return int(self.head_dim * self.qwen3_5.rope_share)

    @property
    def shared_dim(self) -> int:
        return self.qwen3_5.shared_ffn_dim if self.n_experts else 0


class GatedAttention(Attention):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.rope_dim = shape.rope_dim
        self.wq = nn.Linear(shape.dim, 2 * shape.q_dim, bias=shape.qkv_bias)  # a query, then a gate
        self.q_norm = OffsetNorm(shape.head_dim, shape.norm_eps)
        self.k_norm = OffsetNorm(shape.head_dim, shape.norm_eps)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        by_head = (*context.positions.shape, -1, self.head_dim)
        q, gate = self.wq(x).view(*by_head[:3], 2 * self.head_dim).chunk(2, dim=-1)
        q = self._rotate(self.q_norm(q), context)
        k = self._rotate(self.k_norm(self.wk(x).view(by_head)), context)
        out = self.attend(q, k, self.wv(x).view(by_head), context) * gate.sigmoid()
        return self.wo(out.reshape(*x.shape[:-1], -1))

    def _rotate(self, x: Tensor, context: Context) -> Tensor:
        turned = rotate(x[..., : self.rope_dim], *context.rope["full"])
        return torch.cat([turned, x[..., self.rope_dim :]], dim=-1)


class Gate(nn.Linear):
    """A linear layer with few outputs. FP8, Muon and LoRA leave it out."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        declare(self, kind="other")


class Recurrence(Mixer):
    """A short causal convolution of queries, keys and values, and then the gated delta rule."""

    handles_documents = handles_sampling = True
    context_parallel = "split_heads"

    def __init__(self, own: Keys) -> None:
        super().__init__()
        self.own = own
        keys, values = own.key_heads * own.key_dim, own.value_heads * own.value_dim
        self.traded_features = (keys, keys, values, values)
        start = Normal(0.0, own.conv_taps**-0.5)
        self.q_taps, self.k_taps, self.v_taps = (
            declare(nn.Parameter(torch.empty(channels, 1, own.conv_taps)), init=start)
            for channels in (keys, keys, values)
        )

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor, context: Context
    ) -> Tensor:
        q = _unit(self._convolve("q", q, self.q_taps, context)).type_as(v)
        k = _unit(self._convolve("k", k, self.k_taps, context)).type_as(v)
        v = self._convolve("v", v, self.v_taps, context).type_as(v)
        log_decay = torch.where(context.positions[..., None] == 0, -torch.inf, log_decay)
        if context.cache is None:
            return delta_rule.delta_rule(q, k, v, log_decay, write)
        out, state = delta_rule.in_chunks(q, k, v, log_decay, write, *context.cache.get(self, ()))
        context.cache[self] = (state,)
        return out

    def _convolve(self, name: str, x: Tensor, taps: Tensor, context: Context) -> Tensor:
        """Convolve each feature of [batch, seq, heads, size] within its document. Return fp32."""
        seq, before = x.shape[1], self.own.conv_taps - 1
        text = F.pad(x, (0, 0, 0, 0, before, 0))
        if context.cache is not None:
            if (self, name) in context.cache:
                text = torch.cat([*context.cache[self, name], x], dim=1)
            context.cache[self, name] = (text[:, -before:].clone(),)
        weights = self.own_heads(taps).float().view(*x.shape[2:], -1)
        total = x * weights[..., before]
        for tap in range(before):
            is_in_document = context.positions[..., None, None] >= before - tap
            total = total + torch.where(
                is_in_document, text[:, tap : tap + seq] * weights[..., tap], 0
            )
        return F.silu(total)

    def flops(self, length: int) -> int:
        own = self.own
        return length * own.value_heads * delta_rule.flops_per_token(own.key_dim, own.value_dim)

    def check_kernels(self, ranks: int, device: torch.device) -> None:
        own = self.own
        heads = own.key_heads // ranks, own.value_heads // ranks
        delta_rule.check_kernels(*heads, own.key_dim, own.value_dim, device)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()


class GatedDeltaNet(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        own, heads = shape.qwen3_5, shape.qwen3_5.value_heads
        self.key_dim, self.value_dim = own.key_dim, own.value_dim
        self.wq = nn.Linear(shape.dim, own.key_heads * own.key_dim, bias=False)
        self.wk = nn.Linear(shape.dim, own.key_heads * own.key_dim, bias=False)
        self.wv = nn.Linear(shape.dim, heads * own.value_dim, bias=False)
        self.wz = nn.Linear(shape.dim, heads * own.value_dim, bias=False)  # gates the result
        self.write, self.step = Gate(shape.dim, heads), Gate(shape.dim, heads)
        # A token decays the state by exp(-rate x step). As in Mamba 2, rates start between about 1
        # and 16, and steps between about 0.001 and 0.1.
        self.log_rate = declare(
            nn.Parameter(torch.empty(heads)), kind="bias", init=Normal(1.8, 0.5)
        )
        self.step_bias = declare(
            nn.Parameter(torch.empty(heads)), kind="bias", init=Normal(-4.6, 1)
        )
        self.mix = Recurrence(own)
        self.norm = nn.RMSNorm(own.value_dim, eps=shape.norm_eps)
        self.wo = declare(nn.Linear(heads * own.value_dim, shape.dim, bias=False), init="residual")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        heads = (*context.positions.shape, -1)
        q, k = (linear(x).view(*heads, self.key_dim) for linear in (self.wq, self.wk))
        v, z = (linear(x).view(*heads, self.value_dim) for linear in (self.wv, self.wz))
        step = F.softplus(self.step(x).float() + self.step_bias)
        log_decay, write = -self.log_rate.float().exp() * step, self.write(x).float().sigmoid()
        out = self.mix(q, k, v, log_decay.view(heads), write.view(heads), context)
        return self.wo((self.norm(out) * F.silu(z)).reshape(*x.shape[:-1], -1))


class QwenBlock(nn.Module):
    PLAN: ClassVar[Plan] = Block.PLAN | {
        "delta_net": Region(),
        **{f"delta_net.{name}": Colwise() for name in ("wq", "wk", "wv", "wz", "write", "step")},
        **{f"delta_net.{name}": Colwise() for name in ("log_rate", "step_bias", "mix")},
        "delta_net.norm": Replicated(),
        "delta_net.wo": Rowwise(),
        "shared_gate": Replicated(),
    }

    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.is_recurrent = layer in shape.qwen3_5.delta_layers
        self.attention_norm = OffsetNorm(shape.dim, shape.norm_eps)
        if self.is_recurrent:
            self.delta_net = GatedDeltaNet(shape)
        else:
            self.attention = GatedAttention(shape)
        self.ffn_norm = OffsetNorm(shape.dim, shape.norm_eps)
        self.moe = MoE(shape) if shape.n_experts else None
        if self.moe is None:
            self.feed_forward = FeedForward(shape)
        else:
            self.shared_experts = FeedForward(shape, shape.shared_dim)
            self.shared_gate = Gate(shape.dim, 1)

    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        mix = self.delta_net if self.is_recurrent else self.attention
        x = x + mix(self.attention_norm(x), context)
        normed = self.ffn_norm(x)
        if self.moe is None:
            return BlockOutput(x + self.feed_forward(normed))
        routed, routing = self.moe(normed)
        shared = self.shared_gate(normed).sigmoid() * self.shared_experts(normed)
        return BlockOutput(x + routed + shared, routing)


def _adapt(model: Llama) -> None:
    shape: Any = model.shape
    model.make_context = ContextBuilder(replace(shape, head_dim=shape.rope_dim))
    model.norm = OffsetNorm(shape.dim, shape.norm_eps)


def _narrow(shape: Shape, tp: int) -> Shape:
    own = shape.qwen3_5
    value_heads = 2 * tp * min(own.value_heads // own.key_heads, 2)
    own = replace(own, key_heads=2 * tp, value_heads=value_heads, shared_ffn_dim=8 * tp)
    own = replace(own, key_dim=min(own.key_dim, 16), value_dim=min(own.value_dim, 24))
    if shape.rope_dim % 2 or not shape.rope_dim:  # the export's check also shrinks the heads
        own = replace(own, rope_share=0.5)
    return replace(shape, qwen3_5=own)


def _problems(config: Config) -> Iterator[str]:
    shape: Any = config.model
    own, prefix, layout = shape.qwen3_5, "model.qwen3_5", config.parallelism
    tp, cp = layout.tensor_parallel_degree, layout.context_parallel_degree
    if outside := [layer for layer in own.delta_layers if not 0 <= layer < shape.n_layers]:
        last = shape.n_layers - 1
        yield f"{prefix}.delta_layers has {outside[0]}, but layers go from 0 to {last}."
    if own.value_heads % own.key_heads:
        yield (
            f"{prefix}.value_heads ({own.value_heads}) does not divide by {prefix}.key_heads "
            f"({own.key_heads}). Change one of them."
        )
    if shape.rope_dim % 2 or not shape.rope_dim:
        yield (
            f"{prefix}.rope_share gives RoPE {shape.rope_dim} of model.head_dim's features, but it "
            "turns pairs. Make that an even number above 0."
        )
    if own.delta_layers and own.key_heads % (tp * cp):
        yield (
            f"{prefix}.key_heads ({own.key_heads}) does not divide by "
            f"parallelism.tensor_parallel_degree ({tp}) x parallelism.context_parallel_degree "
            f"({cp}), which both split Gated DeltaNet's heads. Lower one of the degrees."
        )
    if shape.shared_dim % tp:
        yield (
            f"{prefix}.shared_ffn_dim ({own.shared_ffn_dim}) does not divide by "
            f"parallelism.tensor_parallel_degree ({tp}). Choose a degree that divides it."
        )
    if not shape.n_experts and own.shared_ffn_dim != Keys.shared_ffn_dim:
        yield f"{prefix}.shared_ffn_dim is for a sparse model. Set model.n_experts, or drop it."


_LINEAR = "linear_attention"
_THEIR_KEYS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_taps": "linear_conv_kernel_dim",
    "rope_share": "partial_rotary_factor",
}


def _read(theirs: dict[str, Any]) -> dict[str, Any]:
    kinds = theirs.pop("layer_types")
    if not set(kinds) <= {_LINEAR, mapping.FULL}:
        raise mapping.NotComputed(f"layer_types other than {_LINEAR} and {mapping.FULL}")
    shape = {f"qwen3_5.{ours}": theirs.pop(name) for ours, name in _THEIR_KEYS.items()}
    shape["qwen3_5.delta_layers"] = [n for n, kind in enumerate(kinds) if kind == _LINEAR]
    if theirs["model_type"] == "qwen3_5_moe_text":
        shape |= mapping.read_experts(theirs, "num_experts", "moe_intermediate_size")
        shape["ffn_dim"] = shape["expert_ffn_dim"]  # no layer uses it
        shape["qwen3_5.shared_ffn_dim"] = theirs["shared_expert_intermediate_size"]
    return shape | mapping.read_attention_bias(theirs)


def _write(shape: Shape) -> dict[str, Any]:
    own, layers = shape.qwen3_5, range(shape.n_layers)
    config = {name: getattr(own, ours) for ours, name in _THEIR_KEYS.items()}
    config["layer_types"] = [_LINEAR if n in own.delta_layers else mapping.FULL for n in layers]
    config["attention_bias"] = shape.qkv_bias
    if not shape.n_experts:
        return config | mapping.named("qwen3_5_text", "Qwen3_5")
    return config | {
        **mapping.named("qwen3_5_moe_text", "Qwen3_5Moe"),
        **mapping.write_experts(shape, "num_experts", "moe_intermediate_size"),
        "shared_expert_intermediate_size": own.shared_ffn_dim,
    }


def _joined(shape: Shape, layer: int) -> dict[str, mapping.Joined]:
    """They stack the rows for queries, keys and values, which tensor parallelism splits apart."""
    own = shape.qwen3_5
    if layer not in own.delta_layers:
        return {}
    keys = own.key_heads * own.key_dim
    height = 2 * keys + own.value_heads * own.value_dim
    rows = {"q": range(keys), "k": range(keys, 2 * keys), "v": range(2 * keys, height)}
    linear = {f"linear_attn.in_proj_{x}.weight": mapping.Cut(rows[x]) for x in rows}
    taps = {f"linear_attn.{x}_taps": mapping.Cut(rows[x]) for x in rows}
    return {
        "linear_attn.in_proj_qkv.weight": mapping.Joined((height, shape.dim), linear),
        "linear_attn.conv1d.weight": mapping.Joined((height, 1, own.conv_taps), taps),
    }


_NAMES = {
    **{f"delta_net.w{x}": f"linear_attn.in_proj_{x}" for x in "qkvz"},
    "delta_net.write": "linear_attn.in_proj_b",
    "delta_net.step": "linear_attn.in_proj_a",
    "delta_net.log_rate": "linear_attn.A_log",
    "delta_net.step_bias": "linear_attn.dt_bias",
    "delta_net.mix": "linear_attn",
    "delta_net.norm": "linear_attn.norm",
    "delta_net.wo": "linear_attn.out_proj",
    "shared_experts.w1": "mlp.shared_expert.gate_proj",
    "shared_experts.w3": "mlp.shared_expert.up_proj",
    "shared_experts.w2": "mlp.shared_expert.down_proj",
    "shared_gate": "mlp.shared_expert_gate",
}
_BASE = PLAIN_ROPE | {"tie_embeddings": False, "norm_eps": 1e-6, "rope_theta": 1e7}
_BASE |= {"vocab_size": 248320, "n_heads": 16, "n_kv_heads": 4, "head_dim": 256}
_BASE |= {"qwen3_5.delta_layers": all_but_every(4), "rope_original_seq_len": 262144}
_SMALL = _BASE | {"tie_embeddings": True, "n_heads": 8, "n_kv_heads": 2, "qwen3_5.value_heads": 16}
_DEBUG = dict(_SMALL, dim=256, n_layers=4, n_heads=4, head_dim=64, ffn_dim=768, vocab_size=2048)
_DEBUG |= {"qwen3_5.key_heads": 4, "qwen3_5.value_heads": 8}
_DEBUG |= {"qwen3_5.key_dim": 32, "qwen3_5.value_dim": 32}
_SPARSE = _BASE | {"n_kv_heads": 2, "n_experts": 256, "experts_per_token": 8}
_LARGE_SPARSE = _SPARSE | {"n_heads": 32, "ffn_dim": 1024}
_LARGE_SPARSE |= {"qwen3_5.value_heads": 64, "qwen3_5.shared_ffn_dim": 1024}

FAMILY = Family(
    block=QwenBlock,
    shape=Shape,
    adapt=_adapt,
    narrow=_narrow,
    fixed=mapping.SOFTMAX_EXPERTS | {"qk_norm": True, "ffn_bias": False, "sliding_window": None},
    problems=_problems,
    hugging_face=mapping.HuggingFace(_read, _write, _NAMES, _joined),
    flavors={
        "debugmodel": _DEBUG,
        "0.8B": dict(_SMALL, dim=1024, n_layers=24, ffn_dim=3584),
        "2B": dict(_SMALL, dim=2048, n_layers=24, ffn_dim=6144),
        "4B": dict(_BASE, dim=2560, n_layers=32, ffn_dim=9216, tie_embeddings=True),
        "9B": dict(_BASE, dim=4096, n_layers=32, ffn_dim=12288),
        "27B": dict(_BASE, dim=5120, n_layers=64, n_heads=24, ffn_dim=17408)
        | {"qwen3_5.value_heads": 48},
        "debugmodel_moe": dict(_DEBUG, n_experts=16, expert_ffn_dim=128),
        "35B-A3B": dict(_SPARSE, dim=2048, n_layers=40, ffn_dim=512),
        "122B-A10B": dict(_LARGE_SPARSE, dim=3072, n_layers=48),
        "397B-A17B": dict(
            _LARGE_SPARSE, dim=4096, n_layers=60, n_experts=512, experts_per_token=10
        ),
    },
)
