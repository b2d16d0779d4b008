"""Gemma 3's text model: a norm before and after each branch, GeGLU and a scaled embedding.

Five layers of six have a window, and a RoPE of their own. All norms scale by 1 + weight.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.families import Family
from torchtitan_like.config.keys import key
from torchtitan_like.config.schema import Model
from torchtitan_like.families.shared import PLAIN_ROPE, OffsetNorm, all_but_every, unscaled_rope
from torchtitan_like.formats.hugging_face import mapping
from torchtitan_like.model import Attention, Block, BlockOutput, FeedForward, Llama
from torchtitan_like.model.attention import Attend
from torchtitan_like.model.context import Context, ContextBuilder
from torchtitan_like.model.styles import Plan, Replicated


@dataclass(frozen=True, kw_only=True)
class Keys:
    """Gemma 3's own keys."""

    score_divisor: int = key(256, "Attention's scores are divided by the root of this.", at_least=1)
    window_rope_theta: float = key(1e4, "RoPE's base in the layers with a window.", above=0)


@dataclass(frozen=True, kw_only=True)
class Shape(Model):
    gemma3: Keys


class GemmaAttention(Attention):
    def __init__(self, shape: Shape, window: int) -> None:
        super().__init__(shape, window)
        self.q_norm = OffsetNorm(shape.head_dim, shape.norm_eps)
        self.k_norm = OffsetNorm(shape.head_dim, shape.norm_eps)
        scale = shape.gemma3.score_divisor**-0.5
        self.attend = Attend(shape.n_heads, shape.head_dim, window=window, scale=scale)


class GeGLU(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.gelu(self.w1(x), approximate="tanh") * self.w3(x))


class GemmaBlock(nn.Module):
    PLAN: ClassVar[Plan] = Block.PLAN | {
        "post_attention_norm": Replicated(),
        "post_ffn_norm": Replicated(),
    }

    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.attention_norm = OffsetNorm(shape.dim, shape.norm_eps)
        self.attention = GemmaAttention(shape, shape.window(layer))
        self.post_attention_norm = OffsetNorm(shape.dim, shape.norm_eps)
        self.ffn_norm = OffsetNorm(shape.dim, shape.norm_eps)
        self.feed_forward = GeGLU(shape)
        self.post_ffn_norm = OffsetNorm(shape.dim, shape.norm_eps)

    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        x = x + self.post_attention_norm(self.attention(self.attention_norm(x), context))
        return BlockOutput(x + self.post_ffn_norm(self.feed_forward(self.ffn_norm(x))))


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        rows = super().forward(ids)
        # The factor is rounded to the rows' type, as it was when the published models were trained.
        return rows * torch.tensor(self.embedding_dim**0.5, dtype=rows.dtype, device="cpu")


def _adapt(model: Llama) -> None:
    shape: Any = model.shape
    sliding = replace(unscaled_rope(shape), rope_theta=shape.gemma3.window_rope_theta)
    model.make_context = ContextBuilder(shape, sliding)
    model.tok_embeddings = ScaledEmbedding(shape.vocab_size, shape.dim)
    model.norm = OffsetNorm(shape.dim, shape.norm_eps)


def _read(theirs: dict[str, Any]) -> dict[str, Any]:
    theirs.pop("hidden_act", None)  # some configs have it, but only hidden_activation is read
    mapping.require(
        theirs,
        hidden_activation="gelu_pytorch_tanh",
        final_logit_softcapping=None,
        attn_logit_softcapping=None,
        use_bidirectional_attention=False,
    )
    return {
        **mapping.read_windows(theirs),
        **mapping.read_attention_bias(theirs),
        "gemma3.window_rope_theta": mapping.take_rope_by_layer(theirs),
        "gemma3.score_divisor": theirs["query_pre_attn_scalar"],
    }


def _write(shape: Shape) -> dict[str, Any]:
    return {
        **mapping.named("gemma3_text", "Gemma3"),
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": shape.qkv_bias,
        "query_pre_attn_scalar": shape.gemma3.score_divisor,
        "rope_local_base_freq": shape.gemma3.window_rope_theta,
        "layer_types": mapping.layer_types(shape),
        "sliding_window": shape.sliding_window or mapping.UNUSED_WINDOW,
    }


_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffn_norm": "post_feedforward_layernorm",
}
_SMALL = PLAIN_ROPE | {"tie_embeddings": True, "norm_eps": 1e-6, "rope_theta": 1e6}
_SMALL |= {"vocab_size": 262144, "n_heads": 4, "n_kv_heads": 1, "head_dim": 256}
_SMALL |= {"sliding_window": 512, "window_layers": all_but_every(6)}
_LARGE = _SMALL | {"vocab_size": 262208, "sliding_window": 1024}
_LARGE |= {"rope_scaling": "linear", "rope_scaling_factor": 8.0}

FAMILY = Family(
    block=GemmaBlock,
    shape=Shape,
    adapt=_adapt,
    fixed={"qk_norm": True, "ffn_bias": False, "n_experts": 0},
    hugging_face=mapping.HuggingFace(_read, _write, _NAMES),
    flavors={
        "debugmodel": dict(_SMALL, dim=256, n_layers=6, ffn_dim=768, vocab_size=2048)
        | {"n_kv_heads": 2, "head_dim": 64, "gemma3.score_divisor": 64},
        "270M": dict(_SMALL, dim=640, n_layers=18, ffn_dim=2048),
        "1B": dict(_SMALL, dim=1152, n_layers=26, ffn_dim=6912),
        "4B": dict(_LARGE, dim=2560, n_layers=34, n_heads=8, n_kv_heads=4, ffn_dim=10240),
        "12B": dict(_LARGE, dim=3840, n_layers=48, n_heads=16, n_kv_heads=8, ffn_dim=15360),
        "27B": dict(_LARGE, dim=5376, n_layers=62, n_heads=32, n_kv_heads=16, ffn_dim=21504)
        | {"head_dim": 128, "gemma3.score_divisor": 168},
    },
)
