"""AdamW's rule, on flat tensors: with torch's kernels, or written out for the compiler."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan_like.config.schema import Optimizer

STATE = ("exp_avg", "exp_avg_sq")  # fp32 tensors shaped like the weight, which start at zero
_ROW = 1024  # the longest that Inductor reduces without a loop, and so at no cost


class Peaks(NamedTuple):
    """They spare an FP8 cast a pass over the new master."""

    values: Tensor  # the largest magnitude in each of its pieces


def make_update(
    s: Optimizer,
    compile_backend: str | None,
    lr: float,
    clip: float,
    count: int,
    device: torch.device,
    peaks: bool = False,
) -> Callable[..., Peaks | None]:
    """The `count`-th update, as a function of (grad, master, *STATE, *copies).

    It scales the gradient by `clip`, changes the master and the state in place, and casts the new
    master into each of the copies. With `peaks`, it may return those of a master that has no copy.
    """
    if compile_backend is not None:
        coupled, decoupled = (s.weight_decay, 0) if s.name == "Adam" else (0, s.weight_decay)
        scalars = [clip, coupled, 1 - lr * decoupled, 1 - s.beta1, 1 - s.beta2]
        scalars += [lr / (1 - s.beta1**count), (1 - s.beta2**count) ** -0.5, s.eps]
        on_device = torch.tensor(scalars).to(device, non_blocking=True)
        return partial(_in_one_pass, compile_backend, peaks, on_device)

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


def _in_one_pass(backend: str, peaks: bool, scalars: Tensor, *tensors: Tensor) -> Peaks | None:
    # `data` hides that they are views, so that all shapes share one kernel.
    size, has_copy = len(tensors[0]), len(tensors) > 2 + len(STATE)
    if size % _ROW or size == _ROW:
        _compiled(_clip_update_cast, backend)(scalars, *(tensor.data for tensor in tensors))
        return None
    rows = (tensor.view(-1, _ROW).data for tensor in tensors)
    if peaks and not has_copy:
        return Peaks(_compiled(_with_peaks, backend)(scalars, *rows))
    _compiled(_on_rows, backend)(scalars, *rows)
    return None


def _with_peaks(scalars: Tensor, grad: Tensor, master: Tensor, *state: Tensor) -> Tensor:
    _on_rows(scalars, grad, master, *state)
    return master.abs().amax(dim=1)


def _on_rows(scalars: Tensor, grad: Tensor, *others: Tensor) -> None:
    # A kernel loads several values at once only if it knows that their number divides the size.
    torch._check(grad.shape[1] == _ROW)
    _clip_update_cast(scalars, grad, *others)


def _clip_update_cast(
    scalars: Tensor, grad: Tensor, master: Tensor, mean: Tensor, square: Tensor, *copies: Tensor
) -> None:
    """Compiled, this reads and writes each value once."""
    clip, coupled_decay, kept, rate1, rate2, step_size, unbias, eps = (scalars[i] for i in range(8))
    grad = grad.float() * clip + master * coupled_decay
    mean.add_((grad - mean) * rate1)
    square.add_((grad * grad - square) * rate2)
    master.copy_(master * kept - step_size * mean / (square.sqrt() * unbias + eps))
    for copy in copies:
        copy.copy_(master)


@cache
def _compiled(function: Callable, backend: str) -> Callable:
    # Autotuning would try each kernel on copies of the largest weight's state: gigabytes.
    options: Any = {"triton.autotune_pointwise": False} if backend == "inductor" else None
    return torch.compile(function, backend=backend, options=options, fullgraph=True, dynamic=True)
