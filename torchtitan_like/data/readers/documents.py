"""The documents in a file, whatever its format."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torchtitan_like.data.readers import text
from torchtitan_like.data.readers.conversations import Conversation
from torchtitan_like.data.readers.fields import DEFAULT_FIELD
from torchtitan_like.data.readers.find import FORMATS, format_of
from torchtitan_like.data.readers.json_records import json_documents
from torchtitan_like.data.readers.tables import csv_documents, parquet_documents
from torchtitan_like.errors import UserError
from torchtitan_like.log import log


class StreamBroke(UserError):
    """The connection failed. The input may be sound, so what was read from it is kept."""


class Part(NamedTuple):
    """A document, a stretch of a long one, or a conversation."""

    text: str
    last: bool
    bytes_read: int  # of the input so far, for the progress bar
    conversation: Conversation | None = None

    @staticmethod
    def of(record: str | Conversation, bytes_read: int) -> "Part":
        if isinstance(record, str):
            return Part(record, True, bytes_read)
        contents = "\n".join(message["content"] for message in record.messages)
        return Part(contents, True, bytes_read, record)


@dataclass(frozen=True)
class Input:
    name: str
    size: int  # bytes; 0 where unknown
    read: Callable[[], Iterator[Part]]


def file_inputs(paths: Sequence[Path], field: str | None, prefer_chat: bool = False) -> list[Input]:
    if field is not None and all(format_of(path) == "text" for path in paths):
        log.warning(
            f"The text field {field!r} does not apply to {paths[0]}, which is read as plain text. "
            f"Files with fields end in {', '.join(FORMATS)}."
        )
    field = field or DEFAULT_FIELD
    return [
        Input(str(path), path.stat().st_size, partial(_read, path, field, prefer_chat))
        for path in paths
    ]


def _read(path: Path, field: str, prefer_chat: bool) -> Iterator[Part]:
    kind, bytes_read = format_of(path), 0
    document: str | Conversation | None = None

    def pieces() -> Iterator[str]:
        nonlocal bytes_read
        with path.open("rb") as raw:
            for piece in text.chunks(path, raw):
                bytes_read = raw.tell()
                yield piece

    try:
        if kind == "text":
            for document, last in _plain(path, pieces()):
                yield Part(document, last, bytes_read)
        elif kind == "parquet":
            size = path.stat().st_size
            for document, share in parquet_documents(path, field, prefer_chat):
                yield Part.of(document, int(size * share))
        elif kind == "json":
            for document in json_documents(path, pieces(), field, prefer_chat):
                yield Part.of(document, bytes_read)
        else:
            for document in csv_documents(path, pieces(), field):
                yield Part(document, True, bytes_read)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if document is None:
        log.warning(f"{path} has no records.")


def _plain(path: Path, pieces: Iterator[str]) -> Iterator[tuple[str, bool]]:
    """Read the file as one document, and end it in a newline if the editor did not."""
    piece = next(pieces, "")
    if re.match(r'\{\s*"[^"\n]*"\s*:.*\}\n\{\s*"', piece):
        log.warning(f"{path} looks like JSON Lines but is read as plain text. Name it *.jsonl.")
    for following in pieces:
        yield piece, False
        piece = following
    yield piece if piece.endswith("\n") else piece + "\n", True
