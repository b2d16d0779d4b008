"""Causal attention, and the choice among its kernels.

`causal_attention` serves training, context parallelism and sampling. In each, the queries are the
last of the keys' tokens: all of them, a piece of the sample, or one new token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchtitan_like.model.context import Context, Mask, Mixer
from torchtitan_like.model.varlen import (
    FLASH,
    IN_ONE_PART,
    IN_TWO_PARTS,
    WithSinks,
    varlen_attention,
)
from torchtitan_like.model.weights import ZEROS, declare

# Fastest first. On an H100, cuDNN's kernels take about 60% of the time of the flash backend's.
ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_CAUSAL_FROM_BOTTOM_RIGHT = 2  # the memory-efficient kernel's name for our mask


class Attend(Mixer):
    """Softmax attention, from queries, keys and values that are [batch, seq, heads, head_dim].

    There may be fewer heads of keys and values than of queries, and the values may be narrower.
    `scale` multiplies the scores, in place of 1 / sqrt(key_dim). With `sinks`, each head has a
    learned score that takes a share of every query's softmax, and whose value is zero.
    """

    handles_documents = True
    handles_sampling = True
    context_parallel = "gather_keys"

    def __init__(
        self,
        heads: int,
        key_dim: int,
        value_dim: int = 0,
        window: int = 0,
        scale: float | None = None,
        sinks: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.key_dim, self.value_dim = heads, key_dim, value_dim or key_dim
        self.window, self.scale = window, scale
        self.sinks: Tensor | None = None
        if sinks:
            self.sinks = declare(nn.Parameter(torch.empty(heads)), kind="bias", init=ZEROS)
        self.core: nn.Module = CausalAttention(window)  # context parallelism wraps this

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        k, v = context.with_past(self, k, v)
        if self.scale is not None:
            q = q * (self.scale * self.key_dim**0.5)  # every kernel divides by that root
        return self.core(q, k, v, context, self.sinks)

    def flops(self, length: int) -> int:
        # Counted as if attention looked both ways, which is the convention of published MFUs.
        beyond = max(length - self.window, 0) if self.window else 0  # tokens that miss the first
        pairs = length**2 - beyond * (beyond + 1)
        return 6 * self.heads * (self.key_dim + self.value_dim) * pairs


class CausalAttention(nn.Module):
    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window
        self.kernel = FLASH  # for a mask or a window. The trainer may choose a faster one.

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, context: Context, sinks: Tensor | None = None
    ) -> Tensor:
        mask = context.mask
        return causal_attention(q, k, v, mask, window=self.window, kernel=self.kernel, sinks=sinks)


def use_varlen_kernel(model: nn.Module, kernel: str) -> None:
    for module in model.modules():
        if isinstance(module, CausalAttention):
            module.kernel = kernel


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    window: int = 0,
    kernel: str = FLASH,
    sinks: Tensor | None = None,  # [heads]
) -> Tensor:
    """Attend causally. All are [batch, seq, heads, head_dim]; k and v may have fewer heads.

    With a `window`, a query sees that many tokens, itself included. `kernel` is varlen.py's.
    """
    if window and mask is None:
        k, v = (x[:, -(q.shape[1] + window - 1) :] for x in (k, v))  # no query sees the others
    window = window if window < k.shape[1] else 0
    is_masked, is_piece = mask is not None or window > 0, 1 < q.shape[1] < k.shape[1]
    is_plain = not is_masked and not is_piece and sinks is None
    has_kernel = has_varlen_kernel(q.device, q.dtype, q.shape[-1])
    if v.shape[-1] < q.shape[-1] and not (is_plain and has_kernel):
        # Only the GPU's plainly causal kernels take narrower values.
        padded = F.pad(v, (0, q.shape[-1] - v.shape[-1]))
        return causal_attention(q, k, padded, mask, window, kernel, sinks)[..., : v.shape[-1]]
    if sinks is not None and (q.shape[1] == 1 or not has_kernel):
        return _attend_with_sinks(q, k, v, _visible(q, k, mask, window), sinks)
    if not is_plain and has_kernel:
        if not is_masked and _fits_cudnn(q, k):
            kernel = IN_TWO_PARTS if is_piece else IN_ONE_PART
        if mask is None:  # each sample is one document
            samples = torch.arange(len(q) + 1, device=q.device, dtype=torch.int32)
            mask = Mask(samples * q.shape[1], samples * k.shape[1])
        flat = (x.flatten(0, 1) for x in (q, k, v))
        rest = (*mask, q.shape[1], k.shape[1], window, kernel)
        if sinks is not None:
            return WithSinks.apply(sinks, *flat, *rest).view(q.shape)
        out, _ = varlen_attention(*flat, *rest)
        return out.view(q.shape)
    if is_masked or (is_piece and not q.is_cuda):
        return _attend(q, k, v, attn_mask=_visible(q, k, mask, window))
    if q.shape[1] == k.shape[1]:
        return _attend(q, k, v, is_causal=True)
    if q.shape[1] == 1:  # cuDNN builds a kernel for each length, and each new token has another
        return _attend(q, k, v, kernels=ATTENTION_KERNELS[1:])
    # A piece in fp32. `is_causal` lines the first query up with the first key, and the
    # `causal_lower_right` bias cannot be made in a compiled block.
    k, v = _for_each_head(q, k), _for_each_head(q, v)
    return torch.ops.aten._efficient_attention_forward(
        q, k, v, None, None, None, None, None, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True
    )[0]


def has_varlen_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Tell whether a mask can stay implicit. Otherwise it takes memory for each pair of tokens."""
    return device.type == "cuda" and dtype.itemsize == 2 and head_dim % 8 == 0 and head_dim <= 256


def _fits_cudnn(q: Tensor, k: Tensor) -> bool:
    has_cudnn = q.shape[1] % 64 == k.shape[1] % 64 == 0 and q.shape[-1] <= 128
    return has_cudnn and not torch.are_deterministic_algorithms_enabled()


def _for_each_head(q: Tensor, grouped: Tensor) -> Tensor:
    """Repeat the heads of keys or values, so that each head of the queries has its own."""
    return grouped.repeat_interleave(q.shape[2] // grouped.shape[2], dim=2)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    kernels: list[SDPBackend] = ATTENTION_KERNELS,
    scale: float | None = None,
) -> Tensor:
    if q.is_cuda and q.dtype == torch.float32:
        # Up to torch 2.13, only the math kernel groups heads in fp32, and it holds all scores.
        k, v = _for_each_head(q, k), _for_each_head(q, v)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    with sdpa_kernel(kernels, set_priority=True):
        out = F.scaled_dot_product_attention(
            q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=True
        )
    return out.transpose(1, 2)


def _attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor) -> Tensor:
    """Attend to one more key, which every query sees, and whose value is zero.

    The heads get further features. In the first of those, each query has its head's sink, the new
    key has 1, and all other keys have 0.
    """
    size, more = q.shape[-1], 8  # kernels want a multiple of 8 features
    scores = (sinks * size**0.5).type_as(q)[:, None].expand(*q.shape[:3], 1)
    q = torch.cat([q, F.pad(scores, (0, more - 1))], dim=-1)
    k, v = (F.pad(x, (0, more, 0, 0, 0, 1)) for x in (k, v))  # and a token of zeros at the end
    k[:, -1, :, size] = 1
    visible = F.pad(visible, (0, 1), value=True)
    return _attend(q, k, v, visible, kernels=ATTENTION_KERNELS[1:], scale=size**-0.5)[..., :size]


def _visible(q: Tensor, k: Tensor, mask: Mask | None, window: int) -> Tensor:
    """Spell the mask out, as booleans that broadcast to [batch, heads, queries, keys]."""
    batch, queries, keys = *q.shape[:2], k.shape[1]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    if window:
        visible = visible.triu(keys - queries - window + 1)
    if mask is None:
        return visible

    def document_of(offsets: Tensor, length: int) -> Tensor:
        tokens = torch.arange(batch * length, device=q.device, dtype=offsets.dtype)
        return torch.searchsorted(offsets, tokens, right=True).view(batch, 1, length)

    of_query, of_key = document_of(mask.query_starts, queries), document_of(mask.key_starts, keys)
    return visible & (of_query[..., None] == of_key[:, None])
