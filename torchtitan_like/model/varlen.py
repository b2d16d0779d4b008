"""Attention over documents of varying length on a GPU, as one op that torch.compile leaves whole.

The op takes its kernel by name. FlashAttention-2 comes with torch, and `fp8/te_attention.py` adds
cuDNN's. torch's own binding of that one gives wrong gradients with fewer key heads (2.11).
`IN_TWO_PARTS` is cuDNN's plain kernel, for documents that all have more keys than queries and
the same lengths: a context-parallel rank's pieces.

Queries are [tokens, heads, head_dim], and keys and values may have fewer heads. A document's last
query lines up with its last key. A `window` includes the token itself, and 0 is none.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLASH, IN_TWO_PARTS = "FlashAttention-2", "cuDNN, in two parts"


class Documents(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    window: int


class Kernel(NamedTuple):
    forward: Callable  # (q, k, v, documents) -> the result, and each query's log-sum-exp
    backward: Callable  # (grad, q, k, v, result, log-sum-exp, documents) -> three gradients


def _flash_window(window: int) -> dict[str, int]:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, of: Documents) -> tuple[Tensor, ...]:
    return torch.ops.aten._flash_attention_forward(
        q, k, v, *of[:4], 0.0, True, False, **_flash_window(of.window)
    )[:2]


def _flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, of: Documents
) -> tuple[Tensor, ...]:
    lse, no_dropout = lse.view(q.shape[1], -1), [q.new_empty(2, dtype=torch.uint64)] * 2
    return torch.ops.aten._flash_attention_backward(
        grad, q, k, v, out, lse, *of[:4], 0.0, True, *no_dropout, **_flash_window(of.window)
    )


def _heads_first(x: Tensor, length: int) -> Tensor:
    return x.unflatten(0, (-1, length)).transpose(1, 2)  # [documents, heads, length, head_dim]


def _two_parts(k: Tensor, v: Tensor, of: Documents) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """Cut the keys into those that all queries see, and the queries' own, which are causal."""
    sizes = [of.max_seqlen_k - of.max_seqlen_q, of.max_seqlen_q]
    keys, values = (_heads_first(x, of.max_seqlen_k).split(sizes, dim=2) for x in (k, v))
    return zip(keys, values, (False, True), strict=True)


def _parts_forward(q: Tensor, k: Tensor, v: Tensor, of: Documents) -> tuple[Tensor, Tensor]:
    (earlier, earlier_lse), (own, own_lse) = (
        torch.ops.aten._scaled_dot_product_cudnn_attention(
            _heads_first(q, of.max_seqlen_q), keys, values, None, True, 0.0, causal
        )[:2]
        for keys, values, causal in _two_parts(k, v, of)
    )
    # In BF16 a share near 1 would round the piece's own keys away, the more so the longer the text.
    out = own.float().lerp_(earlier.float(), (earlier_lse - own_lse).sigmoid()).type_as(q)
    return out.transpose(1, 2).flatten(0, 1).contiguous(), torch.logaddexp(earlier_lse, own_lse)


def _parts_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, of: Documents
) -> list[Tensor]:
    grad, q, out = (_heads_first(x, of.max_seqlen_q) for x in (grad, q, out))
    saved = [out, lse.view(*q.shape[:3], 1), *[q.new_empty((), dtype=torch.int64)] * 2, *[None] * 3]
    earlier, own = (
        torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            grad, q, keys, values, *saved, q.shape[2], keys.shape[2], 0.0, causal
        )
        for keys, values, causal in _two_parts(k, v, of)
    )
    dq, dk, dv = ([x.transpose(1, 2) for x in pair] for pair in zip(earlier, own, strict=True))
    return [
        x.flatten(0, 1).contiguous() for x in (dq[0] + dq[1], torch.cat(dk, 1), torch.cat(dv, 1))
    ]


KERNELS = {
    FLASH: Kernel(_flash_forward, _flash_backward),
    IN_TWO_PARTS: Kernel(_parts_forward, _parts_backward),
}
_REST = "Tensor cu_q, Tensor cu_k, int max_q, int max_k, int window, str kernel"


@torch.library.custom_op(
    "torchtitan_like::varlen_attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_REST}) -> (Tensor, Tensor)",
)
def varlen_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Return attention's result, and the log-sum-exp that its backward needs."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out, lse = KERNELS[rest[-1]].forward(q, k, v, Documents(*rest[:-1]))
    return out, lse.view(q.shape[0] * q.shape[1])  # flat, since each kernel has its own order


@torch.library.custom_op(
    "torchtitan_like::varlen_attention_backward",
    mutates_args=(),
    schema=f"(Tensor[] tensors, {_REST}) -> (Tensor, Tensor, Tensor)",
)
def _varlen_backward(tensors: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    tensors = [each.contiguous() for each in tensors]
    return tuple(KERNELS[rest[-1]].backward(*tensors, Documents(*rest[:-1])))


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.rest = inputs[5:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, cu_q, cu_k = ctx.saved_tensors
    return *_varlen_backward([grad, *tensors], cu_q, cu_k, *ctx.rest), *[None] * 6


varlen_attention.register_autograd(_backward, setup_context=_save)
varlen_attention.register_fake(
    lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[0] * q.shape[1], dtype=torch.float32))
)
_varlen_backward.register_fake(lambda saved, *_: tuple(x.new_empty(x.shape) for x in saved[1:4]))
