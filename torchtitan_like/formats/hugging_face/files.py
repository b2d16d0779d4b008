"""The tensors in a Hugging Face folder's files, read a box at a time.

Two kinds of quantized tensor are decoded as they are read: gpt-oss's MXFP4, and FP8 with a scale
for each block, as DeepSeek V3 has.
"""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchtitan_like.errors import UserError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLED = "pytorch_model.bin"
# The sixteen values of MXFP4's four bits. A group of 32 shares one power of two.
_FP4 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_FP4_GROUP = 32


class _Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


class TensorFiles:
    def __init__(self, folder: Path, quantization: dict[str, Any]) -> None:
        """`quantization` is the config's quantization_config, or empty."""
        self._stored = {name: x for path in weight_files(folder) for name, x in _tensors_in(path)}
        self._fp8_block = quantization.get("weight_block_size")
        self._mxfp4: set[str] = set()
        self._fp8: set[str] = set()
        self.shapes = {name: stored.shape for name, stored in self._stored.items()}
        for name, stored in self._stored.items():
            if name.endswith("_blocks") and quantization.get("quant_method") == "mxfp4":
                self._add_mxfp4(name.removesuffix("_blocks"), stored)
            elif stored.dtype == torch.float8_e4m3fn and self._fp8_block:
                blocks = zip(stored.shape, self._fp8_block, strict=False)
                self._take_scales(f"{name}_scale_inv", tuple(-(-size // n) for size, n in blocks))
                self._fp8.add(name)

    def _add_mxfp4(self, name: str, blocks: _Stored) -> None:
        if blocks.shape[3:] != (_FP4_GROUP // 2,) or blocks.dtype != torch.uint8:
            raise UserError(f"{name}_blocks in {blocks.path} is not MXFP4. Download it again.")
        experts, outputs, groups, _ = self.shapes.pop(f"{name}_blocks")
        self._take_scales(f"{name}_scales", (experts, outputs, groups))
        self.shapes[name] = (experts, groups * _FP4_GROUP, outputs)  # as when it is not quantized
        self._mxfp4.add(name)

    def _take_scales(self, name: str, shape: tuple[int, ...]) -> None:
        if self.shapes.pop(name, None) != shape:
            raise UserError(
                f"The model's files have no {name} of shape {shape}, which its quantized weight "
                "needs. Download them again."
            )

    def check_readable(self, name: str) -> None:
        if name in self._mxfp4 or name in self._fp8:
            return
        path, _, dtype = self._stored[name]
        if dtype.itemsize < 2 or not dtype.is_floating_point:
            raise UserError(f"{path} holds {name} as {dtype}. Give a model that is not quantized.")

    def read(self, name: str, box: tuple[slice, ...]) -> Tensor:
        """Read a slice in each dim. The slices have a start and a stop, and no step."""
        if name in self._mxfp4:
            experts, inputs, outputs = box
            packed = self._slice(f"{name}_blocks", (experts, outputs)).long()
            codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
            powers = self._slice(f"{name}_scales", (experts, outputs)).int() - 127
            values = torch.ldexp(torch.tensor(_FP4)[codes], powers[..., None])
            return values.flatten(-2)[..., inputs].mT
        values = self._slice(name, box)
        if name not in self._fp8:
            return values
        rows, columns = (
            torch.arange(each.start, each.stop) // size
            for each, size in zip(box, self._fp8_block, strict=True)  # type: ignore[arg-type]
        )
        return values.float() * self._slice(f"{name}_scale_inv", (slice(None),))[rows][:, columns]

    def _slice(self, name: str, box: tuple[slice, ...]) -> Tensor:
        # Mapped anew each time, so that its pages do not pile up.
        with _opened(self._stored[name].path, name) as tensors:
            return tensors[name][box]


def weight_files(folder: Path) -> list[Path]:
    for name in (WEIGHTS, INDEX, _PICKLED, f"{_PICKLED}.index.json"):
        if not (path := folder / name).exists():
            continue
        if path.suffix != ".json":
            return [path]
        try:
            names = set(json.loads(path.read_bytes())["weight_map"].values())
            return sorted(folder / Path(name).name for name in names)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} cannot be read: {error!r}. Download it again.") from None
    raise UserError(f"{folder} has no {WEIGHTS}, {INDEX} or {_PICKLED}. Download them.")


def _tensors_in(path: Path) -> Iterator[tuple[str, _Stored]]:
    with _opened(path) as tensors:
        for name, stored in tensors.items():
            shape = tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())
            yield name, _Stored(path, shape, (stored[:0] if shape else stored[...]).dtype)


@contextmanager
def _opened(path: Path, only: str | None = None) -> Iterator[dict[str, Any]]:
    """Map a file's tensors, of which only what is sliced is read."""
    try:
        if path.suffix == ".bin":
            yield torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        else:
            with safe_open(path, "pt") as file:
                names = [only] if only else file.keys()
                yield {name: file.get_slice(name) for name in names}
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UserError(
            f"{path} cannot be read: {str(error)[:200]}. Download it again, or run `git lfs pull` "
            "in a clone."
        ) from None
