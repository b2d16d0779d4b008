"""Profiler traces, which open in Perfetto, and memory snapshots, for pytorch.org/memory_viz."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from torchtitan_like.cluster.world import World
from torchtitan_like.config.schema import Profiling
from torchtitan_like.errors import UserError, writing
from torchtitan_like.log import log


def check_profiling(settings: Profiling, world: World) -> None:
    if settings.enable_memory_snapshot and world.device.type != "cuda":
        raise UserError(
            "profiling.enable_memory_snapshot records the GPU's allocator, and this run has no "
            "GPU. Turn it off."
        )


@contextmanager
def open_profiler(
    settings: Profiling, folder: Path, world: World, step: int
) -> Iterator[Callable[[], None]]:
    """Give a function to call after each step, for a run that has `step` steps behind it."""
    hooks: list[Callable[[], None]] = []

    def save(write: Callable[[str], None], subfolder: str, suffix: str) -> None:
        path = folder / subfolder / f"step-{step}" / f"rank-{world.rank}{suffix}"
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write(str(path))
        log.info(f"wrote {path}")

    def snapshot(suffix: str = ".pickle") -> None:
        save(torch.cuda.memory._dump_snapshot, settings.save_memory_snapshot_folder, suffix)

    def after_step() -> None:
        nonlocal step
        step += 1
        for hook in hooks:
            hook()

    with ExitStack() as stack:
        if settings.enable_profiling:
            warmup, active = settings.profiler_warmup, settings.profiler_active
            wait = settings.profile_freq - warmup - active
            cycle, done = torch.profiler.schedule(wait=wait, warmup=warmup, active=active), step
            profiler = torch.profiler.profile(
                schedule=lambda count: cycle(done + count),  # a resumed run keeps the rhythm
                on_trace_ready=lambda p: save(
                    p.export_chrome_trace, settings.save_traces_folder, ".json"
                ),
                record_shapes=True,
            )
            hooks.append(stack.enter_context(profiler).step)
        if settings.enable_memory_snapshot:
            torch.cuda.memory._record_memory_history(max_entries=100_000, stacks="python")
            stack.callback(torch.cuda.memory._record_memory_history, enabled=None)
            hooks.append(lambda: snapshot() if step % settings.profile_freq == 0 else None)
        try:
            yield after_step
        except torch.OutOfMemoryError:
            if settings.enable_memory_snapshot:
                snapshot("-out-of-memory.pickle")
            raise
