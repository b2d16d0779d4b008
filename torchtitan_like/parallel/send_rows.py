"""The all-to-all of rows whose number depends on the routing.

torch's own functional op would make each of the 2 x ranks sizes a symbol of the compiled graph.
This one keeps the sizes in a tensor on the host, and the graph has only their sum.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.cluster.collectives import Group, wait


@torch.library.custom_op("torchtitan_like::all_to_all", mutates_args=())
def _start_rows(x: Tensor, splits: Tensor, rows: int, back: bool, group: str) -> Tensor:
    sent, received = splits.tolist()
    if back:
        sent, received = received, sent
    return torch.ops._c10d_functional.all_to_all_single(x.contiguous(), received, sent, group)


_start_rows.register_fake(lambda x, splits, rows, *_: x.new_empty((rows, *x.shape[1:])))


class SendRows(torch.autograd.Function):
    """Sends rows to their experts' ranks, or `back` from there. This rank gets that many `rows`.

    `splits` is [2, ranks], on the host: the rows that go to each rank, and that come from each.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, splits: Tensor, rows: int, back: bool, group: Group) -> Tensor:
        ctx.save_for_backward(splits)
        ctx.rows, ctx.back, ctx.group = x.shape[0], back, group
        return wait(_start_rows(x, splits, rows, back, group.name))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (splits,) = ctx.saved_tensors
        started = _start_rows(grad, splits, ctx.rows, not ctx.back, ctx.group.name)
        return wait(started), None, None, None, None


@cache
def declare_to_inductor() -> None:
    """Have Inductor treat the op as one of its own collectives.

    It then keeps the input's memory until the wait, and issues the op in the graph's order. Any
    other op it may move, and not in the same way on context-parallel ranks, whose graphs differ.
    Ranks would then hang, or take one rank's rows for another's gradients.
    """
    from torch._inductor import ir, lowering  # which take seconds to import

    op = torch.ops.torchtitan_like.all_to_all.default

    @lowering.register_lowering(op, type_promotion_kind=None)
    def _(*arguments: Any) -> Any:
        collective: Any = ir._CollectiveKernel.create_out_of_place(op, *arguments)
        return ir.TensorBox.create(collective)
