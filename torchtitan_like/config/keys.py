"""Declaring a config key, and listing the declared ones."""

import dataclasses
import typing
from collections.abc import Iterator
from dataclasses import MISSING, dataclass
from typing import Any


def key(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    auto: int | None = None,
) -> Any:
    """Declare a field of a section. Its annotation is its type; a `Literal` lists its choices.

    With `auto`, a number or a switch may also be "auto", and has that value until it is resolved.
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    bounds = {word: bound for word, bound in bounds.items() if bound is not None}
    metadata = {"help": help, "bounds": bounds, "auto": auto}
    return dataclasses.field(default=default, metadata=metadata)


class Auto(int):
    """The present value of a number or a switch that is set to "auto".

    It is saved as "auto", so that a resume on another machine chooses again.
    """


FROM_FLAVOR: Any = MISSING  # as a default: the model's flavor supplies the value


@dataclass(frozen=True)
class Key:
    name: str  # dotted: "training.steps"
    type: Any
    default: Any
    help: str
    bounds: dict[str, float]
    auto: int | None = None


def keys_of(section: Any, prefix: str = "") -> Iterator[Key]:
    """List the keys of a section class, with those of its subsections."""
    types = typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(types[field.name]):
            yield from keys_of(types[field.name], f"{prefix}{field.name}.")
        else:
            yield Key(prefix + field.name, types[field.name], field.default, **field.metadata)


def values_of(section: Any, prefix: str = "") -> dict[str, Any]:
    """List a section's values under dotted names. `fill` turns them back into it."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(value := getattr(section, field.name)):
            values |= values_of(value, f"{prefix}{field.name}.")
        else:
            values[prefix + field.name] = "auto" if isinstance(value, Auto) else value
    return values


def fill(section: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """Instantiate a section class from values under dotted names."""
    fields = {}
    autos = {field.name: field.metadata.get("auto") for field in dataclasses.fields(section)}
    for name, kind in typing.get_type_hints(section).items():
        if dataclasses.is_dataclass(kind):
            fields[name] = fill(kind, values, f"{prefix}{name}.")
        elif values.get(prefix + name) == "auto" and (present := autos.get(name)) is not None:
            fields[name] = Auto(present)
        elif prefix + name in values:
            fields[name] = values[prefix + name]
    return section(**fields)
