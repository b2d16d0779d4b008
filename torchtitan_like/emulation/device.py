"""Runs emulated collectives on the GPU, on the streams where NCCL would run them."""

import statistics
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch

from torchtitan_like.emulation import kernels
from torchtitan_like.emulation.calls import Call
from torchtitan_like.emulation.kernels import FULL_LOAD, UNIT_BYTES
from torchtitan_like.emulation.links import Cost
from torchtitan_like.emulation.timeline import Interval, LinkTimes, link_times
from torchtitan_like.emulation.values import Copy, carry_out
from torchtitan_like.emulation.work import Work

_WAIT_TAG = 0
_NO_MEMORY = (0, 0, 0, 0, 0, 0)


@dataclass
class _Communicator:
    """NCCL runs one communicator's collectives in order, whichever streams they are on."""

    slot: int
    stream: torch.cuda.Stream  # for asynchronous calls. The others run on the caller's.
    last_stream: int | None = None  # its handle
    last_event: torch.cuda.Event | None = None
    last_capture: int = 0  # the CUDA graph that holds that event, or 0


class Device:
    def __init__(self) -> None:
        self._state = torch.zeros(kernels.STATE_SIZE, dtype=torch.int64, device="cuda")
        self._address = self._state.data_ptr()
        self._collective = kernels.emulated_collective.warmup(
            *[0] * 12, grid=(1,), num_warps=kernels.WARPS
        )
        self._mark = kernels.emulated_wait_mark.warmup(0, 0, 0, grid=(1,), num_warps=1)
        self._communicators: dict[Hashable, _Communicator] = {}
        self._tags: dict[tuple[str | None, bool], int] = {(None, False): _WAIT_TAG}
        self._computing = {torch.cuda.default_stream().cuda_stream}
        self._captures = self._rows_read = 0
        self._reader = torch.cuda.Stream()
        self._cut: tuple[torch.Tensor, torch.cuda.Event] | None = None  # rows so far, and when
        self._overhead = 0.0
        self._overhead = self._measure_overhead()

    def run(
        self,
        call: Call,
        copies: list[Copy],
        cost: Cost,
        axis: str,
        afterwards: Callable[[], None] | None = None,
    ) -> Work:
        """Queue a collective, and `afterwards` behind it on the same stream."""
        communicator, caller = self._communicator(call), torch.cuda.current_stream()
        stream = communicator.stream if call.is_async else caller
        if call.is_async:
            stream.wait_stream(caller)
        capture = self._captures if torch.cuda.is_current_stream_capturing() else 0
        # No event may be waited for across the edge of a graph.
        before = communicator.last_event if communicator.last_capture == capture else None
        if before is not None and communicator.last_stream != stream.cuda_stream:
            stream.wait_event(before)

        in_line = stream.cuda_stream in self._computing
        tag = self._tags.setdefault((axis, in_line), len(self._tags))
        for memory, share in self._plan(copies, stream):
            self._launch(memory, cost, cost.seconds * share, communicator.slot, tag, stream)
        if afterwards:
            with torch.cuda.stream(stream):
                afterwards()

        done = stream.record_event()
        communicator.last_stream, communicator.last_event = stream.cuda_stream, done
        communicator.last_capture = capture
        if not call.is_async:
            return Work()
        if call.peer is None:
            return Work(call.outputs, call.inputs, done)
        for tensor in (*call.inputs, *call.outputs):  # a send is often waited for much later
            tensor.record_stream(stream)
        return Work(done=done)

    def cut(self) -> None:
        """Have the next `take_times` stop where the current stream's queued work will end."""
        rows = self._state[kernels.LOGGED].clone()
        self._cut = rows, torch.cuda.current_stream().record_event()

    def take_times(self) -> LinkTimes:
        """Sum up what has ended since the last call: up to a cut, or else up to this moment."""
        intervals, kept = self._read_log()
        return LinkTimes(
            *({axis: x / kept for axis, x in times.items()} for times in link_times(intervals))
        )

    @contextmanager
    def watching_waits(self) -> Iterator[None]:
        """Log each wait of the stream that computes: the default one, or one that is captured."""
        wait_event, capture_begin = torch.cuda.Stream.wait_event, torch.cuda.CUDAGraph.capture_begin

        def logged_wait(stream: torch.cuda.Stream, event: torch.cuda.Event) -> None:
            if (handle := stream.cuda_stream) not in self._computing:
                return wait_event(stream, event)
            self._mark[1, 1, 1](self._address, 0, _WAIT_TAG, stream=handle)
            wait_event(stream, event)
            self._mark[1, 1, 1](self._address, 1, _WAIT_TAG, stream=handle)

        def noted_capture(graph: torch.cuda.CUDAGraph, *args: object, **kwargs: object) -> None:
            self._captures += 1
            self._computing.add(torch.cuda.current_stream().cuda_stream)
            capture_begin(graph, *args, **kwargs)  # type: ignore[arg-type]

        with (
            patch.object(torch.cuda.Stream, "wait_event", logged_wait),
            patch.object(torch.cuda.CUDAGraph, "capture_begin", noted_capture),
        ):
            yield

    def _communicator(self, call: Call) -> _Communicator:
        # Sends and receives run beside each other, as they do in one of NCCL's batches.
        key = call.group if call.peer is None else (call.group, call.op, call.peer)
        if key not in self._communicators:
            slot = len(self._communicators) % kernels.SLOT_COUNT
            self._communicators[key] = _Communicator(slot, torch.cuda.Stream())
        return self._communicators[key]

    def _plan(
        self, copies: list[Copy], stream: torch.cuda.Stream
    ) -> list[tuple[tuple[int, ...], float]]:
        """Give each copy's arguments for the kernel, and its share of the collective's time."""
        planned = []
        for copy in copies:
            source, target = copy.source, copy.target
            address, size = (0, 0) if target is None else (target.data_ptr(), target.nbytes)
            sizes = (source.nbytes, size, copy.skipped)
            if any(number % UNIT_BYTES for number in (source.data_ptr(), address, *sizes)):
                if target is not None and target is not source:
                    with torch.cuda.stream(stream):  # few tensors, and small ones, are like this
                        carry_out(copy)
            elif source.nbytes:
                repeats = max(-(-size // source.nbytes), 1)
                units = (number // UNIT_BYTES for number in sizes)
                memory = (source.data_ptr(), address, *units, repeats)
                planned.append((memory, max(source.nbytes, size)))
        total = sum(size for _, size in planned)
        return [(memory, size / total) for memory, size in planned] or [(_NO_MEMORY, 1.0)]

    def _launch(
        self,
        memory: tuple[int, ...],
        cost: Cost,
        seconds: float,
        slot: int,
        tag: int,
        stream: torch.cuda.Stream,
    ) -> None:
        nanoseconds = max(round((seconds - self._overhead) * 1e9), 0)
        loads = (int(load * FULL_LOAD / cost.sms) for load in (cost.node_load, cost.network_load))
        self._collective[cost.sms, 1, 1](
            self._address, *memory, nanoseconds, *loads, slot, tag, stream=stream.cuda_stream
        )

    def _measure_overhead(self) -> float:
        """Find what a kernel takes beyond the time that it holds. NCCL's times include theirs."""
        stream, cost, count = torch.cuda.current_stream(), Cost(20e-6, 24, 0, 0), 30
        self._launch(_NO_MEMORY, cost, 0.01, 0, _WAIT_TAG, stream)  # so that the host gets ahead
        for _ in range(count):
            self._launch(_NO_MEMORY, cost, cost.seconds, 0, _WAIT_TAG, stream)
            stream.record_event()
        stream.synchronize()
        starts = [interval.start for interval in self._read_log()[0][1:]]
        periods = [starts[index + 1] - starts[index] for index in range(count - 1)]
        return statistics.median(periods) - cost.seconds

    def _read_log(self) -> tuple[list[Interval], float]:
        """Return the new rows, and the share of them that the ring had room to keep."""
        count = self._state[kernels.LOGGED]
        if self._cut:
            count, reached = self._cut
            reached.synchronize()
            self._cut = None
        with torch.cuda.stream(self._reader):
            logged = int(count)
            first = max(self._rows_read, logged - kernels.LOG_ROWS)
            places = torch.arange(first, logged, device="cuda") % kernels.LOG_ROWS
            rows = self._state[kernels.LOG :].view(-1, 3)[places].tolist()
        kept = len(rows) / (logged - self._rows_read) if rows else 1.0
        self._rows_read = logged
        meanings, origin = list(self._tags), rows[0][1] if rows else 0
        return [
            Interval((start - origin) / 1e9, (end - origin) / 1e9, *meanings[tag])
            for tag, start, end in rows
        ], kept
