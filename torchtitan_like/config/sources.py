"""Where settings come from: TOML files and the command line. Neither knows the schema."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from torchtitan_like.errors import UserError, did_you_mean, refuse_url

MAX_FILE_BYTES = 2**20
_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed, and beside it in a checkout.
_INSTALLED = _PACKAGE / "train_configs"
SHIPPED_CONFIGS = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "train_configs"
# Any other file in that folder is one that a user has put there.
SHIPPED_NAMES = (
    *("chat_tuning", "debug_model", "debug_moe", "llama_600k", "llama_5m", "llama_100m"),
    *("llama_1b", "llama_8b", "llama_8b_fp8", "llama_70b", "llama_405b", "lora_tuning"),
    *("qwen3_1.7b", "qwen3_30b_a3b"),
)


class Words(tuple[str, ...]):
    """What followed a flag on the command line: text that has no type yet."""


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str  # for messages: a file's path, or "the command line"
    written: str = ""  # for messages: "key = value", if it was translated from another key
    is_users: bool = True  # False for a value in a shipped config, which a release may change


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
    """Find the file that `key` names: relative to `beside`, or among the shipped configs."""
    refuse_url(name, key)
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
    is_shipped = path.stem in SHIPPED_NAMES and path.resolve().parent == SHIPPED_CONFIGS.resolve()
    values = dotted(read_toml(path), str(path))
    return {name: Setting(values[name], str(path), is_users=not is_shipped) for name in values}


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file in UTF-8, with any line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Give a TOML file.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MiB, the limit for a config. Is it the right file?")
    try:
        text = raw.decode("utf-8-sig")
        return tomli.loads(text := re.sub(r"\r\n?", "\n", text))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        cause = (
            f"line {line} is not UTF-8. Save the file as UTF-8, or if it is UTF-16, convert it "
            "with `iconv -f UTF-16 -t UTF-8`."
        )
    except tomli.TOMLDecodeError as error:
        # Escaped, so that curly quotes and invisible characters stand out.
        shown = shorten(ascii(text.split("\n")[error.lineno - 1]))
        cause = f"{shorten(error.msg)} at line {error.lineno}, column {error.colno}: {shown}"
    except (ValueError, RecursionError) as error:
        cause = shorten(str(error))
    raise UserError(f"{path} is not valid TOML: {cause}")


def shorten(text: str) -> str:
    return text if len(text) <= 120 else text[:117] + "..."


def dotted(table: dict[str, Any], origin: str, prefix: str = "") -> dict[str, Any]:
    """Flatten a table to dotted names. An empty table is kept, so that it can be reported."""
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
