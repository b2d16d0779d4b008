"""Ranks a study's recipes by their validation loss over several seeds."""

import math
import statistics
from dataclasses import dataclass
from itertools import accumulate

from torchtitan_like.tools.ablate.results import Result


@dataclass(frozen=True)
class Recipe:
    name: str
    runs: list[Result]  # one for each seed

    @property
    def finished(self) -> list[Result]:
        return [run for run in self.runs if run.finished and not _diverged(run)]

    @property
    def diverged(self) -> int:
        return sum(map(_diverged, self.runs))

    @property
    def losses(self) -> list[float]:
        """The last validation loss of each seed. There are none if any seed diverged."""
        return [] if self.diverged else [run.val_loss or 0.0 for run in self.finished]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.losses) if self.losses else math.inf

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.losses) if len(self.losses) > 1 else None


def _diverged(run: Result) -> bool:
    """Tell whether a run stopped being finite, or from random weights ended no better than they."""
    if not run.finished:
        return "was not finite" in run.outcome.reason
    is_trained = run.variant.config is not None and run.variant.config.initial_load_path
    return not (run.val_loss or 0.0) < (math.inf if is_trained else run.losses[0])


def rank(results: list[Result]) -> list[Recipe]:
    names = dict.fromkeys(result.variant.recipe for result in results)
    recipes = (Recipe(name, [x for x in results if x.variant.recipe == name]) for name in names)
    return sorted(recipes, key=lambda recipe: recipe.mean)


def noise(one: Recipe, other: Recipe) -> float | None:
    """Return the largest difference of two means that the seeds explain: a t-test at 95%."""
    if one.deviation is None or other.deviation is None:
        return None
    counts = len(one.losses), len(other.losses)
    freedom = sum(counts) - 2
    pooled = ((counts[0] - 1) * one.deviation**2 + (counts[1] - 1) * other.deviation**2) / freedom
    # Student's quantile, as its series in 1 / freedom. It is within 1% from 2 degrees on.
    quantile = sum(c / freedom**n for n, c in enumerate((1.96, 2.372, 2.823, 2.556, 1.59)))
    return quantile * math.sqrt(pooled * (1 / counts[0] + 1 / counts[1]))


def verdict(recipe: Recipe, best: Recipe) -> str:
    if recipe.diverged:
        return f"diverged in {recipe.diverged} of {len(recipe.runs)}"
    if not recipe.losses:
        return recipe.runs[0].outcome.status
    if recipe is best:
        return "best"
    if (limit := noise(recipe, best)) is None:
        return "too few seeds to tell"
    return "worse" if recipe.mean - best.mean > limit else "within the noise"


def elapsed(run: Result, untimed_steps: int) -> list[float]:
    """Return the training time at each step. Those that warm up count as a median one."""
    timed = [line["step_seconds"] for line in run.outcome.steps[untimed_steps:]]
    return list(accumulate([statistics.median(timed)] * untimed_steps + timed))
