"""What a step's line says where one rank stands for a whole job: link times, and no real loss."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.emulation import emulator
from torchtitan_like.emulation.metric_names import EXPOSED, LINK, NOT_REAL, by_axis
from torchtitan_like.log import log
from torchtitan_like.runtime.axes import Axes

Record = dict[str, float]
_VALUE_WORDS = ("loss", "norm", "expert_load")


def link_report(config: Config, world: World) -> "LinkReport | None":
    """Give None if the links take no time, as under comm.mode = "fake_backend"."""
    running = emulator.running()
    return LinkReport(config, world) if running and running.links else None


class LinkReport:
    """Make it after the model is built."""

    def __init__(self, config: Config, world: World) -> None:
        running = emulator.running()
        assert running is not None and running.links is not None
        self._emulator, self._steps = running, config.training.steps
        running.axis_of = Axes(world).of
        running.take_times()  # building the model is no part of a step
        self._seconds: Record = defaultdict(float)  # since the last line, by the metric's name
        log.info(f"emulating rank {world.rank} of {world.size} on the links {running.links.name}")
        if running.device is None:
            log.info("on a CPU, link times are the model's and no collective waits for them")
        if world.pp.size() > 1:
            log.info(
                "this rank never waits for another stage, so its speed leaves out the pipeline's "
                "bubble. ablate.py --emulate and plan.py --measure add it."
            )

    def end_passes(self) -> None:
        """End the next line's link times with the passes that have just been queued.

        The host writes a line while the GPU may still be in the update. Without this cut, the
        update's collectives would fall into that line or the next one by chance.
        """
        if self._emulator.device:
            self._emulator.device.cut()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the link time of a validation, but keep that of the update before it."""
        self._collect()
        yield
        self._emulator.take_times()

    def with_links(self, record: Record, steps: int) -> Record:
        """Add the link times of a step, as the mean of the `steps` since the last line."""
        self._collect()
        means = {name: seconds / steps for name, seconds in sorted(self._seconds.items())}
        self._seconds.clear()
        return record | means

    def _collect(self) -> None:
        busy, exposed = self._emulator.take_times()
        for prefix, times in ((LINK, busy), (EXPOSED, exposed)):
            for axis, seconds in times.items():
                self._seconds[prefix + axis] += seconds

    def relabelled(self, record: Record) -> Record:
        return {
            NOT_REAL + name if any(word in name for word in _VALUE_WORDS) else name: value
            for name, value in record.items()
        }

    def line(self, record: Record) -> str:
        fields = [f"step {record['step']:>{len(str(self._steps))}}/{self._steps}", "emulated"]
        if "step_seconds" not in record:  # a validation, whose loss is not real
            return "  ".join([*fields, "validated"])
        fields.append(f"{record['step_seconds'] * 1e3:,.1f} ms")
        fields.append(f"{record['tokens_per_second']:,.0f} tokens/s")
        if "mfu" in record:
            fields.append(f"MFU {record['mfu']:.1%}")
        fields.append(f"{record['peak_memory_gib']:.1f} GiB")
        for axis, seconds in by_axis(record, LINK).items():
            exposed = record.get(EXPOSED + axis)
            waited = "" if exposed is None else f" ({exposed * 1e3:,.1f} exposed)"
            fields.append(f"{axis} {seconds * 1e3:,.1f} ms{waited}")
        return "  ".join(fields)
