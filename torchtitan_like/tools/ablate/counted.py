"""The trainer, with the collectives of one step counted: a variant's entry point under torchrun.

Every collective, whether from FSDP, a pipeline, a compiled graph or Transformer Engine, ends in one
of torch's `c10d` ops. So for one step those ops get a kernel in front, which counts and passes on.
Unlike a dispatch mode it recompiles nothing, and the steps that are timed never see it.
"""

from torchtitan_like.runtime.command_line import read_command_line

if __name__ == "__main__":
    CONFIG = read_command_line()

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.cluster.world import World
from torchtitan_like.data import Batch
from torchtitan_like.errors import exit_on_user_error, writing
from torchtitan_like.runtime.step import Step

COUNTED_STEP = 2  # the first also compiles, warms pipelines up and finds FP8's scales

# c10d's op -> what it is, and its argument that holds the whole tensor
_OPS = {
    "_allgather_base_": ("all_gather", 0),
    "allgather_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "alltoall_base_": ("all_to_all", 1),
    "alltoall_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "send": ("send", 0),
}

Counts = dict[str, dict[str, list[int]]]  # axis -> op -> [calls, bytes]


@contextmanager
def counting(world: World, experts: DeviceMesh | None = None) -> Iterator[Counts]:
    """Count this rank's collectives inside the block. Its sums over the world are "other"."""
    meshes = {
        "fsdp": world.fsdp["fsdp"],
        "replicate": world.fsdp["dp_replicate"],
        "tp": world.tp,
        "cp": world.cp,
        "pp": world.pp,
    }
    axes = {mesh.get_group().group_name: axis for axis, mesh in meshes.items()}
    sharding = {meshes["fsdp"].get_group().group_name: "fsdp"}
    if experts is not None:
        axes.setdefault(experts["dp_replicate"].get_group().group_name, "replicate")
        sharding.setdefault(experts["fsdp"].get_group().group_name, "expert_fsdp")
    counts: Counts = {}

    def count(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        op, whole = _OPS[name]
        boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(boxed).group_name  # type: ignore[attr-defined]
        axis = axes.get(group, "other")
        # Axes that span the world share one group, with each other and with the step's sums.
        if op == "all_reduce" and _is_called_by(World.sum):
            axis = "other"
        elif op == "all_to_all" and experts is not None:
            axis = "ep"
        elif group in sharding and name.endswith("_base_"):  # the other axes have other ops
            axis = sharding[group]
        entry = counts.setdefault(axis, {}).setdefault(op, [0, 0])
        entry[0] += 1
        entry[1] += _bytes(args[whole])
        rest = keys.remove(torch._C.DispatchKey.BackendSelect)  # type: ignore[attr-defined]
        return getattr(torch.ops.c10d, name).default.redispatch(rest, *args, **kwargs)

    library = torch.library.Library("c10d", "IMPL")
    try:
        for name in _OPS:
            library.impl(name, partial(count, name), "BackendSelect", with_keyset=True)
        yield counts
    finally:
        library._destroy()


def _is_called_by(function: Any) -> bool:
    return any(frame.f_code is function.__code__ for frame, _ in traceback.walk_stack(None))


def _bytes(tensors: Tensor | list) -> int:
    return tensors.nbytes if isinstance(tensors, Tensor) else sum(map(_bytes, tensors))


@contextmanager
def counting_one_step() -> Iterator[list[Counts]]:
    """Around `train`. The list gets each rank's counts, on every rank."""
    forward_backward, steps = Step.forward_backward, 0
    ranks: list[Counts] = []

    def counted(self: Step, batch: Batch) -> Tensor:
        nonlocal steps
        steps += 1
        if steps != COUNTED_STEP:
            return forward_backward(self, batch)
        degree = self.balance and self.balance.config.parallelism.expert_parallel_degree
        with counting(self.world, self.world.expert_mesh(degree) if degree else None) as counts:
            loss = forward_backward(self, batch)
        ranks.extend(self.world.gather(counts))
        return loss

    Step.forward_backward = counted
    try:
        yield ranks
    finally:
        Step.forward_backward = forward_backward


if __name__ == "__main__":
    import os

    from torchtitan_like.cluster.machine import device_name
    from torchtitan_like.train import train

    with exit_on_user_error(), counting_one_step() as counts_of_ranks:
        device = train(CONFIG).step.world.device
        facts = {"device": device_name(device), "torch": torch.__version__}
        path = Path(CONFIG.job.dump_folder, "collectives.json")
        if os.environ.get("RANK", "0") == "0":
            with writing(path):
                path.write_text(json.dumps(facts | {"ranks": counts_of_ranks}))
