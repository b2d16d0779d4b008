"""FP8, and the Transformer Engine (TE) blocks.

Only this package imports TE or torchao, and only when the config has a use for them. Otherwise each
function here changes nothing.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.fp8.support import choose_varlen_kernel
from torchtitan_like.log import log
from torchtitan_like.model import Llama
from torchtitan_like.model.loss import Matmuls
from torchtitan_like.model.varlen import FLASH
from torchtitan_like.optim.optimizer import Cast
from torchtitan_like.parallel.stages import plan_stages

# Delayed scales start at 1, which rounds small gradients to zero. A pass finds the scales of the
# gradients that reached it, and the longest chain of FP8 casts in a block's backward is five.
_CALIBRATION_PASSES = 6


def apply_blocks(model: Llama, config: Config, world: World) -> None:
    """Choose what computes the blocks. The parameters and their names stay as they are."""
    if config.model.block != "native":
        from torchtitan_like.fp8.te_stage import use_te_blocks

        use_te_blocks(model, config, world)
    elif config.fp8.enable and not config.lora.rank:  # frozen matrices have FP8 of their own
        from torchtitan_like.fp8.torchao_linear import use_float8_linears

        use_float8_linears(model, config, world)


def check_blocks(config: Config, world: World) -> None:
    """Refuse a TE block for a model whose own block computes something else."""
    if config.model.block != "native":
        from torchtitan_like.fp8.fused import check_te_weights
        from torchtitan_like.fp8.te_check import check_te_blocks

        check_te_weights(config)
        check_te_blocks(config, world)


def varlen_kernel(config: Config, world: World) -> str:
    """Choose the fastest kernel here for masked or windowed attention, which may be TE's."""
    return choose_varlen_kernel(config, world.device) if config.needs_varlen else FLASH


def arrange_weights(parts: list[Llama], config: Config) -> None:
    """Lay the parameters' memory out as the blocks read it. Call it once they are allocated."""
    if config.model.block != "native":
        from torchtitan_like.fp8.fused import store_stacked

        for part in parts:
            for block in part.layers.values():
                store_stacked(block)


def output_matmuls(config: Config) -> type[Matmuls]:
    if not (config.fp8.enable and config.fp8.output):
        return Matmuls
    from torchtitan_like.fp8.output import Fp8Matmuls

    return Fp8Matmuls


def parameter_casts(parts: list[Llama], config: Config, world: World) -> dict[str, Cast]:
    """Return the cast of each block that holds its weights in FP8, by the block's path."""
    if not (config.fp8.enable and config.fp8.params):
        return {}
    from torchtitan_like.fp8.te_stage import te_casts

    return te_casts(parts, world)


class DelayedScales:
    """This rank's scales under delayed scaling. Under any other recipe, there are none."""

    def __init__(self, parts: list[Llama], config: Config) -> None:
        self.tensors: dict[str, Tensor] = {}  # the live ones, which a checkpoint saves and fills
        fp8 = config.fp8
        if fp8.enable and (fp8.recipe == "delayed" or fp8.attention != "off"):
            from torchtitan_like.fp8.te_stage import te_scales

            # The flag is saved with the scales, so a run that gets them back does not calibrate.
            self.tensors = te_scales(parts) | {"has_scales": torch.tensor(0)}

    def calibrate(self, run_and_discard: Callable[[], None]) -> None:
        """Find the first scales, unless there are some, in passes that update no weight."""
        if self.tensors and not self.tensors["has_scales"]:
            log.info(f"finding the first FP8 scales, in {_CALIBRATION_PASSES} unapplied passes")
            for _ in range(_CALIBRATION_PASSES):
                run_and_discard()
            self.tensors["has_scales"].fill_(1)


def state_tag(config: Config) -> str:
    """Describe the block, recipe and layout. Scales are restored only where this is unchanged."""
    fp8, layout = config.fp8, config.parallelism
    stages = plan_stages(config.model, layout, config.training.seq_len)
    return (
        f"{config.model.block}, {fp8.recipe} {fp8.format} with history {fp8.amax_history_len}, "
        f"attention {fp8.attention}/{fp8.attention_backward}, params {fp8.params}, "
        f"BF16 layers {fp8.first_layers_bf16}+{fp8.last_layers_bf16}, "
        f"DP {config.data_parallel_degree} x CP {layout.context_parallel_degree} x "
        f"TP {layout.tensor_parallel_degree}, ranks of layers "
        + " ".join(f"{stage.rank}:{len(stage.layers)}" for stage in stages)
    )
