"""Runs validations, and compiles their graphs at the start, beside training's."""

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
    of: Run
    config: Config
    metrics: Metrics

    def start(self) -> None:
        """Finish the line of a run that was stopped between a save and its validation."""
        if self.metrics.history.held_line:
            self.run()

    def run(self) -> None:
        """Validate, and write the step's line with the result."""
        world, losses = self.of.world, {}
        with self.metrics.paused():
            if held_out := self.of.held_out:
                size = self.config.validation_local_batch_size
                losses["val_loss"] = self.step.evaluate(
                    held_out.batches(size, world.dp_rank, world.dp_size)
                )
        self.metrics.write(**losses)


def warm_up(step: Step, scales: dict[str, Tensor], run: Run, config: Config, start: int) -> None:
    """Compile everything now, so that no pipeline stage waits for another's compiler later."""
    if not config.compile.enable or start == config.training.steps:
        return
    share = (run.world.dp_rank, run.world.dp_size)
    with closing(run.corpus.batches(0, *share)) as batches:
        training = next(batches)
    size = config.validation_local_batch_size
    validation = next(run.held_out.batches(size, *share)) if run.held_out else None
    before = {name: values.clone() for name, values in scales.items()}
    step.warm_up(training, validation)
    for name, values in scales.items():  # FP8's scales must not learn from made-up activations
        values.copy_(before[name])
