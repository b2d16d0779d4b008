"""The list of keys, written from the schema for `--help` and for the docs."""

import textwrap
import typing
from collections.abc import Iterator

from torchtitan_like.config.families import FAMILIES, own_keys
from torchtitan_like.config.keys import FROM_FLAVOR, Key, keys_of
from torchtitan_like.config.schema import Config
from torchtitan_like.config.values import as_toml, describe_key
from torchtitan_like.formats.torchtitan.keys import FOREIGN, RENAMED, TRANSLATED

_USAGE = """\
usage: torchrun [--nproc_per_node N] train.py --job.config_file FILE [--section.key VALUE ...]

Every key can be set in the file or as a flag, and the flag wins. A switch is turned on by
--a.b or --a.b true, and off by --a.no-b or --a.b false. torchtitan's keys are read too.
"""


def help_text() -> str:
    lines = [_USAGE]
    for name, summary, keys in _sections():
        lines.append(f"[{name}] {summary}")
        for key in keys:
            lines.append(f"  --{key.name}  ({_takes(key)}; default: {_default(key)})")
            lines.append(textwrap.indent(textwrap.fill(key.help, 92), " " * 6))
        lines.append("")
    return "\n".join(lines)


def markdown() -> str:
    lines = [
        "# Config keys\n",
        "Written from the schema by `python -m torchtitan_like.config.help > docs/keys.md`.",
    ]
    for name, summary, keys in (*_sections(), *_sections_of_families()):
        lines += [f"\n## [{name}]\n\n{summary}\n", "| Key | Takes | Default | Meaning |"]
        lines.append("|---|---|---|---|")
        for key in keys:
            short = key.name.removeprefix(f"{name}.")
            lines.append(f"| `{short}` | {_takes(key)} | {_default(key)} | {key.help} |")
    return "\n".join([*lines, *key_tables()])


def key_tables() -> Iterator[str]:
    """Write torchtitan's keys as the Markdown tables that end docs/keys.md."""
    yield "\n## torchtitan's other keys\n\n[torchtitan.md](torchtitan.md) says how they are read."
    yield "\n### Renamed\n\n| Key | Is read as |\n|---|---|"
    for name, renamed in RENAMED.items():
        on, off = (renamed.convert(value) for value in (True, False))
        how = "" if on is True else f": true is `{as_toml(on)}`, and false is `{as_toml(off)}`"
        yield f"| `{name}` | `{renamed.new}`{how} |"
    yield "\n### Translated\n\n" + ", ".join(f"`{name}`" for name in TRANSLATED)
    yield "\n### Refused where they ask for something\n"
    yield "| Key | Accepted values | Any, while this is unset or off | Why others are refused |"
    yield "|---|---|---|---|"
    for name, foreign in FOREIGN.items():
        if foreign.why_refused:
            harmless = ", ".join(f"`{as_toml(value)}`" for value in foreign.harmless)
            when = foreign.when and f"`{foreign.when}`"
            yield f"| `{name}` | {harmless} | {when} | {foreign.why_refused}. |"
    yield "\n### Accepted with any value\n"
    yield "These change no result, or only tune something that another key must switch on.\n"
    yield from (
        f"- `{n}`" for n, key in FOREIGN.items() if not key.why_refused and n not in TRANSLATED
    )


def _sections() -> Iterator[tuple[str, str, list[Key]]]:
    for name, section in typing.get_type_hints(Config).items():
        yield name, section.__doc__, list(keys_of(section, f"{name}."))


def _sections_of_families() -> Iterator[tuple[str, str, list[Key]]]:
    for name in FAMILIES:
        if keys := own_keys(name):
            yield f"model.{name}", f"For `model.architecture = {name}`.", list(keys.values())


def _takes(key: Key) -> str:
    return ", ".join([describe_key(key), *(f"{word} {n}" for word, n in key.bounds.items())])


def _default(key: Key) -> str:
    if key.default is FROM_FLAVOR:
        return "the flavor's"
    return "unset" if key.default is None else as_toml(key.default)


if __name__ == "__main__":
    print(markdown())
