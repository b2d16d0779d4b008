"""When a checkpoint is saved, and whether at once or from a copy while training goes on."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from torchtitan_like.checkpoint.history import History
from torchtitan_like.checkpoint.prune import Pruner
from torchtitan_like.checkpoint.record import Manifest, Progress
from torchtitan_like.checkpoint.resume import Start
from torchtitan_like.checkpoint.staging import Staging
from torchtitan_like.checkpoint.state import (
    Shard,
    State,
    extra_shards,
    optimizer_shards,
    weight_shards,
)
from torchtitan_like.checkpoint.write import Writer, check_folder
from torchtitan_like.cluster import machine
from torchtitan_like.config import Config
from torchtitan_like.data import Corpus
from torchtitan_like.estimate import GIB
from torchtitan_like.launcher import ranks_here
from torchtitan_like.log import log


class _Requests(NamedTuple):
    """What one rank has noticed, and all ranks have to act on."""

    signal: str | None
    write_failed: bool
    is_time: bool


class Saver:
    """All ranks call its methods at the same steps."""

    def __init__(self, config: Config, start: Start, corpus: Corpus, run_id: str) -> None:
        world = start.world
        self.config, self.world, self.corpus, self.run_id = config, world, corpus, run_id
        self.settings, self.folder = config.checkpoint, config.checkpoint_folder
        self.enabled = self.settings.enable and not world.fake
        self.stopping = False  # a signal has come, so the checkpoint that is due is the last
        self.signal: str | None = None  # the one that this rank has received
        self.history, self._base, self._in_base = start.history, start.base, start.in_base
        self._writer = Writer(config, world, corpus, start.source_files(config), start.bucket)
        self._pruner = Pruner(self.folder, run_id, self.settings.keep_latest_k)
        self._last_save = time.monotonic()
        self._unproven: int | None = None  # the last save, until a healthy step has followed it
        self._staging = Staging(world.device, self.settings.async_mode == "async_with_pinned_mem")
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._timings: dict[str, float] = {}

    def has_request(self) -> bool:
        """Tell whether this rank has had a signal, a failed write, or reached the time to save."""
        return self.enabled and any(self._requests())

    def _requests(self) -> "_Requests":
        failed = bool(self._pending and self._pending.done() and self._pending.exception())
        interval = self.settings.interval_seconds or math.inf
        return _Requests(self.signal, failed, time.monotonic() - self._last_save >= interval)

    def is_due(self, step: int, ask_ranks: bool) -> bool:
        """Tell whether to save this step. Asking the ranks can be spared if none has a request."""
        if not self.enabled:
            return False
        if self._unproven and self.history.healthy_step > self._unproven:
            if self.settings.keep_latest_k == 1:  # that save kept the checkpoint before it as well
                self._thread.submit(self._prune, self._unproven, None)
            self._unproven = None
        due = step == self.config.training.steps or step % self.settings.interval == 0
        for rank, requests in enumerate(self.world.gather(self._requests()) if ask_ranks else []):
            if requests.write_failed:
                self.wait()
            if requests.signal and not self.stopping:
                log.warning(f"Rank {rank} got {requests.signal}: saving step {step} and stopping.")
                self.stopping = True
            due |= requests.is_time
        return due or self.stopping

    def save(self, state: State, progress: Progress) -> None:
        began, finished = time.perf_counter(), progress.step == self.config.training.steps
        self.wait()
        waited = time.perf_counter() - began
        weights_only = finished and self.settings.last_save_model_only
        shards = weight_shards(state, self._in_base)
        if not weights_only:
            shards += optimizer_shards(state) + extra_shards(state, self.world.rank)
        pieces = [piece for shard in shards for piece in shard.pieces()]
        has_extras = any(self.world.gather(bool(state.extras)))
        manifest = Manifest(
            run=self.run_id,
            **progress._asdict(),
            updates=state.optimizer.updates,
            weights_only=weights_only,
            is_final=finished,
            data=self.corpus.fingerprint,
            labels=self.corpus.labels,
            extras_tag=state.extras_tag if has_extras and not weights_only else None,
            base=self._base,
        )
        history = replace(self.history, unlogged=list(self.history.unlogged))
        # A checkpoint is known to be good once a healthy step has followed it. None will follow
        # the last one of this start, so that is judged by its own step.
        is_good = (finished or self.stopping) and history.healthy_step == progress.step
        job = (manifest, history, None if is_good else history.healthy_step)
        in_place = self.settings.async_mode == "disabled" or finished or self.stopping
        if not in_place:
            reasons = self.world.gather(self._why_no_copy(pieces, state))
            if reason := next(filter(None, reasons), None):
                log.warning(f"This save is synchronous despite checkpoint.async_mode: {reason}.")
                in_place = True
        if in_place:
            self._thread.submit(int).result()  # any pruning has ended
            self._write(pieces, *job)
        else:
            self._pending = self._thread.submit(self._write, self._staging.copy(pieces), *job)
            log.info(
                f"Saving step {progress.step} in the background. Training stalled for "
                f"{time.perf_counter() - began:.2f} s, {waited:.2f} s of it for the save before."
            )
        self._last_save, self._unproven = time.monotonic(), progress.step
        self._timings["checkpoint_stall_seconds"] = time.perf_counter() - began

    def wait(self) -> None:
        """Wait for the save in the background, and raise its error if it had one."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def timings(self) -> dict[str, float]:
        """Hand over the latest save's timings, once."""
        return {name: self._timings.pop(name) for name in list(self._timings)}

    def close(self) -> None:
        self._thread.shutdown()
        if self._pending and (error := self._pending.exception()):  # another error ends the run
            log.warning(str(error))

    def _write(
        self, pieces: list[Shard], manifest: Manifest, history: History, healthy_step: int | None
    ) -> None:
        self._timings["checkpoint_write_seconds"] = self._writer.write(pieces, manifest, history)
        with self._writer.world.sync_errors():
            if not manifest.weights_only:
                self._prune(manifest.step, healthy_step)

    def _prune(self, step: int, healthy_step: int | None) -> None:
        if self.world.rank == 0 and self.settings.keep_latest_k:
            if self._writer.bucket:
                self._writer.bucket.check()
            self._pruner.prune(step, healthy_step)

    def _why_no_copy(self, pieces: list[Shard], state: State) -> str | None:
        trained = state.optimizer.weights
        if any(weight.master.device.type != self.world.device.type for weight in trained):
            return "the state is offloaded, and fills host memory once already"
        need = sum(piece.values.nbytes for piece in pieces)
        room = machine.host_memory() // ranks_here()
        if need > 0.8 * room:  # the process needs some too
            return f"a rank's copy needs {need / GIB:.1f} of its {room / GIB:.1f} GiB on the host"
        return None


@contextmanager
def open_saver(config: Config, start: Start, corpus: Corpus, run_id: str) -> Iterator[Saver]:
    """Open a run's saver. Leaving the context waits for the last save."""
    saver, bucket = Saver(config, start, corpus, run_id), start.bucket
    with start.world.sync_errors():
        if bucket and start.resumed and start.resumed.folder.parent == bucket.folder:
            bucket.download_logs()
    with ExitStack() as stack:
        if bucket:
            stack.enter_context(bucket.keeping_logs())
        if saver.enabled and start.progress.step < config.training.steps:
            check_folder(config, start.world, start.in_base, bucket)
            stack.enter_context(_noting_signals(saver))
        stack.callback(saver.close)
        yield saver
        saver.wait()
    if saver.signal == "SIGINT":  # a script that was interrupted must not go on to its next command
        raise KeyboardInterrupt


@contextmanager
def _noting_signals(saver: Saver) -> Iterator[None]:
    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and saver.signal == "SIGINT":  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        saver.signal = signal.Signals(number).name

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT):
                if signal.getsignal(number) == signal.SIG_IGN:  # as under nohup
                    continue
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
                signal.siginterrupt(number, False)
        yield
