"""A mixture of experts: each token goes through the few feed-forward layers that a router picks.

A token becomes one row for each expert that it picks. The rows are sorted by expert, so that all
experts run as one grouped matmul. No token is dropped, every shape is fixed, and nothing here makes
the host wait.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.model.matmuls import fp32_linear, grouped_mm, take_rows
from torchtitan_like.model.weights import Init, declare

NONE = -1  # in a table of indices


class Routing(NamedTuple):
    """What balancing needs to know of a layer's forward. Both are [tokens, experts]."""

    probabilities: Tensor  # each token's add up to 1
    picked: Tensor  # booleans


class Router(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        logits = fp32_linear(x, self.weight)
        return logits if self.bias is None else logits + self.bias


class Stacked(nn.Module):
    """One linear layer for each expert. Their rows are stacked, so it shards like any matrix."""

    def __init__(self, experts: int, inputs: int, outputs: int, init: Init) -> None:
        super().__init__()
        self.outputs = outputs
        weight = nn.Parameter(torch.empty(experts * outputs, inputs).normal_(std=0.02))
        self.weight = declare(weight, kind="expert", init=init)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_mm(rows, self.weight.unflatten(0, (-1, self.outputs)).mT, ends)


class Experts(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.w1 = Stacked(shape.n_experts, shape.dim, shape.expert_dim, "normal")
        self.w3 = Stacked(shape.n_experts, shape.dim, shape.expert_dim, "depth_scaled")
        self.w2 = Stacked(shape.n_experts, shape.expert_dim, shape.dim, "residual")

    def run(self, rows: Tensor, gates: Tensor, ends: Tensor) -> Tensor:
        """Apply each row's expert, and scale the result by its gate, [rows, 1].

        This is not `forward`, because FSDP uses a call of this module to gather its weights.
        """
        hidden = F.silu(self.w1(rows, ends)) * self.w3(rows, ends)
        return self.w2(hidden * gates, ends)  # gated here, w2's result need not be kept


class LocalDispatch(nn.Module):
    """Takes each token to the experts that it picked, and sums their results."""

    def __init__(self, n_experts: int) -> None:
        super().__init__()
        self.n_experts = n_experts

    def forward(self, experts: Experts, tokens: Tensor, picks: Tensor, gates: Tensor) -> Tensor:
        k = picks.shape[1]
        order, inverse, ends = sort_by_expert(picks.flatten(), self.n_experts)
        token_of_row, rows_of_token = order // k, inverse.view(-1, k)
        rows = gather(tokens, token_of_row, rows_of_token)  # [tokens * k, dim]
        gates = gather(gates.reshape(-1, 1).type_as(tokens), order, inverse)
        return gather(self.run(experts, rows, gates, ends), rows_of_token, token_of_row)

    def run(self, experts: Experts, rows: Tensor, gates: Tensor, ends: Tensor) -> Tensor:
        """Apply the experts to the sorted rows. Here this rank holds all of the experts."""
        return experts.run(rows, gates, ends)


class MoE(nn.Module):
    bias: Tensor | None

    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.k, self.renormalize = shape.experts_per_token, shape.router_renormalize
        self.sigmoid = shape.router_scores == "sigmoid"
        router = Router(shape.dim, shape.n_experts, bias=False)
        self.router = declare(router, kind="router", init="depth_scaled")
        self.experts = Experts(shape)
        # The bias steers which experts are picked, and not their gates. No gradient changes it.
        bias = declare(torch.zeros(shape.n_experts), kind="state")
        self.register_buffer("bias", bias if shape.balance == "bias" else None)
        self.dispatch: nn.Module = LocalDispatch(shape.n_experts)  # expert parallelism replaces it

    def pick(self, scores: Tensor) -> Tensor:
        """Choose each token's experts: [tokens, experts] -> [tokens, k]."""
        return scores.topk(self.k).indices

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        tokens = x.flatten(0, -2)
        logits = self.router(tokens)  # [tokens, experts], in fp32
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(dim=1)
        picks = self.pick(scores if self.bias is None else scores + self.bias)
        gates = scores.gather(1, picks)  # [tokens, k]
        if self.renormalize:
            gates = gates / (gates.sum(dim=1, keepdim=True) + 1e-20)
        out = self.dispatch(self.experts, tokens, picks, gates)

        picked = torch.zeros_like(scores, dtype=torch.bool).scatter(1, picks, True)
        shares = scores / (scores.sum(dim=1, keepdim=True) + 1e-20) if self.sigmoid else scores
        return out.view(x.shape), Routing(shares, picked)


def sort_by_expert(picks: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sorting order and its inverse, as columns, and where each expert's rows end."""
    in_order, order = picks.int().sort(stable=True)
    places = torch.arange(len(picks), device=picks.device)
    each = torch.arange(experts, device=picks.device, dtype=torch.int32)
    ends = torch.searchsorted(in_order, each, right=True, out_int32=True)
    return order[:, None], torch.empty_like(order).scatter(0, order, places)[:, None], ends


def _sum_rows(x: Tensor, table: Tensor, has_gaps: bool) -> Tensor:
    if table.shape[1] == 1:
        return take_rows(x, table[:, 0])
    terms = (x[column].float() for column in table.unbind(1))
    if has_gaps:
        present = (table != NONE)[..., None].unbind(1)
        terms = (term.where(own, 0) for term, own in zip(terms, present, strict=True))
    # Never an alias: see `wait` in cluster/collectives.py.
    return sum(terms, start=next(terms)).to(x.dtype, copy=True)


class _Gather(torch.autograd.Function):
    """Makes row i the sum of the rows `sources[i]`. `targets[j]` lists where row j ends up.

    With both tables the backward gathers too. Autograd's own would scatter with atomic adds, which
    are slow and round in a different order each time. With `has_gaps`, a table of several columns
    may have NONE in some places.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, targets: Tensor, has_gaps: bool) -> Tensor:
        ctx.save_for_backward(targets)
        ctx.has_gaps = has_gaps
        return _sum_rows(x, sources, has_gaps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (targets,) = ctx.saved_tensors
        return _sum_rows(grad, targets, ctx.has_gaps), None, None, None


def gather(x: Tensor, sources: Tensor, targets: Tensor, has_gaps: bool = False) -> Tensor:
    return _Gather.apply(x, sources, targets, has_gaps)
