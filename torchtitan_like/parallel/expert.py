"""Expert parallelism: a rank holds some of the experts, and all-to-alls bring it their tokens.

Experts are never split by tensor parallelism. To them, a tensor-parallel rank is one more rank with
tokens of its own. How many rows a rank gets depends on the routing, so the host has to wait for
those counts, once in a layer. A compiled block takes that number as a symbol.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.model import Llama, moe
from torchtitan_like.model.styles import LocalView, distribute


def apply_expert_parallel(model: Llama, mesh: DeviceMesh | None) -> None:
    """Split the experts over the `ep` axis of `World.expert_mesh`."""
    if mesh is None or (mesh := mesh["ep"]).size() == 1:
        return
    for module in list(model.modules()):
        if isinstance(module, moe.MoE):
            module.dispatch = AllToAllDispatch(mesh.get_group().group_name, mesh.size())
        elif isinstance(module, moe.Stacked):
            for name, _ in list(module.named_parameters(recurse=False)):
                distribute(module, name, mesh, dim=0, view=LocalView())


class AllToAllDispatch(nn.Module):
    """Sends each row to the rank that holds its expert, and brings the result back."""

    def __init__(self, group: str, ranks: int) -> None:
        super().__init__()
        self.group, self.ranks = group, ranks

    def forward(self, experts: moe.Experts, rows: Tensor, gates: Tensor, ends: Tensor) -> Tensor:
        splits, order, inverse, ends = exchange_counts(ends, self.group, self.ranks)
        # Rows arrive sorted by their sender, and the experts need them sorted by expert.
        arrived = (all_to_all(x, splits, order.shape[0], False, self.group) for x in (rows, gates))
        own_rows, own_gates = (moe.Gather.apply(x, order, inverse) for x in arrived)
        out = moe.Gather.apply(experts.run(own_rows, own_gates, ends), inverse, order)
        return all_to_all(out, splits, rows.shape[0], True, self.group)


@torch.library.custom_op("torchtitan_like::exchange_counts", mutates_args=())
def exchange_counts(ends: Tensor, group: str, ranks: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tell each rank how many rows it will get for each of its experts.

    Returns the rows to send and to receive, [2, ranks] on the host, and then what `sort_by_expert`
    gives for the rows that will arrive.
    """
    sent = ends.diff(prepend=ends.new_zeros(1))
    own = len(sent) // ranks
    received = _all_to_all(sent, [own] * ranks, [own] * ranks, group)
    splits = torch.stack([sent, received]).view(2, ranks, own).sum(dim=2).cpu()  # the wait
    experts = torch.arange(len(sent), device=ends.device) % own
    picks = experts.repeat_interleave(received, output_size=int(splits[1].sum()))
    return splits, *moe.sort_by_expert(picks, own)


@exchange_counts.register_fake
def _(ends: Tensor, group: str, ranks: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = torch.library.get_ctx().new_dynamic_size()
    order, inverse = (ends.new_empty(rows, 1, dtype=torch.int64) for _ in range(2))
    splits = torch.empty(2, ranks, dtype=torch.int64, device="cpu")
    return splits, order, inverse, ends.new_empty(ends.shape[0] // ranks)


@torch.library.custom_op("torchtitan_like::all_to_all", mutates_args=())
def all_to_all(x: Tensor, splits: Tensor, rows: int, back: bool, group: str) -> Tensor:
    """Send rows to their experts' ranks, or `back`. This rank receives that many `rows`."""
    sent, received = splits.tolist()
    if back:
        sent, received = received, sent
    return _all_to_all(x.contiguous(), sent, received, group)


def _all_to_all(x: Tensor, sent: list[int], received: list[int], name: str) -> Tensor:
    group = dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    out = x.new_empty((sum(received), *x.shape[1:]))
    dist.all_to_all_single(out, x, received, sent, group)
    return out


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, splits, _, back, group = inputs
    ctx.save_for_backward(splits)
    ctx.reverse = x.shape[0], not back, group


def _send_back(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return all_to_all(grad, ctx.saved_tensors[0], *ctx.reverse), *[None] * 4


all_to_all.register_fake(lambda x, splits, rows, *_: x.new_empty((rows, *x.shape[1:])))
all_to_all.register_autograd(_send_back, setup_context=_save)
