"""Times the steps, and makes the lines of metrics and the console's."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch

from torchtitan_like import estimate
from torchtitan_like.checkpoint.history import History
from torchtitan_like.cluster import machine
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.data import Batch
from torchtitan_like.log import log
from torchtitan_like.optim import Optimizer
from torchtitan_like.runtime import task_metrics
from torchtitan_like.runtime.memory import peak_memory
from torchtitan_like.runtime.sinks import Line, MetricsFile, open_tensorboard, open_wandb

_LOADS = "expert load {expert_load_min:.2f} to {expert_load_max:.2f}"
_PLAIN, _RED, _GREEN, _YELLOW, _BLUE, _MAGENTA, _CYAN = 0, *range(31, 37)  # ANSI's colours


@dataclass(frozen=True)
class StepResult:
    """What `train_step` returns, which is the same on every rank."""

    loss: float
    grad_norm: float  # before clipping
    lr: float
    labels: int  # how many the loss is the mean of. With none, the loss is 0.
    applied: bool  # False if the loss or the norm was not finite, and the weights are unchanged
    metrics: dict[str, float]  # the model's own, such as the experts' loads, and any layer norms
    sums: dict[str, float]  # of all ranks' `own_numbers`


class Metrics:
    """Times the steps and writes the logged ones. The caller has already waited for the loss."""

    def __init__(
        self,
        config: Config,
        world: World,
        sinks: list[Callable[[Line], None]],
        step: int,
        history: History,
        has_validated: bool,
    ) -> None:
        self.config, self.world, self.sinks, self.history = config, world, sinks, history
        self.has_validated = has_validated  # the step that the run starts from
        self.peak_flops = estimate.peak_flops(machine.device_name(world.device))
        self.color = sys.stderr.isatty() and not config.metrics.disable_color_printing
        self.links = None
        if world.fake:
            from torchtitan_like.runtime.link_report import link_report

            self.links = link_report(config, world)
        self.first_step = step + 1
        # Each rank has a name of its own for its memory, so that a sum over the ranks gathers them.
        self._memories = dict.fromkeys((f"memory/{rank}" for rank in range(world.size)), 0.0)
        self._peak_memory_gib = 0.0  # of all ranks
        # As of the last line
        self._step, self._time, self._tokens = step, time.perf_counter(), history.tokens
        self._flops = 0.0  # since then

    def is_due(self, step: int) -> bool:
        is_end = step in (self.first_step, self.config.training.steps)
        return step % self.config.metrics.log_freq == 0 or is_end or self.config.validates(step)

    @contextmanager
    def paused(self, optimizer: Optimizer) -> Iterator[None]:
        """Stop the throughput's clock for a validation or a save, once the update is done."""
        optimizer.wait()
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        with self.links.paused() if self.links else nullcontext():
            yield
        self._time += time.perf_counter() - start

    def own_numbers(self, batch: Batch) -> dict[str, float]:
        """Give this rank's terms of the sums that `count` takes: padding, FLOPs and peak memory.

        Call it as soon as the step's passes are queued.
        """
        if self.links:
            self.links.end_passes()
        world, lengths = self.world, batch.document_lengths()
        share = world.dp_size / (1 if world.fake else world.size)  # several ranks have this batch
        return self._memories | {
            f"memory/{world.rank}": peak_memory(world.device) / estimate.GIB,
            "padding": share * (batch.tokens.numel() - sum(lengths)),
            "flops": share
            * estimate.document_flops(self.config.model, lengths, self.config.tuning),
        }

    def count(self, sums: Mapping[str, float]) -> None:
        """Count a step's tokens, FLOPs and memory."""
        training = self.config.training
        self.history.tokens += training.global_batch_size * training.seq_len - round(
            sums["padding"]
        )
        self._flops += sums["flops"]
        self._peak_memory_gib = max(sums[name] for name in self._memories)

    def log_step(
        self, step: int, result: StepResult | None, more: Callable[[], Mapping[str, float]]
    ) -> None:
        """Note a step, and write its line if that is due. A step that is passed over has no result.

        `more` gives further values for the line.
        """
        values: Line = {}
        if result:
            self.count(result.sums)
        if result and result.labels:  # without any, the step has no loss
            self.history.add(step, result.loss, result.grad_norm)
            values = {"loss": result.loss, "grad_norm": result.grad_norm, "lr": result.lr}
            values |= result.metrics
        if self.is_due(step) or (result and not result.applied):
            self.log(step, **values, **more())

    def log(self, step: int, **values: float) -> None:
        """Write a step's line, with the speed and the summary of the steps since the last line."""
        now, history = time.perf_counter(), self.history
        steps, tokens = step - self._step, history.tokens - self._tokens
        seconds = (now - self._time) / steps
        speed = tokens / steps / self.world.size / seconds
        memory = max(self._peak_memory_gib, peak_memory(self.world.device) / estimate.GIB)
        line = {"step": step, **values, "tokens_per_second": speed, "step_seconds": seconds}
        line |= {"peak_memory_gib": memory, "tokens": history.tokens, "time": time.time()}
        line["step_flops"] = self._flops / steps
        if self.peak_flops is not None:
            line["mfu"] = speed * self._flops / max(tokens, 1) / self.peak_flops
        if self.links:
            line = self.links.with_links(line, steps)
        line |= history.summarise()
        self._step, self._time, self._tokens, self._flops = step, now, history.tokens, 0.0
        self._write(line, self._step_fields(line))

    def log_validation(self, step: int, values: Line) -> None:
        """Write a validation's losses and its tasks' scores. The console leaves subtasks out."""
        losses = {name: value for name, value in values.items() if name.startswith("val_loss")}
        names = {name: name.removeprefix("val_loss").lstrip("/") for name in sorted(losses)}
        names |= task_metrics.headlines(values, self.config.validation.tasks)
        text = ", ".join(f"{names[x] or 'validation loss'} {values[x]:.4f}" for x in names)
        line = {"step": step, **values}
        if step == 0:  # no step has made this line
            line |= {"tokens": 0, "time": time.time()}
        when = self._counter(step) if step else "before the first step:"
        self._write(line, [(_PLAIN, when), (_GREEN, text)])

    def _write(self, line: Line, fields: list[tuple[int, str]]) -> None:
        texts = (f"\033[{color}m{text}\033[0m" if self.color else text for color, text in fields)
        if self.links:
            line = self.links.relabelled(line)
        log.info(self.links.line(line) if self.links else "  ".join(texts))
        for sink in self.sinks:
            sink(line)

    def _counter(self, step: float) -> str:
        steps = self.config.training.steps
        return f"step {step:>{len(str(steps))}}/{steps}"

    def _step_fields(self, line: Line) -> list[tuple[int, str]]:
        """Choose what the console shows of a step, each part with its colour."""
        fields = [(_PLAIN, self._counter(line["step"]))]
        if "loss" in line:
            fields.append((_GREEN, f"loss {line['loss']:7.4f}"))
            fields.append((_YELLOW, f"grad norm {line['grad_norm']:7.3f}"))
        else:
            is_skipped = line["step"] in self.config.training.skip_steps
            fields.append((_GREEN, "passed over" if is_skipped else "no labels"))
        if "aux_loss" in line:
            fields.append((_YELLOW, f"aux loss {line['aux_loss']:.3f}"))
        if "expert_load_min" in line:
            fields.append((_YELLOW, _LOADS.format(**line)))
        fields.append((_BLUE, f"{line['tokens_per_second']:7,.0f} tokens/s"))
        if "mfu" in line:
            fields.append((_MAGENTA, f"MFU {line['mfu']:5.1%}"))
        fields.append((_CYAN, f"{line['peak_memory_gib']:5.1f} GiB"))
        if line["step"] != self.first_step:  # whose time is mostly warm-up and compilation
            seconds = (self.config.training.steps - line["step"]) * line["step_seconds"]
            fields.append((_PLAIN, f"{timedelta(seconds=round(seconds))} left"))
        if line.get("loss_max", 0) > 1.25 * line.get("loss_mean", 0):
            fields.append((_RED, "spike of {loss_max:.4f} at step {loss_max_step}".format(**line)))
        return fields


@contextmanager
def open_metrics(config: Config, world: World, step: int, history: History) -> Iterator[Metrics]:
    """Open the outputs, for a run that has `step` steps behind it."""
    folder, settings = Path(config.job.dump_folder), config.metrics
    with ExitStack() as stack:
        sinks: list[Callable[[Line], None]] = []
        has_validated = False
        with world.sync_errors():
            if world.is_first:
                file = MetricsFile(folder / "metrics.jsonl", step)
                has_validated = file.last.get("step") == step and any(
                    name.startswith(("val_loss", task_metrics.PREFIX)) for name in file.last
                )
                sinks.append(file.write)
            if settings.enable_tensorboard and (world.is_first or settings.save_for_all_ranks):
                events = folder / settings.save_tb_folder
                events = events / f"rank_{world.rank}" if settings.save_for_all_ranks else events
                sinks.append(stack.enter_context(open_tensorboard(events, step)))
            if settings.enable_wandb and world.is_first:
                sinks.append(stack.enter_context(open_wandb(config, history.wandb_id)))
        yield Metrics(config, world, sinks, step, history, world.gather(has_validated)[0])
