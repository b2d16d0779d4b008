"""What FP8 in TE blocks adds to a step: casting the parameters, and finding the first scales."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchtitan_like.config.fp8 import Fp8
from torchtitan_like.fp8.te_block import TeBlock
from torchtitan_like.log import log
from torchtitan_like.model import Llama
from torchtitan_like.world import World

# Delayed scales start at 1, which rounds small gradients to zero. A pass finds the scales of the
# gradients that reached it, and the longest chain of FP8 casts in a block's backward is five.
_REHEARSALS = 6


def te_preparation(
    parts: list[Llama], masters: dict[str, Tensor], fp8: Fp8, world: World
) -> tuple[Callable, dict[str, Tensor]]:
    blocks = {
        f"layers.{name}": block
        for part in parts
        for name, block in part.layers.items()
        if isinstance(block, TeBlock)
    }
    casts = [
        (block.params, {n: (masters[f"{path}.{n}"], p) for n, p in block.named_parameters()})
        for path, block in blocks.items()
        if block.params
    ]
    state = {f"{path}.{key}": t for path, block in blocks.items() for key, t in block.state.items()}
    delayed = fp8.recipe == "delayed" or fp8.attention != "off"
    if delayed:
        # Saved with the scales, so that a run which gets them back does not rehearse.
        state["has_scales"] = torch.tensor(0)

    def prepare(rehearse: Callable[[], None] | None) -> None:
        # Just before use, so that it follows an update and a loaded checkpoint alike.
        for params, weights in casts:
            params.cast(weights, world.stage.get_group())
        if delayed and rehearse and not state["has_scales"]:
            log.info(f"finding the first FP8 scales, in {_REHEARSALS} passes that are not applied")
            for _ in range(_REHEARSALS):
                rehearse()
            state["has_scales"].fill_(1)

    return prepare, state
