"""Giving a setting its key's type, strictly."""

import json
import operator
import os
import re
import typing
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal

import tomli

from torchtitan_like.config.keys import Key
from torchtitan_like.config.sources import Setting, Words
from torchtitan_like.config.toml_file import BACKSLASH_ADVICE, CURLY_QUOTES, shorten
from torchtitan_like.errors import UserError, did_you_mean

_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOUNDS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}
_PATH_KEYS = ("_path", "folder", "config_file", "extends", "dataset", "mixture")


def typed_value(key: Key, setting: Setting) -> Any:
    kind, optional = _without_none(key.type)
    given = setting.value
    # TOML has no null, so an empty string is how a file or flag takes back an optional setting.
    # torchtitan's command line spells it None.
    if optional and given in ("", Words([""]), Words(["None"])):
        return None
    try:
        value = _convert(_from_words(given, kind) if isinstance(given, Words) else given, kind)
    except (ValueError, RecursionError):
        raise UserError(
            f"{key.name} in {setting.origin} is {_show(given)}, but must be {describe(kind)}."
            + _advice(given, kind)
        ) from None
    for word, bound in key.bounds.items():
        if not _BOUNDS[word](value, bound):
            raise UserError(
                f"{key.name} in {setting.origin} is {value}, but must be {word} {bound}."
            )
    for text in value if isinstance(value, tuple) else [value]:
        if isinstance(text, str) and (flaw := _flaw(key, text)):
            raise UserError(f"{key.name} in {setting.origin} is {_show(text)}, {flaw}")
    return value


def as_toml(value: Any) -> str:
    """As a file would have it, for messages and help."""
    return json.dumps("" if value is None else value, ensure_ascii=False)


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


def _flaw(key: Key, text: str) -> str:
    """What would make this text mean something other than its writer meant."""
    if re.search("[\0\ud800-\udfff]", text):
        return "which is not valid UTF-8 text. Type it again, or rename the file."
    if key.name == "job.description":
        return ""
    if re.search("[\x01-\x1f]", text):
        return (
            "with a control character: inside double quotes, \\n and \\t are a newline and a "
            f"tab. {BACKSLASH_ADVICE}"
        )
    if os.path.exists(text):
        return ""
    if text.startswith(tuple(CURLY_QUOTES)):
        return "with curly quotes, as a word processor makes them. Use straight ones."
    if "\\" in text and os.sep != "\\" and key.name.endswith(_PATH_KEYS):
        return f"but a backslash does not separate folders here. {BACKSLASH_ADVICE}"
    return ""


def _from_words(words: tuple[str, ...], kind: Any) -> Any:
    """What a TOML file would hold for these words."""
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
    """Interleaved1F1B is also interleaved_1f1b."""
    return re.sub(r"[\s_-]", "", choice.lower())


def _show(given: Any) -> str:
    if isinstance(given, Words):
        return shorten(repr(" ".join(given))) if given else "given no value"
    try:
        return shorten(str(given).lower() if isinstance(given, bool) else repr(given))
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def _advice(given: Any, kind: Any) -> str:
    text = " ".join(given) if isinstance(given, Words) else given
    if isinstance(text, str) and text.startswith(tuple(CURLY_QUOTES)):
        return " Use straight quotes, not curly ones."
    if typing.get_origin(kind) is Literal:
        return did_you_mean(text, typing.get_args(kind)) if isinstance(text, str) else ""
    if typing.get_origin(kind) is tuple:
        return "" if isinstance(given, list | Words) else " Put it in square brackets."
    if kind in (int, float) and type(given) in (int, float) and not abs(given) <= 2**53:
        return " Give a finite one, of ordinary size."
    if kind in (int, float) and isinstance(text, str) and re.fullmatch(r"\d+(,\d+)+", text):
        return " Write it with a decimal point and no separators."
    if isinstance(given, Words):
        if len(given) > 1:
            return " Put a value with spaces in quotes." if kind is str else " Give one value."
        return ""
    if isinstance(given, str) and kind in (bool, int, float):
        return " Write it without quotes."
    return " Put it in quotes." if kind is str else ""
