"""Checks that emulated collectives take the time that the link model and arithmetic predict.

It needs a GPU to itself, and fails if a checked time is more than 5% off.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.distributed as dist

from torchtitan_like.config.load import read_config
from torchtitan_like.emulation import emulator
from torchtitan_like.emulation.links import MIB, Links, Span
from torchtitan_like.errors import UserError
from torchtitan_like.tools.measure_links import collective
from torchtitan_like.tools.tables import as_columns

TOLERANCE = 0.05
_NODES = 8
_SIZES = [MIB * 4**power for power in range(6)]  # 1 MiB to 1 GiB
_OPS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")
_HEAD_START_CYCLES = 20_000_000  # about 10 ms, in which the host queues what is timed


class Check(NamedTuple):
    name: str
    predicted: float
    measured: float
    is_checked: bool = True  # if not, the prediction is only there to compare with

    @property
    def error(self) -> float:
        return self.measured / self.predicted - 1


def check_emulation(overrides: list[str]) -> None:
    if not torch.cuda.is_available():
        raise UserError("The emulation workload times GPU kernels, and this machine has no GPU.")
    links = emulator.find_links(read_config(overrides).comm.links)
    running = emulator.start(0, _NODES * links.node.gpus, links)
    checks = [*_lone_collectives(links), *_overlaps(running, links)]
    on_host = _host_seconds()
    dist.destroy_process_group()

    rows = [["case", "predicted ms", "measured ms", "off by"]]
    for check in checks:
        name = check.name if check.is_checked else f"{check.name} (not checked)"
        times = (f"{seconds * 1e3:.4f}" for seconds in (check.predicted, check.measured))
        rows.append([name, *times, f"{check.error:+.1%}"])
    print(as_columns(rows, left=1))
    print(f"The host takes {on_host * 1e6:.0f} microseconds to start a collective and wait for it.")
    if missed := [x.name for x in checks if x.is_checked and abs(x.error) > TOLERANCE]:
        raise UserError(
            f"These are more than {TOLERANCE:.0%} off: {'; '.join(missed)}. Is another process "
            "using the GPU?"
        )


def _lone_collectives(links: Links) -> Iterator[Check]:
    gpus = links.node.gpus
    groups = {
        "in a node": list(range(gpus)),
        "across nodes": list(range(0, _NODES * gpus, gpus)),
        "on all ranks": list(range(_NODES * gpus)),
    }
    for where, ranks in groups.items():
        group, span = dist.new_group(ranks), Span.of(ranks, 0, gpus)
        for op in _OPS:
            for size in _SIZES:
                predicted = links.cost(op, size, span).seconds
                count = 20 if predicted < 1e-3 else 2
                measured = _seconds(collective(op, size, group, "cuda"), count)
                yield Check(f"{op} of {size // MIB} MiB {where}", predicted, measured)


def _overlaps(running: emulator.Emulator, links: Links) -> Iterator[Check]:
    """Put an all-gather beside, or after, work whose own time is known."""
    gpus, size = links.node.gpus, 1024 * MIB
    node, same_links = (dist.new_group(list(range(gpus))) for _ in range(2))
    across = dist.new_group(list(range(0, _NODES * gpus, gpus)))
    cost = links.cost("all_gather", size, Span(gpus, gpus))
    link = cost.seconds
    gather, rival = (collective("all_gather", size, x, "cuda") for x in (node, same_links))
    elsewhere = collective("all_gather", size // 16, across, "cuda")
    # These need one SM and no memory, so a collective beside them costs them nothing.
    long_work, short_work = (partial(torch.cuda._sleep, x) for x in (12_000_000, 1_500_000))
    long, short = _seconds(long_work), _seconds(short_work)

    def one_after_the_other() -> None:
        gather(async_op=True).wait()
        long_work()

    def beside(work: Callable) -> None:
        started = gather(async_op=True)
        work()
        started.wait()

    cases: dict[str, tuple[Callable, float, float]] = {
        "no overlap": (one_after_the_other, link + long, link),
        "full overlap": (partial(beside, long_work), max(link, long), max(link - long, 0)),
        "part overlap": (partial(beside, short_work), max(link, short), max(link - short, 0)),
    }
    for name, (case, total, exposed) in cases.items():
        for how, run in (("", case), (", in a CUDA graph", _captured(case))):
            yield Check(name + how, total, _seconds(run))
            running.take_times()
            _seconds(run, count=1, rounds=1)
            busy, waited = (sum(times.values()) for times in running.take_times())
            yield Check(f"{name}{how}: reported link time", link, busy)
            # Where nothing should be exposed, compare what was hidden.
            if exposed:
                yield Check(f"{name}{how}: reported as exposed", exposed, waited)
            else:
                yield Check(f"{name}{how}: reported as hidden", link, busy - waited)

    def with_another(other: Callable) -> None:
        beside(lambda: other(async_op=True).wait())

    shared = max(2 * cost.node_load, 1) * link
    yield Check("two groups on one link", shared, _seconds(partial(with_another, rival)))
    yield Check("two groups on two links", link, _seconds(partial(with_another, elsewhere)))
    yield Check("one group twice", 2 * link, _seconds(partial(with_another, gather)))

    sent = torch.zeros(size // 4, dtype=torch.uint8, device="cuda")
    for where, peer, span in (("in a node", 1, Span(2, 2)), ("across nodes", gpus, Span(2, 1))):
        for op, start in (("send", dist.isend), ("recv", dist.irecv)):
            measured = _seconds(partial(lambda start, peer: start(sent, peer).wait(), start, peer))
            yield Check(
                f"{op} of 256 MiB {where}", links.cost(op, size // 4, span).seconds, measured
            )

    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")

    def matmuls() -> None:
        for _ in range(6):
            matrix @ matrix

    taken = cost.sms / torch.cuda.get_device_properties().multi_processor_count
    yield Check(
        "beside matmuls, which lose its SMs",
        _seconds(matmuls) + link * taken,
        _seconds(partial(beside, matmuls)),
        is_checked=False,  # how a matmul copes with fewer SMs is cuBLAS's affair
    )
    yield _peer_copy(links, cast(dist.ProcessGroup, node))  # rank 0 is a member of this group


def _peer_copy(links: Links, group: dist.ProcessGroup) -> Check:
    """Time one of async-TP's reads of a peer's memory."""
    from torch.distributed import _symmetric_memory

    own = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    workspace = _symmetric_memory.get_symm_mem_workspace(group.group_name, own.nbytes)
    theirs = workspace.get_buffer(1, own.shape, own.dtype)
    measured = _seconds(partial(own.copy_, theirs), count=10)
    return Check("async-TP's copy of 64 MiB", own.nbytes / links.node.bandwidth, measured)


def _host_seconds(count: int = 200) -> float:
    gather = collective("all_gather", MIB, dist.group.WORLD, "cuda")
    began = time.perf_counter()
    for _ in range(count):
        gather(async_op=True).wait()
    return (time.perf_counter() - began) / count


def _captured(work: Callable) -> Callable:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def _seconds(work: Callable, count: int = 4, rounds: int = 3) -> float:
    """Time `work` on the GPU, back to back as nccl-tests does."""
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for _ in range(count):
            work()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / count)
    return statistics.median(times)
