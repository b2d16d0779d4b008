"""Converts a setting to its key's type, or refuses it. pydantic does the checking."""

import json
import re
import reprlib
import typing
from contextlib import suppress
from decimal import Decimal
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal

import tomli
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from torchtitan_like.config.keys import Key
from torchtitan_like.config.sources import Setting, Words, shorten
from torchtitan_like.errors import UserError, did_you_mean

_SWITCH_OR_AUTO = bool | Literal["auto"]
_NOUNS: dict = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_NOUNS[_SWITCH_OR_AUTO] = "true, false or auto"
_BOUNDS = {"at least": "ge", "above": "gt", "at most": "le", "below": "lt"}  # in pydantic's words


def typed_value(key: Key, setting: Setting) -> Any:
    kind, optional = _without_none(key.type)
    given, is_flag = setting.value, isinstance(setting.value, Words)
    # TOML has no null, so an empty string is how a file or flag takes back an optional setting.
    # torchtitan's command line spells it None.
    if optional and given in ("", Words([""]), Words(["None"])):
        return None
    if key.auto is not None and given in ("auto", Words(["auto"])):
        return "auto"
    where = f"{key.name} in {setting.origin}"
    try:
        # A file has types of its own, which must be the right ones. A flag is text to be parsed.
        adapter = _adapter(kind, tuple(key.bounds.items()))
        value = adapter.validate_python(
            _split(given, kind) if is_flag else given, strict=not is_flag
        )
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise UserError(f"{where} {_cause(error, given, key)}") from None
    unfit = "[\0\ud800-\udfff]" if key.name == "job.description" else "[\0-\x1f\ud800-\udfff]"
    for text in value if isinstance(value, tuple) else [value]:
        if isinstance(text, str) and re.search(unfit, text):
            raise UserError(
                f"{where} is {shorten(ascii(text))}, which has a control character or is not "
                "UTF-8. Write a Windows path with forward slashes."
            )
    return value


@cache
def _adapter(kind: Any, bounds: tuple[tuple[str, float], ...]) -> TypeAdapter:
    limits: dict[str, Any] = {_BOUNDS[word]: bound for word, bound in bounds}
    bounded: Any = Annotated[_as_people_write_it(kind), Field(**limits)]
    return TypeAdapter(bounded)


def _as_people_write_it(kind: Any) -> Any:
    """Extend a type to 1e4 for a count, a list for a tuple, and any spelling of a choice."""
    if typing.get_origin(kind) is tuple:
        item = _as_people_write_it(typing.get_args(kind)[0])
        return Annotated[tuple[item, ...], BeforeValidator(_list_as_tuple)]  # type: ignore[valid-type]
    if typing.get_origin(kind) is Literal:
        return Annotated[kind, BeforeValidator(partial(_as_choice, typing.get_args(kind)))]
    if kind is int:
        return Annotated[int, BeforeValidator(_as_count)]
    return Annotated[float, Field(allow_inf_nan=False)] if kind is float else kind


def _list_as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _as_choice(choices: tuple[str, ...], value: Any) -> Any:
    """Match a choice loosely, so that interleaved_1f1b is Interleaved1F1B."""
    by_plain_name = {re.sub(r"[\s_-]", "", choice.lower()): choice for choice in choices}
    if not isinstance(value, str):
        return value
    return by_plain_name.get(re.sub(r"[\s_-]", "", value.lower()), value)


def _as_count(value: Any) -> Any:
    """Take a number that is exactly whole, and below 2^64, as an int."""
    if type(value) is float and abs(value) > 2**53:
        raise ValueError("the float may have been rounded")
    if type(value) in (int, float, Decimal):
        if not abs(value) < 2**64 or value != int(value):
            raise ValueError("it is no count")
        return int(value)
    return value


def _split(words: tuple[str, ...], kind: Any) -> Any:
    """Turn a flag's words into one value, or into a list of them."""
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
        return [_split((word,), item) for word in words]
    if kind in (bool, _SWITCH_OR_AUTO) and not words:
        return True
    (word,) = words
    return Decimal(word) if kind is int else word  # a float would round a long seed


def _cause(error: Exception, given: Any, key: Key) -> str:
    """Say what is wrong with a value, as the rest of a sentence that begins with its key."""
    kind, _ = _without_none(key.type)
    hint = " Write it without quotes." if type(given) is str and kind in (bool, int, float) else ""
    given = " ".join(given) if isinstance(given, Words) else given
    broken = error.errors()[0].get("ctx", {}) if isinstance(error, ValidationError) else {}
    for word, bound in key.bounds.items():
        if _BOUNDS[word] in broken:
            return f"is {given}, but must be {word} {bound}. {key.help}"
    if typing.get_origin(kind) is Literal and isinstance(given, str):
        hint = did_you_mean(given, typing.get_args(kind))
    if kind is float:
        hint += f" {key.help}"  # which may say what to write in place of inf
    with suppress(ValueError):  # Python refuses to print an integer of thousands of digits
        return f"is {reprlib.repr(given)}, but must be {describe_key(key)}.{hint}"
    return f"must be {describe(kind)}, of ordinary size."


def as_toml(value: Any) -> str:
    """Write a value as a TOML file would, for messages and help."""
    return json.dumps("" if value is None else value, ensure_ascii=False)


def describe_key(key: Key) -> str:
    return describe(key.type) if key.auto is None else f"{describe(key.type)}, or auto"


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
