"""Llama: all of its maths, and nothing about how it is distributed.

Activations are `[batch, seq, dim]`, or folded to `[batch*seq, dim]`; comments write either as
`[*tokens, dim]`. Only attention needs to know where a sample starts, and RoPE's shape tells it.
Every block gets the same attention context, derived from the positions once in a forward: RoPE's
`cos` and `sin`, and the tensors of the `mask`, which `attention.py` describes.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.config.weights import kind_and_init
from torchtitan_like.model.attention import causal_attention, document_mask


def rope_angles(shape: Model, positions: Tensor) -> Tensor:
    """Return RoPE's angles in fp32: [*positions] -> [*positions, head_dim/2]."""
    steps = torch.arange(0, shape.head_dim, 2, device=positions.device, dtype=torch.float32)
    frequencies = 1 / shape.rope_theta ** (steps / shape.head_dim)
    # Llama 3.1 keeps the fast frequencies, slows the slow ones, and blends those in between.
    turns = frequencies * shape.rope_original_seq_len / (2 * math.pi)
    low, high = shape.rope_low_freq_factor, shape.rope_high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    frequencies = frequencies * (kept + (1 - kept) / shape.rope_scaling_factor)
    return positions[..., None] * frequencies


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE. Value i pairs with i + head_dim/2, as in Hugging Face and Transformer Engine."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)


class Attention(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.wq = nn.Linear(shape.dim, shape.q_dim, bias=False)
        self.wk = nn.Linear(shape.dim, shape.kv_dim, bias=False)
        self.wv = nn.Linear(shape.dim, shape.kv_dim, bias=False)
        self.wo = nn.Linear(shape.q_dim, shape.dim, bias=False)
        self.attend = causal_attention

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *mask: Tensor) -> Tensor:
        batch, seq = cos.shape[:2]
        # [*tokens, dim] -> [batch, seq, heads, head_dim], with as many heads as the weights hold
        q = self.wq(x).view(batch, seq, -1, self.head_dim)
        k = self.wk(x).view(batch, seq, -1, self.head_dim)
        v = self.wv(x).view(batch, seq, -1, self.head_dim)
        out = self.attend(rotate(q, cos, sin), rotate(k, cos, sin), v, *mask)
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

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *mask: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin, *mask)
        return x + self.feed_forward(self.ffn_norm(x))


class Output(nn.Linear):
    """The output layer lends its weight to `score`, so that a loss need not make whole logits."""

    def forward(self, x: Tensor, score: Callable[..., Tensor] = F.linear) -> Tensor:
        return score(x, self.weight) if self.bias is None else score(x, self.weight, bias=self.bias)


class Llama(nn.Module):
    """The whole model or, once some modules are dropped, a pipeline stage with the same names."""

    loss: Callable[..., Tensor]  # (hidden, weight, labels) -> summed loss; set by the trainer

    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.shape = shape
        self.first = self.last = True
        # At most this many documents are in one forward. At 0, attention crosses documents.
        self.max_documents = 0
        self.make_mask: Callable[[Tensor, int], tuple[Tensor, ...]] = document_mask
        self.tok_embeddings = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict({str(i): Block(shape) for i in range(shape.n_layers)})
        self.norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        if not shape.tie_embeddings:
            self.output = Output(shape.dim, shape.vocab_size, bias=False)

    def forward(self, x: Tensor, positions: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map ids [*tokens] at positions [batch, seq] to logits, or given labels to their loss."""
        if self.first:
            x = self.tok_embeddings(x)  # [*tokens, dim]
        angles = rope_angles(self.shape, positions)[:, :, None]  # [batch, seq, 1, head_dim/2]
        cos, sin = angles.cos(), angles.sin()
        mask = self.make_mask(positions, self.max_documents) if self.max_documents else ()
        for block in self.layers.values():
            x = block(x, cos, sin, *mask)
        if not self.last:
            return x
        score: Callable = F.linear if labels is None else partial(self.loss, labels=labels)
        if self.shape.tie_embeddings:
            return score(self.norm(x), self.tok_embeddings.weight)
        return self.output(self.norm(x), score)


def initial_distribution(shape: Model, name: str) -> tuple[float, float]:
    """Return the mean and standard deviation of a parameter's initial values."""
    return {
        "ones": (1.0, 0.0),
        "zeros": (0.0, 0.0),
        "normal": (0.0, 0.02),
        "residual": (0.0, 0.02 / math.sqrt(2 * shape.n_layers)),
    }[kind_and_init(name)[1]]
