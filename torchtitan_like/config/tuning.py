"""The [lora] section of the schema, and how keys name weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torchtitan_like.config.keys import key


@dataclass(frozen=True, kw_only=True)
class Lora:
    """Low-rank adaptation: the model is frozen, and a small adapter is trained on each matrix."""

    rank: int = key(0, "The adapters' rank. 0 turns LoRA off.", at_least=0, at_most=4096)
    alpha: float = key(32.0, "An adapter's result is multiplied by alpha / rank.", above=0)
    targets: tuple[str, ...] = key(
        (),
        "The matrices that get an adapter, named as in training.freeze. Default: every matrix of "
        "the blocks, with the experts'.",
    )
    train_in_full: tuple[str, ...] = key(
        (), "Weights that are trained beside the adapters, such as tok_embeddings and output."
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Tell whether a pattern matches some neighbouring parts of a weight's dotted name."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))
