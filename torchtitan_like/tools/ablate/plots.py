"""A study's plots. Only this file needs matplotlib."""

import math
import warnings
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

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
    plots = {"loss.png": ("Loss", _losses), "speed_memory.png": ("Speed against memory", _speeds)}
    if any(result.val_losses for result in finished):
        plots["loss_validation.png"] = ("Validation loss", _validation)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for file, (_, draw) in plots.items():
            height = max(4.0, 0.25 * min(len(finished), _MAX_LEGEND))
            figure = Figure(figsize=(11, height), layout="constrained")
            draw(figure, study, finished)
            _legend(figure, study, finished)
            figure.savefig(folder / file, dpi=110)
    return {file: title for file, (title, _) in plots.items()}


def _look(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": _MARKERS[index % len(_MARKERS)]}


def _losses(figure: Figure, study: Study, results: list[Result]) -> None:
    """Curves that agree hide each other, so their gaps get a panel of their own."""
    others = [r for r in results if r.variant.name != study.baseline and r.loss_gaps]
    curves, *rest = figure.subplots(1, 2 if others else 1, squeeze=False)[0]
    for index, result in enumerate(results):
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
        # As for a step's loss, a run on a fake process group is not compared.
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


def _legend(figure: Figure, study: Study, results: list[Result]) -> None:
    shown = results[:_MAX_LEGEND]
    notes = [
        " (flagged)" if r.flagged else " (baseline)" if r.variant.name == study.baseline else ""
        for r in shown
    ]
    figure.legend(
        [Line2D([], [], linewidth=1, **_look(index)) for index in range(len(shown))],
        [
            fill(r.variant.name + note, 36, max_lines=3)
            for r, note in zip(shown, notes, strict=True)
        ],
        loc="outside right center",
        title=f"the first {len(shown)} of {len(results)}" if len(shown) < len(results) else None,
    )
