"""The output layer's three matmuls in FP8, for the chunked loss, with torch's own kernels.

The logits' gradient is rounded as it is made, and kept at one byte a value. So the weight's
gradient is one matmul over all tokens, and not a sum in fp32 that each chunk would read and write.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan_like.model.loss import Matmuls

# Always e5m2: most of a softmax is too small for e4m3, and zeros would bias the gradient.
_GRAD = torch.float8_e5m2
# The gradient of a summed cross-entropy is within 1, so its scale is known before it is. This one
# holds sizes from 4e-9 to 14.
_GRAD_SCALE = 2.0**12


class _Cast(NamedTuple):
    """Holds both layouts, since an FP8 matmul needs its inputs contiguous along the summed dim."""

    rows: Tensor
    columns: Tensor  # the transpose, contiguous
    unscale: Tensor


def _cast(x: Tensor) -> _Cast:
    largest = torch.finfo(torch.float8_e4m3fn).max
    unscale = x.abs().max().float().clamp(min=1e-12) / largest
    rows = (x.float() * (1 / unscale)).clamp(-largest, largest).to(torch.float8_e4m3fn)
    return _Cast(rows, rows.T.contiguous(), unscale)


class _GradientInFp8(torch.autograd.Function):
    """Passes the logits on, and gives their gradient to `slot`, which has its shape and dtype."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, slot: Tensor) -> Tensor:
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        scaled = grad.float() * _GRAD_SCALE
        # Another objective's may be too large. That has to fail the step, and not be clipped.
        fits = scaled.abs() <= torch.finfo(_GRAD).max
        return None, torch.where(fits, scaled, torch.nan).to(_GRAD)


def _score_for_slot(score: Callable, logits: Tensor, labels: Tensor, slot: Tensor) -> Tensor:
    return score(_GradientInFp8.apply(logits, slot), labels)


def _transpose(source: Tensor, target: Tensor) -> None:
    target.copy_(source.T)


def _weight_grad(
    dtype: torch.dtype, scale: Tensor, grad: Tensor, x: Tensor, x_unscale: Tensor
) -> Tensor:
    return torch._scaled_mm(grad, x.T, scale.float() / _GRAD_SCALE, x_unscale, out_dtype=dtype)


class Fp8Matmuls(Matmuls):
    def start(self, hidden: Tensor) -> None:
        self.w, self.x = (self.compile(_cast)(each.data) for each in (self.weight, hidden))
        if self.trains:
            self.grad_columns = hidden.new_empty((len(self.weight), len(hidden)), dtype=_GRAD)
        self.grad_unscale = torch.full_like(self.w.unscale, 1 / _GRAD_SCALE)
        self.chunk = slice(0, 0)

    def logits(self, hidden: Tensor) -> Tensor:
        self.chunk = slice(self.chunk.stop, self.chunk.stop + len(hidden))
        x, w = self.x, self.w
        return torch._scaled_mm(
            x.rows[self.chunk],
            w.rows.T,
            x.unscale,
            w.unscale,
            out_dtype=hidden.dtype,
            use_fast_accum=True,  # as TE and torchao do in a forward
        )

    def loss_and_grad(self, score: Callable, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        slot = logits.new_empty((), dtype=_GRAD).expand_as(logits).detach().requires_grad_()
        loss = self.compile(_score_for_slot)(score, logits, labels, slot)
        return loss.detach(), *torch.autograd.grad(loss, slot)

    def add_weight_grad(self, logits_grad: Tensor, hidden: Tensor) -> None:
        # `data` hides that it is a view, so that all chunks share one kernel.
        both = (logits_grad, self.grad_columns[:, self.chunk])
        self.compile(_transpose)(*(each.view(torch.uint8).data for each in both))

    def hidden_grad(self, logits_grad: Tensor) -> Tensor:
        w, dtype = self.w, self.weight.dtype
        return torch._scaled_mm(
            logits_grad, w.columns.T, self.grad_unscale, w.unscale, out_dtype=dtype
        )

    def finish(self) -> tuple[Callable[..., Tensor], list[Any]]:
        tensors = [self.grad_columns, self.x.columns, self.x.unscale]
        return partial(_weight_grad, self.weight.dtype), tensors
