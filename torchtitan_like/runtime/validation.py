"""Runs validations, and compiles their graphs at the start, beside training's."""

import time
from contextlib import closing
from dataclasses import dataclass

from torch import Tensor

from torchtitan_like.config import Config
from torchtitan_like.runtime.metrics import Metrics
from torchtitan_like.runtime.run import Run
from torchtitan_like.runtime.step import Step


@dataclass(frozen=True)
class Validator:
    step: Step
    job: Run
    config: Config
    metrics: Metrics

    def start(self) -> None:
        """Validate at step 0, or where a run was stopped between a save and its validation."""
        if self.config.validation.at_start and not self.job.start.progress.step:
            self.metrics.history.held_line = {"step": 0, "tokens": 0, "time": time.time()}
        if self.metrics.history.held_line:
            self.run()

    def run(self) -> None:
        """Validate, and write the step's line with the result."""
        world, size = self.job.world, self.config.validation_local_batch_size
        with self.metrics.paused():
            sums = {
                name: self.step.summed_loss(data.batches(size, world.dp_rank, world.dp_size))
                for name, data in self.job.validations.items()
            }
        if sums:
            sums[""] = sum(loss for loss, _ in sums.values()), sum(n for _, n in sums.values())
        keys = {name: f"val_loss/{name}" if name else "val_loss" for name in sums}
        self.metrics.write(**{keys[name]: loss / max(n, 1) for name, (loss, n) in sums.items()})


def warm_up(step: Step, scales: dict[str, Tensor], run: Run, config: Config, start: int) -> None:
    """Compile everything now, so that no pipeline stage waits for another's compiler later."""
    if not config.compile.enable or start == config.training.steps:
        return
    share = (run.world.dp_rank, run.world.dp_size)
    with closing(run.corpus.batches(0, *share)) as batches:
        training = next(batches)
    size = config.validation_local_batch_size
    firsts = (next(data.batches(size, *share)) for data in run.validations.values())
    kinds = {batch.positions is None: batch for batch in firsts}  # with a mask, and without
    before = {name: values.clone() for name, values in scales.items()}
    for validation in kinds.values() or [None]:
        step.warm_up(training, validation)
    for name, values in scales.items():  # FP8's scales must not learn from made-up activations
        values.copy_(before[name])
