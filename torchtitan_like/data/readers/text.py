"""From a file's bytes to text: compression, encoding and line ends, in constant memory."""

import bz2
import codecs
import gzip
import io
import lzma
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

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
MAX_RECORD_CHARS = 2**26
_BLOCK_BYTES = 2**18
_BOMS = {  # UTF-32's comes first, because UTF-16's is a prefix of it
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def chunks(path: Path, raw: BinaryIO) -> Iterator[str]:
    """The text in `raw`, a bounded piece at a time, with every line end as \\n."""
    line, decoder, encoding = 1, None, "utf-8"
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        stream = _decompressed(raw)
        while True:
            block = stream.read(_BLOCK_BYTES)
            if decoder is None:
                encoding = _encoding(path, block)
                decoder = codecs.getincrementaldecoder(encoding.replace("-8", "-8-sig"))()
            if text := newlines.decode(decoder.decode(block, not block), not block):
                line += text.count("\n")
                yield text
            if not block:
                return
    except UnicodeDecodeError as error:
        good = error.object[: error.start].decode(error.encoding, "replace")
        line += newlines.decode(good, True).count("\n")
        raise UserError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not valid "
            f"{encoding.upper()}. Save the file as UTF-8, or convert it with iconv."
        ) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        cause = "is cut off" if isinstance(error, EOFError) else f"is damaged ({error})"
        raise UserError(
            f"{path}, line {line} or soon after: the file {cause}. Download or copy it again."
        ) from None


def lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """Lines with their \\n. Unlike str.splitlines, it does not split at U+2028 and its kin."""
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
    """Whether this is plainly no text in any encoding: a picture, say."""
    with path.open("rb") as raw:
        if _decompressed(raw) is not raw:
            return False
        head = raw.read(8192)
    return b"\0" in head and not head.startswith(tuple(_BOMS)) and not _unmarked_utf16(head)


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


def _encoding(path: Path, head: bytes) -> str:
    for mark, encoding in _BOMS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if head.startswith(b"PK\3\4") or head[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(
            f"{path} is a zip or tar archive, or an Office file. Unpack it, or export it as text."
        )
    if _unmarked_utf16(head[:8192]):
        raise UserError(f"{path} looks like UTF-16 with no byte-order mark. Save it as UTF-8.")
    if b"\0" in head[:8192]:
        line = head.count(b"\n", 0, head.index(b"\0")) + 1
        raise UserError(
            f"{path}, line {line}: there is a NUL byte, so this is not UTF-8 text. Save text as "
            "UTF-8. Give tokens as .npy, or as Megatron's .bin with its .idx."
        )
    return "utf-8"


def _unmarked_utf16(head: bytes) -> bool:
    """Mostly ASCII in UTF-16 has a NUL at every other byte, and next to none between."""
    few, many = sorted((head[0::2].count(0), head[1::2].count(0)))
    return many > len(head) / 4 and few <= many / 50
