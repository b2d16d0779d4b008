"""Giving a setting its key's type, strictly."""

import math
import operator
import typing
from decimal import Decimal, InvalidOperation
from types import NoneType, UnionType
from typing import Any, Literal

import tomli

from torchtitan_like.config.keys import Key
from torchtitan_like.config.sources import Setting, Words
from torchtitan_like.errors import UserError, did_you_mean

_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOUNDS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}


def typed_value(key: Key, setting: Setting) -> Any:
    kind, optional = _without_none(key.type)
    given = setting.value
    # TOML has no null, so an empty string is how a file or flag takes back an optional setting.
    if optional and given in ("", Words([""])):
        return None
    try:
        value = _convert(_from_words(given, kind) if isinstance(given, Words) else given, kind)
    except ValueError:
        raise UserError(
            f"{key.name} in {setting.origin} is {_show(given)}, but must be {describe(kind)}."
            + _advice(given, kind)
        ) from None
    for word, bound in key.bounds.items():
        if not _BOUNDS[word](value, bound):
            raise UserError(
                f"{key.name} in {setting.origin} is {value}, but must be {word} {bound}."
            )
    return value


def describe(kind: Any) -> str:
    kind, _ = _without_none(kind)
    if typing.get_origin(kind) is Literal:
        return "one of " + ", ".join(typing.get_args(kind))
    if typing.get_origin(kind) is tuple:
        return f"a list, each item {describe(typing.get_args(kind)[0])}"
    return _NOUNS[kind]


def _without_none(kind: Any) -> tuple[Any, bool]:
    if typing.get_origin(kind) in (UnionType, typing.Union):
        return next(arg for arg in typing.get_args(kind) if arg is not NoneType), True
    return kind, False


def _from_words(words: tuple[str, ...], kind: Any) -> Any:
    """What a TOML file would hold for these words."""
    if typing.get_origin(kind) is tuple:
        text = " ".join(words)
        if text.startswith("["):
            return tomli.loads(f"value = {text}")["value"]
        item = typing.get_args(kind)[0]
        if typing.get_origin(item) is not tuple:
            words = tuple(part.strip() for word in words for part in word.split(",") if part)
        return [_from_words((word,), item) for word in words]
    if kind is bool and not words:
        return True
    (word,) = words
    if kind is bool:
        return {"true": True, "false": False}.get(word.lower(), word)
    if kind is float:
        return float(word)
    if kind is int:
        try:
            number = Decimal(word)  # exact, where a float would round a long seed
            return int(number) if abs(number) < 2**64 and number % 1 == 0 else word
        except (InvalidOperation, ArithmeticError):
            return word
    return word


def _convert(value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_convert(item, typing.get_args(kind)[0]) for item in value)
    if typing.get_origin(kind) is Literal and isinstance(value, str):
        for choice in typing.get_args(kind):
            if choice.lower() == value.lower():
                return choice
    if type(value) in (int, float) and abs(value) < 1e300 and not math.isnan(value):
        if kind is float:
            return float(value)
        if kind is int and value == int(value):  # 1e4 is a fine way to write a count
            return int(value)
    if type(value) is kind and kind in (bool, str) and "\0" not in str(value):
        return value
    raise ValueError


def _show(given: Any) -> str:
    if isinstance(given, Words):
        return repr(" ".join(given)) if given else "given no value"
    text = str(given).lower() if isinstance(given, bool) else repr(given)
    return text if len(text) <= 80 else text[:77] + "..."


def _advice(given: Any, kind: Any) -> str:
    if typing.get_origin(kind) is Literal and isinstance(given, str | Words):
        return did_you_mean("".join(given), typing.get_args(kind))
    if isinstance(given, Words):
        return " Put a value with spaces in quotes." if len(given) > 1 else ""
    if isinstance(given, str) and kind in (bool, int, float):
        return " Write it without quotes."
    return " Put it in quotes." if kind is str else ""
