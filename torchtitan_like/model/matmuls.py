"""The two matmuls and the lookup that experts need, as ops that torch.compile leaves whole."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("torchtitan_like::grouped_mm", mutates_args=())
def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of rows by its own matrix: [rows, m] x [groups, m, n] -> [rows, n].

    `ends` says where each group ends, and stays on the device. For the matrices' gradient it also
    takes [m, rows] x [rows, n] -> [groups, m, n]. torch's own op traces only in BF16, and fails
    when there are no rows.
    """
    if not a.numel():
        return _grouped_like(a, b, ends).zero_()
    out = torch._grouped_mm(a, b, offs=ends)
    if b.dim() == 2 and a.is_cuda and torch.cuda.get_device_capability(a.device)[0] > 9:
        # Blackwell's kernel is reported to leave an empty group's result unwritten.
        out.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return out


def _grouped_like(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((*ends.shape[: 3 - b.dim()], a.shape[0], b.shape[-1]))


def _grouped_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    (a, b, ends), grad = ctx.saved_tensors, grad.contiguous()
    a_grad = grouped_mm(grad, b.mT, ends)
    return a_grad, grouped_mm(grad.T, a, ends).mT if ctx.needs_input_grad[1] else None, None


@torch.library.custom_op("torchtitan_like::fp32_linear", mutates_args=())
def fp32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` in fp32. On a GPU, BF16 inputs are not widened in memory first."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    return grad.type_as(x) @ weight, grad.type_as(x).T @ x if ctx.needs_input_grad[1] else None


@torch.library.custom_op("torchtitan_like::take_rows", mutates_args=())
def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """Return `x[index]`. Inductor's own kernel for that runs at a third of the memory's speed."""
    return x.index_select(0, index)


def _save_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


take_rows.register_fake(lambda x, index: x.new_empty((index.shape[0], *x.shape[1:])))
grouped_mm.register_fake(_grouped_like)
grouped_mm.register_autograd(_grouped_backward, setup_context=_save_inputs)
fp32_linear.register_fake(lambda x, w: x.new_empty((x.shape[0], w.shape[0]), dtype=torch.float32))
fp32_linear.register_autograd(_linear_backward, setup_context=_save_inputs)
