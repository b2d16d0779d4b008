"""DeepSeek V3 (arXiv:2412.19437): latent attention, and experts that are picked by group.

Queries, keys and values come from narrow latents. Only the end of each head has RoPE, and that part
of the keys is shared by all heads. `model.head_dim` is the size of a whole query or key.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchtitan_like.config import Config
from torchtitan_like.config.families import Family
from torchtitan_like.config.keys import key
from torchtitan_like.config.schema import Model
from torchtitan_like.families.shared import PLAIN_ROPE
from torchtitan_like.formats.hugging_face import mapping
from torchtitan_like.model import Block, Llama
from torchtitan_like.model.attention import Attend
from torchtitan_like.model.context import Context, ContextBuilder
from torchtitan_like.model.moe import MoE, Routing
from torchtitan_like.model.rope import rope_gain, rotate
from torchtitan_like.model.styles import Colwise, Plan, Replicated
from torchtitan_like.model.weights import declare

_LATENT_EPS = 1e-6  # transformers gives the latents' norms this, whatever the config says


@dataclass(frozen=True, kw_only=True)
class Keys:
    """DeepSeek V3's own keys."""

    q_rank: int = key(1536, "Width of the queries' latent. At 0 they have none.", at_least=0)
    kv_rank: int = key(512, "Width of the latent of keys and values.", at_least=1)
    rope_dim: int = key(64, "How many of a head's model.head_dim features have RoPE.", at_least=2)
    value_dim: int = key(128, "Size of a head of values.", at_least=1)
    rope_interleaved: bool = key(True, "RoPE pairs neighbouring features, and not the two halves.")
    score_mscale: float = key(
        0.0,
        "Attention's scores grow by (1 + this x ln(model.rope_scaling_factor) / 10) squared.",
        at_least=0,
    )
    expert_groups: int = key(8, "Equal groups into which the experts are divided.", at_least=1)
    groups_per_token: int = key(4, "How many groups a token's experts come from.", at_least=1)
    routed_scale: float = key(2.5, "Factor on the routed experts' result.", above=0)


@dataclass(frozen=True, kw_only=True)
class Shape(Model):
    deepseek_v3: Keys

    @property
    def score_gain(self) -> float:
        return 1 + self.deepseek_v3.score_mscale * math.log(self.rope_scaling_factor) / 10


class LatentAttention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        own, heads, bias = shape.deepseek_v3, shape.n_heads, shape.qkv_bias
        self.own, self.plain_dim = own, shape.head_dim - own.rope_dim
        if own.q_rank:
            self.wq_down = nn.Linear(shape.dim, own.q_rank, bias=bias)
            self.q_norm = nn.RMSNorm(own.q_rank, eps=_LATENT_EPS)
            self.wq_up = nn.Linear(own.q_rank, shape.q_dim, bias=False)
        else:
            self.wq = nn.Linear(shape.dim, shape.q_dim, bias=False)
        self.wkv_down = nn.Linear(shape.dim, own.kv_rank + own.rope_dim, bias=bias)
        self.kv_norm = nn.RMSNorm(own.kv_rank, eps=_LATENT_EPS)
        self.wkv_up = nn.Linear(own.kv_rank, heads * (self.plain_dim + own.value_dim), bias=False)
        self.wo = declare(nn.Linear(heads * own.value_dim, shape.dim, bias=bias), init="residual")
        scale = shape.score_gain**2 * shape.head_dim**-0.5
        self.attend = Attend(heads, shape.head_dim, own.value_dim, scale=scale)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        own = self.own

        def heads_in_two(features: Tensor, last: int) -> tuple[Tensor, ...]:
            """Make two tensors [batch, seq, heads, ...]: the plain features, and `last` others."""
            heads = features.view(*context.positions.shape, -1, self.plain_dim + last)
            return heads.split([self.plain_dim, last], dim=-1)

        queries = self.wq_up(self.q_norm(self.wq_down(x))) if own.q_rank else self.wq(x)
        q, q_rope = heads_in_two(queries, own.rope_dim)
        latent, k_rope = self.wkv_down(x).split([own.kv_rank, own.rope_dim], dim=-1)
        k, v = heads_in_two(self.wkv_up(self.kv_norm(latent)), own.value_dim)
        k_rope = self._rotate(k_rope.reshape(*k.shape[:2], 1, -1), context).expand_as(q_rope)
        q = torch.cat([q, self._rotate(q_rope, context)], dim=-1)
        out = self.attend(q, torch.cat([k, k_rope], dim=-1), v, context)
        return self.wo(out.reshape(*x.shape[:-1], -1))

    def _rotate(self, x: Tensor, context: Context) -> Tensor:
        if self.own.rope_interleaved:  # queries and keys are reordered alike, so no score changes
            x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
        return rotate(x, *context.rope["full"])


class GroupedMoE(MoE):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.own = shape.deepseek_v3
        # A trained model needs its bias also where model.balance no longer moves it.
        self.bias = declare(torch.zeros(shape.n_experts), kind="state")

    def pick(self, scores: Tensor) -> Tensor:
        """Pick only from the groups whose two best experts have the highest sum of scores."""
        if self.own.groups_per_token == self.own.expert_groups:
            return super().pick(scores)
        by_group = scores.unflatten(1, (self.own.expert_groups, -1))
        merits = by_group.topk(2).values.sum(dim=-1)  # [tokens, groups]
        best = merits.topk(self.own.groups_per_token).indices
        is_open = torch.zeros_like(merits, dtype=torch.bool).scatter(1, best, True)
        return super().pick(torch.where(is_open[..., None], by_group, -math.inf).flatten(1))

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        routed, routing = super().forward(x)
        return routed * self.own.routed_scale, routing


class DeepSeekBlock(Block):
    # Every rank computes the latents whole, and its own heads from them.
    PLAN: ClassVar[Plan] = Block.PLAN | {
        "attention.wq_down": Replicated(),
        "attention.wq_up": Colwise(),
        "attention.wkv_down": Replicated(),
        "attention.kv_norm": Replicated(),
        "attention.wkv_up": Colwise(),
    }

    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__(shape, layer)
        self.attention = LatentAttention(shape)  # type: ignore[assignment]
        if shape.is_sparse(layer):
            self.moe = GroupedMoE(shape)


def _adapt(model: Llama) -> None:
    shape: Any = model.shape
    model.make_context = ContextBuilder(replace(shape, head_dim=shape.deepseek_v3.rope_dim))


def _narrow(shape: Shape, _tp: int) -> Shape:
    own, head = shape.deepseek_v3, shape.head_dim
    rope_dim = own.rope_dim if own.rope_dim < head else head // 4 * 2
    own = replace(own, q_rank=min(own.q_rank, 48), kv_rank=min(own.kv_rank, 32))
    own = replace(own, rope_dim=rope_dim, value_dim=min(own.value_dim, head))
    return replace(shape, deepseek_v3=own)


def _problems(config: Config) -> Iterator[str]:
    shape: Any = config.model
    own, prefix = shape.deepseek_v3, "model.deepseek_v3"
    if not shape.n_experts or shape.n_kv_heads != shape.n_heads:
        yield (
            "model.architecture = deepseek_v3 has experts, and keys for every head. Set "
            "model.n_experts above 0, and model.n_kv_heads to model.n_heads."
        )
    if own.rope_dim % 2 or own.rope_dim >= shape.head_dim or own.value_dim > shape.head_dim:
        yield (
            f"{prefix}.rope_dim ({own.rope_dim}) must be even and below model.head_dim "
            f"({shape.head_dim}), and {prefix}.value_dim ({own.value_dim}) not above it."
        )
    if sorted(shape.dense_layers) != list(range(len(shape.dense_layers))):
        yield "model.dense_layers of a deepseek_v3 are its first layers. List them from 0 on."
    group, spare = divmod(shape.n_experts, own.expert_groups)
    if spare or group < 2:
        yield (
            f"{prefix}.expert_groups ({own.expert_groups}) must divide model.n_experts "
            f"({shape.n_experts}) into groups of at least 2. Change one of them."
        )
    if not shape.experts_per_token / max(group, 1) <= own.groups_per_token <= own.expert_groups:
        yield (
            f"{prefix}.groups_per_token ({own.groups_per_token}) must be at most "
            f"{prefix}.expert_groups ({own.expert_groups}), and those groups must hold "
            f"model.experts_per_token ({shape.experts_per_token}) experts."
        )


_THEIR_KEYS = {
    "kv_rank": "kv_lora_rank",
    "rope_dim": "qk_rope_head_dim",
    "value_dim": "v_head_dim",
    "rope_interleaved": "rope_interleave",
    "expert_groups": "n_group",
    "groups_per_token": "topk_group",
    "routed_scale": "routed_scaling_factor",
}


def _read(theirs: dict[str, Any]) -> dict[str, Any]:
    mapping.require(theirs, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    return {
        **{f"deepseek_v3.{ours}": theirs[name] for ours, name in _THEIR_KEYS.items()},
        **mapping.read_attention_bias(theirs),
        **mapping.read_sigmoid_experts(theirs),
        "balance": "none",  # as in transformers, tuning leaves the bias as it is
        "head_dim": theirs["qk_nope_head_dim"] + theirs["qk_rope_head_dim"],
        "deepseek_v3.q_rank": theirs.get("q_lora_rank", 0),
        "deepseek_v3.score_mscale": theirs.get("mscale_all_dim", 0.0),
    }


def _write(shape: Shape) -> dict[str, Any]:
    own, scaling = shape.deepseek_v3, mapping.rope_scaling(shape)
    if scaling and own.score_mscale and shape.rope_scaling_factor > 1:
        # Other readers of the config take RoPE's gain from the ratio that these two give.
        growth = (rope_gain(shape) * shape.score_gain - 1) / (shape.score_gain - 1)
        scaling |= {"mscale_all_dim": own.score_mscale, "mscale": own.score_mscale * growth}
    return {
        **mapping.named("deepseek_v3", "DeepseekV3"),
        **{name: getattr(own, ours) for ours, name in _THEIR_KEYS.items()},
        **mapping.write_sigmoid_experts(shape),
        "attention_bias": shape.qkv_bias,
        "head_dim": own.rope_dim,
        "qk_nope_head_dim": shape.head_dim - own.rope_dim,
        "q_lora_rank": own.q_rank or None,
        "rope_scaling": scaling,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }


_NAMES = mapping.SIGMOID_EXPERT_NAMES | {
    "attention.wq_down": "self_attn.q_a_proj",
    "attention.q_norm": "self_attn.q_a_layernorm",
    "attention.wq_up": "self_attn.q_b_proj",
    "attention.wkv_down": "self_attn.kv_a_proj_with_mqa",
    "attention.kv_norm": "self_attn.kv_a_layernorm",
    "attention.wkv_up": "self_attn.kv_b_proj",
}
_BASE = PLAIN_ROPE | {"tie_embeddings": False, "norm_eps": 1e-6, "rope_theta": 1e4}
_BASE |= {"head_dim": 192, "balance": "bias", "n_shared_experts": 1, "dense_layers": (0,)}
_671B = dict(_BASE, dim=7168, n_layers=61, n_heads=128, ffn_dim=18432, vocab_size=129280)
_671B |= {"n_experts": 256, "experts_per_token": 8, "expert_ffn_dim": 2048}
_671B |= {"rope_scaling": "yarn", "rope_scaling_factor": 40.0, "rope_original_seq_len": 4096}
_671B |= {"rope_attention_factor": 1.0, "deepseek_v3.score_mscale": 1.0, "dense_layers": (0, 1, 2)}
# Moonlight's shape (arXiv:2502.16982), which fits one node.
_16B = dict(_BASE, dim=2048, n_layers=27, n_heads=16, ffn_dim=11264, vocab_size=163840)
_16B |= {"n_experts": 64, "experts_per_token": 6, "expert_ffn_dim": 1408, "n_shared_experts": 2}
_16B |= {"norm_eps": 1e-5, "rope_theta": 5e4, "deepseek_v3.routed_scale": 2.446}
_16B |= {"deepseek_v3.q_rank": 0, "deepseek_v3.expert_groups": 1, "deepseek_v3.groups_per_token": 1}
_DEBUG = dict(_BASE, dim=256, n_layers=4, n_heads=4, ffn_dim=768, vocab_size=2048)
_DEBUG |= {"n_experts": 16, "expert_ffn_dim": 128, "deepseek_v3.q_rank": 128}

FAMILY = Family(
    block=DeepSeekBlock,
    shape=Shape,
    adapt=_adapt,
    narrow=_narrow,
    fixed={"qk_norm": False, "sliding_window": None, "router_scores": "sigmoid"},
    problems=_problems,
    hugging_face=mapping.HuggingFace(_read, _write, _NAMES, mapping.absent_shared_experts),
    flavors={"debugmodel": _DEBUG, "16B-A3B": _16B, "671B": _671B},
)
