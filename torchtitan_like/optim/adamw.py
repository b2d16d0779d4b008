"""AdamW and Adam, on flat tensors: with torch's kernels, or written out for the compiler."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan_like.config.schema import Optimizer
from torchtitan_like.optim.fused import Amax, Scalar, fuse

STATE = ("exp_avg", "exp_avg_sq")


def make_update(
    s: Optimizer,
    compile_backend: str | None,
    lr: float,
    clip: Scalar,
    count: int,
    device: torch.device,
    amax: bool,
) -> Callable[..., Amax | None]:
    """Make the `count`-th update, as a function of (grad, master, *STATE, *copies).

    It scales the gradient by `clip`, changes the master and the state in place, and casts the new
    master into each of the copies. With `amax`, it may return the amax of a master with no copy.
    """
    if compile_backend is not None:
        coupled, decoupled = (s.weight_decay, 0) if s.name == "Adam" else (0, s.weight_decay)
        scalars = [clip, coupled, 1 - lr * decoupled, 1 - s.beta1, 1 - s.beta2]
        scalars += [lr / (1 - s.beta1**count), (1 - s.beta2**count) ** -0.5, s.eps]
        return fuse(_clip_update_cast, scalars, compile_backend, device, amax)

    def update(grad: Tensor, master: Tensor, mean: Tensor, square: Tensor, *copies: Tensor) -> None:
        grad, fused = grad.float(), s.implementation == "fused"
        adam(
            [master],
            [grad if clip == 1 else grad.mul_(clip)],
            [mean],
            [square],
            [],
            [torch.full((), count - 1.0, device=device if fused else None)],
            fused=fused,
            foreach=s.implementation == "foreach",
            decoupled_weight_decay=s.name != "Adam",
            amsgrad=False,
            maximize=False,
            lr=lr,
            beta1=s.beta1,
            beta2=s.beta2,
            eps=s.eps,
            weight_decay=s.weight_decay,
        )
        for copy in copies:
            copy.copy_(master)

    return update


def _clip_update_cast(
    scalars: Tensor, grad: Tensor, master: Tensor, mean: Tensor, square: Tensor, *copies: Tensor
) -> Tensor | None:
    clip, coupled_decay, kept, rate1, rate2, step_size, unbias, eps = (scalars[i] for i in range(8))
    grad = grad.float() * clip + master * coupled_decay
    mean.add_((grad - mean) * rate1)
    square.add_((grad * grad - square) * rate2)
    master.copy_(master * kept - step_size * mean / (square.sqrt() * unbias + eps))
    for copy in copies:
        copy.copy_(master)
    return None if copies else master
