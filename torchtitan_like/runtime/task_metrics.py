"""The names under which tasks' scores are logged: task/TASK/METRIC.

A metric has lm-eval's name, such as "acc", or "exact_match,strict-match" if the task filters the
model's text first. Its standard error is "acc_stderr", or "exact_match_stderr,strict-match".
"""

from collections.abc import Collection, Mapping

PREFIX = "task/"


def as_line(scores: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {
        f"{PREFIX}{task}/{metric}": value
        for task, metrics in scores.items()
        for metric, value in metrics.items()
    }


def standard_error_of(metric: str) -> str:
    name, comma, filter = metric.partition(",")
    return f"{name}_stderr{comma}{filter}"


def is_standard_error(metric: str) -> bool:
    return metric.partition(",")[0].endswith("_stderr")


def headlines(names: Collection[str], asked: Collection[str]) -> dict[str, str]:
    """Choose among a line's names the scores of the tasks that were `asked` for, with a label each.

    A group's subtasks are left out. A tag has no score of its own, so with one all tasks are shown.
    """
    labels = {
        name: name.removeprefix(PREFIX)
        for name in names
        if name.startswith(PREFIX) and not is_standard_error(name)
    }
    task_of = {name: label.partition("/")[0] for name, label in labels.items()}
    if not set(asked) <= set(task_of.values()):
        return labels
    return {name: label for name, label in labels.items() if task_of[name] in asked}
