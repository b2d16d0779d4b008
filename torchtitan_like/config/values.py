"""Converts a setting to its key's type, or refuses it."""

import json
import operator
import re
import reprlib
import typing
from contextlib import suppress
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal

import tomli

from torchtitan_like.config.keys import Key
from torchtitan_like.config.sources import Setting, Words, shorten
from torchtitan_like.errors import UserError, did_you_mean

_SWITCH_OR_AUTO = bool | Literal["auto"]
_NOUNS: dict = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_NOUNS[_SWITCH_OR_AUTO] = "true, false or auto"
_BOUNDS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}


def typed_value(key: Key, setting: Setting) -> Any:
    kind, optional = _without_none(key.type)
    given = setting.value
    if kind == _SWITCH_OR_AUTO:
        if given in ("auto", Words(["auto"])):
            return "auto"
        kind = bool
    # TOML has no null, so an empty string is how a file or flag takes back an optional setting.
    # torchtitan's command line spells it None.
    if optional and given in ("", Words([""]), Words(["None"])):
        return None
    try:
        value = _convert(_from_words(given, kind) if isinstance(given, Words) else given, kind)
    except (ValueError, RecursionError):
        meaning = f" {key.help}" if kind is float else ""  # it may say what to write for inf
        raise UserError(
            f"{key.name} in {setting.origin} {_mismatch(given, kind, describe(key.type))}{meaning}"
        ) from None
    for word, bound in key.bounds.items():
        if not _BOUNDS[word](value, bound):
            raise UserError(
                f"{key.name} in {setting.origin} is {value}, but must be {word} {bound}. {key.help}"
            )
    unfit = "[\0\ud800-\udfff]" if key.name == "job.description" else "[\0-\x1f\ud800-\udfff]"
    for text in value if isinstance(value, tuple) else [value]:
        if isinstance(text, str) and re.search(unfit, text):
            raise UserError(
                f"{key.name} in {setting.origin} is {shorten(ascii(text))}, which has a control "
                "character or is not UTF-8. Write a Windows path with forward slashes."
            )
    return value


def as_toml(value: Any) -> str:
    """Write a value as a TOML file would, for messages and help."""
    return json.dumps("" if value is None else value, ensure_ascii=False)


def describe(kind: Any) -> str:
    kind, _ = _without_none(kind)
    if typing.get_origin(kind) is Literal:
        return "one of " + ", ".join(typing.get_args(kind))
    if typing.get_origin(kind) is tuple:
        return f"a list, each item {describe(typing.get_args(kind)[0])}"
    return _NOUNS[kind]


def _without_none(kind: Any) -> tuple[Any, bool]:
    if typing.get_origin(kind) in (UnionType, typing.Union) and NoneType in typing.get_args(kind):
        return next(arg for arg in typing.get_args(kind) if arg is not NoneType), True
    return kind, False


def _mismatch(given: Any, kind: Any, wanted: str) -> str:
    hint = " Write it without quotes." if type(given) is str and kind in (bool, int, float) else ""
    given = " ".join(given) if isinstance(given, Words) else given
    if typing.get_origin(kind) is Literal and isinstance(given, str):
        hint = did_you_mean(given, typing.get_args(kind))
    with suppress(ValueError):  # Python refuses to print an integer of thousands of digits
        return f"is {reprlib.repr(given)}, but must be {wanted}.{hint}"
    return f"must be {wanted}, of ordinary size."


def _from_words(words: tuple[str, ...], kind: Any) -> Any:
    """Parse a flag's words into the value that a TOML file would hold."""
    if typing.get_origin(kind) is tuple:
        text = " ".join(words)
        if text.startswith("[") and text.endswith("]"):
            try:
                return tomli.loads(f"value = {text}")["value"]
            except tomli.TOMLDecodeError:
                if re.search(r"""[]["']""", text[1:-1]):
                    raise
                words = (text[1:-1],)  # the shell took the quotes from ["a", "b"]
        item = typing.get_args(kind)[0]
        if typing.get_origin(item) is not tuple:
            parts = (part.strip() for word in words for part in word.split(","))
            words = tuple(filter(None, parts))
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
            return int(number) if abs(number) < 2**64 and number == int(number) else word
        except ArithmeticError:
            return word
    return word


def _convert(value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_convert(item, typing.get_args(kind)[0]) for item in value)
    if typing.get_origin(kind) is Literal and isinstance(value, str):
        for choice in typing.get_args(kind):
            if _plain(choice) == _plain(value):
                return choice
    if kind is float and type(value) in (int, float) and abs(value) < 1e300:
        return float(value)
    if kind is int and type(value) is int and abs(value) < 2**64:
        return value
    # 1e4 is a fine way to write a count, as long as the float is exact.
    if kind is int and type(value) is float and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if type(value) is kind and kind in (bool, str):
        return value
    raise ValueError


def _plain(choice: str) -> str:
    """Normalise a choice, so that interleaved_1f1b matches Interleaved1F1B."""
    return re.sub(r"[\s_-]", "", choice.lower())
