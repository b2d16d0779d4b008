"""The only code that calls lm-eval: it loads the tasks, and turns answers into metrics."""

import math
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.metrics import weighted_perplexity
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from torchtitan_like.config.schema import Validation
from torchtitan_like.errors import UserError, did_you_mean
from torchtitan_like.log import heartbeat, log
from torchtitan_like.runtime.tasks.encoder import LikelihoodRequest, TextRequest
from torchtitan_like.runtime.tasks.generation import Decoding
from torchtitan_like.runtime.tasks.likelihood import Likelihood

# lm-eval's default seeds, so that a task shuffles and draws its examples as it does there.
_PYTHON_SEED, _NUMPY_SEED, _EXAMPLES_SEED = 0, 1234, 1234
_BOOTSTRAP_DRAWS = 1000  # for the standard error of a metric that is no mean, such as perplexity
# What each key of a task's generation_kwargs for sampling must be
_SAMPLING: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("a number from 0", lambda x: isinstance(x, int | float) and x >= 0),
    "top_k": ("a whole number", lambda x: isinstance(x, int)),
    "top_p": ("above 0 and at most 1", lambda x: isinstance(x, int | float) and 0 < x <= 1),
}
_NOT_METRICS = ("name", "alias", "sample_len", "sample_count")
_TASK_PATH = "validation.task_path (for evaluate, --task-path)"


class Harness:
    """The tasks and their requests. `score` takes the answers in the order of the requests."""

    def __init__(self, settings: Validation, chat_prompt: Callable[..., str] | None) -> None:
        self.asked, self.limit = settings.tasks, settings.task_limit
        self.samples: dict[str, list[dict[str, Any]]] | None = None  # set to {} to collect them
        with _calling_lm_eval(f"Loading {', '.join(settings.tasks)}"):
            self.loaded = _manager(settings).load(list(settings.tasks))
        self.tasks = self.loaded["tasks"]
        for name, task in self.tasks.items():
            with _calling_lm_eval(f"Making the requests of {name}"):
                _build_requests(task, settings, chat_prompt)
                _let_perplexity_overflow(task)
        _report_tasks_without_examples(self.tasks, settings)
        every = [instance for task in self.tasks.values() for instance in task.instances]
        every = [instance for instance in every for _ in range(instance.repeats)]
        self.scored = [each for each in every if each.request_type != "generate_until"]
        self.generated = [each for each in every if each.request_type == "generate_until"]
        with _calling_lm_eval("Reading the tasks' requests"):
            self.likelihood_requests = [_likelihood_request(each) for each in self.scored]
            self.text_requests = [_text_request(each) for each in self.generated]

    def score(self, likelihoods: list[Likelihood], texts: list[str]) -> dict[str, dict[str, float]]:
        """Return the metrics of each task, and of each group that combines its tasks' metrics."""
        found = self._evaluate(likelihoods, texts)
        if self.samples is not None:
            self.samples = found["samples"]
        scores = {name: _numbers(metrics) for name, metrics in found["results"].items()}
        return {name: metrics for name, metrics in scores.items() if metrics}

    def check_metrics(self) -> dict[str, dict[str, bool | None]]:
        """Score made-up answers, so that a metric that cannot be computed fails now.

        Return each task's metrics, with whether higher is better where the task says.
        """
        answers = [Likelihood(-1.0, False)] * len(self.scored), ["a"] * len(self.generated)
        found = self._evaluate(*answers)
        return {
            task: {
                name: found["higher_is_better"].get(task, {}).get(name.partition(",")[0])
                for name in _numbers(metrics)
            }
            for task, metrics in found["results"].items()
        }

    def _evaluate(self, likelihoods: list[Likelihood], texts: list[str]) -> Any:
        instances = [*self.scored, *self.generated]
        for instance in instances:
            instance.resps, instance.filtered_resps = [], {}
        with _calling_lm_eval("Computing the tasks' metrics"):
            found: Any = evaluate(
                lm=_Answers(instances, [*likelihoods, *texts]),
                task_dict=self.loaded,
                limit=self.limit,
                bootstrap_iters=_BOOTSTRAP_DRAWS,
                log_samples=self.samples is not None,
            )
        for name in self.asked:
            if name in self.tasks and not _numbers(found["results"][name]):
                raise UserError(
                    f"The task {name} has no metric that is a number. Add one to its metric_list."
                )
        return found


class _Answers(LM):
    """What lm-eval takes for the model. It hands over answers that are already computed."""

    def __init__(self, instances: list[Any], answers: list[Any]) -> None:
        super().__init__()
        self.answers: dict[int, list[Any]] = {}  # several where a task repeats its requests
        for instance, answer in zip(instances, answers, strict=True):
            self.answers.setdefault(id(instance), []).append(answer)

    def generate_until(self, requests: list[Any]) -> list[Any]:
        return [self.answers[id(request)].pop(0) for request in requests]

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [tuple(answer) for answer in self.generate_until(requests)]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [logprob for logprob, _ in self.loglikelihood(requests)]


@contextmanager
def _calling_lm_eval(what: str) -> Iterator[None]:
    """Keep lm-eval from disturbing the process, and report what a task's own code raises.

    It draws from the global generators, prints to stdout, and would fork a process for each core.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)
    # This stays set. A checkpoint's threads may be reading the environment during a validation.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    try:
        with redirect_stdout(sys.stderr):
            yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{what} fails in lm-eval, with {type(error).__name__}: {cause:.400}. Check the task's "
            "file, and that its data can be reached. Offline, give a folder of tasks whose data "
            f"is local as {_TASK_PATH}."
        ) from None
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        heartbeat.tick()


def _manager(settings: Validation) -> TaskManager:
    """Index the user's tasks, and only if needed lm-eval's own, which takes about ten seconds."""
    folder = settings.task_path and Path(settings.task_path).expanduser()
    if folder and not folder.is_dir():
        raise UserError(f"{_TASK_PATH} is {folder}, which is no folder. Give the tasks' folder.")
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(settings.tasks) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folder)
    for name in settings.tasks:
        if name not in manager.all_tasks:
            raise UserError(
                f"There is no task {name}.{did_you_mean(name, manager.all_tasks)} `lm-eval ls "
                f"tasks` lists lm-eval's. Your own need a valid YAML file in {_TASK_PATH}."
            )
    return manager


def _build_requests(
    task: Any, settings: Validation, chat_prompt: Callable[..., str] | None
) -> None:
    is_unsafe = getattr(task, "UNSAFE_CODE", False)
    if is_unsafe or getattr(task, "MULTIMODAL", False):
        need = "runs code that the model writes" if is_unsafe else "has images or sound"
        raise UserError(
            f"The task {task.task_name} {need}, which is not supported here. Drop it, or export "
            "the model with export_hf and use lm-eval's own command."
        )
    own_shots = task.get_config("num_fewshot")
    if settings.task_shots is not None and own_shots != 0:  # at 0, the task allows no examples
        task.set_config(key="num_fewshot", value=settings.task_shots)
    elif own_shots is None:
        task.set_config(key="num_fewshot", value=0)
    task.set_fewshot_seed(seed=_EXAMPLES_SEED)
    task.build_all_requests(
        limit=settings.task_limit,
        apply_chat_template=chat_prompt is not None,
        fewshot_as_multiturn=True,
        chat_template=chat_prompt,
    )
    task.build_all_requests = lambda **_: None  # `evaluate` would build them again, each time


def _let_perplexity_overflow(task: Any) -> None:
    """Make a perplexity that exceeds a float infinite. lm-eval raises, which would end the run.

    That of words does so in a language that puts no spaces between them.
    """

    def perplexity(items: list[Any]) -> float:
        try:
            return weighted_perplexity(items)
        except OverflowError:
            return math.inf

    aggregations = task.aggregation()
    for metric, aggregation in aggregations.items():
        if aggregation is weighted_perplexity:
            aggregations[metric] = perplexity


def _report_tasks_without_examples(tasks: dict[str, Any], settings: Validation) -> None:
    without = [name for name, task in tasks.items() if task.get_config("num_fewshot") == 0]
    if not settings.task_shots or not without:
        return
    cause = (
        f"validation.task_shots (for evaluate, --num-fewshot) is {settings.task_shots}, but "
        f"num_fewshot: 0 in a task's file allows no examples in {', '.join(without):.200}."
    )
    if len(without) == len(tasks):
        raise UserError(f"{cause} Drop the option, or use a copy of the task without that line.")
    log.warning(f"{cause} As in lm-eval, only the other tasks get examples.")


def _likelihood_request(instance: Any) -> LikelihoodRequest:
    for text in instance.args:
        if not isinstance(text, str):
            raise UserError(
                f"The task {instance.task_name} asks for the likelihood of {text!r:.40}, which is "
                'no text. Give its doc_to_target as a template, such as "{{answer}}".'
            )
    if instance.request_type == "loglikelihood_rolling":
        return LikelihoodRequest(instance.task_name, None, *instance.args)
    return LikelihoodRequest(instance.task_name, *instance.args)


def _text_request(instance: Any) -> TextRequest:
    context, given = instance.args
    options = dict(normalize_gen_kwargs(given))
    until, max_tokens = options.pop("until"), options.pop("max_gen_toks")
    sampling = {key: x for key in _SAMPLING if (x := options.pop(key, None)) is not None}
    _check_decoding(instance.task_name, until, sampling)
    for key, value in options.items():
        if key != "do_sample" and (key, value) != ("num_beams", 1):
            raise UserError(
                f"The task {instance.task_name} generates with {key} = {value}, which is not "
                "supported here. Remove that from its generation_kwargs, or export the model with "
                "export_hf and use lm-eval's own command."
            )
    if options["do_sample"]:
        sampling.setdefault("temperature", 1.0)
    decoding = Decoding(tuple(filter(None, until)), max_tokens, **sampling)
    return TextRequest(instance.task_name, context, decoding)


def _check_decoding(task: str, until: list[Any], sampling: dict[str, Any]) -> None:
    fix = "Correct its generation_kwargs."
    if not all(isinstance(text, str | None) for text in until):
        raise UserError(f"The task {task} has until = {until}, but those must be texts. {fix}")
    for key, value in sampling.items():
        wanted, is_valid = _SAMPLING[key]
        if not is_valid(value):
            raise UserError(f"The task {task} has {key} = {value!r}, which must be {wanted}. {fix}")


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    """Keep the metrics that are numbers. lm-eval calls them "metric,filter", or "metric,none"."""
    return {
        name.removesuffix(",none"): float(value)
        for name, value in metrics.items()
        if name not in _NOT_METRICS and isinstance(value, int | float | np.number)
    }
