"""TE blocks in a stage: their autocast, their order of tokens, their casts and their scales."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.fp8.te_block import TeBlock, say_once
from torchtitan_like.fp8.te_recipes import Recipes, make_recipes
from torchtitan_like.log import log
from torchtitan_like.model import Llama

# Delayed scales start at 1, which rounds small gradients to zero. A pass finds the scales of the
# gradients that reached it, and the longest chain of FP8 casts in a block's backward is five.
_CALIBRATION_PASSES = 6


def use_te_blocks(model: Llama, config: Config, world: World) -> None:
    FP8GlobalStateManager.reset()  # forget the scales and groups of an earlier model
    say_once.cache_clear()
    layout = config.parallelism
    recipes = make_recipes(config.fp8, world.stage.get_group())
    # TE's sequence parallelism splits dim 0, whatever that is. Folded, our own block can unfold
    # after the gather. Otherwise dim 0 has to be the sequence.
    fold = layout.fold_batch_sequence
    sequence_first = layout.token_shards > 1 and (config.model.block == "te_layer" or not fold)
    for name, native in model.layers.items():
        block = TeBlock(native, int(name), config, world, recipes, sequence_first)
        if sequence_first and not fold:
            block.forward = partial(_transposed, block.forward)
        model.layers[name] = block
    if sequence_first and fold:
        model.forward = partial(_folded_sequence_first, model.forward, model.first)
    if config.fp8.enable:
        model.forward = partial(_in_autocast, model.forward, recipes)


def _in_autocast(
    forward: Callable, recipes: Recipes, x: Tensor, positions: Tensor, labels: Tensor | None = None
) -> Tensor:
    # One for the whole stage, since TE updates every delayed scale on the way out of it.
    # Validation stays in BF16, and so leaves the scales alone.
    with recipes.autocast(recipes.linears if torch.is_grad_enabled() else None):
        return forward(x, positions, labels)


def _transposed(forward: Callable, x: Tensor, *context: Tensor) -> Tensor:
    """Run a block on [seq, batch, dim], where its neighbours have [batch, seq, dim]."""
    return forward(x.transpose(0, 1).contiguous(), *context).transpose(0, 1).contiguous()


def _folded_sequence_first(
    forward: Callable, first: bool, x: Tensor, positions: Tensor, labels: Tensor
) -> Tensor:
    """Fold ids and labels as [seq*batch]. Nothing outside the blocks cares about their order."""

    def refold(ids: Tensor) -> Tensor:
        return ids.view(positions.shape).T.flatten()

    return forward(refold(x) if first else x, positions, refold(labels))


def te_casts(parts: list[Llama], world: World) -> dict[str, Callable]:
    return {
        # FSDP swaps a block's parameters as it runs, so take the sharded ones now.
        path: partial(block.params.cast, path, dict(block.named_parameters()), world.stage)
        for path, block in _blocks(parts)
        if block.params
    }


def te_scales(parts: list[Llama]) -> tuple[Callable, dict[str, Tensor]]:
    state = {f"{path}.{key}": t for path, block in _blocks(parts) for key, t in block.state.items()}
    # Saved with the scales, so that a run which gets them back does not calibrate.
    state["has_scales"] = torch.tensor(0)

    def prepare(calibration_pass: Callable[[], None]) -> None:
        if not state["has_scales"]:
            log.info(f"finding the first FP8 scales, in {_CALIBRATION_PASSES} unapplied passes")
            for _ in range(_CALIBRATION_PASSES):
                calibration_pass()
            state["has_scales"].fill_(1)

    return prepare, state


def _blocks(parts: list[Llama]) -> Iterator[tuple[str, TeBlock]]:
    for part in parts:
        yield from ((path, m) for path, m in part.named_modules() if isinstance(m, TeBlock))
