"""cuDNN's attention over documents, through Transformer Engine's binding. Any block can use it."""

from typing import Any

import torch
from torch import Tensor
from transformer_engine.pytorch.cpp_extensions import fused_attn

from torchtitan_like.config.schema import Model
from torchtitan_like.model.attention import causal_attention
from torchtitan_like.model.context import document_mask
from torchtitan_like.model.description import describe
from torchtitan_like.model.varlen import FLASH, KERNELS, Documents, Kernel

CUDNN = "cuDNN"
_BACKEND = fused_attn.FusedAttnBackend["F16_arbitrary_seqlen"]


def _options(of: Documents) -> dict[str, Any]:
    same_length = of.max_seqlen_q == of.max_seqlen_k
    return {
        "cu_seqlens_q_padded": of.cu_seqlens_q,
        "cu_seqlens_kv_padded": of.cu_seqlens_k,
        "qkv_layout": "thd_thd_thd",
        "o_format": "thd",
        "attn_mask_type": "padding_causal" if same_length else "padding_causal_bottom_right",
        "window_size": (of.window - 1, 0),
    }


def _forward(q: Tensor, k: Tensor, v: Tensor, of: Documents) -> tuple[Tensor, Tensor]:
    out, (lse, *_) = fused_attn.fused_attn_fwd(
        True, *of[2:4], *of[:2], q, k, v, q.dtype, _BACKEND, **_options(of)
    )
    return out, lse


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, of: Documents
) -> list[Tensor]:
    saved = [lse.view(*q.shape[:2], 1), q.new_empty(2, dtype=torch.int64)]  # dropout's seed
    options = _options(of) | {"do_format": "thd", "dqkv_layout": "thd_thd_thd"}
    return fused_attn.fused_attn_bwd(
        *of[2:4], *of[:2], q, k, v, out, grad, q.dtype, saved, _BACKEND, **options
    )[:3]


def _lse_by_token(lse: Tensor, heads: int, queries: int) -> Tensor:
    return lse.view(-1, queries, heads)


KERNELS[CUDNN] = Kernel(_forward, _backward, _lse_by_token)


def check_cudnn(shape: Model, device: torch.device, context_parallel: bool) -> None:
    """Raise a RuntimeError unless cuDNN agrees with FlashAttention on this GPU and these heads."""
    generator = torch.Generator(device).manual_seed(0)
    positions = torch.cat([torch.arange(length) for length in (70, 1, 150, 35)]).to(device)
    queries = 128 if context_parallel else 256
    mask = document_mask(positions[None, -queries:], 4, 256)
    group = shape.n_heads // shape.n_kv_heads
    grad, *qkv = (
        torch.randn(1, *size, shape.head_dim, generator=generator, device=device).bfloat16()
        for size in [(queries, 2 * group)] * 2 + [(256, 2)] * 2
    )
    q, k, v = (x.requires_grad_() for x in qkv)
    # Only sinks depend on the order in which a kernel stores its log-sum-exps.
    has_sinks = any(name.endswith(".sinks") for name in describe(shape).weights)
    sinks = torch.linspace(0, 5, 2 * group, device=device) if has_sinks else None
    results = []
    for kernel in (CUDNN, FLASH):
        window = 40 if shape.sliding_window else 0
        out = causal_attention(q, k, v, mask, window, kernel, sinks)
        results.append([out, *torch.autograd.grad(out, qkv, grad)])
    for ours, theirs in zip(*results, strict=True):
        if not (ours - theirs).norm() < 0.02 * theirs.norm():
            raise RuntimeError(f"its results are not those of {FLASH}")
