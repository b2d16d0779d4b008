"""A study's plots. Only this file needs matplotlib."""

import math
import warnings
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter

from torchtitan_like.tools.ablate.emulated import BUBBLE, COMPUTE, HOST
from torchtitan_like.tools.ablate.ranking import elapsed, rank
from torchtitan_like.tools.ablate.results import Result
from torchtitan_like.tools.ablate.study import Study

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a variant's name is a dollar
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_MARKERS = "osD^vPX"  # seven against ten colours, so seventy variants all differ
_MAX_LEGEND = 40


def write_plots(study: Study, finished: list[Result], folder: Path) -> dict[str, str]:
    """File name -> title."""
    plots = {"speed_memory.png": ("Speed against memory", _speeds)}
    if any(result.losses for result in finished):
        plots = {"loss.png": ("Loss", _losses)} | plots
    if any(result.emulated for result in finished):
        plots = {"step_time.png": ("Where a step's time goes", _step_times)} | plots
    if any(result.val_losses for result in finished):
        plots["loss_validation.png"] = ("Validation loss", _validation)
    labels = [_label(study, result) for result in finished]
    if study.ranks_recipes:
        plots = {"loss.png": ("Loss against tokens and against time", _recipes)}
        labels = [recipe.name for recipe in rank(study, finished)]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for file, (_, draw) in plots.items():
            height = max(7.0 if study.ranks_recipes else 4.0, 0.25 * min(len(labels), _MAX_LEGEND))
            figure = Figure(figsize=(11, height), layout="constrained")
            draw(figure, study, finished)
            if draw is not _step_times:  # its rows are labelled, and its legend is of the parts
                _legend(figure, labels)
            figure.savefig(folder / file, dpi=110)
    return {file: title for file, (title, _) in plots.items()}


def _look(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": _MARKERS[index % len(_MARKERS)]}


def _losses(figure: Figure, study: Study, results: list[Result]) -> None:
    """Curves that agree hide each other, so their gaps get a panel of their own."""
    others = [r for r in results if r.variant.name != study.baseline and r.loss_gaps]
    curves, *rest = figure.subplots(1, 2 if others else 1, squeeze=False)[0]
    for index, result in enumerate(results):
        if not result.losses:
            continue
        steps = range(1, len(result.losses) + 1)
        every = max(len(steps) // 4, min(len(results), len(steps)))
        line = _look(index) | {"markevery": (index * every // len(results), every), "markersize": 5}
        curves.plot(steps, result.losses, linewidth=1, **line)
        if any(result is other for other in others):
            gaps = [gap if math.isfinite(gap) else math.nan for gap in result.loss_gaps]
            rest[0].plot(steps, gaps, linewidth=1, **line)
    curves.set(title="Loss")
    for panel in rest:
        tolerance = study.options.loss_tolerance
        panel.axhline(tolerance, color="0.3", linestyle="--", linewidth=1)
        where = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
        panel.annotate("flagged above this", (0.01, tolerance), (0, 3), color="0.3", **where)
        panel.set_yscale("symlog", linthresh=1e-7, linscale=0.5)  # a gap can be exactly zero
        panel.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        largest = max(gap for r in others for gap in (0, *r.loss_gaps) if math.isfinite(gap))
        panel.set(
            title="Gap in loss from the baseline", ylim=(0, 4 * max(largest, tolerance, 1e-7))
        )
    _label_steps(figure)


def _validation(figure: Figure, study: Study, results: list[Result]) -> None:
    """Unlike a step's loss, this is steady enough to show which way a variant is off."""
    baseline = next((r.val_losses for r in results if r.variant.name == study.baseline), {})
    curves, *rest = figure.subplots(1, 2 if baseline else 1, squeeze=False)[0]
    for index, result in enumerate(results):
        losses, line = result.val_losses, _look(index) | {"linewidth": 1, "markersize": 4}
        curves.plot(list(losses), list(losses.values()), **line)
        steps = [step for step in losses if result.loss_gaps and baseline.get(step)]
        for panel in rest:
            panel.plot(steps, [100 * (losses[step] / baseline[step] - 1) for step in steps], **line)
    curves.set(title="Validation loss")
    for panel in rest:
        panel.set(title="Difference from the baseline, in %")
    _label_steps(figure)


def _label_steps(figure: Figure) -> None:
    for panel in figure.axes:
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))


def _speeds(figure: Figure, study: Study, results: list[Result]) -> None:
    panel = figure.subplots()
    for index, result in enumerate(results):
        spread = [[result.speed - min(result.speeds)], [max(result.speeds) - result.speed]]
        look: dict[str, Any] = _look(index) | {"markersize": 8, "capsize": 3, "elinewidth": 1}
        panel.errorbar(result.peak_memory_gib, result.speed, spread, **look)
    panel.set(
        title="Speed against memory: up and to the left is better",
        xlabel="peak GiB of the largest rank",
        ylabel="tokens/s for each rank (median and range)",
    )
    panel.set_ylim(bottom=0)
    panel.margins(x=0.1)
    panel.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _step_times(figure: Figure, study: Study, results: list[Result]) -> None:
    """Stack each emulated variant's compute, each axis's exposed links, its bubble and its host."""
    jobs = {fill(x.variant.name, 36, max_lines=2): x.emulated for x in results if x.emulated}
    shares = [job["seconds_by_part"] for job in jobs.values()]
    axes = sorted({part for each in shares for part in each} - {COMPUTE, BUBBLE, HOST})
    looks = {COMPUTE: (COMPUTE, "0.8")}
    looks |= {axis: (f"{axis} links, exposed", f"C{index}") for index, axis in enumerate(axes)}
    looks |= {BUBBLE: ("pipeline bubble", "0.5"), HOST: ("waiting for the host", "0.15")}
    panel, left = figure.subplots(), np.zeros(len(jobs))
    for part, (label, color) in looks.items():
        seconds = np.array([each.get(part, 0) for each in shares])
        if seconds.max() > 0.001 * max(job["step_seconds"] for job in jobs.values()):
            panel.barh(range(len(jobs)), seconds, left=left, label=label, color=color, height=0.6)
        left += seconds
    panel.set_yticks(range(len(jobs)), list(jobs))
    panel.invert_yaxis()
    panel.grid(axis="y", visible=False)
    panel.set(title="Where a step's time goes (emulated)", xlabel="seconds")
    figure.legend(loc="outside right center")


def _recipes(figure: Figure, study: Study, results: list[Result]) -> None:
    """Draw each recipe's mean over its seeds, in a band from the lowest to the highest."""
    panels, recipes = figure.subplots(2, 2, sharex="col", sharey="row"), rank(study, results)
    for index, recipe in enumerate(recipes):
        runs, look = recipe.runs, _look(index) | {"linewidth": 1, "markersize": 4}
        tokens = np.mean([[line["tokens"] for line in run.outcome.steps] for run in runs], axis=0)
        seconds = np.mean([elapsed(run, study.options.untimed_steps) for run in runs], axis=0)
        validated = np.array([*runs[0].val_losses]) - 1
        curves = (
            (validated, np.array([[*run.val_losses.values()] for run in runs]), look),
            (slice(None), np.array([run.losses for run in runs]), look | {"marker": ""}),
        )
        for row, (steps, losses, style) in zip(panels, curves, strict=True):
            for panel, x in zip(row, (tokens[steps], seconds[steps]), strict=True):
                panel.plot(x, losses.mean(axis=0), **style)
                panel.fill_between(x, losses.min(0), losses.max(0), color=look["color"], alpha=0.2)
    for row, name in zip(panels, ("validation loss", "training loss"), strict=True):
        row[0].set_ylabel(name)
    if first := [run.losses[0] for recipe in recipes for run in recipe.finished]:
        for panel in panels[:, 0]:  # one that diverged would flatten the others
            if panel.get_ylim()[1] > 1.1 * max(first):
                panel.set_ylim(0.95 * panel.dataLim.y0, 1.1 * max(first))
    panels[1, 0].set_xlabel("tokens")
    panels[1, 0].xaxis.set_major_formatter(EngFormatter())
    panels[1, 1].set_xlabel("seconds of training")


def _label(study: Study, result: Result) -> str:
    name = result.variant.name
    if result.emulated:
        return f"{name} (emulated)"
    if result.flagged:
        return f"{name} (flagged)"
    return f"{name} (baseline)" if name == study.baseline else name


def _legend(figure: Figure, labels: list[str]) -> None:
    shown = labels[:_MAX_LEGEND]
    figure.legend(
        [Line2D([], [], linewidth=1, **_look(index)) for index in range(len(shown))],
        [fill(label, 36, max_lines=3) for label in shown],
        loc="outside right center",
        title=f"the first {len(shown)} of {len(labels)}" if len(shown) < len(labels) else None,
    )
