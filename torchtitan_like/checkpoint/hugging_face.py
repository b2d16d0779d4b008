"""Hugging Face's names for the weights, and reading them from its safetensors files.

Both sides pair RoPE's values in the same way, so only the names differ.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchtitan_like.checkpoint.state import Shard, row_blocks
from torchtitan_like.config.hugging_face import read_shape
from torchtitan_like.config.weights import BLOCK, ENDS
from torchtitan_like.data import Tokenizer, load_tokenizer
from torchtitan_like.errors import UserError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def their_names(n_layers: int) -> dict[str, str]:
    """Map our name of each weight to theirs."""
    return {spec.name: spec.hf_name for spec in ENDS} | {
        f"layers.{layer}.{spec.name}": f"model.layers.{layer}.{spec.hf_name}"
        for layer in range(n_layers)
        for spec in BLOCK
    }


class HuggingFaceFolder:
    """To a run that starts from it, this looks like a checkpoint with only weights."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.shape = folder, read_shape(folder)
        self.tensors = _Reader(_weight_files(folder), self.shape["n_layers"])
        self.weight_shapes = dict(self.tensors.shapes)
        has_output = self.shape["tie_embeddings"] and self.weight_shapes.pop("output.weight", None)
        if has_output and not self.tensors.equal("output.weight", "tok_embeddings.weight"):
            raise UserError(
                f"{folder / 'config.json'} ties the embeddings, but lm_head.weight differs from "
                "them. Set its tie_word_embeddings to false."
            )

    def tokenizers(self) -> Iterator[Tokenizer]:
        """Yield the folder's tokenizer in each format that it has, as a run may use any."""
        for pattern in ("*tokenizer.json", "tokenizer.model", "original/tokenizer.model"):
            yield from map(load_tokenizer, self.folder.glob(pattern))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise UserError(
            f"{folder} has no {WEIGHTS} or {INDEX}. Download them. Weights in .bin or .pth files "
            "are not read: save them as safetensors first."
        )
    try:
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        return sorted(folder / Path(name).name for name in names)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / INDEX} cannot be read: {error!r}. Download it again.") from None


class _Reader:
    def __init__(self, files: list[Path], n_layers: int) -> None:
        our_names = {theirs: ours for ours, theirs in their_names(n_layers).items()}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in files:
            with _opened(path) as file:
                keys = file.keys()
                # Old versions of transformers also saved RoPE's frequencies.
                for theirs in (key for key in keys if not key.endswith(".inv_freq")):
                    name, stored = our_names.get(theirs, theirs), file.get_slice(theirs)
                    if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                        raise UserError(
                            f"{path} holds {theirs} as {stored.get_dtype()}. Give a model that is "
                            "not quantized."
                        )
                    self.shapes[name] = tuple(stored.get_shape())
                    self._places[name] = (path, theirs)

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None:
        path, theirs = self._places[name]
        for piece in Shard("weights", name, self.shapes[name], region, out).pieces():
            with _opened(path) as file:  # mapped anew each time, so that its pages do not pile up
                box = tuple(slice(each.start, each.stop) for each in piece.region)
                piece.values.copy_(file.get_slice(theirs)[box])

    def equal(self, name: str, other: str) -> bool:
        shape = self.shapes[name]
        if shape != self.shapes.get(other):
            return False
        for block in row_blocks(tuple(map(range, shape))):
            first, second = torch.empty(2, *map(len, block))
            self.read(name, block, first)
            self.read(other, block, second)
            if not torch.equal(first, second):
                return False
        return True


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path} cannot be read: {error}. Download it again, or run `git lfs pull` in a clone."
        ) from None
