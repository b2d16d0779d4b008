"""Where settings come from: TOML files and the command line. Neither knows the schema."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from torchtitan_like.errors import UserError, did_you_mean

MAX_FILE_BYTES = 2**20
MAX_NESTING = 16

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed, and beside it in a checkout.
SHIPPED_CONFIGS = next(
    (path for path in [_PACKAGE / "train_configs"] if path.is_dir()),
    _PACKAGE.parent / "train_configs",
)


class Words(tuple[str, ...]):
    """What followed a flag on the command line: text that has no type yet."""


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str  # for messages: a file's path, or "the command line"


def read_flags(argv: list[str]) -> dict[str, Setting]:
    flags: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags.append((_normal(name), [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            hint = f"--job.config_file {word}" if word.endswith(".toml") else "--section.key value"
            raise UserError(f"{word!r} follows no flag. Write {hint}; --help lists the keys.")
    settings = {}
    for name, words in flags:
        section, _, last = name.rpartition(".")
        if last.startswith("no_") and not words:
            settings[f"{section}.{last[3:]}"] = Setting(False, "the command line")
        else:
            settings[name] = Setting(Words(words), "the command line")
    return settings


def find_config(name: str, beside: Path, key: str) -> Path:
    """The file that `key` names: relative to `beside`, or else a shipped config."""
    for path in (beside / os.path.expanduser(name), SHIPPED_CONFIGS / name):
        if os.path.exists(path):
            return path
    shipped = [path.name for path in sorted(SHIPPED_CONFIGS.glob("*.toml"))]
    raise UserError(
        f"{key}: there is no file {beside / name}.{did_you_mean(Path(name).name, shipped)} "
        f"Give a path, or one of the shipped configs: {', '.join(shipped)}."
    )


def read_file(path: Path) -> dict[str, Setting]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Give a TOML file.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise UserError(
            f"{path} is larger than 1 MiB, the limit for a config. Is it the right file?"
        )
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        table = tomli.loads(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not valid UTF-8. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    settings: dict[str, Setting] = {}
    _flatten(table, (), str(path), settings)
    return settings


def _flatten(
    table: dict[str, Any], parents: tuple[str, ...], origin: str, settings: dict[str, Setting]
) -> None:
    if len(parents) > MAX_NESTING:
        raise UserError(f"{origin} nests tables deeper than {MAX_NESTING}, the limit for a config.")
    for last, value in table.items():
        name = _normal(".".join((*parents, last)))
        if isinstance(value, dict):
            _flatten(value, (*parents, last), origin, settings)
        elif name in settings:
            raise UserError(f"{origin} sets {name} twice, in different spellings. Remove one.")
        else:
            settings[name] = Setting(value, origin)


def _normal(name: str) -> str:
    return name.lower().replace("-", "_")
