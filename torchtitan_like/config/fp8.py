"""The [fp8] section."""

from dataclasses import dataclass
from typing import Literal

from torchtitan_like.config.keys import key


@dataclass(frozen=True, kw_only=True)
class Fp8:
    """FP8 matmuls: Transformer Engine's in a TE block, and torchao's in the native one."""

    enable: bool = key(False, "Run the blocks' matmuls in FP8. Validation stays in BF16.")
    recipe: Literal["auto", "delayed", "current", "block", "mxfp8", "rowwise"] = key(
        "auto",
        "How scales are chosen. auto is delayed in a TE block and current in the native one. "
        "rowwise is for the native block. mxfp8 needs Blackwell, and has never been run.",
    )
    format: Literal["auto", "hybrid", "e4m3"] = key(
        "auto", "hybrid keeps gradients in e5m2. auto is hybrid for delayed and current scaling."
    )
    amax_history_len: int = key(
        1024, "Delayed scaling: passes whose maxima are remembered.", at_least=1, at_most=2**16
    )
    amax_algorithm: Literal["max", "most_recent"] = key(
        "max", "Delayed scaling: which remembered maximum sets the scale."
    )
    margin: int = key(
        0, "Delayed scaling: powers of two of headroom above it.", at_least=0, at_most=16
    )
    first_layers_bf16: int = key(0, "Blocks at the start that stay in BF16.", at_least=0)
    last_layers_bf16: int = key(0, "Blocks at the end that stay in BF16.", at_least=0)
    output: bool = key(False, "Run the output layer in FP8 too, with current scaling.")
    attention: Literal["off", "dpa", "mha"] = key(
        "off",
        "dpa runs attention's own matmuls in FP8. mha also hands its result on in FP8, which "
        "Transformer Engine can do with delayed scaling only; otherwise it equals dpa.",
    )
    attention_backward: Literal["bf16", "fp8"] = key(
        "bf16", "Precision of FP8 attention's backward. bf16 is the faster on an H100."
    )
    params: bool = key(
        False, "Hold and all-gather the blocks' weights in FP8. The masters stay in fp32."
    )
    where_possible: tuple[Literal["output", "params"], ...] = key(
        (), "Turn each of these on, unless it is set or the job cannot have it, as the log says."
    )
    skip_modules: tuple[str, ...] = key(
        (), "Native block: linear layers whose names contain one of these stay in BF16."
    )
    emulate: bool = key(False, "Native block: round as FP8 would, without FP8 hardware. Slow.")

    def covers(self, layer: int, n_layers: int) -> bool:
        return self.enable and self.first_layers_bf16 <= layer < n_layers - self.last_layers_bf16
