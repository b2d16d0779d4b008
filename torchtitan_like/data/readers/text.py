"""Decompresses and decodes a file in constant memory."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from torchtitan_like.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD_CHARS = 2**26
_BLOCK_BYTES = 2**18


def chunks(path: Path, raw: BinaryIO) -> Iterator[str]:
    """Decode the text in `raw`, a bounded piece at a time, with every line end as \\n."""
    line, decoder = 1, None
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        stream = _decompressed(raw)
        while True:
            block = stream.read(_BLOCK_BYTES)
            if is_first := decoder is None:
                # Only with a byte-order mark: 16-bit token ids would pass for unmarked UTF-16.
                encoding = re.sub(r".*-[lb]e", "utf-8", json.detect_encoding(block))
                decoder = codecs.getincrementaldecoder(encoding)()
            if text := newlines.decode(decoder.decode(block, not block), not block):
                if is_first:
                    _check_is_text(path, text)
                line += text.count("\n")
                yield text
            if not block:
                return
    except UnicodeDecodeError as error:
        good = error.object[: error.start].decode(error.encoding, "replace")
        line += newlines.decode(good, True).count("\n")
        raise UserError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not valid "
            f"{error.encoding.upper()}. Save text as UTF-8, and unpack a zip or tar archive."
        ) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        cause = "is cut off" if isinstance(error, EOFError) else f"is damaged ({error})"
        raise UserError(
            f"{path}, line {line} or soon after: the file {cause}. Download or copy it again."
        ) from None


def lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """Yield lines with their \\n. Unlike str.splitlines, it does not split at U+2028."""
    held: list[str] = []
    number, size = 1, 0
    for piece in pieces:
        *whole, rest = piece.split("\n")
        if size + len(whole[0] if whole else rest) > MAX_RECORD_CHARS:
            raise too_long(f"{path}, line {number}")
        if whole:
            whole[0] = "".join([*held, whole[0]])
            number, held, size = number + len(whole), [], 0
            for line in whole:
                yield line + "\n"
        held.append(rest)
        size += len(rest)
    if size:
        yield "".join(held) + "\n"


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: the record is over the limit of {MAX_RECORD_CHARS:,} characters. Look for an "
        "unclosed quote, or split it, or save it as a plain text file, which may have any size."
    )


def is_binary(path: Path) -> bool:
    """Tell whether a file is plainly no text in any encoding: a picture, say."""
    with path.open("rb") as raw:
        if _decompressed(raw) is not raw:
            return False
        head = raw.read(8192)
    return "\0" in head.decode(json.detect_encoding(head), "replace")


def _decompressed(raw: BinaryIO) -> Any:
    # By content: browsers unpack a download and leave its name, and people rename files.
    head = raw.read(10)
    raw.seek(0)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # pzstd's first frame
        # Corpora are often packed with --long=31, which the default window refuses.
        return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    if head.startswith(b"BZh") and head[4:] == b"1AY&SY":
        return bz2.open(raw)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open(raw)
    return raw


def _check_is_text(path: Path, head: str) -> None:
    if head.startswith("version https://git-lfs.github.com/spec/"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if "\0" in head[:8192]:
        line = head.count("\n", 0, head.index("\0")) + 1
        raise UserError(
            f"{path}, line {line}: there is a NUL byte, so this is not UTF-8 text. Save text as "
            "UTF-8, and unpack a zip or tar archive. "
            "Give tokens as .npy, or as Megatron's .bin with its .idx."
        )
