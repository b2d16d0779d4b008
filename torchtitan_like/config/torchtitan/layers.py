"""Settings kept apart by their source, so that a translated one keeps its source's precedence."""

from dataclasses import dataclass, field
from typing import Any

from torchtitan_like.config.keys import FROM_FLAVOR
from torchtitan_like.config.sources import Setting
from torchtitan_like.config.torchtitan.keys import OUR_KEYS
from torchtitan_like.config.values import as_toml
from torchtitan_like.errors import UserError

DEFAULTS = {name: key.default for name, key in OUR_KEYS.items() if key.default is not FROM_FLAVOR}

Source = dict[str, Setting]


@dataclass(frozen=True)
class Layers:
    sources: list[Source]  # the weakest first
    read_as: dict[str, list[str]] = field(default_factory=dict)  # for the log: theirs -> ours

    def __contains__(self, name: str) -> bool:
        return any(name in source for source in self.sources)

    def __getitem__(self, name: str) -> Any:
        """The value in force. A key of torchtitan's that is not set is None."""
        return self.source_of(name)[name].value if name in self else DEFAULTS.get(name)

    def source_of(self, name: str) -> Source:
        return next(source for source in reversed(self.sources) if name in source)

    def stated(self, name: str) -> str:
        """How the user wrote the setting, and where, for a message."""
        source = self.source_of(name)
        return f"{written(source, name)} in {source[name].origin}"

    def imply(self, old: str, new: str, value: Any, source: Source | None = None) -> None:
        """Set `new` in the source that sets `old`."""
        source = source or self.source_of(old)
        cause, origin = written(source, old), source[old].origin
        if new in source and source[new].value != value:
            raise UserError(
                f"{cause} in {origin} means {new} = {as_toml(value)}, but "
                f"{written(source, new)} is there too. Remove one of them."
            )
        source[new] = Setting(value, origin, cause)
        if new in OUR_KEYS:
            self.read_as.setdefault(cause, []).append(f"{new} = {as_toml(value)}")

    def values(self) -> dict[str, Any]:
        """Those under our own keys, with the defaults."""
        return DEFAULTS | {name: self[name] for name in OUR_KEYS if name in self}


def written(source: Source, name: str) -> str:
    return source[name].written or f"{name} = {as_toml(source[name].value)}"
