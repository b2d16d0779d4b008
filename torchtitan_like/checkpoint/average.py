"""The mean of a run's last checkpoints, read as if it were one checkpoint."""

import copy

import torch
from torch import Tensor

from torchtitan_like.checkpoint.record import saved_steps, step_folder
from torchtitan_like.checkpoint.state import Tensors
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.errors import UserError
from torchtitan_like.log import log
from torchtitan_like.storage import Location


def earlier_folders(last: Stored, count: int) -> list[Location]:
    """Find the `count` - 1 checkpoints of the same run that come just before `last`."""
    folder, step = last.folder.resolve().parent, last.manifest.step
    is_in_its_run = last.folder.resolve() == step_folder(folder, step)
    steps = [each for each in saved_steps(folder) if each < step] if is_in_its_run else []
    if len(steps) + 1 < count:
        raise UserError(
            f"--average is {count}, but {folder} has only {len(steps) + 1} checkpoint(s) of this "
            f"run up to step {step}. Lower it, or keep more with checkpoint.keep_latest_k."
        )
    return [step_folder(folder, each) for each in steps[: count - 1]]


def averaged(last: Stored, earlier: list[Stored]) -> Stored:
    """Return `last` with the mean of all of their weights. Everything else stays its own."""
    for other in earlier:
        if (other.shape, other.weight_shapes) != (last.shape, last.weight_shapes):
            raise UserError(
                f"{other.folder} has another model than {last.folder}, so their mean would be "
                "neither. Lower --average."
            )
    every = [*reversed(earlier), last]
    log.info(f"Averaging the weights of steps {', '.join(str(x.manifest.step) for x in every)}.")
    mean = copy.copy(last)
    mean.tensors = _MeanReader([each.tensors for each in every])
    return mean


class _MeanReader:
    """Holds two fp32 copies of the region that is being read, however many checkpoints it has."""

    def __init__(self, readers: list[Tensors]) -> None:
        self.readers, self.shapes = readers, readers[-1].shapes

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None:
        mean, values = torch.zeros(out.shape), torch.empty(out.shape)
        for count, reader in enumerate(self.readers, start=1):
            reader.read(name, region, values)
            mean.lerp_(values, 1 / count)  # unlike a sum, this leaves a frozen weight exact
        out.copy_(mean)
