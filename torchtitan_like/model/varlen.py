"""Attention over documents of varying length on a GPU, as one op that torch.compile leaves whole.

A "varlen" kernel takes a batch's tokens flattened, and the offsets at which its documents start.
It skips the pairs of tokens from different documents, and no mask is ever in memory. Queries are
[tokens, heads, head_dim], and keys and values may have fewer heads. A document's last query lines
up with its last key. A `window` includes the token itself, and 0 is none.

The op takes its kernel by name, since a custom op's arguments cannot be functions:

- `FLASH` is FlashAttention-2, which comes with torch.
- `fp8/te_attention.py` adds cuDNN's, which is faster. It comes through Transformer Engine, because
  torch 2.11's own binding gives wrong gradients with fewer key heads.
- `IN_TWO_PARTS` serves a context-parallel rank's piece of unmasked samples. A piece has more keys
  than queries, and cuDNN's plain kernel cannot line its causal mask up with the last key. So the
  queries attend to the earlier keys with no mask, and to their own keys causally. The two results
  are then averaged, weighted by their softmax denominators, as in ring attention
  (arXiv:2310.01889).
- `IN_ONE_PART` is cuDNN's plain kernel on whole unmasked samples, for `WithSinks`.

Each forward also returns the log of each query's softmax denominator: its log-sum-exp, or `lse`.
From that, the backward computes the attention weights again without having stored them.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLASH, IN_ONE_PART, IN_TWO_PARTS = "FlashAttention-2", "cuDNN, in one part", "cuDNN, in two parts"


class Documents(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    window: int

    @property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """The offsets and the greatest lengths, in the order that FlashAttention takes them."""
        return self.cu_seqlens_q, self.cu_seqlens_k, self.max_seqlen_q, self.max_seqlen_k


class Kernel(NamedTuple):
    forward: Callable  # (q, k, v, documents) -> the result, and each query's log-sum-exp
    backward: Callable  # (grad, q, k, v, result, log-sum-exp, documents) -> three gradients
    # (flat log-sum-exp, heads, a sample's queries) -> a view of it, [samples, queries, heads]
    lse_by_token: Callable


def _flash_window(window: int) -> dict[str, int]:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> tuple[Tensor, ...]:
    return torch.ops.aten._flash_attention_forward(
        q, k, v, *documents.bounds, 0.0, True, False, **_flash_window(documents.window)
    )[:2]


def _flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents
) -> tuple[Tensor, ...]:
    lse = lse.view(q.shape[1], -1)
    no_dropout = [q.new_empty(2, dtype=torch.uint64)] * 2  # its generator's state, never read
    return torch.ops.aten._flash_attention_backward(
        grad,
        q,
        k,
        v,
        out,
        lse,
        *documents.bounds,
        0.0,
        True,
        *no_dropout,
        **_flash_window(documents.window),
    )


def _flash_lse(lse: Tensor, heads: int, queries: int) -> Tensor:
    return lse.view(heads, -1, queries).permute(1, 2, 0)


def _heads_first(x: Tensor, length: int) -> Tensor:
    return x.unflatten(0, (-1, length)).transpose(1, 2)  # [documents, heads, length, head_dim]


def _two_parts(k: Tensor, v: Tensor, documents: Documents) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """Cut the keys into those that all queries see, and the queries' own, which are causal."""
    sizes = [documents.max_seqlen_k - documents.max_seqlen_q, documents.max_seqlen_q]
    keys, values = (_heads_first(x, documents.max_seqlen_k).split(sizes, dim=2) for x in (k, v))
    return zip(keys, values, (False, True), strict=True)


def _parts_forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> tuple[Tensor, Tensor]:
    (earlier, earlier_lse), (own, own_lse) = (
        torch.ops.aten._scaled_dot_product_cudnn_attention(
            _heads_first(q, documents.max_seqlen_q), keys, values, None, True, 0.0, causal
        )[:2]
        for keys, values, causal in _two_parts(k, v, documents)
    )
    # The earlier keys' share of the softmax is the sigmoid of the two log-sum-exps' difference.
    # In BF16 a share near 1 would round the piece's own keys away, the more so the longer the text.
    out = own.float().lerp_(earlier.float(), (earlier_lse - own_lse).sigmoid()).type_as(q)
    return out.transpose(1, 2).flatten(0, 1).contiguous(), torch.logaddexp(earlier_lse, own_lse)


def _parts_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents
) -> list[Tensor]:
    grad, q, out = (_heads_first(x, documents.max_seqlen_q) for x in (grad, q, out))
    # Given the joined result and log-sum-exp, each part's backward gives its term of the gradients.
    saved = _saved_by_cudnn(out, lse)
    earlier, own = (
        torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            grad, q, keys, values, *saved, q.shape[2], keys.shape[2], 0.0, causal
        )
        for keys, values, causal in _two_parts(k, v, documents)
    )
    dq, dk, dv = ([x.transpose(1, 2) for x in pair] for pair in zip(earlier, own, strict=True))
    return [
        x.flatten(0, 1).contiguous() for x in (dq[0] + dq[1], torch.cat(dk, 1), torch.cat(dv, 1))
    ]


def _whole_forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> tuple[Tensor, Tensor]:
    q, k, v = (_heads_first(x, documents.max_seqlen_q) for x in (q, k, v))
    out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[
        :2
    ]
    return out.transpose(1, 2).flatten(0, 1).contiguous(), lse


def _whole_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents
) -> list[Tensor]:
    length = documents.max_seqlen_q
    grad, q, k, v, out = (_heads_first(x, length) for x in (grad, q, k, v, out))
    grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        grad, q, k, v, *_saved_by_cudnn(out, lse), length, length, 0.0, True
    )
    return [x.transpose(1, 2).flatten(0, 1).contiguous() for x in grads]


def _saved_by_cudnn(out: Tensor, lse: Tensor) -> list[Tensor | None]:
    no_dropout, no_bias_or_offsets = [out.new_empty((), dtype=torch.int64)] * 2, [None] * 3
    return [out, lse.view(*out.shape[:3], 1), *no_dropout, *no_bias_or_offsets]


def _cudnn_lse(lse: Tensor, heads: int, queries: int) -> Tensor:
    return lse.view(-1, heads, queries).transpose(1, 2)


KERNELS = {
    FLASH: Kernel(_flash_forward, _flash_backward, _flash_lse),
    IN_ONE_PART: Kernel(_whole_forward, _whole_backward, _cudnn_lse),
    IN_TWO_PARTS: Kernel(_parts_forward, _parts_backward, _cudnn_lse),
}
# The ops' arguments after their tensors: the fields of `Documents`, and then the kernel's name.
_REST = "Tensor cu_q, Tensor cu_k, int max_q, int max_k, int window, str kernel"


@torch.library.custom_op(
    "torchtitan_like::varlen_attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_REST}) -> (Tensor, Tensor)",
)
def varlen_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Return attention's result, and the log-sum-exp that its backward needs."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    *fields, kernel = rest
    out, lse = KERNELS[kernel].forward(q, k, v, Documents(*fields))
    return out, lse.view(q.shape[0] * q.shape[1])  # flat, since each kernel has its own order


@torch.library.custom_op(
    "torchtitan_like::varlen_attention_backward",
    mutates_args=(),
    schema=f"(Tensor[] tensors, {_REST}) -> (Tensor, Tensor, Tensor)",
)
def _varlen_backward(tensors: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    tensors = [each.contiguous() for each in tensors]
    *fields, kernel = rest
    return tuple(KERNELS[kernel].backward(*tensors, Documents(*fields)))


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    (q, k, v, cu_q, cu_k, *ctx.rest), (out, lse) = inputs, output
    ctx.save_for_backward(q, k, v, out, lse, cu_q, cu_k)
    ctx.mark_non_differentiable(lse)


def _backward(ctx: Any, grad: Tensor, _lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, cu_q, cu_k = ctx.saved_tensors
    return *_varlen_backward([grad, *tensors], cu_q, cu_k, *ctx.rest), *[None] * 6


varlen_attention.register_autograd(_backward, setup_context=_save)
varlen_attention.register_fake(
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[0] * q.shape[1], dtype=torch.float32))
)
_varlen_backward.register_fake(lambda saved, *_: tuple(x.new_empty(x.shape) for x in saved[1:4]))


class WithSinks(torch.autograd.Function):
    """`varlen_attention` with a sink for each head, [heads], before its other arguments.

    A sink only adds to the softmax's denominator, so it shrinks the result. Given that result and
    the larger log-sum-exp, any kernel's backward finds the right gradients for q, k and v.
    """

    @staticmethod
    def forward(ctx: Any, sinks: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        cu_q, cu_k, queries, keys, window, kernel = rest
        out, lse = varlen_attention(q, k, v, *rest)
        by_token, heads = KERNELS[kernel].lse_by_token, q.shape[1]
        margin = (by_token(lse, heads, queries) - sinks.float()).flatten(0, 1)  # [tokens, heads]
        # Never an alias: see `_wait` in cluster/collectives.py.
        out = (out * margin.sigmoid()[..., None]).to(q.dtype, copy=True)
        joined = torch.empty_like(lse)
        by_token(joined, heads, queries).copy_(
            by_token(lse, heads, queries).logaddexp(sinks.float())
        )
        ctx.save_for_backward(margin, q, k, v, out, joined, cu_q, cu_k)
        ctx.rest, ctx.sinks_dtype = (queries, keys, window, kernel), sinks.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        margin, q, k, v, out, lse, cu_q, cu_k = ctx.saved_tensors
        dq, dk, dv = _varlen_backward([grad, q, k, v, out, lse], cu_q, cu_k, *ctx.rest)
        sinks_share = (-margin).sigmoid()
        sinks_grad = -(sinks_share * (grad.float() * out.float()).sum(dim=-1)).sum(dim=0)
        return sinks_grad.to(ctx.sinks_dtype), dq, dk, dv, *[None] * 6
