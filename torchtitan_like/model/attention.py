"""Causal attention, its kernels, and the mask that keeps it inside documents.

`causal_attention` serves training, context parallelism and generation. In each, the queries are the
last of the keys' tokens: all of them, a piece of the sample, or one new token.

A mask is passed around as loose tensors, which recompute, compile and FSDP all handle. There are
none for plain causal attention. For documents there are two: where each document starts among the
flattened queries, and among the flattened keys. Kernels call these `cu_seqlens`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchtitan_like.model.varlen import FLASH, IN_TWO_PARTS, varlen_attention

# Fastest first. On an H100, cuDNN's kernels take about 60% of the time of the flash backend's.
ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_CAUSAL_FROM_BOTTOM_RIGHT = 2  # the memory-efficient kernel's name for our mask


def document_mask(positions: Tensor, documents: int, keys: int = 0) -> tuple[Tensor, ...]:
    """Derive the mask from positions [batch, queries] that restart at each document.

    `keys` is the number of keys in a sample, if that is more than its queries. The caller bounds
    the number of `documents`, because counting them here would make the host wait for the device.
    The offsets are padded to that bound with empty documents. Padding, at position -1, joins the
    document before it, which cannot see it.
    """
    batch, queries = positions.shape
    keys = keys or queries
    sample, column = (torch.arange(size, device=positions.device) for size in positions.shape)
    sample, is_start = sample[:, None], (positions == 0) | (column == 0)

    def offsets(starts: Tensor, length: int) -> Tensor:
        starts = torch.where(is_start, sample * length + starts, batch * length)
        count = documents
        if keys > queries:  # the keys before the first query's document: one with no queries
            starts, count = torch.cat([sample * length, starts], dim=1), documents + batch
        found = F.pad(starts.flatten().sort().values[:count], (0, 1), value=batch * length).int()
        torch._dynamo.mark_dynamic(found, 0)  # a compiled block takes any number of documents
        return found

    first_keys = (column + (keys - queries) - positions.clamp(min=0)).clamp(min=0)
    return offsets(column, queries), offsets(first_keys, keys)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, window: int = 0, kernel: str = FLASH
) -> Tensor:
    """Attend causally. All are [batch, seq, heads, head_dim]; k and v may have fewer heads.

    With a `window`, a query sees that many tokens, itself included. `kernel` is varlen.py's.
    """
    if window and not mask:
        k, v = (x[:, -(q.shape[1] + window - 1) :] for x in (k, v))  # no query sees the others
    window = window if window < k.shape[1] else 0
    # torch 2.11's compiler cannot trace `bool(mask or window)`.
    is_masked, is_piece = len(mask) > 0 or window > 0, 1 < q.shape[1] < k.shape[1]
    if (is_masked or is_piece) and has_varlen_kernel(q.device, q.dtype, q.shape[-1]):
        kernel = IN_TWO_PARTS if not is_masked and _fits_two_parts(q, k) else kernel
        samples = torch.arange(len(q) + 1, device=q.device, dtype=torch.int32)
        mask = mask or (samples * q.shape[1], samples * k.shape[1])
        flat = (x.flatten(0, 1) for x in (q, k, v))
        out, _ = varlen_attention(*flat, *mask, q.shape[1], k.shape[1], window, kernel)
        return out.view(q.shape)
    if is_masked or (is_piece and not q.is_cuda):
        return _attend(q, k, v, attn_mask=_visible(q, k, *mask, window=window))
    if q.shape[1] == k.shape[1]:
        return _attend(q, k, v, is_causal=True)
    if q.shape[1] == 1:  # cuDNN builds a kernel for each length, and each new token has another
        return _attend(q, k, v, kernels=ATTENTION_KERNELS[1:])
    # A piece in fp32. `is_causal` lines the first query up with the first key, and the
    # `causal_lower_right` bias cannot be made in a compiled block.
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    return torch.ops.aten._efficient_attention_forward(
        q, k, v, None, None, None, None, None, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True
    )[0]


def has_varlen_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Tell whether a mask can stay implicit. Otherwise it takes memory for each pair of tokens."""
    return device.type == "cuda" and dtype.itemsize == 2 and head_dim % 8 == 0 and head_dim <= 256


def _fits_two_parts(q: Tensor, k: Tensor) -> bool:
    has_cudnn = q.shape[1] % 64 == k.shape[1] % 64 == 0 and q.shape[-1] <= 128
    return has_cudnn and not torch.are_deterministic_algorithms_enabled()


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    kernels: list[SDPBackend] = ATTENTION_KERNELS,
) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    with sdpa_kernel(kernels, set_priority=True):
        out = F.scaled_dot_product_attention(
            q, k, v, attn_mask, is_causal=is_causal, enable_gqa=True
        )
    return out.transpose(1, 2)


def _visible(q: Tensor, k: Tensor, *mask: Tensor, window: int = 0) -> Tensor:
    """Spell the mask out, as booleans that broadcast to [batch, heads, queries, keys]."""
    batch, queries, keys = *q.shape[:2], k.shape[1]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if window:
        visible = visible.triu(keys - queries - window + 1)
    if not mask:
        return visible

    def document_of(offsets: Tensor, length: int) -> Tensor:
        tokens = torch.arange(batch * length, device=q.device, dtype=offsets.dtype)
        return torch.searchsorted(offsets, tokens, right=True).view(batch, 1, length)

    return visible & (
        document_of(mask[0], queries)[..., None] == document_of(mask[1], keys)[:, None]
    )
