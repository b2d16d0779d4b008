"""Collectives with gradients, on plain local tensors.

The names follow Megatron's. Inside a parallel region each rank computes a different part of a sum,
so the gradient of a tensor that enters it is partial and must be reduced. Outside, ranks that hold
the same tensor compute the same thing, and each has its full gradient.

These call the ops under `torch.distributed._functional_collectives`. Those keep their names from
torch 2.11 on, return plain tensors, and are what Inductor's async-TP pass looks for.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_ops = torch.ops._c10d_functional
_BEFORE_2_13 = torch.__version__ < "2.13"


@dataclass(frozen=True)
class Group:
    """One axis of the mesh, as the constants that a compiled graph needs."""

    name: str
    size: int
    rank: int

    @staticmethod
    def of(mesh: DeviceMesh) -> "Group":
        return Group(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank())


def wait(x: Tensor) -> Tensor:
    x = _ops.wait_tensor(x)
    # `wait_tensor` returns its argument. Traced by torch 2.11, an autograd.Function that returns
    # such an alias silently gets a zero gradient. 2.13 does not have the bug.
    return x.view_as(x) if _BEFORE_2_13 and torch.compiler.is_compiling() else x


def all_reduce(x: Tensor, group: Group, op: str = "sum") -> Tensor:
    return wait(_ops.all_reduce(x.contiguous(), op, group.name))


def all_gather(x: Tensor, dim: int, group: Group) -> Tensor:
    whole = wait(_ops.all_gather_into_tensor(x.contiguous(), group.size, group.name))
    # The wire format is split on dim 0. Any other dim costs a copy, which folding avoids.
    return whole if dim == 0 else torch.cat(whole.chunk(group.size), dim)


def reduce_scatter(x: Tensor, dim: int, group: Group) -> Tensor:
    whole = x.contiguous() if dim == 0 else torch.cat(x.chunk(group.size, dim))
    return wait(_ops.reduce_scatter_tensor(whole, "sum", group.size, group.name))


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """Send `x[r]` to rank r, and return what each rank has sent to this one."""
    ones = [1] * group.size
    return wait(_ops.all_to_all_single(x.contiguous(), ones, ones, group.name))


class AllToAll(torch.autograd.Function):
    """Runs `all_to_all` in both directions, since that is its own inverse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return all_to_all(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return all_to_all(grad, ctx.group), None


class AllGatherToRegion(torch.autograd.Function):
    """All-gathers in the forward, and reduce-scatters in the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Group) -> Tensor:
        ctx.dim, ctx.group = dim, group
        return all_gather(x, dim, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return reduce_scatter(grad, ctx.dim, ctx.group), None, None


class AllGatherFromRegion(AllGatherToRegion):
    """All-gathers in the forward, and keeps this rank's slice in the backward."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad.chunk(ctx.group.size, ctx.dim)[ctx.group.rank], None, None


class CopyToRegion(torch.autograd.Function):
    """Does nothing in the forward, and all-reduces in the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return all_reduce(grad, ctx.group), None


class ReduceScatterFromRegion(torch.autograd.Function):
    """Reduce-scatters in the forward, and all-gathers in the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Group) -> Tensor:
        ctx.dim, ctx.group = dim, group
        return reduce_scatter(x, dim, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return all_gather(grad, ctx.dim, ctx.group), None, None


class ReduceFromRegion(torch.autograd.Function):
    """All-reduces in the forward, and does nothing in the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None
