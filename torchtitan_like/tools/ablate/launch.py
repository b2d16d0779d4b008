"""One variant's run: its folder, its processes, and how it ended."""

import fcntl
import hashlib
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import psutil

from torchtitan_like.config import to_toml
from torchtitan_like.config.schema import RUN_LOCK
from torchtitan_like.emulation.preset_files import read_links
from torchtitan_like.errors import writing
from torchtitan_like.tools.ablate.emulated import RankRun, stand_ins, whole_job
from torchtitan_like.tools.ablate.study import Options, Variant
from torchtitan_like.tools.processes import tied_to_us, trainer_environment

_ENTRY = "torchtitan_like.tools.ablate.counted"
UNTIMED_STEPS_VARIABLE = "TORCHTITAN_LIKE_UNTIMED_STEPS"  # tells that entry of the study's option
_LET_GO_SECONDS = 5
_OTHER_LAUNCHES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Outcome:
    status: Literal["finished", "illegal", "failed", "timed out", "not run"]
    reason: str = ""
    steps: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    facts: dict[str, Any] = field(default_factory=dict)  # collectives.json


def folder_of(variant: Variant, options: Options, output: Path) -> Path:
    """Name the folder after the whole job, so a changed job runs again and the old run is kept."""
    assert variant.config is not None
    job = to_toml(replace(variant.config, job=replace(variant.config.job, dump_folder="")))
    if (links := variant.config.comm.links) and variant.is_emulated:
        job += repr(read_links(links))  # the file may have been edited
    digest = hashlib.sha256(f"{variant.name}\n{options.cpu}\n{job}".encode()).hexdigest()
    words = re.findall("[a-z0-9]+", variant.name.lower())
    return output / "runs" / "-".join(filter(None, ["-".join(words)[:60], digest[:10]]))


def read_finished(variant: Variant, folder: Path) -> Outcome | None:
    """Read a run that has finished, as its last file, collectives.json, shows."""
    outcome = _read_run(variant, folder)
    if outcome and variant.is_emulated and "emulated" not in outcome.facts:
        return None  # only some of its pipeline ranks have run
    return outcome


def _read_run(variant: Variant, folder: Path) -> Outcome | None:
    assert variant.config is not None
    try:
        facts = json.loads((folder / "collectives.json").read_bytes())
        steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
        steps = [line for line in steps if line["step"]]  # not validation.at_start's
        whole = [line["step"] for line in steps] == [*range(1, variant.config.training.steps + 1)]
        return Outcome("finished", "", steps, facts) if whole and facts["ranks"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def run_variant(
    variant: Variant,
    options: Options,
    folder: Path,
    gpus: Sequence[str] = (),
    stopped: Callable[[], bool] = bool,
) -> Outcome:
    assert variant.config is not None
    env = {k: v for k, v in trainer_environment().items() if k not in _OTHER_LAUNCHES}
    if options.cpu or gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if _is_in_use(folder):
        return Outcome(
            "failed", f"A job is still running in {folder}. Stop it, and run this again."
        )
    with writing(folder):
        shutil.rmtree(folder, ignore_errors=True)  # an earlier attempt at this same job
    if variant.is_emulated:
        return _emulate(variant, options, folder, env, stopped)
    return _run(variant, options, folder, env, stopped)


def _emulate(
    variant: Variant,
    options: Options,
    folder: Path,
    env: dict[str, str],
    stopped: Callable[[], bool],
) -> Outcome:
    """Run one rank of each distinct pipeline stage in turn, and add the whole job's figures."""
    assert variant.config is not None
    alike, outcomes = stand_ins(variant.config), {}
    env = env | {UNTIMED_STEPS_VARIABLE: str(options.untimed_steps)}
    for stage in sorted(set(alike)):
        rank = str(stage * variant.ranks // len(alike))
        own_folder = folder / f"rank-{rank}" if stage else folder
        own_env = env | {"RANK": rank, "LOG_RANK": rank}
        outcomes[stage] = _run(variant, options, own_folder, own_env, stopped)
        if outcomes[stage].status != "finished":
            return outcomes[stage]

    runs = {stage: RankRun(each.steps, each.facts) for stage, each in outcomes.items()}
    facts = outcomes[0].facts | {
        "emulated": whole_job(variant.config, runs, options.untimed_steps),
        "ranks": [each.facts["ranks"][0] for each in outcomes.values()],
    }
    with writing(folder):
        (folder / "collectives.json").write_text(json.dumps(facts))
    return replace(outcomes[0], facts=facts)


def _run(
    variant: Variant,
    options: Options,
    folder: Path,
    env: dict[str, str],
    stopped: Callable[[], bool],
) -> Outcome:
    assert variant.config is not None
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={variant.ranks}"]
    if variant.config.comm.mode != "default":  # one process stands for all of the ranks
        launcher, env = [], env | {"WORLD_SIZE": str(variant.ranks)}
    command = [sys.executable, *launcher, *tied_to_us(_ENTRY), *variant.flags]
    command.append(f"--job.dump_folder={folder}")
    with writing(folder):
        folder.mkdir(parents=True)
        with (folder / "log.txt").open("wb") as output:
            status = run_within(command, env, output, options.timeout_seconds, stopped)
    if status is None and stopped():
        return Outcome("not run")
    if status is None:
        return Outcome(
            "timed out",
            f"It had not finished after {options.timeout_seconds:g} s. Raise timeout_seconds.",
        )
    if status == 0 and (outcome := _read_run(variant, folder)):
        return outcome
    text = (folder / "log.txt").read_text(encoding="utf-8", errors="replace")
    return Outcome("failed", failure_reason(text, status))


def _is_in_use(folder: Path) -> bool:
    """Tell whether a trainer holds the folder's lock. That of a killed study soon lets go."""
    deadline = time.monotonic() + _LET_GO_SECONDS
    with suppress(OSError), (folder / RUN_LOCK).open("r+b") as file:
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return False
            time.sleep(0.1)
        return True
    return False


def run_within(
    command: list[str],
    env: dict[str, str],
    output: Any,
    seconds: float,
    stopped: Callable[[], bool] = bool,
) -> int | None:
    """Run a command and return its status, or None after `seconds` or once `stopped`.

    It leaves no process behind. torchrun gives each rank a session of its own, so no process
    group holds them all.
    """
    launcher = psutil.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    family: set[psutil.Process] = {launcher}
    deadline = time.monotonic() + seconds
    try:
        while (left := deadline - time.monotonic()) > 0 and not stopped():
            with suppress(psutil.TimeoutExpired):
                return launcher.wait(min(left, 1))
            with suppress(psutil.Error):  # noted now, in case they outlive the launcher
                family.update(launcher.children(recursive=True))
        return None
    finally:
        _end(family)


def _end(family: set[psutil.Process]) -> None:
    waiting = list(family)
    for process in waiting:
        with suppress(psutil.Error):
            process.suspend()  # so that it starts no more
            waiting += [child for child in process.children() if child not in waiting]
    for process in waiting:
        with suppress(psutil.Error):  # psutil checks that the id is still this process's
            process.kill()
    psutil.wait_procs(waiting, timeout=10)  # the next variant needs their GPUs


def failure_reason(log_text: str, status: int | None) -> str:
    """Find the trainer's own message, or else a rank's exception, or else the fatal signal."""
    patterns = (
        r"^error: (.+)",
        r"^(?:\[rank\d+\]: )?((?!\S*ChildFailedError)[\w.]+(?:Error|Exception)\b.*)",
        r"(Signal \d+ \(\w+\)) received",
    )
    for pattern in patterns:
        if found := re.search(pattern, log_text, re.MULTILINE):
            return found[1].strip()[:1000]
    return f"It ended with status {status}, before its last step."
