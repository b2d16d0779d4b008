"""Runs a study's variants, several at a time if it asks for that, and deals them the GPUs."""

import json
import os
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from torchtitan_like.errors import writing
from torchtitan_like.log import log
from torchtitan_like.tools.ablate.launch import Outcome, run_variant
from torchtitan_like.tools.ablate.study import Options, Study, Variant

Runs = dict[str, tuple[Outcome, Path | None]]  # by name, with the folder inside the output


class Devices:
    """Gives each run the GPUs with the fewest others on them, and notes which runs shared any."""

    def __init__(self, gpus: list[str]) -> None:
        self.gpus, self.lock = gpus, threading.Lock()
        self.running: dict[str, list[str]] = {}
        self.shared: set[str] = set()

    def take(self, name: str, count: int) -> list[str]:
        with self.lock:
            users = Counter(gpu for own in self.running.values() for gpu in own)
            own = sorted(self.gpus, key=users.__getitem__)[:count]
            others = {x for x, theirs in self.running.items() if not own or set(own) & set(theirs)}
            self.shared |= others | {name} if others else set()
            self.running[name] = own
            return own

    def release(self, name: str) -> bool:
        """Free a run's GPUs, and tell whether it shared them, or the CPU, with another."""
        with self.lock:
            del self.running[name]
            return name in self.shared


def _gpus(options: Options) -> list[str]:
    if options.cpu or options.at_once == 1:
        return []
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def run_the_rest(study: Study, output: Path, runs: Runs) -> None:
    """Fill `runs` in. On an interrupt it ends those that are running, which stay "not run"."""
    devices, stop = Devices(_gpus(study.options)), threading.Event()

    def run(number: int, variant: Variant) -> None:
        outcome, folder = runs[variant.name]
        which = f"{number}/{len(study.variants)} {variant.name}"
        if outcome.status == "finished":
            log.info(f"{which}: finished before")
        elif folder is not None:
            log.info(f"{which}: running on {variant.ranks} rank(s), in {output / folder}")
            outcome = _run_on(devices, variant, study.options, output / folder, stop.is_set)
            runs[variant.name] = outcome, folder
        if outcome.reason:
            log.warning(f"{which}: {outcome.status}. {outcome.reason}")

    pool = ThreadPoolExecutor(study.options.at_once)
    try:
        for future in [pool.submit(run, *each) for each in enumerate(study.variants, start=1)]:
            future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _run_on(
    devices: Devices, variant: Variant, options: Options, folder: Path, stopped: Callable[[], bool]
) -> Outcome:
    gpus = devices.take(variant.name, variant.ranks)
    outcome = run_variant(variant, options, folder, gpus, stopped)
    if devices.release(variant.name) and outcome.status == "finished":
        outcome = replace(outcome, facts=outcome.facts | {"shared": True})
        with writing(folder):
            (folder / "collectives.json").write_text(json.dumps(outcome.facts))
    return outcome
