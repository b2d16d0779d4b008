"""Reading a TOML file as people save it, within limits, or saying what is wrong with it."""

import codecs
import re
from pathlib import Path
from typing import Any

import tomli

from torchtitan_like.errors import UserError

MAX_FILE_BYTES = 2**20
MAX_NESTING = 16
CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
BACKSLASH_ADVICE = "Write a Windows path with forward slashes."

# UTF-32's mark comes first, since it starts with UTF-16's.
_ENCODINGS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "UTF-8": (b"",),
}
# The parser's time grows with the square of a dotted key's length, so it must not see a long one.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"^[ \t\[]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_NESTING}}}", re.MULTILINE)
_CAUSES = {  # what a line that does not parse may look like
    "^```": "That is a Markdown code fence. Remove it.",
    r"^(<{7}|={7}|>{7})": "That marks a merge conflict. Resolve it.",
    f'^[^"\'#]*[{CURLY_QUOTES}]|^[^"#]*"[^"]*[{CURLY_QUOTES}][^"]*$': (
        "It has curly quotes, as a word processor makes them. Use straight ones."
    ),
    r'^[^#"]*"[^"]*\\': f"Inside double quotes a backslash starts an escape. {BACKSLASH_ADVICE}",
    "[\u00a0\u2000-\u200f\u202f\u2060\u3000\ufeff]": (
        "It has an invisible character, such as a non-breaking space. Type the line again."
    ),
    r"^[^#=]*=\s*[\u2010-\u2015\u2212]": "It has a dash for a minus sign. Type a plain -.",
    r"^[^#=]*=\s*-?\d+[, ]\d": "Write a number with a decimal point and no separators.",
    r"^[^#=]*=\s*-?\.\d": "Write a 0 before the decimal point.",
    r"^[^#=]*=\s*(True|TRUE|False|FALSE|[Yy]es|[Nn]o|[Oo]n|[Oo]ff)\b": "Write true or false.",
    r"^[^#=]*=\s*(None|null|#|$)": 'Give a value, or "" to unset the key, or remove the line.',
    r"^[^#=]*=\s*(?!true\b|false\b)([A-Za-z./~]|\d+[A-Z])": "Put text in quotes.",
    r"^\s*(;|//)": "Start a comment with #.",
    r"""^\s*(\{|---|"?[\w.]+"?\s*:)""": "It looks like YAML or JSON. Write key = value.",
}


def read_toml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    too_deep = UserError(
        f"{path} nests tables or lists deeper than {MAX_NESTING}, the limit for a config. "
        "No key needs that: is it the right file?"
    )
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        table = tomli.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {_explain(str(error), text)}") from None
    if _deeper_than(table, MAX_NESTING):
        raise too_deep
    return table


def shorten(text: str) -> str:
    return text if len(text) <= 120 else text[:117] + "..."


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Give a TOML file.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise UserError(
            f"{path} is larger than 1 MiB, the limit for a config. Is it the right file?"
        )
    encoding = next(name for name, marks in _ENCODINGS.items() if raw.startswith(marks))
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"{path}, line {line}, is not valid {encoding}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise UserError(
            f"{path} has zero bytes, so it is binary, or UTF-16 with no byte-order mark. "
            "Save it as UTF-8."
        )
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _explain(error: str, text: str) -> str:
    place = re.search(r"\(at line (\d+), column \d+\)$", error)
    lines = text.split("\n") if place else text.rstrip().split("\n")
    line = shorten(lines[int(place[1]) - 1 if place else -1].strip(" \t"))
    if error.startswith(("Cannot overwrite", "Cannot declare")):
        cause = "It is in the file twice. Keep one."
    else:
        cause = next((why for form, why in _CAUSES.items() if re.search(form, line)), "Correct it.")
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    return f"{shorten(error)}.\n  {shown}\n{cause}"


def _deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_deeper_than(item, depth - 1) for item in items)
