"""Collectives with gradients, on plain local tensors.

Each one's backward is written out, because the right one depends on what the ranks do next:
after an all-gather they may all compute the same thing, or each a part of a sum.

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


def _wait(x: Tensor) -> Tensor:
    x = _ops.wait_tensor(x)
    # That returns its argument. Traced by torch 2.11, an autograd.Function that returns the very
    # object of an earlier result silently passes back zeros. 2.13 does not.
    return x.view_as(x) if _BEFORE_2_13 and torch.compiler.is_compiling() else x


def all_reduce(x: Tensor, group: Group, op: str = "sum") -> Tensor:
    return _wait(_ops.all_reduce(x.contiguous(), op, group.name))


def all_gather(x: Tensor, dim: int, group: Group) -> Tensor:
    whole = _wait(_ops.all_gather_into_tensor(x.contiguous(), group.size, group.name))
    # The wire format is split on dim 0. Any other dim costs a copy, which folding avoids.
    return whole if dim == 0 else torch.cat(whole.chunk(group.size), dim)


def reduce_scatter(x: Tensor, dim: int, group: Group) -> Tensor:
    whole = x.contiguous() if dim == 0 else torch.cat(x.chunk(group.size, dim))
    return _wait(_ops.reduce_scatter_tensor(whole, "sum", group.size, group.name))


class GatherForParts(torch.autograd.Function):
    """Shards -> the whole, which each rank uses for its own part: their gradients add up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Group) -> Tensor:
        ctx.dim, ctx.group = dim, group
        return all_gather(x, dim, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return reduce_scatter(grad, ctx.dim, ctx.group), None, None


class GatherForAll(torch.autograd.Function):
    """Shards -> the whole, from which all ranks compute the same: each has the full gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Group) -> Tensor:
        ctx.dim, ctx.group = dim, group
        return all_gather(x, dim, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad.chunk(ctx.group.size, ctx.dim)[ctx.group.rank], None, None


class ShareForParts(torch.autograd.Function):
    """A tensor that all ranks have, and each uses for its own part: their gradients add up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return all_reduce(grad, ctx.group), None


class SumToShards(torch.autograd.Function):
    """Parts of a sum -> each rank's shard of the total."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Group) -> Tensor:
        ctx.dim, ctx.group = dim, group
        return reduce_scatter(x, dim, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return all_gather(grad, ctx.dim, ctx.group), None, None


class SumToAll(torch.autograd.Function):
    """Parts of a sum -> the total, from which all ranks compute the same."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None
