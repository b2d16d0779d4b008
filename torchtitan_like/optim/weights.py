"""The trainer's own record of each parameter, under Llama's names, whatever the layout."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from torchtitan_like.model import Llama, initial_distribution
from torchtitan_like.optim.initialize import fill_normal
from torchtitan_like.shards import local, region, shard_count
from torchtitan_like.world import World


@dataclass(frozen=True, eq=False)
class Weight:
    """This rank's shard of a parameter: an fp32 master, and the copies that the model uses."""

    name: str
    shape: tuple[int, ...]  # of the whole parameter
    region: tuple[range, ...]  # the part of it that this rank holds
    holders: int  # how many ranks hold that same part
    parameters: list[nn.Parameter]  # two, for a tied embedding in two of this rank's stages
    separate_master: Tensor | None  # None where the parameter is fp32, and so its own master
    state: dict[str, Tensor] = field(default_factory=dict)  # the optimizer's, shaped like master

    @property
    def master(self) -> Tensor:
        if self.separate_master is not None:
            return self.separate_master
        return local(self.parameters[0].detach())

    @property
    def copies(self) -> list[Tensor]:
        """What has to be made anew when the master changes."""
        parameters = self.parameters[1:] if self.separate_master is None else self.parameters
        shards = (local(parameter.detach()) for parameter in parameters)
        return [shard for shard in shards if _is_plain(shard)]

    @property
    def grad(self) -> Tensor:
        grad = self.parameters[0].grad
        if grad is None:
            raise RuntimeError(f"{self.name} got no gradient: the model does not use it.")
        return local(grad)

    def refresh_copies(self) -> None:
        for copy in self.copies:
            copy.copy_(self.master)


def _is_plain(shard: Tensor) -> bool:
    """An FP8 parameter is not. It needs a scale from all ranks, so `fp8` casts it, not we."""
    return type(shard) is Tensor


def make_weights(parts: list[Llama], world: World, seed: int, accumulates: bool) -> list[Weight]:
    """Give the meta-device stages their memory and their initial values."""
    shape = parts[0].shape
    named: dict[str, list[nn.Parameter]] = {}
    for part in parts:
        part.to_empty(device=world.device)
        for name, parameter in part.named_parameters():
            named.setdefault(name, []).append(parameter)
    has_both_ends = any(part.first for part in parts) and any(part.last for part in parts)

    weights = []
    for name, parameters in named.items():
        first, master = parameters[0], None
        shard = local(first.detach())
        if shard.dtype != torch.float32 or not _is_plain(shard):
            master = torch.empty(shard.shape, device=world.device)
            # Gradients are summed in fp32. A lone bf16 gradient loses nothing by staying bf16.
            for parameter in parameters if accumulates else ():
                parameter.grad_dtype = torch.float32
        holders = world.size // world.pp.size() // shard_count(first)
        if name == "tok_embeddings.weight" and shape.tie_embeddings and not has_both_ends:
            holders *= 2
        weight = Weight(name, tuple(first.shape), region(first), holders, parameters, master)
        mean, std = initial_distribution(shape, name)
        fill_normal(
            weight.master, weight.shape, weight.region, mean=mean, std=std, seed=seed, name=name
        )
        weight.refresh_copies()
        weights.append(weight)
    return weights
