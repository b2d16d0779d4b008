"""Finds the data files that a path, folder or glob names."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchtitan_like.data.readers.token_files import is_token_file
from torchtitan_like.data.store import is_store
from torchtitan_like.errors import UserError, did_you_mean

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
# What a downloaded dataset has beside its data.
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_(infos?|dict)|state|meta(data)?)\.json|_success"
    r"|(byte_)?tokenizer(_config)?\.(json|model)|special_tokens_map\.json",
    re.IGNORECASE,
)
# Tests include files that are broken on purpose; the others are tables, or differ by installation.
_NOT_BUILTIN = re.compile(
    r"(site|dist)-packages|tests?|idle_test|lib2to3|encodings|config-.*|__.*|_sysconfig.*"
    r"|(site|user)customize\.py"
)


@dataclass(frozen=True)
class Found:
    files: list[Path]
    notes: list[str]  # what was passed over, and why


def format_of(path: Path) -> str:
    """Name a file's format by its suffix, since any content could be meant as plain text."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return FORMATS.get(path.suffix.lower(), "text")


def find_files(patterns: Sequence[str], origin: str) -> Found:
    """Expand files, folders and globs. `origin` names the key that gave them, for errors."""
    files: dict[Path, Path] = {}
    skipped: dict[str, list[Path]] = {}
    try:
        for pattern in patterns:
            for path in _matches(pattern, origin, skipped):
                if files.setdefault(path.resolve(), path) is not path:
                    skipped.setdefault("already listed", []).append(path)
    except OSError as error:
        raise UserError(f"{origin}: {error.filename} cannot be read: {error.strerror}.") from None
    notes = [
        f"Skipped as {why}: {', '.join(map(str, paths[:3]))}"
        + (f" and {len(paths) - 3:,} more." if len(paths) > 3 else ".")
        for why, paths in skipped.items()
    ]
    if not files:
        raise UserError(" ".join([f"{origin}: {', '.join(patterns)} has no data files.", *notes]))
    return Found(list(files.values()), notes)


def builtin_files() -> list[Path]:
    """List the source files of Python's standard library."""
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if not _NOT_BUILTIN.fullmatch(name)]
        names = [n for n in names if n == "__init__.py" or not _NOT_BUILTIN.fullmatch(n)]
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(path for path in files if path.is_file() and path.read_bytes().strip())


def _matches(pattern: str, origin: str, skipped: dict[str, list[Path]]) -> list[Path]:
    path = Path(os.path.expanduser(pattern))
    if path.is_file():  # before globbing, because a real name may have brackets
        return [path]
    if Path(f"{path}.idx").is_file():  # Megatron names a pair by its prefix
        return [Path(f"{path}.idx")]
    tops = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not tops:
        beside = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = did_you_mean(path.name, beside) or f" Relative paths start at {Path.cwd()}."
        raise UserError(f"{origin}: no file or folder matches {pattern}.{hint}")
    if all(map(is_store, tops)):
        raise UserError(
            f"{origin}: {tops[0]} is a token store already. Train on it by its own name, as "
            "training.dataset_path, or list several in data.mixture."
        )
    # A ** matches a folder and also what is in it.
    stores = set(filter(is_store, tops))
    tops = [top for top in tops if not stores or stores.isdisjoint(top.parents)]
    files = list(dict.fromkeys(file for top in tops for file in _walk(top, skipped, ())))
    structured = any(is_token_file(file) or format_of(file) != "text" for file in files)
    kept = []
    for file in files:
        if structured and _PAPERWORK.fullmatch(file.name):
            skipped.setdefault("not data", []).append(file)
        elif not is_token_file(file) and format_of(file) == "text" and _is_binary(file):
            skipped.setdefault("not text", []).append(file)
        else:
            kept.append(file)
    return kept


def _is_binary(path: Path) -> bool:
    from torchtitan_like.data.readers.text import is_binary  # token files need no text reader

    return is_binary(path)


def _walk(path: Path, skipped: dict[str, list[Path]], above: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise UserError(f"{path} is a broken link, a pipe or a device. Give a file in its place.")
    elif is_store(path):
        skipped.setdefault("a token store", []).append(path)
    elif path.resolve() not in above:  # a link may lead back up
        for child in sorted(path.iterdir()):
            if child.name.startswith(".") or child.name == "__MACOSX":
                skipped.setdefault("hidden", []).append(child)
            else:
                yield from _walk(child, skipped, (*above, path.resolve()))
