"""Measure a cluster's links, and write a file for comm.links and the planner's --links.

Start it with torchrun on every GPU of one node, or of several to measure the network too.
"""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchtitan_like.cluster.start import start_process_group, wait_for_gloo_threads
from torchtitan_like.config.comm import Comm
from torchtitan_like.emulation.emulator import find_links
from torchtitan_like.emulation.links import (
    LARGE_CHUNK,
    MEASURED_OPS,
    MIB,
    Curve,
    Links,
    Network,
    Node,
)
from torchtitan_like.emulation.preset_files import as_toml
from torchtitan_like.errors import UserError, refuse_url, writing
from torchtitan_like.launcher import launched_world_size, ranks_here
from torchtitan_like.log import log
from torchtitan_like.tools.arguments import Parser

_SMALLEST = MIB // 32
_ROUNDS, _CALLS = 3, 10
_LEAST_LARGEST_MIB = 256


def main(argv: list[str]) -> None:
    parser = Parser(prog="measure_links", description=__doc__, allow_abbrev=False)
    parser.add_argument("output", metavar="LINKS.toml", help="the file to write")
    parser.add_argument(
        "--largest",
        type=int,
        choices=[2**power for power in range(14)],
        default=2048,
        metavar="MIB",
        help="the largest tensor, a power of two up to 8192 (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    refuse_url(options.output, "The output")
    path, ranks, gpus = (
        Path(os.path.expanduser(options.output)),
        launched_world_size(),
        ranks_here(),
    )
    if gpus < 2 or ranks % gpus:
        raise UserError(
            f"There are {ranks} rank(s), with {gpus} on this node. Start this with torchrun "
            "--nproc_per_node=N, with the same N of 2 or more on each node."
        )
    if options.largest < _LEAST_LARGEST_MIB and torch.cuda.is_available():
        raise UserError(
            f"--largest is {options.largest}, but the largest tensor gives a link's bandwidth, and "
            f"a GPU's link does not reach that below {_LEAST_LARGEST_MIB} MiB. Raise it."
        )
    if os.environ.get("RANK") == "0":
        _check_output(path)

    start_process_group(ranks, Comm())
    links, comment = measure(gpus, options.largest * MIB)
    if dist.get_rank() == 0:
        with writing(path):
            path.write_text(as_toml(links, comment), encoding="utf-8")
        log.info(f"{comment}\nWrote {path}. Give it as comm.links, or to plan.py as --links.")
    dist.barrier()
    dist.destroy_process_group()
    wait_for_gloo_threads()


def _check_output(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} exists. Remove it, or choose another file.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def measure(gpus: int, largest: int) -> tuple[Links, str]:
    """Time all nodes' groups at once, as a job uses them. Also return what was measured."""
    preset, nodes = find_links(None), dist.get_world_size() // gpus
    group, _ = dist.new_subgroups(gpus)
    sizes = [_SMALLEST]
    while sizes[-1] < largest:
        sizes.append(2 * sizes[-1])
    times: dict[str, Curve] = {
        op: tuple((size, _seconds(op, size, group)) for size in sizes) for op in MEASURED_OPS
    }
    node = Node(gpus, preset.node.sms, times)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    comment = f"Measured on {nodes} node(s) of {gpus} x {device}, with torch {torch.__version__}.\n"
    if nodes == 1:
        comment += f"The SMs and [network] were not measured, and are the preset {preset.name}'s."
        return Links("measured", node, preset.network), comment
    comment += f"The SMs were not measured, and are the preset {preset.name}'s."
    return Links("measured", node, _network(node, nodes, largest, preset.network)), comment


def _network(node: Node, nodes: int, largest: int, preset: Network) -> Network:
    """Fit the network's three figures to all-gathers."""
    ranks = nodes * node.gpus
    # With one rank in each node, a ring has one card, and all of a node's cards are busy at once.
    rail, _ = dist.new_subgroups_by_enumeration(torch.arange(ranks).view(nodes, -1).T.tolist())
    bandwidth = largest * (nodes - 1) / nodes / _seconds("all_gather", largest, rail)

    def ring_step(chunk: int) -> float:
        size = chunk * ranks
        on_wire = chunk * (ranks - 1) / min(node.gpus * bandwidth, node.bandwidth)
        rest = _seconds("all_gather", size, dist.group.WORLD) - on_wire
        return max((rest - node.times["all_gather"][0][1]) / (ranks - 1), 1e-7)

    large = max(min(LARGE_CHUNK, largest // ranks), 16)
    return replace(preset, bandwidth=bandwidth, latency=ring_step(16), ring_step=ring_step(large))


def collective(op: str, size: int, group: Any, device: str) -> Callable[..., Any]:
    """Make the tensors for an op on a whole tensor of about `size` bytes, and return its call."""
    ranks = group.size()
    whole = torch.zeros(max(size // 4 // ranks, 1) * ranks, device=device)
    if op == "all_reduce":
        return partial(dist.all_reduce, whole, group=group)
    if op == "all_to_all":
        return partial(dist.all_to_all_single, torch.empty_like(whole), whole, group=group)
    if op == "send":
        return partial(_pass_round, whole, torch.empty_like(whole), group)
    own = whole.new_zeros(len(whole) // ranks)
    # torch 2.13 renamed these two.
    if op == "all_gather":
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return partial(gather, whole, own, group=group)
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return partial(scatter, own, whole, group=group)


def _pass_round(sent: torch.Tensor, received: torch.Tensor, group: dist.ProcessGroup) -> None:
    rank, ranks = group.rank(), group.size()
    transfers = [
        dist.P2POp(dist.isend, sent, group=group, group_peer=(rank + 1) % ranks),
        dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - 1) % ranks),
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()


def _seconds(op: str, size: int, group: Any) -> float:
    """Time calls back to back, on the slowest rank. The first round warms the group up."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    call, times = collective(op, size, group, device), []
    for _ in range(1 + _ROUNDS):
        dist.barrier()
        times.append(_on_gpu(call) if device == "cuda" else _on_cpu(call))
    slowest = torch.tensor(statistics.median(times[1:]) / _CALLS, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def _on_gpu(call: Callable[[], Any]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(4_000_000)  # cycles in which the host gets ahead, so that it is not timed
    call()  # which lines the ranks up
    start.record()
    for _ in range(_CALLS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _on_cpu(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return time.perf_counter() - began
