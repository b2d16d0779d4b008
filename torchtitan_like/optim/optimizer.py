"""The global gradient norm, clipping, and the update of each rank's shards of the masters."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from torchtitan_like.config import Config
from torchtitan_like.fp8 import Cast
from torchtitan_like.model import Llama
from torchtitan_like.optim.offload import Offload
from torchtitan_like.optim.rule import STATE, Peaks, make_update, update_each
from torchtitan_like.optim.weights import Weight, first_user
from torchtitan_like.world import World

PACED_ON = {"cuda"}  # where the forward launches an offloaded update, module by module


class Optimizer:
    """Updates the masters, and makes the model's copies from them: plain ones, or FP8 `casts`."""

    def __init__(
        self,
        weights: list[Weight],
        parts: list[Llama],
        casts: dict[str, Cast],
        config: Config,
        world: World,
    ) -> None:
        self.weights, self.world, self.settings = weights, world, config.optimizer
        self.updates = 0  # behind the step by the number of skipped steps
        self._casts = casts
        by_module = groupby(weights, lambda weight: first_user(weight.name))
        self._modules = {path: list(own) for path, own in by_module}
        self._device = weights[0].parameters[0].device  # the CPU, where FSDP offloads everything
        compiled = config.compile.covers("optimizer") and self._device.type == world.device.type
        self._backend = config.compile.backend if compiled else None
        shares = [1 / weight.holders for weight in weights]
        self._shares = torch.tensor(shares, dtype=torch.float64, device=self._device)

        sizes = [weight.master.numel() for weight in weights if weight.offloaded]
        rows, early = 1 + len(STATE), self.settings.offload_prefetch
        self._offload = Offload(world.device, rows, max(sizes), early) if sizes else None
        if not self._offload:  # the largest first: the host launches the blocks' meanwhile
            self._modules = dict(sorted(self._modules.items(), key=lambda x: "layers" in x[0]))
        # An offloaded update runs on into the next forward. A pipeline gathers its weights first.
        self._overlaps = world.pp.size() == 1
        if self._offload and self._overlaps:
            for path in self._modules:
                wait = partial(self._offload.wait_for, path)
                # Ahead of FSDP's hook, which gathers these weights.
                parts[0].get_submodule(path).register_forward_pre_hook(wait, prepend=True)
        # Ranks may offload different modules, and have to reach a cast's all-reduce together.
        self._paced = world.device.type in PACED_ON and not (casts and world.stage.size() > 1)
        self.refresh_copies()

    def grad_norm(self) -> Tensor:
        """The whole model's, the same on all ranks. Non-finite if any rank's gradient is."""
        if self._offload:  # the device is still in the backward, and the link is idle
            self._offload.prefetch(each.flat_state for each in self.weights if each.offloaded)
        # A CPU's long fp32 sums drift, and differently for each way of sharding.
        dtype = torch.float64 if self._device.type == "cpu" else torch.float32
        norms = torch._foreach_norm([weight.grad for weight in self.weights], 2, dtype=dtype)
        squares = (torch.stack(norms).double().square() * self._shares).sum()
        return self.world.sum(squares.to(self.world.device)).sqrt()

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float, max_norm: float) -> None:
        self.updates += 1
        clip = min(1.0, max_norm / (grad_norm + 1e-6))
        update = make_update(
            self.settings, self._backend, lr, clip, self.updates, self._device, bool(self._casts)
        )
        self.wait()
        for path, weights in self._modules.items():
            grads = [weight.grad for weight in weights]
            if self._offload and any(weight.offloaded for weight in weights):
                self._offload.queue(path, self._update_module, update, grads)
            else:
                self._update_module(path, update, grads)
        if self._offload and not self._paced:
            self._offload.launch(len(self._modules))
        if not self._overlaps:
            self.wait()

    @torch.no_grad()
    def _update_module(self, path: str, update: Callable, grads: list[Tensor]) -> None:
        cast, masters, resident = self._casts.get(path), {}, {}
        for weight, grad in zip(self._modules[path], grads, strict=True):
            masters[weight.name], copies = weight.master, weight.copies
            if cast and weight.offloaded:  # keep the new master, or it would have to come back
                masters[weight.name] = torch.empty_like(weight.master, device=self._device)
                copies.append(masters[weight.name])
            grad, copies = grad.view(-1), [copy.view(-1) for copy in copies]
            state = weight.flat_state
            if self._offload and weight.offloaded:
                self._offload.stream(update, grad, state, copies)
            elif len(grad):
                resident[weight.name] = [grad, *state, *copies]
        for name, found in zip(resident, update_each(update, [*resident.values()]), strict=True):
            if isinstance(found, Peaks):
                masters[f"{name}.peaks"] = found.values
        if cast:
            cast(masters)

    @torch.no_grad()
    def refresh_copies(self) -> None:
        """After anything but `step` has written to the masters. All ranks call it together."""
        if self._offload:
            self._offload.forget()
        for path, weights in self._modules.items():
            for weight in weights:
                for copy in weight.copies:
                    copy.copy_(weight.master)
            if cast := self._casts.get(path):
                cast({weight.name: weight.master.to(self._device) for weight in weights})

    def zero_grad(self) -> None:
        for weight in self.weights:
            for parameter in weight.parameters:
                parameter.grad = None

    def wait(self) -> None:
        """For an offloaded update to end. Call it before reading a master or its state."""
        if self._offload:
            self._offload.wait()
