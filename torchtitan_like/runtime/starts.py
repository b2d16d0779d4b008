"""A run's starts and restarts. starts.jsonl has each, so any step's samples can be found again."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchtitan_like.checkpoint import Progress
from torchtitan_like.checkpoint.folder import saved_steps, step_folder
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config, to_toml
from torchtitan_like.data import Corpus
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

STARTS, VERSION = "starts.jsonl", 1
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def note_start(folder: Path, config: Config, progress: Progress, corpus: Corpus) -> None:
    line = {"version": VERSION, "step": progress.step, "samples": progress.samples_consumed}
    line |= {"data": corpus.fingerprint, "places": corpus.places, "config": to_toml(config)}  # type: ignore[dict-item]
    with (folder / STARTS).open("a") as file:
        file.write(f"\n{json.dumps(line)}" if file.tell() else json.dumps(line))


def with_rollback_done(config: Config, world: World) -> Config:
    """Drop checkpoint.load_step in an automatic restart, if the rolled-back run has saved since."""
    asked, folder, has_saved = config.checkpoint.load_step, config.checkpoint_folder, False
    if asked == -1:
        return config
    if world.rank == 0 and any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS):
        with suppress(UserError):  # `find_start` reports a damaged checkpoint
            latest = Stored(step_folder(folder, max(saved_steps(folder), default=asked)))
            has_saved = latest.settings.get("checkpoint.load_step") == asked
    if not world.gather(has_saved)[0]:
        return config
    log.warning(f"This restart does not go back to checkpoint.load_step {asked} a second time.")
    return replace(config, checkpoint=replace(config.checkpoint, load_step=-1))


def start_before(folder: Path, step: int) -> dict[str, Any] | None:
    """Find the start that last ran this step, or that would run it next."""
    found = None
    for line in (folder / STARTS).read_bytes().splitlines() if (folder / STARTS).exists() else ():
        with suppress(ValueError):  # a kill cut it short
            found = start if (start := json.loads(line))["step"] < step else found
    return found
