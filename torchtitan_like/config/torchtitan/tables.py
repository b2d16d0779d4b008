"""torchtitan's keys as the Markdown tables that end docs/keys.md."""

from collections.abc import Iterator

from torchtitan_like.config.torchtitan.keys import FOREIGN, RENAMED, TRANSLATED
from torchtitan_like.config.values import as_toml


def key_tables() -> Iterator[str]:
    yield "\n## torchtitan's other keys\n\n[torchtitan.md](torchtitan.md) says how they are read."
    yield "\n### Renamed\n\n| Key | Is read as |\n|---|---|"
    for name, renamed in RENAMED.items():
        on, off = (renamed.convert(value) for value in (True, False))
        how = "" if on is True else f": true is `{as_toml(on)}`, and false is `{as_toml(off)}`"
        yield f"| `{name}` | `{renamed.new}`{how} |"
    yield "\n### Translated\n\n" + ", ".join(f"`{name}`" for name in TRANSLATED)
    yield "\n### Refused where they ask for something\n"
    yield "| Key | Accepted values | Any, while this has its default | Why others are refused |"
    yield "|---|---|---|---|"
    for name, foreign in FOREIGN.items():
        if foreign.lack:
            idle = ", ".join(f"`{as_toml(value)}`" for value in foreign.idle)
            when = foreign.when and f"`{foreign.when}`"
            yield f"| `{name}` | {idle} | {when} | {foreign.lack}. |"
    yield "\n### Accepted with any value\n"
    yield "These change no result, or only tune something that another key must switch on.\n"
    yield from (f"- `{n}`" for n, key in FOREIGN.items() if not key.lack and n not in TRANSLATED)
