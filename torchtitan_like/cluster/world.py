"""The device, the process group, and this rank's place among the others."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan_like.config.schema import Comm, Parallelism
from torchtitan_like.errors import UserError

# Waits on the host group are for slow work, such as tokenizing or writing a checkpoint. A rank
# that dies closes its sockets, which ends the wait at once.
_HOST_TIMEOUT = timedelta(days=7)
# It has a public name from torch 2.14 on.
_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


@dataclass(frozen=True)
class World:
    """Ranks are laid out as (pp, dp_replicate, dp_shard, cp, tp). Every axis exists, even at 1."""

    device: torch.device
    rank: int
    size: int
    pp: DeviceMesh
    fsdp: DeviceMesh  # (dp_replicate, dp_shard x cp): context-parallel ranks share weights too
    cp: DeviceMesh
    tp: DeviceMesh
    stage: DeviceMesh  # all ranks that hold the same layers
    dp_rank: int  # which of the dp_size slices of the global batch this rank takes
    dp_size: int
    host: dist.ProcessGroup | None  # all ranks, on gloo; None when there is nobody to talk to
    fake: bool  # one rank of many, with no communication

    def sum(self, tensor: Tensor) -> Tensor:
        """Add a device tensor up over all ranks, in place."""
        if self.host is not None:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Collect every rank's value, in rank order, without touching the device."""
        if self.host is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host)
        return values

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Raise any rank's UserError from this block on all ranks, so that none is left waiting."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        messages = self.gather(message)
        for rank, message in enumerate(messages):
            if message is not None:
                raise UserError(message if all(messages) else f"On rank {rank}: {message}")

    together = sync_errors  # its released name

    def set_timeout(self, seconds: int) -> None:
        if self.host is not None:
            axes = (self.pp, self.fsdp, self.cp, self.tp, self.stage)
            for group in (None, *(group for axis in axes for group in axis.get_all_groups())):
                _set_timeout(timedelta(seconds=seconds), group)


@contextmanager
def open_world(layout: Parallelism, comm: Comm) -> Iterator[World]:
    """Join the other ranks. A process group that the caller has started is used, and left open."""
    ours = not dist.is_initialized()
    world = join_world(layout, comm)
    yield world
    # Only on success: after an error the other ranks may never reach these calls.
    world.gather(None)
    if ours:
        dist.destroy_process_group()


def join_world(layout: Parallelism, comm: Comm) -> World:
    degrees = {
        "pp": layout.pipeline_parallel_degree,
        "dp_replicate": layout.data_parallel_replicate_degree,
        "dp_shard": layout.data_parallel_shard_degree,
        "cp": layout.context_parallel_degree,
        "tp": layout.tensor_parallel_degree,
    }
    pp, replicate, shard, cp, tp = degrees.values()
    size, fake = pp * replicate * shard * cp * tp, comm.mode == "fake_backend"
    if not dist.is_initialized():
        _start_process_group(size, fake, timedelta(seconds=comm.init_timeout_seconds))
    if dist.get_world_size() != size:
        raise UserError(
            f"The config is for {size} rank(s), but the process group has "
            f"{dist.get_world_size()}. Load it with that world size."
        )
    on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    weights = init_device_mesh(
        device.type,
        (pp, replicate, shard * cp, tp),
        mesh_dim_names=("pp", "dp_replicate", "fsdp", "tp"),
    )

    def axis(rows: Tensor) -> DeviceMesh:
        # Not a second mesh, whose unused axes would each cost a group's threads and sockets.
        group, _ = dist.new_subgroups_by_enumeration(rows.tolist())
        return DeviceMesh.from_group(group, device.type)

    ranks = torch.arange(size)
    world = World(
        device=device,
        rank=dist.get_rank(),
        size=size,
        pp=weights["pp"],
        fsdp=weights["dp_replicate", "fsdp"],
        cp=axis(ranks.view(-1, cp, tp).transpose(1, 2).reshape(-1, cp)),
        tp=weights["tp"],
        stage=axis(ranks.view(pp, -1)),
        dp_rank=dist.get_rank() // (cp * tp) % (replicate * shard),
        dp_size=replicate * shard,
        host=None if size == 1 or fake else dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT),
        fake=fake,
    )
    world.set_timeout(comm.init_timeout_seconds)
    return world


def _start_process_group(size: int, fake: bool, timeout: timedelta) -> None:
    backend = "gloo"
    if torch.cuda.is_available():
        backend, index = "nccl", int(os.environ.get("LOCAL_RANK", "0"))
        if index >= torch.cuda.device_count():
            raise UserError(
                f"Local rank {index} has no GPU: this machine has {torch.cuda.device_count()}. "
                "Lower NGPU or torchrun's --nproc_per_node."
            )
        torch.cuda.set_device(index)
    if fake:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        rank = int(os.environ.get("RANK", "0"))
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    elif size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    elif "RANK" not in os.environ:
        raise UserError(
            f"WORLD_SIZE is {size}, but RANK is not set. Start the ranks with torchrun, or unset "
            "WORLD_SIZE to run one process."
        )
    else:
        store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
        store.set_timeout(timeout)
        store = _store_of_this_start(store, rank, ranks, timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)


def _store_of_this_start(
    store: dist.Store, rank: int, ranks: int, timeout: timedelta
) -> dist.Store:
    """Give this start of the job a key prefix of its own, which rank 0 hands out.

    torchrun (to 2.13 at least) keeps its store over a restart, with the dead ranks' addresses. The
    restart count cannot be the prefix, since nodes need not agree on it.
    """
    if rank != 0:
        prefix = store.get(f"start/{store.add('start/asked', 1)}").decode()
        store.add(f"{prefix}/joined", 1)
        return dist.PrefixStore(prefix, store)
    prefix, answered, began = uuid.uuid4().hex, 0, time.monotonic()
    while (joined := 1 + store.add(f"{prefix}/joined", 0)) < ranks:
        if time.monotonic() - began > timeout.total_seconds():
            raise UserError(
                f"Only {joined} of {ranks} ranks started within comm.init_timeout_seconds. Look at "
                "the other nodes' logs, or raise it."
            )
        for _ in range(store.add("start/asked", 0) - answered):
            answered += 1
            store.set(f"start/{answered}", prefix)
        time.sleep(0.01)
    return dist.PrefixStore(prefix, store)
