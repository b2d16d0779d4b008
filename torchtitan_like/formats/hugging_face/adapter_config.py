"""Reads the config of a PEFT adapter, without torch, and refuses all but plain LoRA."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan_like.config.tuning import Lora
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.hub import ADAPTER_CONFIG, is_hub_name

# The keys of PEFT's config that are read here, or that its tensors make needless. Any other key
# that is set changes what an adapter computes.
_UNDERSTOOD = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora"),
    *("lora_dropout", "init_lora_weights", "ensure_weight_tying", "bias", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "task_type"),
    *("auto_mapping", "peft_version", "inference_mode", "megatron_core", "qalora_group_size"),
    "eva_config",
}
# These choices leave the base as it is. PiSSA and its like take a part out of it.
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}


class AdapterConfig(NamedTuple):
    lora: Lora  # with the rank and alpha. Only the tensors say which weights are trained.
    base_name: str
    ties_tables: bool  # whether a trained embedding is also the output layer
    dropout: Any


def read_adapter_config(folder: Path, base_path: str | None) -> AdapterConfig:
    settings = _read_settings(folder / ADAPTER_CONFIG)
    if not (base_name := base_path or _base_name(settings)):
        raise UserError(
            f"{folder / ADAPTER_CONFIG} names no base model. Give it as checkpoint.base_path, or "
            "to a command as --base."
        )
    rank, alpha = settings["r"], float(settings["lora_alpha"])
    if settings.get("use_rslora"):  # which divides alpha by the rank's square root
        alpha *= math.sqrt(rank)
    ties_tables = bool(settings.get("ensure_weight_tying"))
    return AdapterConfig(
        Lora(rank=rank, alpha=alpha), base_name, ties_tables, settings.get("lora_dropout")
    )


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = {"r": 8, "lora_alpha": 8, **json.loads(path.read_bytes())}  # PEFT's defaults
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}. Download it again.") from None
    wrong = [name for name, value in settings.items() if value and name not in _UNDERSTOOD]
    wrong += [name for name, values in _ALLOWED.items() if settings.get(name) not in values]
    for name, kinds in (("r", (int,)), ("lora_alpha", (int, float))):
        if type(settings[name]) not in kinds or not 0 < settings[name] < 2**31:
            wrong.append(name)
    if wrong:
        raise UserError(
            f"{path} has {wrong[0]} = {json.dumps(settings.get(wrong[0]))[:80]}, but only plain "
            "LoRA can be loaded. Merge the adapter with PEFT's merge_and_unload, and give that "
            "model."
        )
    return settings


def _base_name(settings: dict[str, Any]) -> str:
    name, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    return f"{name}@{revision}" if revision and is_hub_name(name) else name
