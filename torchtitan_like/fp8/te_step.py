"""What FP8 in TE blocks adds to a step: casting the parameters, and finding the first scales."""

import torch
from torch import Tensor

from torchtitan_like.config.fp8 import Fp8
from torchtitan_like.data import Batch
from torchtitan_like.fp8.te_block import TeBlock
from torchtitan_like.log import log
from torchtitan_like.optim import Weight
from torchtitan_like.step import Step

# Delayed scales start at 1, which rounds small gradients to zero. A pass finds the scales of the
# gradients that reached it, and the longest chain of FP8 casts in a block's backward is five.
_REHEARSALS = 6


def attach_te(step: Step, weights: list[Weight], fp8: Fp8) -> dict[str, Tensor]:
    blocks = {
        f"layers.{name}": block
        for part in step.parts.values()
        for name, block in part.layers.items()
        if isinstance(block, TeBlock)
    }
    casts = [
        (block.params, {w.name.removeprefix(f"{name}."): w for w in weights})
        for name, block in blocks.items()
        if block.params
    ]
    state = {f"{name}.{key}": t for name, block in blocks.items() for key, t in block.state.items()}
    delayed = fp8.recipe == "delayed" or fp8.attention != "off"
    if delayed:
        # Saved with the scales, so that a run which gets them back does not rehearse.
        state["has_scales"] = torch.tensor(0)

    def prepare(batch: Batch | None) -> None:
        # Just before use, so that it follows an update and a loaded checkpoint alike.
        for block_params, own_weights in casts:
            block_params.cast(own_weights, step.world.stage.get_group())
        if delayed and batch is not None and not state["has_scales"]:
            log.info(f"finding the first FP8 scales, in {_REHEARSALS} passes that are not applied")
            for _ in range(_REHEARSALS):
                step.rehearse(batch)
            state["has_scales"].fill_(1)

    step.prepare = prepare
    return state
