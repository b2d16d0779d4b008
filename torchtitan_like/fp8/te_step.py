"""What FP8 in TE blocks adds to a step: casting the parameters, and finding the first scales."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from torchtitan_like.fp8.te_block import TeBlock
from torchtitan_like.log import log
from torchtitan_like.model import Llama
from torchtitan_like.world import World

# Delayed scales start at 1, which rounds small gradients to zero. A pass finds the scales of the
# gradients that reached it, and the longest chain of FP8 casts in a block's backward is five.
_REHEARSALS = 6


def te_casts(parts: list[Llama], world: World) -> dict[str, Callable]:
    return {
        # FSDP swaps a block's parameters as it runs, so take the sharded ones now.
        path: partial(block.params.cast, path, dict(block.named_parameters()), world.stage)
        for path, block in _blocks(parts)
        if block.params
    }


def te_scales(parts: list[Llama]) -> tuple[Callable, dict[str, Tensor]]:
    state = {f"{path}.{key}": t for path, block in _blocks(parts) for key, t in block.state.items()}
    # Saved with the scales, so that a run which gets them back does not rehearse.
    state["has_scales"] = torch.tensor(0)

    def prepare(rehearse: Callable[[], None]) -> None:
        if not state["has_scales"]:
            log.info(f"finding the first FP8 scales, in {_REHEARSALS} passes that are not applied")
            for _ in range(_REHEARSALS):
                rehearse()
            state["has_scales"].fill_(1)

    return prepare, state


def _blocks(parts: list[Llama]) -> Iterator[tuple[str, TeBlock]]:
    for part in parts:
        yield from ((path, m) for path, m in part.named_modules() if isinstance(m, TeBlock))
