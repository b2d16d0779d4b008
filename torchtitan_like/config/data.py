"""The [data] section of the schema."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchtitan_like.config.chat import ChatKeys
from torchtitan_like.config.keys import key
from torchtitan_like.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Data(ChatKeys):
    """How data is read. Which data to train on is training.dataset_path."""

    text_field: str | None = key(
        None, "Field or column with the text, in JSON, CSV and Parquet. Default: text."
    )
    special_tokens: bool | None = key(
        None,
        "Whether text that spells a special token is read as that token, or as ordinary text. "
        "Default: as text, but a run that starts from trained weights refuses such text.",
    )
    start_token: bool | None = key(
        None,
        "Put the tokenizer's start token before each text. Default: if the tokenizer's own library "
        "does.",
    )
    eos_id: int | None = key(
        None, "The id that ends a document in token files. Default: the tokenizer's.", at_least=0
    )
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = key(
        None, "The type of the ids in token files that have no header. nanoGPT's are uint16."
    )
    overlong: Literal["cut", "drop"] = key(
        "cut", "What becomes of a conversation that is longer than a sample."
    )
    mixture: tuple[str, ...] = key(
        (), "Several datasets to draw from, in place of training.dataset_path and named as there."
    )
    mixture_weights: tuple[float, ...] = key(
        (), "Each dataset's share of the samples, in any unit. Default: equal shares."
    )
    holdout: Literal["auto", "spread", "tail", "none"] = key(
        "auto",
        "Which part of the data is kept for validation and never trained on: documents spread by a "
        "hash, the end, or none. auto is spread if the run validates on that part, and else none.",
    )
    holdout_fraction: float = key(
        0.01,
        "The share of the data in that part. A prepared store brings its own.",
        at_least=0,
        below=1,
    )
    cache_folder: str | None = key(
        None,
        "Where tokenized text and data from URLs are kept. Default: torchtitan_like in the user's "
        "cache folder.",
    )
    cache_gib: float = key(
        16.0, "The most that is kept there of token stores that are read from URLs.", above=0
    )
    order_version: int = key(
        2,
        "How a mixture is interleaved. Under 1, a dataset strays from its weight by up to a sample "
        "for each dataset. A resumed run keeps its own.",
        at_least=1,
        at_most=2,
    )
    packing_version: int = key(
        2,
        "How conversations are packed. 1 also packs those that have no label within a sample. A "
        "resumed run keeps its own.",
        at_least=1,
        at_most=2,
    )

    @property
    def cache(self) -> Path:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchtitan_like")
        return Path(os.path.expanduser(self.cache_folder or usual))

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = self.mixture_weights
        if weights and len(weights) != len(self.mixture):
            raise UserError(
                f"data.mixture_weights has {len(weights)} weights, but data.mixture has "
                f"{len(self.mixture)} datasets. Give one for each."
            )
        if any(weight <= 0 for weight in weights):
            raise UserError(
                f"data.mixture_weights has {min(weights)}, but each must be above 0. To leave a "
                "dataset out, remove it from data.mixture."
            )
        if "" in self.mixture:
            raise UserError("data.mixture has an empty path. Remove it.")


def by_name(entries: Sequence[str]) -> dict[str, str]:
    """Name each PATH or NAME=PATH. A path is called by its last part, unless that is shared."""
    pairs = []
    for entry in entries:
        name, equals, path = entry.partition("=")
        if not equals or not name or "/" in name or os.path.exists(entry):
            name, path = Path(entry).name.lstrip(".").partition(".")[0], entry
        pairs.append((name, path))
    taken = Counter(name for name, _ in pairs)
    named = {
        name if taken[name] == 1 and "*" not in name and name else path: path
        for name, path in pairs
    }
    if len(named) < len(entries) or "" in named.values():
        raise UserError(f"The datasets {list(entries)} have a repeat or an empty path. Remove it.")
    return named


def is_same_path(first: str, second: str) -> bool:
    return len({os.path.realpath(os.path.expanduser(path)) for path in (first, second)}) == 1
