"""The [checkpoint] section."""

from dataclasses import dataclass
from typing import Literal

from torchtitan_like.config.keys import key


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Saving, resuming, and starting from other weights."""

    enable: bool = key(False, "Save checkpoints, and resume from the latest when started again.")
    folder: str = key("checkpoint", "Their folder, inside job.dump_folder. All ranks must see it.")
    interval: int = key(500, "Steps between saves. The last step is saved too.", at_least=1)
    keep_latest_k: int = key(10, "How many checkpoints to keep; 0 keeps all.", at_least=0)
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = key(
        "disabled",
        "async copies the state to host memory and writes it while training goes on. Pinned "
        "memory makes that copy from a GPU faster.",
    )
    load_step: int = key(
        -1, "The step to resume from; -1 is the latest. Later ones are set aside.", at_least=-1
    )
    initial_load_path: str | None = key(
        None, "A checkpoint or Hugging Face folder to start from, while the run has no checkpoint."
    )
    initial_load_model_only: bool = key(
        True, "Take only its weights. Off also takes its optimizer, step and place in the data."
    )
    initial_load_in_hf: bool = key(
        False,
        "It is a Hugging Face folder, by default model.hf_assets_path. A path that is given is "
        "recognised without this.",
    )
    last_save_model_only: bool = key(
        False, "The last step's checkpoint has only the weights, so it cannot be resumed."
    )
    export_dtype: Literal["float32", "bfloat16", "float16"] = key(
        "float32", "Precision of the weights in that checkpoint."
    )
    allow_data_change: bool = key(
        False, "Resume although the data, debug.seed or training.seq_len changed. Data starts over."
    )
    allow_tokenizer_change: bool = key(
        False, "Load weights that were trained with another tokenizer. Data starts over."
    )
