"""The global gradient norm, clipping, and the update of each rank's shards of the masters."""

from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from torchtitan_like.config import Config, schema
from torchtitan_like.model import Llama
from torchtitan_like.optim.adamw import make_update
from torchtitan_like.optim.offload import Offload
from torchtitan_like.optim.weights import Weight, first_user
from torchtitan_like.world import World


class Optimizer:
    def __init__(
        self,
        weights: list[Weight],
        world: World,
        settings: schema.Optimizer,
        compile: schema.Compile,
    ) -> None:
        self.weights, self.world, self.settings = weights, world, settings
        self.updates = 0  # behind the step by the number of skipped steps
        self._device = weights[0].parameters[0].device  # the CPU, where FSDP offloads everything
        compiled = compile.covers("optimizer") and self._device.type == world.device.type
        self._backend = compile.backend if compiled else None
        shares = [1 / weight.holders for weight in weights]
        self._shares = torch.tensor(shares, dtype=torch.float64, device=self._device)
        self._offload = Offload(world.device) if any(w.offloaded for w in weights) else None
        self._overlaps = False

    def grad_norm(self) -> Tensor:
        """The whole model's, the same on all ranks. Non-finite if any rank's gradient is."""
        # A CPU's long fp32 sums drift, and differently for each way of sharding.
        dtype = torch.float64 if self._device.type == "cpu" else torch.float32
        norms = torch._foreach_norm([weight.grad for weight in self.weights], 2, dtype=dtype)
        squares = (torch.stack(norms).double().square() * self._shares).sum()
        return self.world.sum(squares.to(self.world.device)).sqrt()

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float, max_norm: float) -> None:
        self.updates += 1
        clip = min(1.0, max_norm / (grad_norm + 1e-6))
        update = make_update(self.settings, self._backend, lr, clip, self.updates, self._device)
        offloaded = {}
        for weight in self.weights:
            if weight.master.numel() == 0:
                continue
            grad, copies = weight.grad.view(-1), [copy.view(-1) for copy in weight.copies]
            state = [tensor.view(-1) for tensor in (weight.master, *weight.state.values())]
            if weight.offloaded:
                offloaded[weight.name] = (grad, state, copies)
            else:
                update(grad, *state, *copies)
        if self._offload and offloaded:
            self._offload.start(update, offloaded)
            if not self._overlaps:
                self.wait()

    def zero_grad(self) -> None:
        for weight in self.weights:
            for parameter in weight.parameters:
                parameter.grad = None

    def wait(self) -> None:
        """For an offloaded update to end. Call it before reading a master or its state."""
        if self._offload:
            self._offload.wait()

    def overlap_with_forward(self, model: Llama) -> None:
        """Let an offloaded update run on into the next forward of this whole model."""
        offload, self._overlaps = self._offload, True
        for path, weights in groupby(self.weights, lambda weight: first_user(weight.name)):
            if offload is not None:
                wait = partial(offload.wait_for, [weight.name for weight in weights])
                # Ahead of FSDP's hook, which gathers these weights.
                model.get_submodule(path).register_forward_pre_hook(wait, prepend=True)


def make_optimizer(
    weights: list[Weight], parts: list[Llama], config: Config, world: World
) -> Optimizer:
    optimizer = Optimizer(weights, world, config.optimizer, config.compile)
    # A pipeline gathers weights, and FP8 casts them, before any module's forward.
    if world.pp.size() == 1 and not (config.fp8.enable and config.fp8.params):
        optimizer.overlap_with_forward(parts[0])
    return optimizer
