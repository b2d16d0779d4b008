"""Llama's block in TE's terms, twice. Both are built on the meta device and own no weights."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import transformer_engine.pytorch as te
from torch import Tensor, nn

from torchtitan_like.config import Config
from torchtitan_like.config.schema import Model
from torchtitan_like.fp8.te_swiglu import SWIGLU
from torchtitan_like.model import rope_angles, rotate
from torchtitan_like.world import World


def _common(config: Config, world: World) -> dict[str, Any]:
    tp = world.tp.size()
    return {
        "tp_size": tp,
        "tp_group": world.tp.get_group() if tp > 1 else None,
        "sequence_parallel": tp > 1 and config.parallelism.sequence_parallel,
        "bias": False,
        "params_dtype": torch.bfloat16,
        "device": "meta",
    }


class TeModules(nn.Module):
    """Our block, made of TE's fine-grained modules. Like the native one, it can be folded."""

    def __init__(self, config: Config, world: World, sequence_first: bool) -> None:
        super().__init__()
        shape, common = config.model, _common(config, world)
        normed = {"normalization": "RMSNorm", "eps": shape.norm_eps}
        heads = (shape.n_heads, shape.n_kv_heads, shape.n_kv_heads)
        self.sequence_first, self.head_dim = sequence_first, shape.head_dim
        self.heads = [count // world.tp.size() for count in heads]
        self.fp8_handover = config.fp8.attention == "mha" and config.fp8.recipe == "delayed"
        self.layernorm_qkv = te.LayerNormLinear(
            shape.dim, sum(heads) * shape.head_dim, parallel_mode="column", **normed, **common
        )
        self.core_attention = te.DotProductAttention(
            shape.n_heads,
            shape.head_dim,
            num_gqa_groups=shape.n_kv_heads,
            qkv_format="sbhd" if sequence_first else "bshd",
            attn_mask_type="causal",
            tp_size=common["tp_size"],
            tp_group=common["tp_group"],
        )
        self.proj = te.Linear(
            shape.n_heads * shape.head_dim, shape.dim, parallel_mode="row", **common
        )
        self.layernorm_mlp = te.LayerNormMLP(
            shape.dim,
            shape.ffn_dim,
            activation=SWIGLU,
            set_parallel_mode=True,
            **normed,
            **common,
        )
        self.split: Callable = _split_and_rotate
        if config.compile.covers("model"):
            self.split = torch.compile(self.split, backend=config.compile.backend, dynamic=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.sequence_first:
            cos, sin = cos.transpose(0, 1), sin.transpose(0, 1)
        qkv = self.layernorm_qkv(x)  # has all tokens, also under sequence parallelism
        q, k, v = self.split(qkv.view(*cos.shape[:2], -1, self.head_dim), self.heads, cos, sin)
        out = self.core_attention(q, k, v, fp8_output=self.fp8_handover)
        x = x + self.proj(out.view(*qkv.shape[:-1], self.heads[0] * self.head_dim))
        return x + self.layernorm_mlp(x)


def _split_and_rotate(
    qkv: Tensor, heads: list[int], cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.split(heads, dim=2)
    return rotate(q, cos, sin).contiguous(), rotate(k, cos, sin).contiguous(), v.contiguous()


class TeLayer(te.TransformerLayer):
    """The whole of TE's layer, with each default that is not Llama's overridden."""

    def __init__(self, config: Config, world: World, sequence_first: bool) -> None:
        shape = config.model
        super().__init__(
            shape.dim,
            shape.ffn_dim,
            shape.n_heads,
            num_gqa_groups=shape.n_kv_heads,
            kv_channels=shape.head_dim,
            layernorm_epsilon=shape.norm_eps,
            normalization="RMSNorm",
            activation=SWIGLU,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            self_attn_mask_type="causal",
            attn_input_format="sbhd" if sequence_first else "bshd",
            fuse_qkv_params=True,
            qkv_weight_interleaved=False,
            set_parallel_mode=True,
            **_common(config, world),
        )
        self.shape, self.sequence_first, self.cp = shape, sequence_first, world.cp.size()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, seq = cos.shape[:2]
        tokens = (-1, batch) if self.sequence_first else (batch, -1)
        angles = _te_angles(self.shape, seq * self.cp, x.device)
        out = super().forward(x.view(*tokens, x.shape[-1]), rotary_pos_emb=angles)
        return out.view(x.shape)


@lru_cache(maxsize=4)
def _te_angles(shape: Model, seq_len: int, device: torch.device) -> Tensor:
    """[seq, 1, 1, head_dim], for the whole sample: TE picks a context rank's positions itself."""
    angles = rope_angles(shape, torch.arange(seq_len, device=device))
    return torch.cat([angles, angles], dim=-1)[:, None, None]
