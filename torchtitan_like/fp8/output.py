"""The output layer's three matmuls in FP8, for the chunked loss, with torch's own kernels."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan_like.loss import Matmuls


class _Cast(NamedTuple):
    """FP8 matmuls want both inputs contiguous along the summed dim, so keep both layouts."""

    rows: Tensor
    columns: Tensor  # the transpose, contiguous
    unscale: Tensor


def _cast(x: Tensor, dtype: torch.dtype) -> _Cast:
    largest = torch.finfo(dtype).max
    unscale = x.abs().max().float().clamp(min=1e-12) / largest
    rows = (x.float() * (1 / unscale)).clamp(-largest, largest).to(dtype)
    return _Cast(rows, rows.T.contiguous(), unscale)


def _product(a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor], dtype: torch.dtype) -> Tensor:
    """a @ b.T"""
    return torch._scaled_mm(a, b.T, *scales, out_dtype=dtype)


class Fp8Matmuls(Matmuls):
    def __init__(self, weight: Tensor, compile: Callable[[Callable], Callable]) -> None:
        self.cast = compile(_cast)
        self.dtype = weight.dtype
        self.w = self.cast(weight, torch.float8_e4m3fn)
        self.weight_grad: Tensor | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        self.x = x = self.cast(hidden, torch.float8_e4m3fn)
        return _product(x.rows, self.w.rows, (x.unscale, self.w.unscale), self.dtype)

    def backward(self, logits_grad: Tensor, hidden: Tensor) -> Tensor:
        # Always e5m2: most of a softmax is too small for e4m3, and zeros would bias the gradient.
        grad, x, w = self.cast(logits_grad, torch.float8_e5m2), self.x, self.w
        weight_grad = partial(_product, grad.columns, x.columns, (grad.unscale, x.unscale))
        if self.weight_grad is None:
            self.weight_grad = weight_grad(torch.float32)
        else:
            self.weight_grad += weight_grad(self.dtype)
        return _product(grad.rows, w.columns, (grad.unscale, w.unscale), self.dtype)
