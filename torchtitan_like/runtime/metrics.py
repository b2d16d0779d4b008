"""What a run reports: the console line, metrics.jsonl, TensorBoard and Weights & Biases."""

import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import count
from pathlib import Path

import torch

from torchtitan_like import estimate
from torchtitan_like.cluster import machine
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.errors import UserError, writing
from torchtitan_like.log import log

Record = dict[str, float]


class Metrics:
    """Times the steps and writes the logged ones. The caller has already synced for the loss."""

    def __init__(self, config: Config, world: World, sinks: list[Callable], step: int) -> None:
        self.config, self.world, self.sinks = config, world, sinks
        self.flops_per_token = estimate.flops_per_token(config.model, config.training.seq_len)
        self.peak_flops = estimate.peak_flops(machine.device_name(world.device))
        self.color = sys.stderr.isatty() and not config.metrics.disable_color_printing
        self.first_step = step + 1
        self.last_step, self.last_time = step, time.perf_counter()

    def is_due(self, step: int) -> bool:
        always = (self.first_step, self.config.training.steps)
        return step % self.config.metrics.log_freq == 0 or step in always

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the throughput clock, for validation or a checkpoint."""
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        yield
        self.last_time += time.perf_counter() - start

    def log(self, step: int, **values: float) -> None:
        now, training = time.perf_counter(), self.config.training
        seconds = (now - self.last_time) / (step - self.last_step)
        self.last_step, self.last_time = step, now
        speed = training.global_batch_size * training.seq_len / self.world.size / seconds
        memory = max(self.world.gather(machine.peak_memory(self.world.device))) / estimate.GIB
        record = {"step": step, **values, "tokens_per_second": speed, "step_seconds": seconds}
        record["peak_memory_gib"] = memory
        if self.peak_flops is not None:
            record["mfu"] = speed * self.flops_per_token / self.peak_flops
        log.info(self._line(record))
        for sink in self.sinks:
            sink(record)

    def _line(self, record: Record) -> str:
        steps = self.config.training.steps
        left = timedelta(seconds=round((steps - record["step"]) * record["step_seconds"]))
        fields = [  # each with its ANSI colour
            (0, f"step {record['step']:>{len(str(steps))}}/{steps}"),
            (32, f"loss {record['loss']:7.4f}"),
            (33, f"grad norm {record['grad_norm']:7.3f}"),
            (34, f"{record['tokens_per_second']:7,.0f} tokens/s"),
            (35, f"MFU {record['mfu']:5.1%}" if "mfu" in record else ""),
            (36, f"{record['peak_memory_gib']:5.1f} GiB"),
            # The first step's time is mostly warm-up and compilation, and predicts nothing.
            (0, f"{left} left" if record["step"] != self.first_step else ""),
            (32, f"validation loss {record['val_loss']:.4f}" if "val_loss" in record else ""),
        ]
        return "  ".join(
            f"\033[{c}m{text}\033[0m" if self.color else text for c, text in fields if text
        )


@contextmanager
def open_metrics(config: Config, world: World, step: int) -> Iterator[Metrics]:
    """Open the outputs, for a run that has `step` steps behind it."""
    folder, settings = Path(config.job.dump_folder), config.metrics
    with ExitStack() as stack:
        sinks = []
        with world.sync_errors():
            if world.rank == 0:
                sinks.append(stack.enter_context(_jsonl(folder / "metrics.jsonl", step)))
            if settings.enable_tensorboard and (world.rank == 0 or settings.save_for_all_ranks):
                events = folder / settings.save_tb_folder
                events = events / f"rank_{world.rank}" if settings.save_for_all_ranks else events
                sinks.append(stack.enter_context(_tensorboard(events, step)))
            if settings.enable_wandb and world.rank == 0:
                sinks.append(stack.enter_context(_wandb(config)))
        yield Metrics(config, world, sinks, step)


@contextmanager
def _jsonl(path: Path, step: int) -> Iterator[Callable[[Record], None]]:
    def write(record: Record) -> None:
        strict = {name: value if math.isfinite(value) else None for name, value in record.items()}
        with writing(path), path.open("a") as file:
            file.write(json.dumps(strict) + "\n")

    with writing(path):
        if path.exists():
            _rewind(path, step)
    yield write


def _rewind(path: Path, step: int) -> None:
    """Keep the lines up to `step`, since the steps after it will run again."""
    if step == 0:  # another run's lines: set them aside
        names = (path.with_suffix(f".{number}.jsonl") for number in count(1))
        path.rename(next(name for name in names if not name.exists()))
        return
    with path.open("r+b") as file:
        end = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # not ours, so not ours to drop
            end += len(line)
        file.truncate(end)


@contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Callable[[Record], None]]:
    from torch.utils.tensorboard import SummaryWriter

    def write(record: Record) -> None:
        for name in record.keys() - {"step"}:
            writer.add_scalar(name, record[name], record["step"])

    with writing(folder):
        writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)
    with writer:
        yield write


@contextmanager
def _wandb(config: Config) -> Iterator[Callable[[Record], None]]:
    try:
        import wandb
    except ImportError:
        raise UserError("metrics.enable_wandb needs its package: pip install wandb.") from None
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "torchtitan_like"),
            dir=config.job.dump_folder,
            config=dataclasses.asdict(config),
        )
    except wandb.errors.Error as error:
        raise UserError(
            f"metrics.enable_wandb: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    with run:
        yield lambda record: run.log(record, step=int(record["step"]))
