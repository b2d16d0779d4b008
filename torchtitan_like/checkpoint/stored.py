"""One whole checkpoint: a folder whose manifest says what it holds, with each file's checksum."""

import dataclasses
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from torchtitan_like.checkpoint.files import THREADS, Damaged, Sums, new_file, reading, sum_of, sync
from torchtitan_like.checkpoint.record import (
    CONFIG,
    MANIFEST,
    SOURCE,
    TOKENIZER,
    Manifest,
    Record,
    checksum,
)
from torchtitan_like.checkpoint.state import Tensors
from torchtitan_like.checkpoint.tensors import Reader
from torchtitan_like.data import Tokenizer
from torchtitan_like.formats.tokenizers import load_tokenizer, tokenizers_in


def seal(folder: Path, manifest: Manifest, config: str, tokenizer: Tokenizer | None) -> None:
    """Add the small files to the tensors', and last of all the manifest."""
    files = dict(manifest.files)
    with new_file(folder, CONFIG, files) as file:
        file.write(config.encode())
    if tokenizer is not None:
        tokenizer.save(folder / TOKENIZER)
        for path in (folder / TOKENIZER).iterdir():
            sync(path)
            files[f"{TOKENIZER}/{path.name}"] = sum_of(path)
        sync(folder / TOKENIZER)
    fields = dataclasses.asdict(manifest) | {"files": dict(sorted(files.items()))}
    with new_file(folder, MANIFEST, {}) as file:
        file.write(json.dumps(fields | {"crc32": checksum(fields)}, indent=1).encode())
    sync(folder)


def write_json(folder: Path, name: str, value: Any, sums: Sums) -> None:
    with new_file(folder, name, sums) as file:
        file.write(json.dumps(value, indent=1).encode())


def write_source(folder: Path, source: dict[str, bytes], sums: Sums) -> None:
    for name, content in source.items():
        (folder / SOURCE / name).parent.mkdir(parents=True, exist_ok=True)
        with new_file(folder, f"{SOURCE}/{name}", sums) as file:
            file.write(content)
        sync((folder / SOURCE / name).parent)


def weights_among(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    others = ("optimizer.", "extras.")
    return {name: shape for name, shape in tensors.shapes.items() if not name.startswith(others)}


class Stored(Record):
    """Opens a checkpoint, and checks its files' sizes. `verify` reads them all."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        for name, expected in self.manifest.files.items():
            with reading(folder / name):
                size = (folder / name).stat().st_size
            if size != expected["bytes"]:
                raise Damaged(folder / name, f"has {size:,} bytes, not {expected['bytes']:,}")

    def verify(self, rank: int = 0, ranks: int = 1, *, weights_only: bool = False) -> None:
        """Compare this rank's share of the files with their checksums."""

        def check(name: str) -> None:
            with reading(self.folder / name):
                if sum_of(self.folder / name) != self.manifest.files[name]:
                    raise Damaged(self.folder / name, "does not match its checksum")

        unused = ("optimizer-", "extras-") if weights_only else ()
        names = [name for name in self.manifest.files if not name.startswith(unused)]
        with ThreadPoolExecutor(THREADS, "checkpoint") as pool:
            list(pool.map(check, names[rank::ranks]))

    @cached_property
    def tensors(self) -> Tensors:
        return Reader(self.folder, self.manifest.files)

    @cached_property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return weights_among(self.tensors)

    def source_files(self) -> dict[str, bytes]:
        names = [name for name in self.manifest.files if name.startswith(f"{SOURCE}/")]
        with reading(self.folder / SOURCE):
            return {name.partition("/")[2]: (self.folder / name).read_bytes() for name in names}

    def source_tokenizers(self) -> Iterator[Tokenizer]:
        return tokenizers_in(self.folder / SOURCE)

    def tokenizers(self) -> Iterator[Tokenizer]:
        """Yield the run's tokenizer, unless it trained on bare token files."""
        if any(name.startswith(f"{TOKENIZER}/") for name in self.manifest.files):
            with reading(self.folder / TOKENIZER):
                tokenizer = load_tokenizer(self.folder / TOKENIZER, as_saved=True)
            yield tokenizer
