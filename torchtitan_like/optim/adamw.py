"""AdamW and Adam, on flat tensors: with torch's kernels, or written out for the compiler."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchtitan_like.config.schema import Optimizer

STATE = ("exp_avg", "exp_avg_sq")
# Row length of the 2-D view. Inductor reduces up to 1,024 values in one persistent kernel, so the
# amax fuses into the update.
_ROW = 1024
_GRAPHS = 64  # one for each kind of module and of offloaded chunk, which can pass Dynamo's limit
_INDUCTOR = {
    "triton.autotune_pointwise": False,  # it would try kernels on copies of the state: gigabytes
    "score_fusion_memory_threshold": 100,  # bytes; or sharing the scalars would fuse two weights
}


class Amax(NamedTuple):
    """The updated master's amax, so that an FP8 cast need not read it again to find its scale."""

    values: Tensor  # one for each row of the 2-D view


def make_update(
    s: Optimizer,
    compile_backend: str | None,
    lr: float,
    clip: float,
    count: int,
    device: torch.device,
    peaks: bool = False,
) -> Callable[..., Amax | None]:
    """Make the `count`-th update, as a function of (grad, master, *STATE, *copies).

    It scales the gradient by `clip`, changes the master and the state in place, and casts the new
    master into each of the copies. With `peaks`, it may return the amax of a master with no copy.
    """
    if compile_backend is not None:
        coupled, decoupled = (s.weight_decay, 0) if s.name == "Adam" else (0, s.weight_decay)
        scalars = [clip, coupled, 1 - lr * decoupled, 1 - s.beta1, 1 - s.beta2]
        scalars += [lr / (1 - s.beta1**count), (1 - s.beta2**count) ** -0.5, s.eps]
        on_device = torch.tensor(scalars).to(device, non_blocking=True)
        return _CompiledUpdate(compile_backend, peaks, on_device)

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


def update_each(update: Callable, weights: list[list[Tensor]]) -> list[Amax | None]:
    """Call `update(*tensors)` for each weight, all in one call if it is compiled.

    With a compiled call for each, the host would take longer than the GPU.
    """
    if isinstance(update, _CompiledUpdate) and weights:
        return update.each(weights, dynamic=False)  # fixed sizes compile sooner
    return [update(*tensors) for tensors in weights]


@dataclass(frozen=True)
class _CompiledUpdate:
    backend: str
    amax: bool
    scalars: Tensor

    def __call__(self, *tensors: Tensor) -> Amax | None:
        return self.each([list(tensors)], dynamic=True)[0]  # offloaded chunks vary in size

    def each(self, weights: list[list[Tensor]], dynamic: bool) -> list[Amax | None]:
        shaped = []
        for tensors in weights:
            # A kernel loads several values at once only if it knows that they fill its rows.
            size = tensors[0].numel()
            if size % _ROW == 0 and size > _ROW:
                tensors = [tensor.view(-1, _ROW) for tensor in tensors]
            # `data` hides that they are views, so that all blocks share one graph.
            shaped.append([tensor.data for tensor in tensors])
        with torch._dynamo.config.patch(recompile_limit=_GRAPHS):
            found = _compiled(self.backend, dynamic)(self.scalars, shaped, self.amax)
        return [None if values is None else Amax(values) for values in found]


def _update_all(scalars: Tensor, weights: list[list[Tensor]], amax: bool) -> list[Tensor | None]:
    found = []
    for grad, master, mean, square, *copies in weights:
        if in_rows := grad.dim() == 2:
            torch._check(grad.shape[1] == _ROW)
        _clip_update_cast(scalars, grad, master, mean, square, *copies)
        found.append(master.abs().amax(dim=1) if amax and in_rows and not copies else None)
    return found


def _clip_update_cast(
    scalars: Tensor, grad: Tensor, master: Tensor, mean: Tensor, square: Tensor, *copies: Tensor
) -> None:
    """Clip, update and cast. Compiled, this reads and writes each value once."""
    clip, coupled_decay, kept, rate1, rate2, step_size, unbias, eps = (scalars[i] for i in range(8))
    grad = grad.float() * clip + master * coupled_decay
    mean.add_((grad - mean) * rate1)
    square.add_((grad * grad - square) * rate2)
    master.copy_(master * kept - step_size * mean / (square.sqrt() * unbias + eps))
    for copy in copies:
        copy.copy_(master)


@cache
def _compiled(backend: str, dynamic: bool) -> Callable:
    options: Any = _INDUCTOR if backend == "inductor" else None
    return torch.compile(
        _update_all, backend=backend, options=options, fullgraph=True, dynamic=dynamic
    )
