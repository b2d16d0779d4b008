"""The trainer's own record of each parameter, under Llama's names, whatever the layout."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan_like.cluster.shards import local, region, shard_count
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.errors import UserError
from torchtitan_like.log import SlowWork
from torchtitan_like.model import Llama
from torchtitan_like.model.description import describe
from torchtitan_like.model.weights import Kind
from torchtitan_like.optim.initialize import initialize
from torchtitan_like.optim.offload import host_zeros
from torchtitan_like.optim.rule import Rule, at_width, rule_for


@dataclass(frozen=True, eq=False)
class Weight:
    """This rank's shard of a parameter: an fp32 master, and the copies that the model uses.

    A frozen weight is only the parameter. It has no master of its own, no state and no gradient.
    """

    name: str
    kind: Kind
    shape: tuple[int, ...]  # of the whole parameter
    region: tuple[range, ...]  # the part of it that this rank holds
    holders: int  # the replica count: how many ranks hold that same part
    parameters: list[nn.Parameter]  # two, for a tied embedding in two of this rank's stages
    separate_master: Tensor | None  # None where the parameter is fp32 or frozen
    state: dict[str, Tensor]  # the optimizer's, shaped like the master
    offloaded: bool  # the master and the state are in host memory
    rule: Rule
    scale: nn.Parameter | None = None  # of each row, for a frozen matrix in FP8

    @property
    def trainable(self) -> bool:
        return self.parameters[0].requires_grad

    @property
    def master(self) -> Tensor:
        """The values that a checkpoint saves. For a frozen FP8 matrix, they are a copy."""
        if self.separate_master is not None:
            return self.separate_master
        values = local(self.parameters[0].detach())
        return values if self.scale is None else values.bfloat16() * local(self.scale).bfloat16()

    def fill(self, read: Callable[[tuple[range, ...], Tensor], None]) -> None:
        """Set the master by calling `read(region, out)`. A frozen FP8 matrix is rounded here."""
        if self.scale is None:
            return read(self.region, self.master)
        from torchtitan_like.model.frozen_fp8 import fill_rounded

        values, scales = local(self.parameters[0].detach()), local(self.scale.detach())
        fill_rounded(values, scales, self.shape, self.region, read)

    @property
    def flat_state(self) -> list[Tensor]:
        """The master, and the state that its last update takes."""
        return [self.master.view(-1), *([] if self.rule.make_momentum else self.flat_moments)]

    @property
    def flat_moments(self) -> list[Tensor]:
        return [tensor.view(-1) for tensor in self.state.values()]

    @property
    def copies(self) -> list[Tensor]:
        """The tensors that must be cast anew when the master changes."""
        parameters = self.parameters[1:] if self.separate_master is None else self.parameters
        return [local(parameter.detach()) for parameter in parameters if _is_plain(parameter)]

    @property
    def grad(self) -> Tensor:
        if (grad := sharded_grad(self.parameters[0])) is None:
            raise UserError(
                f"{self.name} got no gradient, so the loss does not depend on it. Use it in the "
                "model's forward, or freeze it with requires_grad_(False)."
            )
        return local(grad)


def sharded_grad(parameter: Any) -> Tensor | None:
    """Return the parameter's gradient, after making sure that it is sharded as the parameter is."""
    grad = parameter.grad
    if isinstance(grad, DTensor) and grad.placements != parameter.placements:
        # torch 2.11 silently replicates an unevenly sharded gradient that it has to copy.
        parameter.grad = grad.redistribute(placements=parameter.placements)
    return parameter.grad


def _is_plain(parameter: Tensor) -> bool:
    """Tell ordinary tensors from FP8 parameters, which need a scale and have their own cast."""
    # Not `local`, which would cost the host an operator for each weight in each update.
    return type(getattr(parameter, "_local_tensor", parameter)) in (Tensor, nn.Parameter)


def first_user(name: str) -> str:
    """Return the path of the module before whose forward a parameter has to be ready."""
    top, *rest = name.split(".")
    if top == "layers":
        return f"layers.{rest[0]}"
    return top if top == "output" else ""  # FSDP gathers the others as the whole model starts


def _sum_gradients_in_fp32(parameter: nn.Parameter, tied: bool, config: Config) -> None:
    # A hook would not see a tied weight's two gradients being added, nor some schedules' sums.
    if parameter.dtype == torch.float32 or tied or config.parallelism.pipeline_parallel_degree > 1:
        parameter.grad_dtype = torch.float32
        return

    def widen(parameter: Tensor) -> None:
        assert parameter.grad is not None
        parameter.grad = parameter.grad.float()

    # Only the first gradient is widened. Later ones are added as BF16, which moves half the bytes.
    parameter.grad_dtype = None
    parameter.register_post_accumulate_grad_hook(widen)


def allocate(model: Llama, device: torch.device, buffer_device: torch.device | None = None) -> None:
    """Give a meta-device model its memory. Its buffers become fp32 zeros, whatever its dtype."""
    model.to_empty(device=device)
    for name, buffer in model.named_buffers():
        path, _, key = name.rpartition(".")
        zeros = torch.zeros(buffer.shape, device=buffer_device or device)
        model.get_submodule(path).register_buffer(key, zeros)


def _ones(_region: tuple[range, ...], out: Tensor) -> None:
    out.fill_(1)


def make_weights(
    parts: list[Llama],
    config: Config,
    world: World,
    offload_share: float,
    state_since: Mapping[str, int],
    will_load: Collection[str],
) -> list[Weight]:
    """Give the meta-device stages their memory, and the masters their initial values.

    The weights come in the order that a forward needs them, and the last ones are offloaded.
    `state_since` names those whose optimizer state is younger than the run: see `Rule`.
    Those in `will_load` start as ones, since drawing random values for them would take long.
    """
    device = torch.device("cpu") if config.training.enable_cpu_offload else world.device
    named: dict[str, list[nn.Parameter]] = {}
    for part in parts:
        allocate(part, device, world.device)
        for name, parameter in part.named_parameters():
            named.setdefault(name, []).append(parameter)
    named = dict(sorted(named.items(), key=lambda item: first_user(item[0]) != ""))
    has_both_ends = any(part.first for part in parts) and any(part.last for part in parts)
    shards = {name: local(parameters[0].detach()) for name, parameters in named.items()}
    specs = describe(config.model, config.tuning).weights
    trained = sum(shard.numel() for name, shard in shards.items() if specs[name].trainable)
    resident = trained * (1 - offload_share)

    weights, done, trained_so_far = [], 0, 0
    progress = SlowWork("initializing weights", sum(shard.numel() for shard in shards.values()))
    for name, parameters in named.items():
        first, shard, spec = parameters[0], shards[name], specs[name]
        if spec.kind == "scale":
            continue
        done += shard.numel()
        trained_so_far += shard.numel() if spec.trainable else 0
        offloaded = spec.trainable and offload_share > 0 and trained_so_far >= resident
        rule = at_width(rule_for(spec, config.optimizer), spec, config)
        rule = replace(rule, state_since=state_since.get(name, 0))
        master: Tensor | None
        if offloaded:
            master, *moments = host_zeros((1 + len(rule.state), *shard.shape), device).unbind()
        else:
            separate = (spec.trainable and shard.dtype != torch.float32) or not _is_plain(shard)
            master = torch.empty(shard.shape, device=device) if separate else None
            moments = [torch.zeros(shard.shape, device=device) for _ in rule.state]
        tied = name == "tok_embeddings.weight" and config.model.tie_embeddings
        # A lone bf16 gradient loses nothing by staying bf16.
        if spec.trainable and config.accumulates and config.training.gradient_dtype == "float32":
            for parameter in parameters:
                _sum_gradients_in_fp32(parameter, tied, config)
        replicas = world.size // world.pp.size() // shard_count(first)
        if tied and not has_both_ends:
            replicas *= 2
        weight = Weight(
            name=name,
            kind=spec.kind,
            shape=spec.shape,
            region=region(first),
            holders=replicas,
            parameters=parameters,
            separate_master=master,
            state=dict(zip(rule.state, moments, strict=True)),
            offloaded=offloaded,
            rule=rule,
            scale=named[f"{name}_scale"][0] if spec.in_fp8 else None,
        )
        weight.fill(_ones if name in will_load else partial(initialize, config, name))
        weights.append(weight)
        progress.show(done)
    return weights
