"""TE blocks in a stage: their one FP8 autocast, and the order of tokens that TE can split."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from torchtitan_like.config import Config
from torchtitan_like.fp8.te_block import TeBlock, say_once
from torchtitan_like.fp8.te_recipes import Recipes, make_recipes
from torchtitan_like.model import Llama
from torchtitan_like.world import World


def use_te_blocks(model: Llama, config: Config, world: World) -> None:
    FP8GlobalStateManager.reset()  # forget the scales and groups of an earlier model
    say_once.cache_clear()
    layout = config.parallelism
    recipes = make_recipes(config.fp8, world.stage.get_group())
    # TE's sequence parallelism splits dim 0, whatever that is. Folded, our own block can unfold
    # after the gather. Otherwise dim 0 has to be the sequence.
    fold, split_tokens = (
        layout.fold_batch_sequence,
        world.tp.size() > 1 and layout.sequence_parallel,
    )
    sequence_first = split_tokens and (config.model.block == "te_layer" or not fold)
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


def _transposed(forward: Callable, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[batch, seq, dim] outside the block, and [seq, batch, dim] inside."""
    return forward(x.transpose(0, 1).contiguous(), cos, sin).transpose(0, 1).contiguous()


def _folded_sequence_first(
    forward: Callable, first: bool, x: Tensor, positions: Tensor, labels: Tensor
) -> Tensor:
    """Fold ids and labels as [seq*batch]. Nothing outside the blocks cares about their order."""

    def refold(ids: Tensor) -> Tensor:
        return ids.view(positions.shape).T.flatten()

    return forward(refold(x) if first else x, positions, refold(labels))
