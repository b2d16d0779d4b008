"""Global clipping and AdamW, on each rank's shards of the master weights."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan_like.config.schema import Compile, Optimizer
from torchtitan_like.optim.weights import Weight
from torchtitan_like.world import World


class AdamW:
    def __init__(
        self, weights: list[Weight], world: World, settings: Optimizer, compile: Compile
    ) -> None:
        self.weights, self.world, self.settings = weights, world, settings
        self.updates = 0  # behind the step by the number of skipped steps
        for weight in weights:
            weight.state["exp_avg"] = torch.zeros_like(weight.master)
            weight.state["exp_avg_sq"] = torch.zeros_like(weight.master)
        self._shares = torch.tensor([1 / w.holders for w in weights], dtype=torch.float64)
        self._shares = self._shares.to(world.device)
        self._one_pass = None
        if compile.covers("optimizer"):
            self._one_pass = torch.compile(
                _clip_update_cast, backend=compile.backend, fullgraph=True, dynamic=True
            )

    def grad_norm(self) -> Tensor:
        """The whole model's, the same on all ranks. Non-finite if any rank's gradient is."""
        # A CPU's long fp32 sums drift, and differently for each way of sharding.
        dtype = torch.float64 if self.world.device.type == "cpu" else torch.float32
        norms = torch._foreach_norm([weight.grad for weight in self.weights], 2, dtype=dtype)
        squares = torch.stack(norms).double().square()
        return self.world.sum((squares * self._shares).sum()).sqrt()

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float, max_norm: float) -> None:
        self.updates += 1
        clip = min(1.0, max_norm / (grad_norm + 1e-6))
        weights = [weight for weight in self.weights if weight.master.numel()]
        if self._one_pass is None:
            self._step_with_torch(weights, lr, clip)
            return
        s = self.settings
        coupled, decoupled = (s.weight_decay, 0) if s.name == "Adam" else (0, s.weight_decay)
        step_size, correction = lr / (1 - s.beta1**self.updates), 1 - s.beta2**self.updates
        scalars = [clip, coupled, 1 - lr * decoupled, 1 - s.beta1, 1 - s.beta2]
        scalars += [step_size, correction**-0.5, s.eps]
        on_device = torch.tensor(scalars).to(self.world.device, non_blocking=True)
        for w in weights:
            tensors = (w.grad, w.master, w.state["exp_avg"], w.state["exp_avg_sq"], *w.copies)
            # Flat, and no longer views, so that all shapes share one kernel.
            self._one_pass(on_device, *(tensor.view(-1).data for tensor in tensors))

    def zero_grad(self) -> None:
        for weight in self.weights:
            for parameter in weight.parameters:
                parameter.grad = None

    def _step_with_torch(self, weights: list[Weight], lr: float, clip: float) -> None:
        s = self.settings
        fused = s.implementation == "fused"
        device = self.world.device if fused else None
        for weight in weights:  # one at a time, so that few bf16 gradients have an fp32 copy
            grad = weight.grad.float().contiguous()
            adam(
                [weight.master],
                [grad if clip == 1 else grad.mul_(clip)],
                [weight.state["exp_avg"]],
                [weight.state["exp_avg_sq"]],
                [],
                [torch.full((), self.updates - 1.0, device=device)],
                fused=fused,
                foreach=s.implementation == "foreach",
                decoupled_weight_decay=s.name == "AdamW",
                amsgrad=False,
                maximize=False,
                lr=lr,
                beta1=s.beta1,
                beta2=s.beta2,
                eps=s.eps,
                weight_decay=s.weight_decay,
            )
            weight.refresh_copies()


def _clip_update_cast(
    scalars: Tensor, grad: Tensor, master: Tensor, mean: Tensor, square: Tensor, *copies: Tensor
) -> None:
    """The same update written out. Compiled, it reads and writes each value once."""
    clip, coupled_decay, kept, rate1, rate2, step_size, unbias, eps = (scalars[i] for i in range(8))
    grad = grad.float() * clip + master * coupled_decay
    mean.add_((grad - mean) * rate1)
    square.add_((grad * grad - square) * rate2)
    master.copy_(master * kept - step_size * mean / (square.sqrt() * unbias + eps))
    for copy in copies:
        copy.copy_(master)
