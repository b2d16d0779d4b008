"""Expert parallelism: a rank holds some of the experts, and all-to-alls bring it their tokens.

Experts are never split by tensor parallelism. To them, a tensor-parallel rank is one more rank with
tokens of its own. How many rows a rank gets depends on the routing, so the host has to wait for
those counts, once in a layer. A compiled block takes that number as a symbol.
"""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.cluster.collectives import Group, all_to_all
from torchtitan_like.model import Llama, moe
from torchtitan_like.model.styles import LocalView, distribute
from torchtitan_like.parallel.expert_once import SendOnceDispatch
from torchtitan_like.parallel.send_rows import SendRows


def apply_expert_parallel(model: Llama, mesh: DeviceMesh | None, send_once: bool) -> None:
    """Split the experts over the `ep` axis of `World.expert_mesh`."""
    if mesh is None or (mesh := mesh["ep"]).size() == 1:
        return
    dispatch = SendOnceDispatch if send_once else AllToAllDispatch
    for module in list(model.modules()):
        if isinstance(module, moe.MoE):
            module.dispatch = dispatch(model.shape.n_experts, Group.of(mesh))
        elif isinstance(module, moe.Stacked):
            for name, _ in list(module.named_parameters(recurse=False)):
                distribute(module, name, mesh, dim=0, view=LocalView())


class AllToAllDispatch(moe.LocalDispatch):
    """Sends each row to the rank that holds its expert, and brings the result back."""

    def __init__(self, n_experts: int, group: Group) -> None:
        super().__init__(n_experts)
        self.group = group

    def run(self, experts: moe.Experts, rows: Tensor, gates: Tensor, ends: Tensor) -> Tensor:
        group = self.group
        splits, order, inverse, ends = exchange_counts(ends, group.name, group.size, group.rank)
        # Rows arrive sorted by their sender, and the experts need them sorted by expert.
        arrived = (SendRows.apply(x, splits, order.shape[0], False, group) for x in (rows, gates))
        own_rows, own_gates = (moe.gather(x, order, inverse) for x in arrived)
        out = moe.gather(experts.run(own_rows, own_gates, ends), inverse, order)
        return SendRows.apply(out, splits, rows.shape[0], True, group)


@torch.library.custom_op("torchtitan_like::exchange_counts", mutates_args=())
def exchange_counts(
    ends: Tensor, group: str, ranks: int, rank: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tell each rank how many rows it will get for each of its experts.

    Returns the rows to send and to receive, [2, ranks] on the host, and then what `sort_by_expert`
    gives for the rows that will arrive.
    """
    sent = ends.diff(prepend=ends.new_zeros(1))
    own = len(sent) // ranks
    received = all_to_all(sent.view(ranks, own), Group(group, ranks, rank)).flatten()
    splits = torch.stack([sent, received]).view(2, ranks, own).sum(dim=2).cpu()  # the wait
    experts = torch.arange(len(sent), device=ends.device) % own
    picks = experts.repeat_interleave(received, output_size=int(splits[1].sum()))
    return splits, *moe.sort_by_expert(picks, own)


@exchange_counts.register_fake
def _(ends: Tensor, group: str, ranks: int, rank: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = torch.library.get_ctx().new_dynamic_size()
    order, inverse = (ends.new_empty(rows, 1, dtype=torch.int64) for _ in range(2))
    splits = torch.empty(2, ranks, dtype=torch.int64, device="cpu")
    return splits, order, inverse, ends.new_empty(ends.shape[0] // ranks)
