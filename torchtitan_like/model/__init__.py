"""Llama, with the few options that make it Qwen, Mistral or sparse, and no distributed code.

Activations are `[batch, seq, dim]`, or folded to `[batch*seq, dim]`; comments write either as
`[*tokens, dim]`. Only attention needs to know where a sample starts, and RoPE's shape tells it.
Every block gets the same attention context, derived from the positions once in a forward: RoPE's
`cos` and `sin`, and the tensors of the `mask`, which `attention.py` describes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.config.weights import kind_and_init
from torchtitan_like.model.attention import causal_attention, document_mask
from torchtitan_like.model.moe import MoE, Routing
from torchtitan_like.model.rope import rope_angles, rope_gain, rotate


class Attention(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.wq = nn.Linear(shape.dim, shape.q_dim, bias=shape.qkv_bias)
        self.wk = nn.Linear(shape.dim, shape.kv_dim, bias=shape.qkv_bias)
        self.wv = nn.Linear(shape.dim, shape.kv_dim, bias=shape.qkv_bias)
        self.wo = nn.Linear(shape.q_dim, shape.dim, bias=shape.wo_bias)
        norm = nn.RMSNorm if shape.qk_norm else nn.Identity
        self.q_norm = norm(shape.head_dim, eps=shape.norm_eps)
        self.k_norm = norm(shape.head_dim, eps=shape.norm_eps)
        self.attend: Callable[..., Tensor] = causal_attention

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *mask: Tensor) -> Tensor:
        batch, seq = cos.shape[:2]
        # [*tokens, dim] -> [batch, seq, heads, head_dim], with as many heads as the weights hold
        q = self.q_norm(self.wq(x).view(batch, seq, -1, self.head_dim))
        k = self.k_norm(self.wk(x).view(batch, seq, -1, self.head_dim))
        v = self.wv(x).view(batch, seq, -1, self.head_dim)
        out = self.attend(rotate(q, cos, sin), rotate(k, cos, sin), v, *mask)
        return self.wo(out.reshape(*x.shape[:-1], -1))


class FeedForward(nn.Module):
    def __init__(self, shape: Model, width: int | None = None) -> None:
        super().__init__()
        width = width or shape.ffn_dim
        self.w1 = nn.Linear(shape.dim, width, bias=shape.ffn_bias)
        self.w3 = nn.Linear(shape.dim, width, bias=shape.ffn_bias)
        self.w2 = nn.Linear(width, shape.dim, bias=shape.ffn_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, shape: Model, sparse: bool = False) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        self.attention = Attention(shape)
        self.ffn_norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        self.moe = MoE(shape) if sparse else None
        if sparse:
            self.shared_experts = FeedForward(shape, shape.shared_dim) if shape.shared_dim else None
        else:
            self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, *mask: Tensor) -> Any:
        """Return the new stream, and with experts also the tensors of their `Routing`."""
        x = x + self.attention(self.attention_norm(x), cos, sin, *mask)
        if self.moe is None:
            return x + self.feed_forward(self.ffn_norm(x))
        routed, routing = self.moe(normed := self.ffn_norm(x))
        if self.shared_experts is not None:
            routed = routed + self.shared_experts(normed)
        return x + routed, *routing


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
        # (stream, routing by layer, positions) -> stream. The trainer balances the experts here.
        self.balance: Callable[..., Tensor] | None = None
        self.tok_embeddings = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict()
        for layer in range(shape.n_layers):
            block = self.layers[str(layer)] = Block(shape, shape.is_sparse(layer))
            if window := shape.window(layer):
                block.attention.attend = partial(block.attention.attend, window=window)
        self.norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        if not shape.tie_embeddings:
            self.output = Output(shape.dim, shape.vocab_size, bias=False)

    def forward(self, x: Tensor, positions: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map ids [*tokens] at positions [batch, seq] to logits, or given labels to their loss."""
        if self.first:
            x = self.tok_embeddings(x)  # [*tokens, dim]
        angles = rope_angles(self.shape, positions)[:, :, None]  # [batch, seq, 1, head_dim/2]
        cos, sin = (table * rope_gain(self.shape) for table in (angles.cos(), angles.sin()))
        mask = self.make_mask(positions, self.max_documents) if self.max_documents else ()
        routings = {}
        for layer, block in self.layers.items():
            x = block(x, cos, sin, *mask)
            if isinstance(x, tuple):
                x, routings[int(layer)] = x[0], Routing(*x[1:])
        if routings and self.balance and torch.is_grad_enabled():
            x = self.balance(x, routings, positions)
        if not self.last:
            return x
        score: Callable = F.linear if labels is None else partial(self.loss, labels=labels)
        if self.shape.tie_embeddings:
            return score(self.norm(x), self.tok_embeddings.weight)
        return self.output(self.norm(x), score)


def initial_distribution(shape: Model, name: str) -> tuple[float, float]:
    """Return the mean and standard deviation of a parameter's initial values."""
    kind, init = kind_and_init(name)
    if init in ("ones", "zeros"):
        return float(init == "ones"), 0.0
    if shape.init == "gpt2":
        return 0.0, 0.02 / math.sqrt(2 * shape.n_layers if init == "residual" else 1)
    if kind in ("embedding", "output"):  # a tied embedding is scaled as the output layer is
        return 0.0, shape.dim**-0.5 if kind == "output" or shape.tie_embeddings else 1.0
    if shape.init == "identity":
        return 0.0, 0.0 if init == "residual" else shape.dim**-0.5
    shrinks = init == "residual" or kind == "router" or name.endswith("w3.weight")
    depth = int(name.split(".")[1]) + 1 if name.startswith("layers.") else shape.n_layers
    return 0.0, 0.02 / math.sqrt(2 * depth if shrinks else 1)
