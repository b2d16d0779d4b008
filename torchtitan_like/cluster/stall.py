"""Describes what a rank is doing when the job has stalled, and works out which rank is to blame."""

import json
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# A thread whose innermost frame is in one of these files is waiting for another rank.
_WAITS = ("torch/distributed/", "cluster/exchange.py", "parallel/pipeline.py")
_IDLE = ("/threading.py", "/concurrent/futures/thread.py")
_FRAMES_SHOWN = 6


@dataclass(frozen=True)
class Report:
    """A rank's answer to the watchdog."""

    step: int
    waits_in: str | None  # the collective, if it is waiting for other ranks
    stack: str
    error: str | None = None  # set by a rank that has left the job with an exception


def report(step: int, failed_collective: str | None) -> Report:
    """Describe this rank, from the watchdog's thread."""
    frames, main = sys._current_frames(), threading.main_thread()
    stacks = {
        thread: traceback.extract_stack(frames[thread.ident])
        for thread in threading.enumerate()
        if thread.ident in frames and (thread is main or thread.name.startswith("checkpoint"))
    }
    # The main thread may only be waiting for a save, and then the busy saving thread says more.
    busy = [stack for stack in stacks.values() if not stack[-1].filename.endswith(_IDLE)]
    stuck = [stack for stack in busy if not any(name in stack[-1].filename for name in _WAITS)]
    # On a GPU, a rank waits for a collective wherever the host next waits for the device.
    collective = failed_collective or _unfinished_collective()
    is_waiting = stuck in ([], [stacks[main]]) if collective else bool(busy) and not stuck
    shown = (stuck or busy or [stacks[main]])[-1][-_FRAMES_SHOWN:]
    lines = (f"  {each.filename}:{each.lineno} in {each.name}" for each in shown)
    return Report(step, (collective or "a collective") if is_waiting else None, "\n".join(lines))


def _unfinished_collective() -> str | None:
    """Ask torch's flight recorder for the oldest collective that this rank has not finished."""
    c10d = torch._C._distributed_c10d
    dump = "_dump_nccl_trace_json" if dist.get_backend() == "nccl" else "_dump_fr_trace_json"
    return oldest_unfinished(json.loads(getattr(c10d, dump)(True, False)).get("entries", []))


def oldest_unfinished(entries: list[dict[str, Any]]) -> str | None:
    """Name the first entry of a flight record that has not ended.

    A pipeline's batch of sends and receives has an entry for each, and then a "coalesced" one.
    Only that last entry is ever marked as ended (pytorch#137969), so it stands for the others.
    """
    oldest, is_batch = None, {}
    for entry in reversed(entries):
        name, group = entry["profiling_name"], str(entry["process_group"])
        if not name.partition(":")[2].startswith(("send", "recv")):
            is_batch[group] = name.endswith(":coalesced")
        elif is_batch.get(group):
            continue
        if not entry["retired"] and entry["state"] != "completed":
            oldest = name
    return oldest


def save_flight_record(folder: Path, rank: int) -> None:
    """Write this rank's recent NCCL collectives, for torchfrtrace."""
    if dist.get_backend() == "nccl":
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"rank_{rank}").write_bytes(torch._C._distributed_c10d._dump_nccl_trace())  # type: ignore[attr-defined]


def explain(hosts: list[str], reports: dict[int, Report]) -> str:
    """Name the ranks that did not arrive. A silent rank is in the step where others wait for it."""

    def name(rank: int) -> str:
        step = reports[rank].step if rank in reports else min(r.step for r in reports.values())
        return f"Rank {rank} on {hosts[rank]}, {f'in step {step}' if step else 'starting up'},"

    silent = [rank for rank in range(len(hosts)) if rank not in reports]
    failed = [rank for rank, each in reports.items() if each.error]
    stuck = [rank for rank, each in reports.items() if not each.waits_in]
    ranks = failed or silent or stuck
    if not ranks:
        first = min(reports, key=lambda rank: reports[rank].step)
        return (
            f"Every rank is waiting for the others, so suspect the network, a GPU, or ranks that "
            f"call different collectives. {name(first)} waits in {reports[first].waits_in}:\n"
            f"{reports[first].stack}"
        )
    first, *others = ranks
    more = f" The same goes for {len(others)} more: {str(others[:16])[1:-1]}." if others else ""
    if failed:
        return f"{name(first)} failed: {reports[first].error}"
    if silent:
        return (
            f"{name(first)} did not arrive and does not answer: it has died or is stopped, or its "
            f"node is cut off.{more}"
        )
    return f"{name(first)} did not arrive.{more} It is at:\n{reports[first].stack}"
