"""Where settings come from: TOML files and the command line. Neither knows the schema."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan_like.config.toml_file import read_toml, shorten
from torchtitan_like.errors import UserError, did_you_mean

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed, and beside it in a checkout.
_INSTALLED = _PACKAGE / "train_configs"
SHIPPED_CONFIGS = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "train_configs"


class Words(tuple[str, ...]):
    """What followed a flag on the command line: text that has no type yet."""


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str  # for messages: a file's path, or "the command line"
    written: str = ""  # for messages: "key = value", if it was translated from another key


def read_flags(argv: list[str]) -> dict[str, Setting]:
    flags: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags.append((_normal(name), [value] if equals else []))
        elif re.match(r"[-\u2010-\u2015\u2212]+[A-Za-z_-]+\.[A-Za-z][\w.-]*(=|$)", word):
            raise UserError(f"{word!r} is not a flag. Start it with two plain hyphens, --.")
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
    """The file that `key` names: relative to `beside`, or for a bare name a shipped config."""
    if os.path.exists(path := beside / os.path.expanduser(name)):
        return path
    if os.sep not in name and os.path.exists(SHIPPED_CONFIGS / name):
        return SHIPPED_CONFIGS / name
    shipped = [path.name for path in sorted(SHIPPED_CONFIGS.glob("*.toml"))]
    raise UserError(
        f"{key}: there is no file {shorten(str(path))}.{did_you_mean(path.name, shipped)} "
        f"Give a path, or one of the shipped configs: {', '.join(shipped)}."
    )


def read_file(path: Path) -> dict[str, Setting]:
    origin = str(path)
    return {name: Setting(value, origin) for name, value in dotted(read_toml(path), origin).items()}


def dotted(table: dict[str, Any], origin: str, prefix: str = "") -> dict[str, Any]:
    """Under dotted names. An empty table is kept, as {}: it may stand where a value should."""
    flat: dict[str, Any] = {}
    for last, value in table.items():
        name = _normal(prefix + last)
        is_section = isinstance(value, dict) and value
        more = dotted(value, origin, f"{prefix}{last}.") if is_section else {name: value}
        if twice := [each for each in more if each in flat]:
            raise UserError(f"{origin} sets {shorten(twice[0])} twice, spelt two ways. Remove one.")
        flat |= more
    return flat


def _normal(name: str) -> str:
    return name.strip().lower().replace("-", "_")
