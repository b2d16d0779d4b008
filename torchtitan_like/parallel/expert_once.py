"""Expert parallelism that sends a token once to a rank, however many experts it picked there.

The receiver makes the token's rows, and sums their results before it sends one result back. With 8
of 128 experts on 8 ranks, an evenly routed token goes to 5.3 ranks, where expert.py sends 8 rows.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan_like.cluster.collectives import AllGatherToRegion, Group, all_to_all
from torchtitan_like.model import moe
from torchtitan_like.parallel.send_rows import SendRows

# At its default limits, Inductor sums a token's rows in three kernels, through fp32 buffers.
INDUCTOR_OPTIONS = {"realize_opcount_threshold": 200, "realize_acc_reads_threshold": 64}
_gather = partial(moe.gather, has_gaps=True)


class Routes(NamedTuple):
    """Index tables between a rank's tokens, the sent ones, the arrivals, and its experts' rows."""

    splits: Tensor  # [2, ranks] on the host: the tokens to send to each rank, and to receive
    token_of_sent: Tensor  # [sent, 1]
    sent_of_token: Tensor  # [tokens, at most k]
    arrival_of_row: Tensor  # [rows, 1]
    rows_of_arrival: Tensor  # [arrivals, k]
    pick_of_row: Tensor  # [rows]: a place among all ranks' picks
    ends: Tensor  # [own experts]: where each one's rows end


class SendOnceDispatch(nn.Module):
    def __init__(self, n_experts: int, group: Group) -> None:
        super().__init__()
        self.n_experts, self.group = n_experts, group

    def forward(self, experts: moe.Experts, tokens: Tensor, picks: Tensor, gates: Tensor) -> Tensor:
        group, own = self.group, self.n_experts // self.group.size
        all_gates = AllGatherToRegion.apply(gates, 0, group)  # [ranks * tokens, k], which is small
        routes = Routes(*exchange_picks(picks, own, group.name, group.size, group.rank))
        sent = _gather(tokens, routes.token_of_sent, routes.sent_of_token)
        arrivals = routes.rows_of_arrival.shape[0]
        arrived = SendRows.apply(sent, routes.splits, arrivals, False, group)

        rows = _gather(arrived, routes.arrival_of_row, routes.rows_of_arrival)
        row_gates = all_gates.flatten()[routes.pick_of_row, None].type_as(tokens)
        results = experts.run(rows, row_gates, routes.ends)
        sums = _gather(results, routes.rows_of_arrival, routes.arrival_of_row)

        returned = SendRows.apply(sums, routes.splits, sent.shape[0], True, group)
        return _gather(returned, routes.sent_of_token, routes.token_of_sent)


@torch.library.custom_op("torchtitan_like::exchange_picks", mutates_args=())
def exchange_picks(picks: Tensor, own: int, group: str, ranks: int, rank: int) -> list[Tensor]:
    """Tell each rank which of its `own` experts each token picked, and return the `Routes`.

    The tables are made at their largest size first, so that little is left to launch after the
    host has waited for the true sizes.
    """
    tokens, k = picks.shape
    first_experts = torch.arange(0, ranks * own, own, device=picks.device)
    theirs = picks - first_experts[:, None, None]  # [ranks, tokens, k], as each rank numbers them
    theirs = theirs.where((theirs >= 0) & (theirs < own), own).to(torch.int16)
    ours = all_to_all(theirs.view(torch.uint8), Group(group, ranks, rank))  # NCCL has no int16
    ours = ours.view(torch.int16)
    leaves, arrives = (theirs < own).any(dim=2), (ours < own).any(dim=2)  # [ranks, tokens]

    sent_of_token = _number(leaves).T.topk(min(k, ranks)).values.contiguous()
    pick_of_row, row_of_pick, ends = moe.sort_by_expert(ours.flatten(), own)
    rows_of_token = row_of_pick.view(-1, k).int().where(ours.view(-1, k) < own, moe.NONE)
    arrival_of_row = _number(arrives).flatten()[pick_of_row // k]
    token_of_sent, token_of_arrival = _true_first(leaves) % tokens, _true_first(arrives)

    counts = torch.cat([leaves.sum(dim=1), arrives.sum(dim=1), ends[-1:]]).cpu()  # the wait
    splits, rows = counts[:-1].view(2, ranks), int(counts[-1])
    sent, arrivals = splits.sum(dim=1).tolist()
    return [
        splits,
        token_of_sent[:sent, None].int(),
        sent_of_token,
        arrival_of_row[:rows].clone(),
        rows_of_token[token_of_arrival[:arrivals]],
        pick_of_row[:rows, 0].int(),
        ends,
    ]


@exchange_picks.register_fake
def _(picks: Tensor, own: int, group: str, ranks: int, rank: int) -> list[Tensor]:
    tokens, k = picks.shape
    # With bounds, the compiler can index with 32 bits.
    limits = tokens * min(k, ranks), ranks * tokens, ranks * tokens * min(k, own)
    sent, arrivals, rows = (torch.library.get_ctx().new_dynamic_size(max=most) for most in limits)
    shapes: list[Any] = [
        (sent, 1),
        (tokens, min(k, ranks)),
        (rows, 1),
        (arrivals, k),
        (rows,),
        (own,),
    ]
    splits = torch.empty(2, ranks, dtype=torch.int64, device="cpu")
    return [splits, *(picks.new_empty(shape, dtype=torch.int32) for shape in shapes)]


def _number(flags: Tensor) -> Tensor:
    """Number the true flags in order, and put `moe.NONE` at the others."""
    numbers = flags.flatten().cumsum(dim=0, dtype=torch.int32).view(flags.shape) - 1
    return numbers.where(flags, moe.NONE)


def _true_first(flags: Tensor) -> Tensor:
    """List the places of the true flags first. `nonzero` would make the host wait."""
    return (~flags).flatten().byte().argsort(stable=True)
