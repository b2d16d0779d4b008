"""The [comm] section of the schema."""

from dataclasses import dataclass
from typing import Literal

from torchtitan_like.config.keys import key


@dataclass(frozen=True, kw_only=True)
class Comm:
    """The process group."""

    init_timeout_seconds: int = key(
        600, "How long the job may make no progress, until its first step is done.", at_least=1
    )
    train_timeout_seconds: int = key(300, "The same, from then on.", at_least=1)
    mode: Literal["default", "emulated", "fake_backend"] = key(
        "default",
        "emulated runs one rank of WORLD_SIZE on one GPU, with collectives that take a real link's "
        "time, to measure a layout's speed and memory. fake_backend does the same with links that "
        "take no time. Neither trains a real model or saves a checkpoint.",
    )
    links: str | None = key(
        None,
        "The cluster that is emulated: a100, b200, h100, or a file that measure_links.py wrote. "
        "Default: the preset of this GPU, or else h100.",
    )
    even_routing: bool = key(
        True,
        "Give each of a rank's experts the same number of rows, where one rank stands for a whole "
        "job. Otherwise the untrained router decides.",
    )
