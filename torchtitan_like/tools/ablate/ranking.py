"""Ranks a study's recipes by their validation loss or their tasks' scores, over several seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torchtitan_like.runtime.task_metrics import standard_error_of
from torchtitan_like.tools.ablate.results import Result
from torchtitan_like.tools.ablate.study import Study


@dataclass(frozen=True)
class Recipe:
    name: str
    runs: list[Result]  # one for each seed
    study: Study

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

    def scores(self, metrics: Sequence[str]) -> list[float]:
        """Return each seed's mean of these TASK/METRIC. There are none if any is not finite."""
        runs = self.finished if self.losses else []
        rows: list[list[Any]] = [[run.task_score(name) for name in metrics] for run in runs]
        return [] if any(None in row for row in rows) else [statistics.fmean(row) for row in rows]

    def standard_error(self, metrics: Sequence[str]) -> float | None:
        """Return the error of that mean which comes from the tasks' having only so many items.

        Every seed is scored on the same items, so more seeds do not lower it. Metrics of one task
        share their items, so their errors add up, and those of different tasks add as squares.
        """
        by_task: dict[str, float] = defaultdict(float)
        for name in metrics:
            if not (errors := self.scores([standard_error_of(name)])):
                return None
            by_task[name.partition("/")[0]] += statistics.fmean(errors)
        return math.hypot(*by_task.values()) / len(metrics)

    @property
    def costs(self) -> list[float]:
        """What each seed is ranked by, with the sign that makes lower better."""
        if not self.study.options.rank_by:
            return self.losses
        sign = -1 if self.study.higher_is_better else 1
        return [sign * score for score in self.scores(self.study.options.rank_by)]

    @property
    def mean_cost(self) -> float:
        return statistics.fmean(self.costs) if self.costs else math.inf


def deviation(values: list[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def _diverged(run: Result) -> bool:
    """Tell whether a run stopped being finite, or from random weights ended no better than they."""
    if not run.finished:
        return "was not finite" in run.outcome.reason
    is_trained = run.variant.config is not None and run.variant.config.initial_load_path
    return not (run.val_loss or 0.0) < (math.inf if is_trained else run.losses[0])


def rank(study: Study, results: list[Result]) -> list[Recipe]:
    names = dict.fromkeys(result.variant.recipe for result in results)
    recipes = (
        Recipe(name, [x for x in results if x.variant.recipe == name], study) for name in names
    )
    return sorted(recipes, key=lambda recipe: recipe.mean_cost)


def noise(one: Recipe, other: Recipe) -> float | None:
    """Return the largest difference of two means that the seeds and the items explain, at 95%."""
    limit, metrics = seed_noise(one.costs, other.costs), one.study.options.rank_by
    if limit is None or not metrics:
        return limit
    errors = (recipe.standard_error(metrics) or 0.0 for recipe in (one, other))
    return math.hypot(limit, 1.96 * math.hypot(*errors))


def seed_noise(one: list[float], other: list[float]) -> float | None:
    """Return the limit of a t-test at 95%, for the difference of two means over seeds."""
    if min(len(one), len(other)) < 2:
        return None
    freedom = len(one) + len(other) - 2
    pooled = sum((len(each) - 1) * statistics.variance(each) for each in (one, other)) / freedom
    # Student's quantile, as its series in 1 / freedom. It is within 1% from 2 degrees on.
    quantile = sum(c / freedom**n for n, c in enumerate((1.96, 2.372, 2.823, 2.556, 1.59)))
    return quantile * math.sqrt(pooled * (1 / len(one) + 1 / len(other)))


def verdict(recipe: Recipe, best: Recipe) -> str:
    if recipe.diverged:
        return f"diverged in {recipe.diverged} of {len(recipe.runs)}"
    if not recipe.losses:
        return recipe.runs[0].outcome.status
    if not recipe.costs:
        return "no finite score"
    if recipe is best:
        return "best"
    if (limit := noise(recipe, best)) is None:
        return "too few seeds to tell"
    return "worse" if recipe.mean_cost - best.mean_cost > limit else "within the noise"


def elapsed(run: Result, untimed_steps: int) -> list[float]:
    """Return the training time at each step. Those that warm up count as a median one."""
    timed = [line["step_seconds"] for line in run.outcome.steps[untimed_steps:]]
    return list(accumulate([statistics.median(timed)] * untimed_steps + timed))
