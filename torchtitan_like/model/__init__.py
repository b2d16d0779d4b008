"""Llama, with the few options that make it Qwen, Mistral or sparse, and its tensor-parallel plan.

Activations are `[batch, seq, dim]`, or folded to `[batch*seq, dim]`; comments write either as
`[*tokens, dim]`. Everything here works on each token by itself, except for the `Mixer` modules.
That is what lets a layout give a rank only some of the tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.families import family_named
from torchtitan_like.config.schema import Model
from torchtitan_like.model.attention import Attend
from torchtitan_like.model.context import Cache, Context, ContextBuilder
from torchtitan_like.model.loss import Loss
from torchtitan_like.model.moe import MoE, Routing
from torchtitan_like.model.rope import rotate
from torchtitan_like.model.styles import (
    Colwise,
    Entry,
    Expertwise,
    Plan,
    Region,
    Replicated,
    Rowwise,
    Vocab,
)
from torchtitan_like.model.weights import declare


class Attention(nn.Module):
    def __init__(self, shape: Model, window: int = 0) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.layer_type = "sliding" if window else "full"
        self.wq = nn.Linear(shape.dim, shape.q_dim, bias=shape.qkv_bias)
        self.wk = nn.Linear(shape.dim, shape.kv_dim, bias=shape.qkv_bias)
        self.wv = nn.Linear(shape.dim, shape.kv_dim, bias=shape.qkv_bias)
        self.wo = declare(nn.Linear(shape.q_dim, shape.dim, bias=shape.wo_bias), init="residual")
        norm = nn.RMSNorm if shape.qk_norm else nn.Identity
        self.q_norm = norm(shape.head_dim, eps=shape.norm_eps)
        self.k_norm = norm(shape.head_dim, eps=shape.norm_eps)
        self.attend = Attend(shape.n_heads, shape.head_dim, window=window)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        batch, seq = context.positions.shape
        cos, sin = context.rope[self.layer_type]
        # [*tokens, dim] -> [batch, seq, heads, head_dim], with as many heads as the weights hold
        q = self.q_norm(self.wq(x).view(batch, seq, -1, self.head_dim))
        k = self.k_norm(self.wk(x).view(batch, seq, -1, self.head_dim))
        v = self.wv(x).view(batch, seq, -1, self.head_dim)
        out = self.attend(rotate(q, cos, sin), rotate(k, cos, sin), v, context)
        return self.wo(out.reshape(*x.shape[:-1], -1))


class FeedForward(nn.Module):
    def __init__(self, shape: Model, width: int | None = None) -> None:
        super().__init__()
        width = width or shape.ffn_dim
        self.w1 = nn.Linear(shape.dim, width, bias=shape.ffn_bias)
        self.w3 = declare(nn.Linear(shape.dim, width, bias=shape.ffn_bias), init="depth_scaled")
        self.w2 = declare(nn.Linear(width, shape.dim, bias=shape.ffn_bias), init="residual")

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class BlockOutput(NamedTuple):
    stream: Tensor  # [*tokens, dim]
    routing: Routing | None = None  # of a block with experts


class Block(nn.Module):
    # How tensor parallelism splits the block. A path that this block lacks is passed over.
    PLAN: ClassVar[Plan] = {
        "attention_norm": Replicated(),
        "attention": Region(),
        "attention.wq": Colwise(),
        "attention.wk": Colwise(),
        "attention.wv": Colwise(),
        "attention.q_norm": Replicated(),
        "attention.k_norm": Replicated(),
        "attention.wo": Rowwise(),
        "ffn_norm": Replicated(),
        "feed_forward": Region(),
        "feed_forward.w1": Colwise(),
        "feed_forward.w3": Colwise(),
        "feed_forward.w2": Rowwise(),
        "moe.router": Replicated(),
        "moe.experts.w1": Expertwise(),
        "moe.experts.w3": Expertwise(),
        "moe.experts.w2": Expertwise(),
        "shared_experts": Region(),
        "shared_experts.w1": Colwise(),
        "shared_experts.w3": Colwise(),
        "shared_experts.w2": Rowwise(),
    }

    def __init__(self, shape: Model, layer: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        self.attention = Attention(shape, shape.window(layer))
        self.ffn_norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        self.moe = MoE(shape) if shape.is_sparse(layer) else None
        if self.moe is None:
            self.feed_forward = FeedForward(shape)
        else:
            self.shared_experts = FeedForward(shape, shape.shared_dim) if shape.shared_dim else None

    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        x = x + self.attention(self.attention_norm(x), context)
        normed = self.ffn_norm(x)
        if self.moe is None:
            return BlockOutput(x + self.feed_forward(normed))
        routed, routing = self.moe(normed)
        if self.shared_experts is not None:
            routed = routed + self.shared_experts(normed)
        return BlockOutput(x + routed, routing)


class Output(nn.Linear):
    """The output layer lends its weight to `score`, so that a loss need not make whole logits."""

    def forward(self, x: Tensor, score: Callable[..., Tensor] = F.linear) -> Tensor:
        return score(x, self.weight, bias=self.bias)


# (stream, routing by layer, positions) -> stream. The trainer's is in parallel/balance.py.
BalanceExperts = Callable[[Tensor, dict[int, Routing], Tensor], Tensor]


class Llama(nn.Module):
    """The whole model or, once some modules are dropped, a pipeline stage with the same names.

    The first stage keeps the weights that are made before `layers`, and the last those after it.
    A model of one of the `families/` has that family's blocks.
    """

    PLAN: ClassVar[Plan] = {
        "tok_embeddings": Vocab(),
        "norm": Replicated(),
        "output": Vocab(),
        "loss": Entry(),
    }

    def __init__(
        self, shape: Model, loss: Loss | None = None, balance: BalanceExperts | None = None
    ) -> None:
        super().__init__()
        self.shape, self.balance = shape, balance
        family = family_named(shape.architecture)
        block = family.block if family else Block
        self.first = self.last = True
        self.lookahead = 0  # the number of `later_labels` that `forward` gets for each token
        self.make_context: nn.Module = ContextBuilder(shape)
        self.tok_embeddings = nn.Embedding(shape.vocab_size, shape.dim)
        self.layers = nn.ModuleDict({str(n): block(shape, n) for n in range(shape.n_layers)})
        self.norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        if not shape.tie_embeddings:
            self.output = declare(Output(shape.dim, shape.vocab_size, bias=False), kind="output")
        self.loss = loss or Loss(shape)
        if family and family.adapt:
            family.adapt(self)

    def forward(
        self,
        x: Tensor,  # [*tokens] ids, or on a later pipeline stage the stream
        positions: Tensor,  # [batch, seq]
        labels: Tensor | None = None,  # [*tokens]
        later_labels: Tensor | None = None,  # [*tokens, lookahead]: those after each label
        max_documents: int = 0,  # in this call. At 0, attention crosses documents.
        cache: Cache | None = None,
    ) -> Tensor:
        """Return the logits, or given labels their summed loss."""
        if self.first:
            x = self.tok_embeddings(x)  # [*tokens, dim]
        context = self.make_context(positions, max_documents, cache)
        routings = {}
        for layer, block in self.layers.items():
            x, routing = block(x, context)
            if routing is not None:
                routings[int(layer)] = routing
        if routings and self.balance and torch.is_grad_enabled():
            x = self.balance(x, routings, positions)
        if not self.last:
            return x
        return self.predict(self.norm(x), labels)

    def predict(self, hidden: Tensor, labels: Tensor | None) -> Tensor:
        """Apply the output layer. Return the logits, or given labels their summed loss."""
        score = partial(self.loss, labels=labels)
        if self.shape.tie_embeddings:
            return score(hidden, self.tok_embeddings.weight)
        return self.output(hidden, score)
