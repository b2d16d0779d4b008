"""The documents in a file, whatever its format."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torchtitan_like.data.readers import text
from torchtitan_like.errors import UserError


class Part(NamedTuple):
    """A document, or a stretch of a long one. An empty document is one empty part."""

    text: str
    last: bool
    bytes_read: int  # of the input so far, for the progress bar


@dataclass(frozen=True)
class Input:
    name: str
    size: int  # bytes; 0 where unknown
    read: Callable[[], Iterator[Part]]


def format_of(path: Path) -> str:
    return "text"


def file_input(path: Path, field: str | None) -> Input:
    return Input(str(path), path.stat().st_size, partial(_read, path, field))


def _read(path: Path, field: str | None) -> Iterator[Part]:
    try:
        with path.open("rb") as raw:
            for piece, last in _plain(text.chunks(path, raw)):
                yield Part(piece, last, raw.tell())
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _plain(pieces: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """The file is one document, which ends in a newline whether or not the editor added one."""
    for piece, following in itertools.pairwise(itertools.chain([""], pieces, [None])):
        assert piece is not None
        if following is None:
            yield piece if piece.endswith("\n") else piece + "\n", True
        elif piece:
            yield piece, False
