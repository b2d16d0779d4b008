"""The global gradient norm, clipping, and the update of each rank's shards of the masters."""

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, groupby

import torch
from torch import Tensor

from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.model import Llama
from torchtitan_like.optim.fused import Amax, Scalar, run_only_if, update_each
from torchtitan_like.optim.matrices import WholeMatrices
from torchtitan_like.optim.offload import Offload
from torchtitan_like.optim.rule import Rule
from torchtitan_like.optim.weights import Weight, first_user

PACED_ON = {"cuda"}  # where the forward launches an offloaded update, module by module

# Given a block's fp32 masters on the device, by their full names, it rewrites the block's weights.
# Under "<name>.amax" there may be a smaller tensor with the same amax as that master.
Cast = Callable[[dict[str, Tensor]], None]
# Called as `launch(apply, updates, momenta)`, and has the effect of `apply(updates, momenta)`.
Launch = Callable[..., None]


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
        self.weights = [weight for weight in weights if weight.trainable]
        self.world, self.settings = world, config.optimizer
        self.updates = 0  # behind the step by the number of skipped steps
        self._rules = list(dict.fromkeys(weight.rule for weight in self.weights))
        self._casts = casts
        by_module = groupby(weights, lambda weight: first_user(weight.name))
        self._modules = {path: list(own) for path, own in by_module}
        self._device = weights[0].parameters[0].device  # the CPU, where FSDP offloads everything
        compiled = config.compile.covers("optimizer") and self._device.type == world.device.type
        self._backend = config.compile.backend if compiled else None
        # Each replica adds its fraction of a shard's square to the global norm.
        fractions = [1 / weight.holders for weight in self.weights]
        self._fractions = torch.tensor(fractions, dtype=torch.float64, device=self._device)

        dtype, experts = compute_dtype(config.training, world.device), config.model.n_experts
        self._whole = {
            rule: WholeMatrices([x for x in weights if x.rule == rule], experts, world, dtype)
            for rule in dict.fromkeys(each.rule for each in weights if each.rule.precondition)
        }
        self._streamed = [each for each in weights if each.offloaded]
        self._offload = None
        if self._streamed:
            rows = 1 + max(len(weight.state) for weight in self._streamed)
            largest = max(weight.master.numel() for weight in self._streamed)
            self._offload = Offload(world.device, rows, largest, self.settings.offload_prefetch)
        else:
            # The embedding and the output layer go first. Their long kernels give the host time to
            # queue the blocks' updates.
            self._modules = dict(sorted(self._modules.items(), key=lambda x: "layers" in x[0]))
        # An offloaded block's cast reads masters that only a real update brings to the device. All
        # ranks have to skip in the same way, since they share the casts' collectives.
        self._any_rank_offloads = any(world.gather(bool(self._streamed)))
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
        """Return the whole model's gradient norm, which is non-finite if any rank's gradient is."""
        return self.world.sum(self.own_squared_norm()).sqrt()

    def own_squared_norm(self) -> Tensor:
        """Return this rank's term of the squared gradient norm, in fp64."""
        if self._offload:  # the device is still in the backward, so the link to the host is free
            first = (each.flat_moments for each in self._streamed if each.rule.make_momentum)
            self._offload.prefetch(chain(first, (each.flat_state for each in self._streamed)))
        if not self.weights:  # this rank's pipeline stages are frozen
            return torch.zeros((), dtype=torch.float64, device=self.world.device)
        # A CPU's long fp32 sums drift, and differently for each way of sharding.
        dtype = torch.float64 if self._device.type == "cpu" else torch.float32
        norms = torch._foreach_norm([weight.grad for weight in self.weights], 2, dtype=dtype)
        squares = (torch.stack(norms).double().square() * self._fractions).sum()
        return squares.to(self.world.device)

    @torch.no_grad()
    def step(
        self, lr: float, grad_norm: Tensor | float, max_norm: float, launch: Launch = operator.call
    ) -> None:
        """Clip and update, if the norm is finite. If it was not, call `uncount_step` afterwards.

        Compiled updates read the norm on the device, so the host queues them while the backward
        still runs. For any other update, and with offload, the host waits for the norm here.
        `launch` runs the kernels, which a CUDA graph does by replaying them.
        """
        self.updates += 1
        asks_host = self._backend is None or self._any_rank_offloads
        where = "cpu" if asks_host else self._device
        norm = torch.as_tensor(grad_norm, dtype=torch.float64, device=where)
        factor, is_finite = (max_norm / (norm + 1e-6)).clamp(max=1), norm.isfinite()
        if asks_host and not is_finite:
            return
        clip = factor.item() if asks_host else factor
        how = (self.settings, self._backend, clip, self._device)
        momenta = {rule: rule.make_momentum(*how) for rule in self._rules if rule.make_momentum}
        updates = {rule: self._make_update(rule, lr, clip) for rule in self._rules}
        if not asks_host and not run_only_if(is_finite, [*updates.values(), *momenta.values()]):
            return
        self.wait()
        launch(self._apply, updates, momenta)
        if not self._overlaps:
            self.wait()

    def uncount_step(self) -> None:
        """Take a skipped step out of `updates`, the count that Adam's bias correction uses."""
        self.updates -= 1

    def _apply(self, updates: dict[Rule, Callable], momenta: dict[Rule, Callable]) -> None:
        """Launch a step's kernels. Only their scalars differ from one step to the next."""
        for rule, update in momenta.items():
            self._precondition(rule, update)
        for path, weights in self._modules.items():
            grads = {weight: weight.grad for weight in weights if weight.trainable}
            if self._offload and any(weight.offloaded for weight in weights):
                self._offload.queue(path, self._update_module, updates, grads)
            else:
                self._update_module(path, updates, grads)
        if self._offload and not self._paced:
            self._offload.launch(len(self._modules))

    def _make_update(self, rule: Rule, lr: float, clip: Scalar) -> Callable:
        decay = self.settings.weight_decay * rule.decay_scale
        settings, lr = replace(self.settings, weight_decay=decay), lr * rule.lr_scale
        count = self.updates - rule.state_since
        return rule.make_update(
            settings, self._backend, lr, clip, count, self._device, bool(self._casts)
        )

    def _precondition(self, rule: Rule, momentum: Callable) -> None:
        """Turn the gradients of a rule's weights into the directions of their steps."""
        assert rule.precondition
        update = {rule: momentum}

        def add_momentum(_: str = "") -> None:
            for weights in self._modules.values():
                own = (each for each in weights if each.rule == rule)
                self._run(update, {each: (each.grad, each.flat_moments, []) for each in own})

        if self._offload:
            self._offload.queue("momentum", add_momentum)
            self._offload.wait()
        else:
            add_momentum()
        self._whole[rule].apply(rule.precondition)

    @torch.no_grad()
    def _update_module(
        self, path: str, updates: dict[Rule, Callable], grads: dict[Weight, Tensor]
    ) -> None:
        """Update a module's weights, and then run its FP8 cast."""
        cast, tensors = self._casts.get(path), {}
        masters = {weight.name: weight.master for weight in self._modules[path] if cast}
        for weight, grad in grads.items():
            copies = weight.copies
            if cast and weight.offloaded:  # keep the new master, or it would have to come back
                masters[weight.name] = torch.empty_like(weight.master, device=self._device)
                copies.append(masters[weight.name])
            tensors[weight] = grad, weight.flat_state, copies
        amaxes = self._run(updates, tensors)
        if cast:
            cast(masters | amaxes)

    def _run(
        self, updates: dict[Rule, Callable], tensors: dict[Weight, tuple]
    ) -> dict[str, Tensor]:
        """Call each weight's update on its (grad, state, copies), and return any amaxes."""
        resident: dict[Rule, dict[str, list[Tensor]]] = defaultdict(dict)
        for weight, (grad, state, copies) in tensors.items():
            grad, copies = grad.view(-1), [copy.view(-1) for copy in copies]
            if self._offload and weight.offloaded:
                self._offload.stream(updates[weight.rule], grad, state, copies)
            elif len(grad):
                resident[weight.rule][weight.name] = [grad, *state, *copies]
        amaxes: dict[str, Tensor] = {}
        for rule, group in resident.items():
            results = zip(group, update_each(updates[rule], [*group.values()]), strict=True)
            amaxes |= {f"{name}.amax": x.values for name, x in results if isinstance(x, Amax)}
        return amaxes

    @torch.no_grad()
    def refresh_copies(self) -> None:
        """Cast the masters again, after anything but `step` wrote to them. All ranks call this."""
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
        """Wait for an offloaded update to end. Call it before reading a master or its state."""
        if self._offload:
            self._offload.wait()
