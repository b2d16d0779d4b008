"""From a command line to a resolved and checked `Config`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from torchtitan_like.config import rules
from torchtitan_like.config.flavors import with_shape
from torchtitan_like.config.keys import FROM_FLAVOR, fill, keys_of
from torchtitan_like.config.schema import Config
from torchtitan_like.config.sources import Setting, find_config, read_file, read_flags
from torchtitan_like.config.values import typed_value
from torchtitan_like.errors import UserError, did_you_mean

KEYS = {key.name: key for key in keys_of(Config)}

# These say how to read a config, so they are not part of the one that results.
_DIRECTIVES = ("config_file", "extends", "dry_run")


def load_config(argv: Sequence[str] = (), world_size: int | None = None) -> Config:
    """The config for these flags on `world_size` ranks (default: WORLD_SIZE, or one).

    Flags win over the file, which wins over the files it extends, the flavor and the defaults.
    """
    if world_size is None:
        world_size = _world_size()
    flags = _typed(read_flags([str(word) for word in argv]))
    values = {name: key.default for name, key in KEYS.items() if key.default is not FROM_FLAVOR}
    for name in ("job.extends", "job.config_file"):
        if flags.get(name):
            values |= _file_values(find_config(flags[name], Path(), name))
    config = rules.resolve(fill(Config, with_shape(values | flags)), world_size)
    rules.check(config)
    return config


def to_toml(config: Config) -> str:
    """A file that stands alone: loading it gives the same run."""
    table = dataclasses.asdict(
        config, dict_factory=lambda pairs: {name: v for name, v in pairs if v is not None}
    )
    for name in _DIRECTIVES:
        table["job"].pop(name, None)
    return tomli_w.dumps(table)


def _world_size() -> int:
    text = os.environ.get("WORLD_SIZE", "1")
    if not text.isdecimal() or int(text) < 1:
        raise UserError(f"WORLD_SIZE is {text!r}. Set it to the number of ranks, or unset it.")
    return int(text)


def _file_values(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"job.extends leads from {path} back to itself. Break the circle.")
    values = _typed(read_file(path))
    if "job.config_file" in values:
        raise UserError(f"{path} sets job.config_file. To build on another file, use job.extends.")
    if not values.get("job.extends"):
        return values
    parent = find_config(values["job.extends"], path.parent, f"job.extends in {path}")
    return _file_values(parent, (*children, path.resolve())) | values


def _typed(settings: dict[str, Setting]) -> dict[str, Any]:
    for name, setting in settings.items():
        if name not in KEYS:
            raise UserError(f"{name} in {setting.origin} is not a known key.{_suggest(name)}")
    return {name: typed_value(KEYS[name], setting) for name, setting in settings.items()}


def _suggest(name: str) -> str:
    last = name.rpartition(".")[2]
    elsewhere = [known for known in KEYS if known.rpartition(".")[2] == last]
    if elsewhere:
        return f" Did you mean {' or '.join(elsewhere)}?"
    return did_you_mean(name, KEYS) or " --help lists the keys."
