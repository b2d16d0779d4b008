"""Frozen matrices that are held in FP8, and multiplied in FP8 or in the compute precision.

A matrix is rounded once, as it is loaded. Each row has a scale, in the frozen parameter
`weight_scale`, so no scale depends on the layout. Scales are powers of two, so a rounded matrix is
exact in BF16. FSDP relies on that when it gathers one in the compute precision.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.model.matmuls import grouped_mm
from torchtitan_like.model.moe import Stacked
from torchtitan_like.model.styles import wrap_forward
from torchtitan_like.model.weights import ONES, declare

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max
_ROUNDED_AT_ONCE = 2**24  # values that exist in fp32 while a matrix is filled

Read = Callable[[tuple[range, ...], Tensor], None]


def round_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return whole rows in FP8, and their scales [rows, 1]. The product is the rounded matrix."""
    amax = matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30)
    scale = (amax / _LARGEST).log2().ceil().exp2().bfloat16().float()
    return (matrix / scale).clamp(-_LARGEST, _LARGEST).to(FP8), scale


def fill_rounded(
    values: Tensor, scales: Tensor, shape: tuple[int, ...], region: tuple[range, ...], read: Read
) -> None:
    """Fill the `region` of an FP8 matrix, and its rows' scales, by calling `read(region, out)`."""
    (rows, columns), width = region, shape[1]
    count = max(1, _ROUNDED_AT_ONCE // width)
    for top in range(0, len(rows), count):
        block = slice(top, top + count)
        # A scale needs its whole row, also where this rank holds only some columns.
        whole = torch.empty(len(rows[block]), width, device=values.device)
        read((rows[block], range(width)), whole)
        rounded, scales[block] = round_rows(whole)
        values[block] = rounded[:, columns.start : columns.stop]


def hold_in_fp8(module: nn.Linear | Stacked, multiply_in_fp8: bool) -> None:
    values, scale = round_rows(module.weight.detach())
    weight = nn.Parameter(values, requires_grad=False)
    vars(weight).update(vars(module.weight))  # what the model has declared of it
    module.weight = weight
    module.weight_scale = declare(nn.Parameter(scale, requires_grad=False), kind="scale", init=ONES)
    if isinstance(module, Stacked):
        wrap_forward(module, _experts)
    else:
        wrap_forward(module, _linear, multiplies_in_fp8=multiply_in_fp8)


def _linear(module: Any, _forward: Callable, x: Tensor) -> Tensor:
    tokens, bias = x.flatten(0, -2), module.bias
    if module.multiplies_in_fp8 and torch.is_grad_enabled():  # validation stays in BF16
        out = _Fp8Linear.apply(tokens, module.weight, module.weight_scale)
    else:
        out = widened_mm(tokens, module.weight, module.weight_scale, None, True)
    out = out.unflatten(0, x.shape[:-1])
    return out if bias is None else out + bias


def _experts(module: Any, _forward: Callable, rows: Tensor, ends: Tensor) -> Tensor:
    return widened_mm(rows, module.weight, module.weight_scale, ends, True)


@torch.library.custom_op("torchtitan_like::widened_mm", mutates_args=())
def widened_mm(
    x: Tensor, weight: Tensor, scale: Tensor, ends: Tensor | None, transposed: bool
) -> Tensor:
    """Multiply `x` by an FP8 matrix, or with `ends` by a stack of them, in the precision of `x`.

    As an op of its own it keeps no widened matrix for the backward. It also hides FP8 from Triton,
    which cannot convert it on GPUs before Ada.
    """
    matrix = weight.to(x.dtype, copy=True).mul_(scale)
    if ends is None:
        return x @ (matrix.T if transposed else matrix)
    matrices = matrix.unflatten(0, (len(ends), -1))
    return grouped_mm(x, matrices.mT if transposed else matrices, ends)


@widened_mm.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor, ends: Tensor | None, transposed: bool) -> Tensor:
    outputs = weight.shape[0] // (1 if ends is None else ends.shape[0])
    return x.new_empty((x.shape[0], outputs if transposed else weight.shape[1]))


def _save_matrix(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, weight, scale, ends, ctx.transposed = inputs
    ctx.save_for_backward(weight, scale, ends)


def _widened_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x_grad = widened_mm(grad.contiguous(), *ctx.saved_tensors, not ctx.transposed)
    return x_grad, None, None, None, None


widened_mm.register_autograd(_widened_backward, setup_context=_save_matrix)


class _Fp8Linear(torch.autograd.Function):
    """A frozen linear layer whose two matmuls run in FP8. It keeps no activation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return _fp8_mm(x, weight.to(FP8), fast_sum=True) * scale.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        weight, scale = ctx.saved_tensors
        # An FP8 matmul sums along contiguous memory. A lasting transpose would double the weights.
        transpose = weight.T.contiguous().to(FP8)
        return _fp8_mm(grad * scale.T, transpose, fast_sum=False), None, None


def _fp8_mm(x: Tensor, matrix: Tensor, fast_sum: bool) -> Tensor:
    """Return `x @ matrix.T`, with `x` rounded under one scale for each token.

    The scales are applied to the result, where the compiler fuses them into the next kernel. That
    leaves the matmul to cuBLAS's plain FP8 kernel.
    """
    scale = x.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / _LARGEST
    rounded = (x / scale).clamp(-_LARGEST, _LARGEST).to(FP8).contiguous()
    one = scale.new_ones(())
    out = torch._scaled_mm(rounded, matrix.T, one, one, out_dtype=x.dtype, use_fast_accum=fast_sum)
    return (out * scale).to(x.dtype)
