"""The results as a table for the terminal, as CSV and as Markdown."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from torchtitan_like.config.load import as_flags
from torchtitan_like.estimate import parameter_count
from torchtitan_like.runtime import task_metrics
from torchtitan_like.tools.ablate import ranking
from torchtitan_like.tools.ablate.emulated import BUBBLE, COMPUTE, HOST
from torchtitan_like.tools.ablate.results import Result
from torchtitan_like.tools.ablate.study import Study
from torchtitan_like.tools.plan.traffic import AXES, DENSE_AXES, EXPERT_AXES
from torchtitan_like.tools.tables import as_columns, size_text

_COLUMNS = [
    *("name", "status", "baseline", "ranks"),
    *("tokens_per_second", "tokens_per_second_min", "tokens_per_second_max", "peak_memory_gib"),
    *("collectives", "collective_bytes", *(f"{axis}_bytes" for axis in DENSE_AXES)),
    *("final_loss", "loss_gap", "grad_norm_gap", "flagged"),
    *("device", "overrides", "reason", "folder", "val_loss"),
    *(f"{axis}_bytes" for axis in EXPERT_AXES),
    *("emulated_links", "step_seconds", "compute_seconds", "bubble_seconds", "host_seconds"),
    *(f"{axis}_exposed_seconds" for axis in (*AXES, "optimizer", "other")),
]
ABOUT_EMULATION = (
    "Emulated: one rank of each ran, with a model of the links. That cannot see stragglers, "
    "congestion or NCCL's faults, and gives no real loss."
)
_ABOUT_TIMES = (
    "Seconds of a step, on the busiest rank. Under each axis is the time that compute stood still "
    "for it, and in brackets all of its time on the links. Compute includes what the collectives "
    "beside it slow it by, and async-TP's copies. Host is the rest, in which the GPU had no work."
)
_ABOUT_RANKING = (
    "The loss is the mean over the seeds, after the last step. A recipe is worse only if it is "
    "further behind the best than the noise: the 95% limit of a t-test between the two. Seconds "
    "leave out starting, compiling and validating."
)
_ABOUT_SCORE = (
    "Recipes are ranked by the score: the mean of {}. Its standard error comes from the tasks' "
    "items, and the noise includes it."
)
_ABOUT_TASKS = (
    "Each score is the mean over the seeds, with lm-eval's standard error over the items."
)
# ranking.csv's columns, each with its heading and its format in a table
_RANKED = {
    "name": ("recipe", ""),
    "verdict": ("verdict", ""),
    "seeds": ("seeds", ""),
    "val_loss": ("val loss", ".4f"),
    "deviation": ("deviation", ".4f"),
    "val_loss_min": ("lowest", ".4f"),
    "val_loss_max": ("highest", ".4f"),
    "behind": ("behind", ".4f"),
    "noise": ("noise", ".4f"),
    "tokens": ("tokens", ",.0f"),
    "seconds": ("seconds", ",.1f"),
    "parameters": ("parameters", ","),
    "flops": ("FLOPs", ".2e"),
}
# The further columns of a study that has `rank_by`
_SCORE = {
    "score": ("score", ".4f"),
    "score_deviation": ("over seeds", ".4f"),
    "score_stderr": ("standard error", ".4f"),
}


def as_table(study: Study, results: list[Result]) -> str:
    notes = [f"{r.variant.name}: {r.outcome.reason}" for r in results if r.outcome.reason]
    rows = _ranking(study, results) if study.ranks_recipes else _summary(study, results)
    if times := _step_times(results):
        notes = [as_columns(times, left=1), *_emulation(results), *notes]
    if scores := _task_scores(study, results):
        notes = [as_columns(scores, left=1), *notes]
    return "\n\n".join([as_columns(rows, left=2), *notes, *_sharing(results)])


def as_csv(study: Study, results: list[Result]) -> str:
    rows = (_row(study, result) for result in results)
    return _csv([_COLUMNS, *([row.get(name) for name in _COLUMNS] for row in rows)])


def ranking_as_csv(study: Study, results: list[Result]) -> str:
    rows = list(_ranked(study, results))
    return _csv([list(rows[0]), *(row.values() for row in rows)])


def _csv(rows: list[Iterable]) -> str:
    csv.writer(text := io.StringIO()).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def as_markdown(study: Study, results: list[Result], plots: dict[str, str]) -> str:
    options, finished = study.options, [result for result in results if result.finished]
    parts = [f"# {_plain(study.path.stem)}", _plain(options.description)]
    if finished and (job := finished[0].variant.config):
        training, facts = job.training, [result.outcome.facts for result in finished]
        machines = sorted({f"{each['device']} with torch {each['torch']}" for each in facts})
        parts.append(
            f"{'The first run has ' * study.ranks_recipes}{parameter_count(job.model):,} "
            f"parameters, {training.steps} steps of {training.global_batch_size} samples x "
            f"{training.seq_len} tokens, seed {job.debug.seed}, on "
            f"{_plain(' and '.join(machines))}."
        )
    parts += _emulation(results)
    if study.ranks_recipes:
        parts += [_markdown_table(_ranking(study, results), left=2), _ABOUT_RANKING]
        if options.rank_by:
            parts.append(_ABOUT_SCORE.format(_plain(", ".join(options.rank_by))))
        if scores := _task_scores(study, results):
            parts += ["## Tasks", _markdown_table(scores, left=1), _ABOUT_TASKS]
        parts.append("## Runs")
    parts.append(_markdown_table(_summary(study, results), left=2))
    parts.append(
        f"Tokens/s are for each rank: the median and the range of the steps after the first "
        f"{options.untimed_steps}. Memory is the largest rank's."
    )
    if any(result.loss_gaps for result in results):
        parts[-1] += (
            " A gap is the largest in any step, from the baseline. It is flagged above "
            f"{options.loss_tolerance:g} in loss, or above {options.grad_norm_tolerance:g} of the "
            "gradient norm."
        )
    elif any(result.losses for result in finished) and not study.ranks_recipes:
        parts.append("There are no gaps: the baseline did not finish, or did not communicate.")
    parts += _sharing(results)
    if times := _step_times(results):
        parts += [_markdown_table(times, left=1), _ABOUT_TIMES]
    parts += [f"![{title}]({file})" for file, title in plots.items()]

    moved = [
        [result.variant.name, axis, op, f"{calls:,}", size_text(size)]
        for result in finished
        for (axis, op), (calls, size) in result.collectives.items()
    ]
    if moved:
        parts += [
            "## Collectives",
            "Counted in one step's forward and backward, on the rank that moves the most. Bytes "
            "are the whole tensor's: an all-gather's result, or a reduce-scatter's input.",
            _markdown_table([["variant", "axis", "collective", "calls", "bytes"], *moved], left=3),
        ]
    settings = [
        [r.variant.name, _overrides(r), str(r.folder or ""), r.outcome.reason] for r in results
    ]
    heads = ["variant", "overrides", "folder", "why it did not finish"]
    parts += ["## Variants", _markdown_table([heads, *settings], left=4)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _sharing(results: list[Result]) -> list[str]:
    count = sum(result.outcome.facts.get("shared", False) for result in results)
    if not count:
        return []
    return [f"{count} run(s) shared a device with others, so their times say little."]


def _emulation(results: list[Result]) -> list[str]:
    emulated = [result for result in results if result.emulated]
    if not emulated:
        return []
    names = sorted({result.emulated["links"] for result in emulated})
    note = f"{ABOUT_EMULATION} The links are {' and '.join(names)}."
    if any(result.outcome.facts["device"] == "CPU" for result in emulated):
        note += " On a CPU nothing waits for the links, so these times say nothing of GPUs."
    return [note]


def _step_times(results: list[Result]) -> list[list[str]]:
    """Tabulate where each emulated variant's step goes."""
    jobs = {result.variant.name: result.emulated for result in results if result.emulated}
    if not jobs:
        return []
    axes = sorted({axis for job in jobs.values() for axis in job["link_seconds"]})
    rows = [["variant", "step", COMPUTE, *axes, BUBBLE, HOST]]
    for name, job in jobs.items():
        parts, on_links = job["seconds_by_part"], job["link_seconds"]
        row = [name, f"{job['step_seconds']:.3f}", f"{parts[COMPUTE]:.3f}"]
        for axis in axes:
            exposed = parts.get(axis, 0)
            row.append(f"{exposed:.3f} ({on_links[axis]:.3f})" if axis in on_links else "")
        rows.append([*row, f"{parts[BUBBLE]:.3f}", f"{parts[HOST]:.3f}"])
    return rows


def _ranked(study: Study, results: list[Result]) -> Iterator[dict[str, Any]]:
    """Yield the rows of ranking.csv, which end with a column for each task's score and error."""
    recipes, rank_by = ranking.rank(study, results), study.options.rank_by
    metrics = _task_metrics(study, results)
    for recipe in recipes:
        best, runs, losses = recipes[0], recipe.finished, recipe.losses
        row = dict.fromkeys(_ranked_columns(study)) | {"name": recipe.name, "seeds": len(losses)}
        row["verdict"] = ranking.verdict(recipe, best)
        if job := recipe.runs[0].variant.config:
            row["parameters"] = parameter_count(job.model)
        if losses:
            row |= {"val_loss": fmean(losses), "deviation": ranking.deviation(losses)}
            row |= {"val_loss_min": min(losses), "val_loss_max": max(losses)}
            row["tokens"] = fmean(run.outcome.steps[-1]["tokens"] for run in runs)
            row["flops"] = fmean(sum(x["step_flops"] for x in run.outcome.steps) for run in runs)
            row["seconds"] = fmean(
                ranking.elapsed(x, study.options.untimed_steps)[-1] for x in runs
            )
        if rank_by and (scores := recipe.scores(rank_by)):
            row |= {"score": fmean(scores), "score_deviation": ranking.deviation(scores)}
            row["score_stderr"] = recipe.standard_error(rank_by)
        if recipe.costs and recipe is not best:
            row["behind"] = recipe.mean_cost - best.mean_cost
            row["noise"] = ranking.noise(recipe, best)
        for name in metrics:
            row[name] = fmean(scores) if (scores := recipe.scores([name])) else None
            row[task_metrics.standard_error_of(name)] = recipe.standard_error([name])
        yield row


def _ranked_columns(study: Study) -> dict[str, tuple[str, str]]:
    return _RANKED | _SCORE if study.options.rank_by else _RANKED


def _ranking(study: Study, results: list[Result]) -> list[list[str]]:
    columns = _ranked_columns(study)
    rows = [
        [
            "" if row[name] is None else format(row[name], spec)
            for name, (_, spec) in columns.items()
        ]
        for row in _ranked(study, results)
    ]
    return [[heading for heading, _ in columns.values()], *rows]


def _task_metrics(study: Study, results: list[Result]) -> list[str]:
    """List the TASK/METRIC that a study of recipes ranks by, and those that its runs showed."""
    names = dict.fromkeys(study.options.rank_by)
    for result in results:
        if result.finished and (job := result.variant.config):
            shown = task_metrics.headlines(result.outcome.steps[-1], job.validation.tasks)
            names |= dict.fromkeys(shown.values())
    return list(names)


def _task_scores(study: Study, results: list[Result]) -> list[list[str]]:
    def cell(row: dict[str, Any], name: str) -> str:
        figures = row[name], row[task_metrics.standard_error_of(name)]
        return " ± ".join(f"{figure:.4f}" for figure in figures if figure is not None)

    if not study.ranks_recipes or not (metrics := _task_metrics(study, results)):
        return []
    rows = [[row["name"], *(cell(row, x) for x in metrics)] for row in _ranked(study, results)]
    return [["recipe", *metrics], *rows]


def _summary(study: Study, results: list[Result]) -> list[list[str]]:
    heads = ["variant", "status", "ranks", "tokens/s", "range", "peak GiB", "collectives", "bytes"]
    validated = any(result.val_loss is not None for result in results)
    if not all(result.variant.is_emulated for result in results if result.variant.config):
        heads.append("last loss")
        if validated:
            heads.append("val loss")
        if not study.ranks_recipes:
            heads += ["loss gap", "norm gap"]
    rows = [heads]
    for result in results:
        baseline, status = result.variant.name == study.baseline, str(result.outcome.status)
        if result.finished:
            status = "FLAGGED" if result.flagged else "baseline" if baseline else status
        row = [result.variant.name, status, str(result.variant.ranks)]
        if result.finished:
            calls, size = result.collective_totals
            row += [f"{result.speed:,.0f}", f"{min(result.speeds):,.0f}-{max(result.speeds):,.0f}"]
            row += [f"{result.peak_memory_gib:.2f}", f"{calls:,}", size_text(size)]
        if result.losses:
            row.append(f"{result.losses[-1]:.4f}")
            if validated:
                row.append("" if result.val_loss is None else f"{result.val_loss:.4f}")
            if result.loss_gaps and not baseline:
                row += [f"{max(result.loss_gaps):.1e}", f"{max(result.grad_norm_gaps):.1e}"]
        rows.append(row + [""] * (len(rows[0]) - len(row)))
    return rows


def _row(study: Study, result: Result) -> dict[str, Any]:
    row: dict[str, Any] = {
        "name": result.variant.name,
        "status": result.outcome.status,
        "baseline": result.variant.name == study.baseline,
        "ranks": result.variant.ranks,
        "overrides": _overrides(result),
        "reason": result.outcome.reason,
        "folder": str(result.folder or ""),
    }
    if result.finished:
        row["tokens_per_second"] = result.speed
        row["tokens_per_second_min"] = min(result.speeds)
        row["tokens_per_second_max"] = max(result.speeds)
        row["peak_memory_gib"] = result.peak_memory_gib
        row["collectives"], row["collective_bytes"] = result.collective_totals
        for axis in AXES:
            sizes = (size for (on, _), (_, size) in result.collectives.items() if on == axis)
            row[f"{axis}_bytes"] = sum(sizes)
        row["final_loss"] = result.losses[-1] if result.losses else None
        row["device"] = result.outcome.facts["device"]
        row["val_loss"] = result.val_loss
    if job := result.emulated:
        row["emulated_links"], row["step_seconds"] = job["links"], job["step_seconds"]
        for part, seconds in job["seconds_by_part"].items():
            is_axis = part not in (COMPUTE, BUBBLE, HOST)
            row[f"{part}_exposed_seconds" if is_axis else f"{part}_seconds"] = seconds
    if result.loss_gaps:
        row["loss_gap"], row["grad_norm_gap"] = max(result.loss_gaps), max(result.grad_norm_gaps)
        row["flagged"] = result.flagged
    return row


def _overrides(result: Result) -> str:
    return " ".join(flag.removeprefix("--") for flag in as_flags(result.variant.changes))


def _inert(value: Any) -> Any:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def _plain(text: str) -> str:
    """Escape text into one line that Markdown shows as it is."""
    special = r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|^[+-](?=.)"
    escaped = re.sub(special, r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(\d+)([.)](?: |$))", r"\1\\\2", escaped)  # or it would start a list


def _markdown_table(rows: list[list[str]], left: int) -> str:
    heads, *body = ([_plain(cell) for cell in row] for row in rows)
    rule = ["---" if index < left else "--:" for index in range(len(heads))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, rule, *body))
