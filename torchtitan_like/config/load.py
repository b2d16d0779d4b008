"""From a command line to a resolved and checked `Config`."""

import dataclasses
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from torchtitan_like.config import fp8_rules, rules, torchtitan
from torchtitan_like.config.flavors import with_shape
from torchtitan_like.config.keys import fill, keys_of
from torchtitan_like.config.launcher import launched_world_size
from torchtitan_like.config.schema import Config
from torchtitan_like.config.sources import Setting, find_config, read_file, read_flags
from torchtitan_like.config.toml_file import shorten
from torchtitan_like.config.values import as_toml, typed_value
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

KEYS = {key.name: key for key in keys_of(Config)}
ACCEPTED = torchtitan.THEIR_KEYS | KEYS
SECTIONS = {name.rsplit(".", n)[0] for name in ACCEPTED for n in range(1, name.count(".") + 1)}

MAX_FILES = 32  # in a chain of job.extends
# These say how to read a config, so they are not part of the one that results.
_DIRECTIVES = ("config_file", "extends", "dry_run")


def load_config(argv: Sequence[str] = (), world_size: int | None = None) -> Config:
    """The config for these flags on `world_size` ranks (default: WORLD_SIZE, or one)."""
    if world_size is None:
        world_size = launched_world_size()
    written = read_config(argv)
    config = rules.resolve(written, world_size)
    rules.check(config)
    fp8_rules.warn_of_unused_keys(written)
    return config


def read_config(argv: Sequence[str]) -> Config:
    """As it is written: no -1 or `auto` is resolved, and no rule is checked.

    Flags win over the file, which wins over the files it extends, the flavor and the defaults.
    """
    flags = _typed(read_flags([str(word) for word in argv]))
    files = []
    for name in ("job.extends", "job.config_file"):
        if name in flags and flags[name].value:
            files += _read_chain(find_config(flags[name].value, Path(), name))
    return fill(Config, with_shape(torchtitan.translate(files, flags)))


def to_toml(config: Config) -> str:
    """A file that stands alone: loading it gives the same run."""
    table = _as_table(config)
    for name in _DIRECTIVES:
        table["job"].pop(name, None)
    return tomli_w.dumps(table)


def as_flags(changes: dict[str, Any]) -> list[str]:
    """Write values under dotted keys as command-line flags."""
    return [
        f"--{name}={value if isinstance(value, str) else '' if value is None else as_toml(value)}"
        for name, value in changes.items()
    ]


def _as_table(section: Any) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            table[field.name] = _as_table(value)
        elif value is not None or field.default is not None:  # left out, it would get its default
            table[field.name] = "" if value is None else value
    return table


def _read_chain(path: Path, children: tuple[Path, ...] = ()) -> list[dict[str, Setting]]:
    """The settings of the files that `path` extends, the furthest first, and then its own."""
    if path.resolve() in children:
        raise UserError(
            f"job.extends leads from {path} back to itself. Break the circle, or rename a file "
            "that has the name of the shipped config that it extends."
        )
    if len(children) == MAX_FILES:
        raise UserError(
            f"job.extends in {children[0]} starts a chain of more than {MAX_FILES} files, the "
            "limit. Merge some of them: --job.dry_run prints a file that stands alone."
        )
    settings = _typed(read_file(path))
    if not settings:
        log.warning(f"{path} sets nothing")
    if "job.config_file" in settings:
        raise UserError(f"{path} sets job.config_file. To build on another file, use job.extends.")
    if "job.extends" not in settings or not settings["job.extends"].value:
        return [settings]
    parent = find_config(settings["job.extends"].value, path.parent, f"job.extends in {path}")
    return [*_read_chain(parent, (*children, path.resolve())), settings]


def _typed(settings: dict[str, Setting]) -> dict[str, Setting]:
    typed = {}
    for name, setting in settings.items():
        if name in ACCEPTED:
            typed[name] = Setting(typed_value(ACCEPTED[name], setting), setting.origin)
        elif name not in SECTIONS or setting.value != {}:
            shown = shorten(name if name.isprintable() and name else ascii(name))
            raise UserError(f"{shown} in {setting.origin} is not a known key.{_suggest(name)}")
    return typed


def _suggest(name: str) -> str:
    if name in SECTIONS:
        return f" It is a section: write [{name}] above its keys, or --{name}.KEY as a flag."
    last = name.rpartition(".")[2]
    elsewhere = [known for known in KEYS if known.rpartition(".")[2] == last]
    if elsewhere:
        return f" Did you mean {' or '.join(elsewhere)}?"
    # A misspelt key of torchtitan's leads to its present name.
    names = {old: torchtitan.present_name(old) for old in ACCEPTED}
    close = difflib.get_close_matches(shorten(name), [*names, *SECTIONS], n=1)
    return f" Did you mean {names.get(close[0], close[0])}?" if close else " --help lists the keys."
