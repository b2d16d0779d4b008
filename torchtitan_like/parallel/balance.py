"""Keeps the experts' loads even, in two ways that give the same result on any layout.

The auxiliary loss is defined for each sample, so it does not matter which samples share a
microbatch. The bias follows the whole step's counts. Neither counts padding. All of this runs
outside the blocks, so recompute repeats none of it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.cluster.collectives import Group, all_reduce
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.model import Llama
from torchtitan_like.model.moe import Routing
from torchtitan_like.parallel import moe_of


class Balance:
    """Collects a step's routing from this rank's stages."""

    def __init__(self, config: Config, world: World) -> None:
        self.config, self.world = config, world
        model = config.model
        self.layers = [layer for layer in range(model.n_layers) if model.is_sparse(layer)]
        options: Any = {"dtype": torch.float64, "device": world.device}
        # One buffer, so that one all-reduce sums both the rows that each layer's experts got, and
        # the auxiliary losses.
        self.sums = torch.zeros(len(self.layers) * model.n_experts + 1, **options)
        self.loads = self.sums[:-1].view(len(self.layers), model.n_experts)
        self.aux_loss = self.sums[-1]

    def start(self) -> None:
        self.sums.zero_()

    def __call__(self, out: Tensor, routings: dict[int, Routing], positions: Tensor) -> Tensor:
        """Count a microbatch's routing, and attach its auxiliary loss to the backward of `out`."""
        model, world, members = self.config.model, self.world, self._members(positions)
        # [layers, samples, experts], over this rank's tokens
        counts = torch.stack([members @ each.picked.float() for each in routings.values()])
        for layer, own in zip(routings, counts.sum(dim=1), strict=True):
            self.loads[self.layers.index(layer)] += own
        if model.balance != "aux_loss":
            return out
        for mesh in (world.tp, world.cp):  # the ranks with the same samples' other tokens
            counts = all_reduce(counts, Group.of(mesh)) if mesh.size() > 1 else counts
        rows = counts.sum(dim=2, keepdim=True).clamp(min=1)
        masses = torch.stack([members @ each.probabilities for each in routings.values()])
        # Each expert's share of the rows, times its mean probability. Even routing gives 1.
        losses = model.n_experts * (counts / rows) * (masses * model.experts_per_token / rows)
        loss = losses.sum() / self.config.training.global_batch_size
        self.aux_loss += loss.detach()
        return _WithLoss.apply(out, model.aux_loss_weight * loss)

    def _members(self, positions: Tensor) -> Tensor:
        """Mark each sample's tokens among those that this rank routes: [samples, tokens]."""
        samples = torch.arange(len(positions), device=positions.device)[:, None]
        of_token = torch.where(positions >= 0, samples, -1)
        layout, tp = self.config.parallelism, self.world.tp
        if layout.fold_batch_sequence:
            of_token = of_token.reshape(layout.microbatch_pieces, -1)
        own = of_token.chunk(tp.size(), dim=-1)[tp.get_local_rank()]
        return (own.flatten() == samples).float()

    def finish(self) -> dict[str, Tensor]:
        """Add the step up over all ranks, and return its metrics. A load of 1 is an even share."""
        self.world.sum(self.sums)
        loads = self.loads / self.loads.mean(dim=1, keepdim=True).clamp(min=1e-9)
        report = {"expert_load_max": loads.max(), "expert_load_min": loads.min()}
        if self.config.model.balance == "aux_loss":
            report["aux_loss"] = self.aux_loss / len(self.layers)
        return report

    def update_bias(self, parts: Iterable[Llama], only_if: Tensor) -> None:
        """Raise the bias of each expert that had less than an even share, and lower the others'.

        A frozen router keeps its bias.
        """
        if self.config.model.balance != "bias":
            return  # a trained model's bias stays as it is
        directions = (self.loads.mean(dim=1, keepdim=True) - self.loads).sign()
        directions = directions.where(only_if, 0)
        for part in parts:
            for name, block in part.layers.items():
                moe = moe_of(block)
                if moe and moe.bias is not None and moe.router.weight.requires_grad:
                    own = directions[self.layers.index(int(name))]
                    moe.bias.add_(own.float(), alpha=self.config.model.bias_rate)


class _WithLoss(torch.autograd.Function):
    """Passes `out` on, and adds `loss` to what the backward minimises, on any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, loss: Tensor) -> Tensor:
        return out.clone()  # a zero-bubble schedule cannot take a view

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return grad, grad.new_ones((), dtype=torch.float32)
