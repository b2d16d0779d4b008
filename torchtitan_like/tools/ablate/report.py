"""The results as a table for the terminal, as CSV and as Markdown."""

import csv
import io
import re
from typing import Any

from torchtitan_like.config.load import as_flags
from torchtitan_like.estimate import parameter_count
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
]


def as_table(study: Study, results: list[Result]) -> str:
    notes = [f"{r.variant.name}: {r.outcome.reason}" for r in results if r.outcome.reason]
    return "\n\n".join([as_columns(_summary(study, results), left=2), *notes])


def as_csv(study: Study, results: list[Result]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    for result in results:
        writer.writerow({name: _inert(value) for name, value in _row(study, result).items()})
    return text.getvalue()


def as_markdown(study: Study, results: list[Result], plots: dict[str, str]) -> str:
    options, finished = study.options, [result for result in results if result.finished]
    parts = [f"# {_plain(study.path.stem)}", _plain(options.description)]
    if finished and (job := finished[0].variant.config):
        training, facts = job.training, [result.outcome.facts for result in finished]
        machines = sorted({f"{each['device']} with torch {each['torch']}" for each in facts})
        parts.append(
            f"{parameter_count(job.model):,} parameters, {training.steps} steps of "
            f"{training.global_batch_size} samples x {training.seq_len} tokens, seed "
            f"{job.debug.seed}, on {_plain(' and '.join(machines))}."
        )
    parts.append(_markdown_table(_summary(study, results), left=2))
    parts.append(
        f"Tokens/s are for each rank: the median and the range of the steps after the first "
        f"{options.untimed_steps}. Memory is the largest rank's. A gap is the largest in any step, "
        f"from the baseline. It is flagged above {options.loss_tolerance:g} in loss, or above "
        f"{options.grad_norm_tolerance:g} of the gradient norm."
    )
    if finished and not any(result.loss_gaps for result in results):
        parts.append("There are no gaps: the baseline did not finish, or did not communicate.")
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


def _summary(study: Study, results: list[Result]) -> list[list[str]]:
    heads = ["variant", "status", "ranks", "tokens/s", "range", "peak GiB", "collectives", "bytes"]
    validated = any(result.val_loss is not None for result in results)
    rows = [[*heads, "last loss", *["val loss"] * validated, "loss gap", "norm gap"]]
    for result in results:
        baseline, status = result.variant.name == study.baseline, str(result.outcome.status)
        if result.finished:
            status = "FLAGGED" if result.flagged else "baseline" if baseline else status
        row = [result.variant.name, status, str(result.variant.ranks)]
        if result.finished:
            calls, size = result.collective_totals
            row += [f"{result.speed:,.0f}", f"{min(result.speeds):,.0f}-{max(result.speeds):,.0f}"]
            row += [f"{result.peak_memory_gib:.2f}", f"{calls:,}", size_text(size)]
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
        row["final_loss"], row["device"] = result.losses[-1], result.outcome.facts["device"]
        row["val_loss"] = result.val_loss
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
    special = r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=.)|(?<=^\d)[.)](?= )"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))


def _markdown_table(rows: list[list[str]], left: int) -> str:
    heads, *body = ([_plain(cell) for cell in row] for row in rows)
    rule = ["---" if index < left else "--:" for index in range(len(heads))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, rule, *body))
