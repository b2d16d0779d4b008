"""Turns a command line into a resolved and checked `Config`."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from torchtitan_like.config import fp8_rules, rules
from torchtitan_like.config.families import family_in, own_keys
from torchtitan_like.config.flavors import with_masked_flavor, with_shape
from torchtitan_like.config.inherit import Values, with_inherited
from torchtitan_like.config.keys import fill, values_of
from torchtitan_like.config.resolve import fit_local_batch, resolve
from torchtitan_like.config.schema import (
    KEYS,
    PATH_KEYS,
    URL_KEYS,
    Config,
    key_named,
    make_shape,
    with_defaults,
)
from torchtitan_like.config.sources import Setting, find_config, read_file, read_flags, shorten
from torchtitan_like.config.values import as_toml, typed_value
from torchtitan_like.errors import UserError, did_you_mean, is_url, refuse_url
from torchtitan_like.launcher import launched_world_size
from torchtitan_like.log import log
from torchtitan_like.storage import check_url

# These say how to read a config, so they are not part of the one that results.
_DIRECTIVES = ("job.config_file", "job.extends", "job.dry_run")


def load_config(
    argv: Sequence[str] = (), world_size: int | None = None, *, resume: bool = True
) -> Config:
    """Load the config for these flags on `world_size` ranks (default: WORLD_SIZE, or one).

    If job.dump_folder has a checkpoint, keys that the user has not set come from there, unless
    `resume` is off.
    """
    if world_size is None:
        world_size = launched_world_size()
    preset, own = _read_sources(argv)
    written = _as_config(with_inherited(preset, own, resume=resume))
    if "training.local_batch_size" not in own:
        written = fit_local_batch(written, world_size)
    config = resolve(written, world_size)
    rules.check(config)
    fp8_rules.warn_of_unused_keys(written)
    return config


def read_config(argv: Sequence[str]) -> Config:
    """Read a new run's config, without resolving -1 or `auto` or checking a rule."""
    return _as_config(with_inherited(*_read_sources(argv), resume=False))


def _as_config(values: Values) -> Config:
    complete = with_shape(with_defaults(values), values)
    architecture = complete["model.architecture"]
    for name in values:
        if family_in(name) not in (None, architecture):
            raise UserError(
                f"{name} is for another family than this model's, {architecture}. Drop it."
            )
    return dataclasses.replace(fill(Config, complete), model=make_shape(complete, "model."))


def _read_sources(argv: Sequence[str]) -> tuple[Values, Values]:
    """Read the values that come from shipped configs, and those that the user has set.

    Flags win over the file, which wins over the files that it extends.
    """
    flags = _typed(read_flags([str(word) for word in argv]))
    files = []
    for name in ("job.extends", "job.config_file"):
        if name in flags and flags[name].value:
            files += _read_chain(find_config(flags[name].value, Path(), name))
    _let_steps_or_epochs_win([*files, flags])
    given = {name: each for source in (*files, flags) for name, each in source.items()}
    dataset = given["training.dataset"].value if "training.dataset" in given else None
    of_families = {name: given.pop(name) for name in list(given) if family_in(name)}
    if not given.keys() <= KEYS.keys() or "c4" in (dataset or "").lower():
        from torchtitan_like.formats.torchtitan import translate

        given = translate(files, flags)
    given |= of_families
    for name in PATH_KEYS & given.keys():
        value = given[name].value or ()
        for path in [value] if isinstance(value, str) else value:
            path = re.sub(r"^[^/]*=", "", path)  # a validation set's name
            check = check_url if name in URL_KEYS and is_url(path) else refuse_url
            check(path, f"{name} in {given[name].origin}")
    preset = {name: each.value for name, each in given.items() if not each.is_users}
    own = {name: each.value for name, each in given.items() if each.is_users}
    return preset, with_masked_flavor(own)


def _let_steps_or_epochs_win(sources: list[dict[str, Setting]]) -> None:
    """Unset an earlier source's training.epochs where a later one gives training.steps."""
    for number, source in enumerate(sources):
        if "training.steps" in source and number >= max(
            (n for n, each in enumerate(sources) if "training.epochs" in each), default=len(sources)
        ):
            steps = source["training.steps"]
            if source.setdefault("training.epochs", dataclasses.replace(steps, value=None)).value:
                raise UserError(f"{steps.origin} has training.steps and training.epochs. Keep one.")


def to_toml(config: Config) -> str:
    """Write the config as one file that, loaded, gives the same run. It has every key."""
    table: Values = {}
    for name, value in values_of(config).items():
        if name not in _DIRECTIVES:
            *sections, key = name.split(".")
            inner = table
            for section in sections:
                inner = inner.setdefault(section, {})
            inner[key] = "" if value is None else value
    if config.training.epochs:
        del table["training"]["steps"]
    return tomli_w.dumps(table)


def as_flags(changes: dict[str, Any]) -> list[str]:
    """Write values under dotted keys as command-line flags."""
    return [
        f"--{name}={value if isinstance(value, str) else '' if value is None else as_toml(value)}"
        for name, value in changes.items()
    ]


def _read_chain(path: Path, children: tuple[Path, ...] = ()) -> list[dict[str, Setting]]:
    """Read the files that `path` extends, the furthest first, and then `path` itself."""
    if path.resolve() in children:
        raise UserError(
            f"job.extends leads from {path} back to itself. Break the circle, or rename a file "
            "that has the name of the shipped config that it extends."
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
        key = key_named(name)
        if not key and (family := family_in(name)):
            raise UserError(
                f"{shorten(ascii(name))} in {setting.origin} is not a key of {family}."
                f"{did_you_mean(name, own_keys(family))} docs/keys.md lists them."
            )
        if not key:
            from torchtitan_like.formats.torchtitan.keys import as_they_read_it, other_key

            if key := other_key(name, setting):
                setting = as_they_read_it(key, setting)
        if key:
            typed[name] = dataclasses.replace(setting, value=typed_value(key, setting))
    return typed
