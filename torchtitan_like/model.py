"""Llama: all of its maths, and nothing about how it is distributed.

Activations are `[batch, seq, dim]`, or folded to `[batch*seq, dim]`; comments write either as
`[*tokens, dim]`. Only attention needs to know where a sample starts, and RoPE's shape tells it.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchtitan_like.config.schema import Model

# Fastest first. On an H100, cuDNN's kernels take about 60% of the time of the flash backend's.
ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def rope_angles(shape: Model, positions: Tensor) -> Tensor:
    """[*positions] -> [*positions, head_dim/2], in fp32."""
    steps = torch.arange(0, shape.head_dim, 2, device=positions.device, dtype=torch.float32)
    frequencies = 1 / shape.rope_theta ** (steps / shape.head_dim)
    # Llama 3.1 keeps the fast frequencies, slows the slow ones, and blends those in between.
    turns = frequencies * shape.rope_original_seq_len / (2 * math.pi)
    low, high = shape.rope_low_freq_factor, shape.rope_high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    frequencies = frequencies * (kept + (1 - kept) / shape.rope_scaling_factor)
    return positions[..., None] * frequencies


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE. Value i pairs with i + head_dim/2, as in Hugging Face and Transformer Engine."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All [batch, seq, heads, head_dim]; k and v may have fewer heads."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    with sdpa_kernel(ATTENTION_KERNELS, set_priority=True):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.wq = nn.Linear(shape.dim, shape.n_heads * shape.head_dim, bias=False)
        self.wk = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=False)
        self.wv = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim, bias=False)
        self.wo = nn.Linear(shape.n_heads * shape.head_dim, shape.dim, bias=False)
        self.attend = causal_attention

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, seq = cos.shape[:2]
        # [*tokens, dim] -> [batch, seq, heads, head_dim], with as many heads as the weights hold
        q = self.wq(x).view(batch, seq, -1, self.head_dim)
        k = self.wk(x).view(batch, seq, -1, self.head_dim)
        v = self.wv(x).view(batch, seq, -1, self.head_dim)
        out = self.attend(rotate(q, cos, sin), rotate(k, cos, sin), v)
        return self.wo(out.reshape(*x.shape[:-1], -1))


class FeedForward(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.w1 = nn.Linear(shape.dim, shape.ffn_dim, bias=False)
        self.w3 = nn.Linear(shape.dim, shape.ffn_dim, bias=False)
        self.w2 = nn.Linear(shape.ffn_dim, shape.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        self.attention = Attention(shape)
        self.ffn_norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.feed_forward(self.ffn_norm(x))


class Output(nn.Linear):
    """The output layer lends its weight to `score`, so that a loss need not make whole logits."""

    def forward(self, x: Tensor, score: Callable[[Tensor, Tensor], Tensor] = F.linear) -> Tensor:
        return score(x, self.weight)


class Llama(nn.Module):
    """The whole model or, once some modules are dropped, a pipeline stage with the same names."""

    loss: Callable[..., Tensor]  # (hidden, weight, labels) -> summed loss; set by the trainer

    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.shape = shape
        self.first = self.last = True
        self.tok_embeddings = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict({str(i): Block(shape) for i in range(shape.n_layers)})
        self.norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        if not shape.tie_embeddings:
            self.output = Output(shape.dim, shape.vocab_size, bias=False)

    def forward(self, x: Tensor, positions: Tensor, labels: Tensor | None = None) -> Tensor:
        """Ids [*tokens] at positions [batch, seq] -> logits, or the summed loss given labels."""
        if self.first:
            x = self.tok_embeddings(x)  # [*tokens, dim]
        angles = rope_angles(self.shape, positions)[:, :, None]  # [batch, seq, 1, head_dim/2]
        cos, sin = angles.cos(), angles.sin()
        for block in self.layers.values():
            x = block(x, cos, sin)
        if not self.last:
            return x
        score: Callable = F.linear if labels is None else partial(self.loss, labels=labels)
        if self.shape.tie_embeddings:
            return score(self.norm(x), self.tok_embeddings.weight)
        return self.output(self.norm(x), score)


def initial_distribution(shape: Model, name: str) -> tuple[float, float]:
    """Mean and standard deviation of a parameter's initial values."""
    if name.endswith("norm.weight"):
        return 1.0, 0.0
    if name.endswith("bias"):
        return 0.0, 0.0
    if name.endswith(("wo.weight", "w2.weight")):
        # These add to the residual stream, whose variance should not grow with depth.
        return 0.0, 0.02 / math.sqrt(2 * shape.n_layers)
    return 0.0, 0.02
