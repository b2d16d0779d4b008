"""Runs validations, and compiles their graphs at the start, beside training's."""

import math
from contextlib import closing

import torch
from torch import Tensor

from torchtitan_like.runtime import task_metrics
from torchtitan_like.runtime.metrics import Metrics
from torchtitan_like.runtime.run import Run
from torchtitan_like.runtime.step import Step


def validate(step: Step, run: Run) -> dict[str, float]:
    values = _losses(step, run) if run.validations else {}
    if run.tasks:
        # The tasks' samples have shapes of their own, whose graphs would count against torch's
        # limit on recompiling a block.
        with torch.compiler.set_stance("force_eager"):
            values |= task_metrics.as_line(run.tasks.score(step))
    return values


def _losses(step: Step, run: Run) -> dict[str, float]:
    """Measure the loss over the labels of all validation sets, and that of each named one."""
    world, size = run.world, run.config.validation_local_batch_size
    sums = {
        f"val_loss/{name}": step.summed_loss(data.batches(size, world.dp_rank, world.dp_size))
        for name, data in run.validations.items()
    }
    total = sum(loss for loss, _ in sums.values()), sum(labels for _, labels in sums.values())
    sums = {name: each for name, each in sums.items() if name != "val_loss/"} | {"val_loss": total}
    return {name: loss / labels if labels else math.nan for name, (loss, labels) in sums.items()}


def validates_first(run: Run, metrics: Metrics) -> bool:
    """Tell whether a validation is due before the first step of this start.

    It is with validation.at_start, and where the run was stopped between a save and its validation.
    """
    config, start = run.config, run.start
    if start.resumed is None:
        return config.validation.at_start
    is_own = start.resumed.folder.parent == config.checkpoint_folder
    return is_own and config.validates(start.progress.step) and not metrics.has_validated


def warm_up(step: Step, scales: dict[str, Tensor], run: Run) -> None:
    """Compile everything now, so that no pipeline stage waits for another's compiler later."""
    config = run.config
    if not config.compile.enable or run.start.progress.step == config.training.steps:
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
