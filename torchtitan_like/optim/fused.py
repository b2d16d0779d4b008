"""An elementwise update, compiled so that it reads and writes each value once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Row length of the 2-D view. Inductor reduces up to 1,024 values in one persistent kernel, so the
# amax fuses into the update.
_ROW = 1024
_GRAPHS = 64  # one for each kind of module and of offloaded chunk, which can pass Dynamo's limit
_INDUCTOR = {
    "triton.autotune_pointwise": False,  # it would try kernels on copies of the state: gigabytes
    "score_fusion_memory_threshold": 100,  # bytes; or sharing the scalars would fuse two weights
}

Scalar = float | Tensor  # a number on the host, or a 0-dim tensor on the device


class Amax(NamedTuple):
    """The updated master's amax, so that an FP8 cast need not read it again to find its scale."""

    values: Tensor  # one for each row of the 2-D view


def fuse(
    function: Callable, scalars: list[Scalar], backend: str | None, device: torch.device, amax: bool
) -> Callable[..., Amax | None]:
    """Bind `function(scalars, *tensors)`, and compile it unless `backend` is None.

    `function` returns the master if it cast it into no copy. With `amax`, that gives an `Amax`.
    """
    if backend is None:
        return partial(function, scalars)
    known = [0.0 if isinstance(x, Tensor) else x for x in scalars]
    values = torch.tensor([*known, 1.0]).to(device, non_blocking=True)
    for place, x in enumerate(scalars):
        if isinstance(x, Tensor):
            values[place] = x
    return _Fused(function, backend, amax, values)


def run_only_if(condition: Tensor, updates: list[Callable]) -> bool:
    """Make the updates depend on a flag on the device, and tell whether to call them.

    If all are compiled, their kernels read the flag. Otherwise the host waits for it.
    """
    compiled = [update for update in updates if isinstance(update, _Fused)]
    if len(compiled) < len(updates):
        return bool(condition)
    for update in compiled:
        update.scalars[-1] = condition
    return True


def update_each(update: Callable, weights: list[list[Tensor]]) -> list[Amax | None]:
    """Call `update(*tensors)` for each weight, all in one call if it is compiled.

    With a compiled call for each, the host would take longer than the GPU.
    """
    if isinstance(update, _Fused) and weights:
        return update.each(weights, dynamic=False)  # fixed sizes compile sooner
    return [update(*tensors) for tensors in weights]


@dataclass(frozen=True)
class _Fused:
    function: Callable
    backend: str
    amax: bool
    scalars: Tensor  # the function's, and then a flag: at 0, no master or state changes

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
            found = _compiled(self.backend, dynamic)(self.function, self.scalars, shaped, self.amax)
        return [None if values is None else Amax(values) for values in found]


def _update_all(
    function: Callable, scalars: Tensor, weights: list[list[Tensor]], amax: bool
) -> list[Tensor | None]:
    found = []
    for tensors in weights:
        if in_rows := tensors[0].dim() == 2:
            torch._check(tensors[0].shape[1] == _ROW)
        master = _unless_skipped(function, scalars, *tensors)
        found.append(master.abs().amax(dim=1) if amax and in_rows and master is not None else None)
    return found


def _unless_skipped(
    function: Callable, scalars: Tensor, grad: Tensor, *held: Tensor
) -> Tensor | None:
    """Call `function`, and keep its changes only if the last of the scalars is not 0.

    The clones cost nothing, since Inductor fuses them into the update's kernel.

    `held` is the master and the state, which are fp32, and then any copies of the master. A
    narrower copy is cast again from the master that was kept, so that no kernel has to read it.
    """
    changed = [x.clone() if x.dtype == torch.float32 else x for x in held]
    master = function(scalars[:-1], grad, *changed)
    for x, new in zip(held, changed, strict=True):
        x.copy_(new.where(scalars[-1] != 0, x) if x.dtype == torch.float32 else held[0])
    return None if master is None else held[0]


@cache
def _compiled(backend: str, dynamic: bool) -> Callable:
    options: Any = _INDUCTOR if backend == "inductor" else None
    return torch.compile(
        _update_all, backend=backend, options=options, fullgraph=True, dynamic=dynamic
    )
