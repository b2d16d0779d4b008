"""Finds checkpoints, and reads their small files. A config is loaded from these without torch."""

import dataclasses
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import tomli
from pydantic import TypeAdapter

from torchtitan_like.checkpoint.files import Damaged, Sums, reading
from torchtitan_like.checkpoint.history import History
from torchtitan_like.checkpoint.upgrade import upgrade
from torchtitan_like.config.keys import fill
from torchtitan_like.config.schema import DEFAULTS, key_named
from torchtitan_like.config.sources import Setting, dotted
from torchtitan_like.config.tuning import Lora
from torchtitan_like.config.values import typed_value
from torchtitan_like.errors import UserError
from torchtitan_like.storage import Location, exists, names_in

VERSION = 3
MANIFEST, CONFIG, TOKENIZER = "checkpoint.json", "config.toml", "tokenizer"
SOURCE = "source"  # the small files of the Hugging Face model that the run began with
RULES, HISTORY, PLACES = "optimizer-rules.json", "history.json", "places.json"
# The keys of [model] that say where a model came from, and not what it computes.
NOT_MATHS = ("name", "flavor", "hf_assets_path", "tokenizer_path", "block", "init")
UNFINISHED = ".unfinished-"  # begins the name of a temporary folder, or of a marker
_STEP = re.compile(r"step-([1-9][0-9]*)")
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


class Progress(NamedTuple):
    step: int = 0
    samples_consumed: int = 0
    skipped: int = 0  # how many steps in a row, up to this one, were not finite


@dataclass(frozen=True)
class Base:
    """The model that holds the frozen weights which a checkpoint leaves out."""

    path: str  # an absolute one, or a Hub name with its commit
    checksum: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = VERSION
    run: str  # the id of the run's folder that wrote it
    step: int
    samples_consumed: int
    skipped: int
    updates: int
    weights_only: bool
    is_final: bool  # its step was the last that the run had been asked for
    data: str  # the corpus's fingerprint
    labels: str | None  # a hash of which tokens of its conversations are labels, if recorded
    extras_tag: str | None  # None where no rank has extras
    base: Base | None = None
    files: Sums = dataclasses.field(default_factory=dict)


_MANIFEST, _HISTORY = TypeAdapter(Manifest), TypeAdapter(History)


def checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


class Record:
    """What a checkpoint says about its run: everything but the tensors and the tokenizer."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        try:
            self._read()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Damaged(folder / MANIFEST, "is not a checkpoint's manifest") from None

    def _read(self) -> None:
        fields = _read_manifest(self.folder / MANIFEST)
        parts: dict[str, Any] = {"manifest": fields}
        for part, name in {"history": HISTORY, "rules": RULES, "places": PLACES}.items():
            is_there = name in fields["files"]
            parts[part] = json.loads(self._content(name, fields["files"])) if is_there else None
        config = tomli.loads(self._content(CONFIG, fields["files"]).decode())
        parts = upgrade(parts | {"settings": dotted(config, CONFIG)})

        self.manifest = _MANIFEST.validate_python(parts["manifest"])
        self.history = _HISTORY.validate_python(parts["history"])
        # The name of the update rule that wrote each weight's state
        self.rules: dict[str, str] = parts["rules"]
        # Each dataset's place, at the `start` of the present mixture and `now`
        self.places: dict[str, Any] = parts["places"]
        self.settings = typed_settings(parts["settings"], str(self.folder / CONFIG))
        self.lora: Lora = fill(Lora, self.settings, "lora.")

    def _content(self, name: str, sums: Sums) -> bytes:
        with reading(path := self.folder / name):
            content = path.read_bytes()
        if len(content) != sums[name]["bytes"]:
            raise Damaged(path, f"has {len(content):,} bytes, not {sums[name]['bytes']:,}")
        if zlib.crc32(content) != sums[name]["crc32"]:
            raise Damaged(path, "does not match its checksum")
        return content

    @property
    def shape(self) -> dict[str, Any]:
        """Return the keys that say what the model computes, with any that this code lacks."""
        own = {name: value for name, value in self.settings.items() if name.startswith("model.")}
        shape = {name.removeprefix("model."): value for name, value in own.items()}
        return {name: value for name, value in shape.items() if name not in NOT_MATHS}


def typed_settings(saved: dict[str, Any], origin: str) -> dict[str, Any]:
    """Give saved settings their types. A key of another fork's stays as it is written."""
    typed = {
        name: typed_value(key, Setting(value, origin)) if (key := key_named(name)) else value
        for name, value in saved.items()
    }
    return DEFAULTS | typed  # for a key that this fork has added since


def _read_manifest(path: Location) -> dict[str, Any]:
    with reading(path):
        fields = json.loads(path.read_bytes())
    if fields["version"] > VERSION:
        raise UserError(
            f"{path} is of format version {fields['version']}, but this torchtitan_like reads "
            f"up to {VERSION}. Upgrade it."
        )
    if fields.pop("crc32") != checksum(fields):
        raise Damaged(path, "does not match its checksum")
    if any(name.startswith("/") or ".." in name for name in fields["files"]):
        raise Damaged(path, "lists files outside its folder")
    return fields


def step_folder(folder: Location, step: int) -> Location:
    return folder / f"step-{step}"


def saved_steps(folder: Location) -> list[int]:
    """List the steps that have a checkpoint, the latest first."""
    with reading(folder):
        names = set(names_in(folder))
    # In object storage, a marker says that a folder may lack its manifest for a good reason.
    marked = [name for name in names if UNFINISHED + name in names]
    names -= {name for name in marked if not exists(folder / name / MANIFEST)}
    return sorted((int(m[1]) for m in map(_STEP.fullmatch, names) if m), reverse=True)


def locate(path: Location) -> Location | None:
    """Find the checkpoint that a user means: this one, or the latest in this folder or run."""
    if exists(path / MANIFEST) or is_torchtitans(path):
        return path
    for folder in (path, path / "checkpoint"):
        for step in saved_steps(folder):
            return step_folder(folder, step)
    return None


def is_torchtitans(checkpoint: Location) -> bool:
    return exists(checkpoint / "__0_0.distcp")  # DCP's own writer names its files so


def readable_records(folder: Location, load_step: int = -1) -> Iterator[Record]:
    """Yield a run's records, the latest first, or only that of `load_step`."""
    for step in saved_steps(folder):
        with suppress(Damaged):  # `find_start` reports it
            if load_step in (-1, step):
                yield Record(step_folder(folder, step))


def step_to_load(folder: Location, asked: int) -> int:
    """Return checkpoint.load_step, or -1 in an automatic restart of a run that has saved since."""
    if asked == -1 or all(os.environ.get(name, "0") == "0" for name in _RESTART_COUNTS):
        return asked
    latest = next(readable_records(folder), None)
    return -1 if latest and latest.settings["checkpoint.load_step"] == asked else asked
