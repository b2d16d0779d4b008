"""One whole checkpoint: a folder whose manifest says what it holds, with each file's checksum."""

import dataclasses
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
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
from torchtitan_like.storage import Location, Url, downloaded


def seal(folder: Location, manifest: Manifest, config: str, tokenizer: Tokenizer | None) -> None:
    """Add the small files to the tensors', and last of all the manifest."""
    files = dict(manifest.files)
    with new_file(folder, CONFIG, files) as file:
        file.write(config.encode())
    if tokenizer is not None:
        write_folder(folder, TOKENIZER, tokenizer.files, files)
    fields = dataclasses.asdict(manifest) | {"files": dict(sorted(files.items()))}
    with new_file(folder, MANIFEST, {}) as file:
        file.write(json.dumps(fields | {"crc32": checksum(fields)}, indent=1).encode())
    sync(folder)


def write_json(folder: Location, name: str, value: Any, sums: Sums) -> None:
    with new_file(folder, name, sums) as file:
        file.write(json.dumps(value, indent=1).encode())


def write_folder(folder: Location, inner: str, contents: dict[str, bytes], sums: Sums) -> None:
    for name, content in contents.items():
        with new_file(folder, f"{inner}/{name}", sums) as file:
            file.write(content)
        sync((folder / inner / name).parent)


def weights_among(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    others = ("optimizer.", "extras.")
    return {name: shape for name, shape in tensors.shapes.items() if not name.startswith(others)}


class Stored(Record):
    """Opens a checkpoint, and checks its files' sizes. `verify` reads them all."""

    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        listed = folder.files() if isinstance(folder, Url) else {}  # in one request
        for name, expected in self.manifest.files.items():
            with reading(folder / name):
                size = (listed.get(name) or (folder / name).stat()).st_size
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
        with downloaded(self.folder / SOURCE) as source:
            yield from tokenizers_in(source)

    def tokenizers(self) -> Iterator[Tokenizer]:
        """Yield the run's tokenizer, unless it trained on bare token files."""
        if any(name.startswith(f"{TOKENIZER}/") for name in self.manifest.files):
            with reading(self.folder / TOKENIZER), downloaded(self.folder / TOKENIZER) as folder:
                tokenizer = load_tokenizer(folder, as_saved=True)
            yield tokenizer
