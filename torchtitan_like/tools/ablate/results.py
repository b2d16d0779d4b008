"""From the variants' runs to one row of figures for each."""

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchtitan_like.runtime import task_metrics
from torchtitan_like.tools.ablate.launch import Outcome
from torchtitan_like.tools.ablate.study import Study, Variant


@dataclass(frozen=True)
class Result:
    variant: Variant
    outcome: Outcome
    folder: Path | None  # of its run, relative to the study's output
    speeds: list[float] = field(default_factory=list)  # tokens/s of a rank, in each timed step
    # From the baseline, in each step. Empty where there is nothing to compare.
    loss_gaps: list[float] = field(default_factory=list)
    grad_norm_gaps: list[float] = field(default_factory=list)
    flagged: bool = False

    @property
    def finished(self) -> bool:
        return self.outcome.status == "finished"

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def emulated(self) -> dict[str, Any]:
        """The whole job's figures, as `whole_job` gives them. Empty unless it was emulated."""
        return self.outcome.facts.get("emulated", {})

    @property
    def peak_memory_gib(self) -> float:
        if self.emulated:
            return self.emulated["peak_memory_gib"]
        return max(line["peak_memory_gib"] for line in self.outcome.steps)

    @property
    def losses(self) -> list[float]:
        """Empty where one rank stood for all of them."""
        lines = _real_steps(self.variant, self.outcome)
        return [math.nan if line["loss"] is None else line["loss"] for line in lines]

    @property
    def val_losses(self) -> dict[int, float]:
        """By step."""
        lines = _real_steps(self.variant, self.outcome)
        logged = {x["step"]: x["val_loss"] for x in lines if "val_loss" in x}
        return {step: math.nan if loss is None else loss for step, loss in logged.items()}

    @property
    def val_loss(self) -> float | None:
        """After the last step. None without validation."""
        return self.val_losses.get(len(self.outcome.steps))

    def task_score(self, name: str) -> float | None:
        """After the last step. `name` is TASK/METRIC."""
        return self.outcome.steps[-1].get(task_metrics.PREFIX + name)

    @property
    def collectives(self) -> dict[tuple[str, str], list[int]]:
        """(axis, op) -> [calls, bytes] in a step, on the rank that moves the most bytes."""
        ranks = (
            {(axis, op): entry for axis, ops in sorted(rank.items()) for op, entry in ops.items()}
            for rank in self.outcome.facts["ranks"]
        )
        return max(ranks, key=lambda counts: sum(size for _, size in counts.values()))

    @property
    def collective_totals(self) -> tuple[int, int]:
        entries = self.collectives.values()
        return sum(calls for calls, _ in entries), sum(size for _, size in entries)


def compare(study: Study, runs: dict[str, tuple[Outcome, Path | None]]) -> list[Result]:
    options, results = study.options, []
    reference = []  # recipes are meant to differ
    if not study.ranks_recipes:
        baseline = next(variant for variant in study.variants if variant.name == study.baseline)
        reference = _real_steps(baseline, runs[baseline.name][0])
    for variant in study.variants:
        outcome, folder = runs[variant.name]
        pairs = list(zip(_real_steps(variant, outcome), reference, strict=False))
        losses = [_gap(ours["loss"], theirs["loss"], 1) for ours, theirs in pairs]
        norms = [_gap(a["grad_norm"], b["grad_norm"], b["grad_norm"]) for a, b in pairs]
        flagged = (
            max(losses, default=0) > options.loss_tolerance
            or max(norms, default=0) > options.grad_norm_tolerance
        )
        speeds = _speeds(outcome, options.untimed_steps)
        results.append(Result(variant, outcome, folder, speeds, losses, norms, flagged))
    return results


def _speeds(outcome: Outcome, untimed_steps: int) -> list[float]:
    lines = outcome.steps[untimed_steps:]
    if "emulated" not in outcome.facts:
        return [line["tokens_per_second"] for line in lines]
    lines = lines[:-1]  # the last step was profiled
    # These are the first rank's steps. In a pipeline, the whole job's take longer.
    own = statistics.median(line["step_seconds"] for line in lines)
    share = own / outcome.facts["emulated"]["step_seconds"]
    return [line["tokens_per_second"] * share for line in lines]


def _real_steps(variant: Variant, outcome: Outcome) -> list[dict]:
    fake = variant.config is not None and variant.config.comm.mode != "default"
    return [] if fake else outcome.steps


def _gap(ours: float | None, theirs: float | None, unit: float | None) -> float:
    """Measure the gap between two values. None stands for one that was not finite."""
    if ours is None or theirs is None:
        return math.inf
    return abs(ours - theirs) / (unit or 1)
