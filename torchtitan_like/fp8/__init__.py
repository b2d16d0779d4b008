"""FP8, and the Transformer Engine (TE) blocks.

Only this package imports TE or torchao, and only when the config has a use for them. Otherwise each
function here changes nothing.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.stages import plan_stages
from torchtitan_like.fp8.fused import store_stacked
from torchtitan_like.fp8.output import Fp8Matmuls
from torchtitan_like.fp8.support import choose_varlen_kernel
from torchtitan_like.model import Attention, Llama
from torchtitan_like.model.loss import Matmuls
from torchtitan_like.model.varlen import FLASH
from torchtitan_like.optim.optimizer import Cast


def apply_blocks(model: Llama, config: Config, world: World) -> None:
    """Choose what computes the blocks. The parameters and their names stay as they are."""
    if config.model.block != "native":
        from torchtitan_like.fp8.te_stage import use_te_blocks

        use_te_blocks(model, config, world)
    elif config.fp8.enable:
        from torchtitan_like.fp8.torchao_linear import use_float8_linears

        use_float8_linears(model, config, world)


def apply_varlen_kernel(model: Llama, config: Config, world: World) -> None:
    """Give masked or windowed attention the fastest kernel here, which may be TE's."""
    if config.needs_varlen:
        kernel = choose_varlen_kernel(config, world.device)
        for module in model.modules() if kernel != FLASH else ():
            if isinstance(module, Attention):
                module.attend = partial(module.attend, kernel=kernel)


def arrange_weights(parts: list[Llama], config: Config) -> None:
    """Lay the parameters' memory out as the blocks read it. Call it once they are allocated."""
    if config.model.block != "native":
        for part in parts:
            for block in part.layers.values():
                store_stacked(block)


def output_matmuls(config: Config) -> type[Matmuls]:
    return Fp8Matmuls if config.fp8.enable and config.fp8.output else Matmuls


def parameter_casts(parts: list[Llama], config: Config, world: World) -> dict[str, Cast]:
    """Return the cast of each block that holds its weights in FP8, by the block's path."""
    if not (config.fp8.enable and config.fp8.params):
        return {}
    from torchtitan_like.fp8.te_stage import te_casts

    return te_casts(parts, world)


def delayed_scales(parts: list[Llama], config: Config) -> tuple[Callable, dict[str, Tensor]]:
    """Return a `Step`'s `prepare`, and this rank's live scales for a checkpoint to keep."""
    fp8 = config.fp8
    if not fp8.enable or (fp8.recipe != "delayed" and fp8.attention == "off"):
        return lambda calibration_pass: None, {}
    from torchtitan_like.fp8.te_stage import te_scales

    return te_scales(parts)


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
