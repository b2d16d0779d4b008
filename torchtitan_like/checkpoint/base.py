"""A run with frozen weights saves only the others, and names the model that has the rest: its base.

A base is a Hugging Face model or a finished run's checkpoint, and never has a base itself.
"""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchtitan_like.checkpoint.compatible import Source
from torchtitan_like.checkpoint.files import THREADS, reading, sum_of
from torchtitan_like.checkpoint.origin import weights_digest
from torchtitan_like.checkpoint.record import MANIFEST, Base, is_torchtitans
from torchtitan_like.checkpoint.state import Tensors, frozen_names
from torchtitan_like.checkpoint.stored import Stored, weights_among
from torchtitan_like.config import Config
from torchtitan_like.config.tuning import Lora, is_adapter
from torchtitan_like.errors import UserError, is_url
from torchtitan_like.formats.hugging_face.hub import (
    is_adapter_folder,
    is_hub_name,
    local_path,
    place_of,
)
from torchtitan_like.log import log
from torchtitan_like.storage import Location, Url, exists

_Source = TypeVar("_Source", bound=Source)


class OnBase:
    """Reads a tensor from `own` if that has it, and otherwise from the base."""

    def __init__(self, own: Tensors, base: Source, base_name: str) -> None:
        self.own, self.base, self.base_name = own, base, base_name
        self.shapes = base.weight_shapes | own.shapes

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None:
        (self.own if name in self.own.shapes else self.base.tensors).read(name, region, out)


def open_base(name: str, needed_by: Location) -> Source:
    fix = "If it has moved, give its place as checkpoint.base_path, or to a command as --base."
    try:
        path = local_path(name, weights=True)
        if (path / "config.json").is_file() and not is_adapter_folder(path):
            from torchtitan_like.formats.hugging_face.weights import HuggingFaceFolder

            return HuggingFaceFolder(path)
        place = place_of(name)
        if exists(place / MANIFEST) and not (stored := Stored(place)).manifest.base:
            return stored
    except UserError as error:
        raise UserError(f"{needed_by} needs the weights of its base model. {error} {fix}") from None
    raise UserError(
        f"{needed_by} has only the weights that were trained. The others are in its base, {name}, "
        f"but there is no Hugging Face model or step-N folder there. {fix}"
    )


def with_base(stored: Stored, moved_to: str | None, *, verify: bool = True) -> Stored:
    """Return the checkpoint with its base's weights. With `verify`, refuse a base that differs."""
    if (recorded := stored.manifest.base) is None:
        return stored
    name = moved_to or recorded.path
    base = open_base(name, stored.folder)
    if verify and checksum_of(base) != recorded.checksum:
        raise UserError(
            f"The weights in {name} are not those that {stored.folder} was trained on. Restore "
            "them, or give the place of the right ones as checkpoint.base_path, or to a command "
            "as --base."
        )
    return _reading(stored, OnBase(stored.tensors, base, name))


def _reading(source: _Source, tensors: Tensors) -> _Source:
    other: Any = copy(source)
    other.tensors, other.weight_shapes = tensors, weights_among(tensors)
    return other


def _lasting_name(given: str, base: Source) -> str:
    """Name a base so that it is found from any working folder, and at the same revision."""
    if is_hub_name(given):
        return f"{given.partition('@')[0]}@{base.folder.name}"
    if isinstance(base.folder, Url):
        return str(base.folder)
    return given if is_url(given) else os.path.abspath(base.folder)


def checksum_of(base: Source) -> str:
    """Read every byte of the weights' files. A sample of them would miss a small change."""
    log.info(f"Checking the base model, {base.folder}.")
    if isinstance(base, Stored):
        base.verify(weights_only=True)
        return weights_digest(base)
    from torchtitan_like.formats.hugging_face.files import weight_files

    assert isinstance(base.folder, Path)  # a Hugging Face model is read from a local copy
    with reading(base.folder), ThreadPoolExecutor(THREADS, "checkpoint") as pool:
        sums = list(pool.map(sum_of, weight_files(base.folder)))
    return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()


def choose_base(
    source: Source, config: Config, *, resumes: bool, needs_checksum: bool
) -> tuple[Base | None, frozenset[str]]:
    """Return the base that a run's checkpoints name, and the weights that they leave to it."""
    base, name, unchanged = _base_of(source, config.initial_load_path or "")
    in_base = frozenset(frozen_names(config) & unchanged)
    if not in_base or is_torchtitans(base.folder):  # which cannot be opened without a config
        return None, frozenset()
    is_direct = base.folder == source.folder
    if is_direct and isinstance(base, Stored) and (resumes or not base.manifest.is_final):
        log.info(f"Checkpoints hold the frozen weights too, since {name} may be removed.")
        return None, frozenset()
    if isinstance(source, Stored) and source.manifest.base:  # `with_base` has verified it
        return Base(name, source.manifest.base.checksum), in_base
    return Base(name, checksum_of(base) if needs_checksum else ""), in_base


def _base_of(source: Source, given: str) -> tuple[Source, str, set[str]]:
    """Return the base of a run that starts from `source`, its name, and what is read from it."""
    tensors, changed = source.tensors, set()
    if isinstance(tensors, Merged):
        changed, tensors = tensors.adapted, tensors.parts
    if not isinstance(tensors, OnBase):
        return source, _lasting_name(given, source), source.weight_shapes.keys() - changed
    unchanged = tensors.base.weight_shapes.keys() - tensors.own.shapes.keys() - changed
    return tensors.base, _lasting_name(tensors.base_name, tensors.base), unchanged


class Merged:
    """Reads each matrix with its adapter added. The sum is made in fp32."""

    def __init__(self, parts: Tensors, lora: Lora) -> None:
        self.parts, self.lora = parts, lora
        self.adapted = {f"{x.rpartition('.')[0]}.weight" for x in parts.shapes if is_adapter(x)}
        self.shapes = {k: v for k, v in parts.shapes.items() if not is_adapter(k)}

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None:
        if name not in self.adapted:
            return self.parts.read(name, region, out)
        (rows, columns), rank, module = region, self.lora.rank, name.removesuffix(".weight")
        experts = self.parts.shapes[f"{module}.lora_a"][0] // rank  # 1 for a plain matrix
        height = self.shapes[name][0] // experts
        for expert in range(rows.start // height, -(-rows.stop // height)):
            own = range(max(rows.start, expert * height), min(rows.stop, (expert + 1) * height))
            a = self._fp32(f"{module}.lora_a", range(expert * rank, (expert + 1) * rank), columns)
            b = self._fp32(f"{module}.lora_b", own, range(rank))
            merged = self._fp32(name, own, columns).addmm_(b, a, alpha=self.lora.scale)
            out[own.start - rows.start : own.stop - rows.start] = merged

    def _fp32(self, name: str, rows: range, columns: range) -> Tensor:
        self.parts.read(name, (rows, columns), values := torch.empty(len(rows), len(columns)))
        return values


def merged(source: _Source) -> _Source:
    """Return the source as a plain model, with any adapters added to their matrices."""
    if not source.lora.rank:
        return source
    plain = _reading(source, Merged(source.tensors, source.lora))
    plain.lora = Lora()
    return plain
