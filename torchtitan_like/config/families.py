"""The table of families: the models that are more than Llama with a switch.

A family is one file in `families/`, which only a run of that family imports.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torchtitan_like.config.keys import Key, keys_of

# A family's name, which is also its file's -> the model types of Hugging Face that it computes
FAMILIES = {
    "smollm3": ("smollm3",),
    "olmo": ("olmo2", "olmo3"),
    "gemma3": ("gemma3_text",),
    "deepseek_v3": ("deepseek_v3",),
    "gpt_oss": ("gpt_oss",),
    "qwen3_5": ("qwen3_5_text", "qwen3_5_moe_text"),
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """What a family's file provides, under the name `FAMILY`."""

    block: Callable  # (shape, layer) -> a module like `Block`, with a PLAN
    flavors: Mapping[str, Mapping[str, Any]]
    hugging_face: Any  # a `HuggingFace`, from formats/hugging_face/mapping.py
    fixed: Mapping[str, Any] = field(default_factory=dict)  # keys of [model] that it cannot vary
    # If it has keys of its own: a subclass of `Model`, with a section that has the family's name.
    shape: Any = None
    adapt: Callable | None = None  # (model): replaces modules outside the blocks
    narrow: Callable | None = None  # (shape, tp) -> shape: shrinks its own keys, for the checks
    problems: Callable[[Any], Iterator[str]] | None = None  # (config): as a rule of rules.py


@cache
def family_named(name: str) -> Family | None:
    """Import a family's file. Llama and its variants have none."""
    if name not in FAMILIES:
        return None
    return importlib.import_module(f"torchtitan_like.families.{name}").FAMILY


def own_keys(name: str) -> dict[str, Key]:
    """List the keys that only this family has, which are all called `model.NAME.*`."""
    family = family_named(name)
    keys = keys_of(family.shape, "model.") if family and family.shape else ()
    return {key.name: key for key in keys if key.name.startswith(f"model.{name}.")}


def family_in(key_name: str) -> str | None:
    """Name the family in whose section a key is."""
    return next((name for name in FAMILIES if key_name.startswith(f"model.{name}.")), None)
