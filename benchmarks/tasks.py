"""Times lm-eval's tasks here and on its own `transformers` backend, and compares the answers.

Both get the same requests, context and precision, on one device. A time runs from the requests'
text to their answers. It leaves out loading, compiling, and lm-eval's making of the requests and of
the metrics, which is the same code for both.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchtitan_like.cluster.machine import compute_dtype, device_name
from torchtitan_like.cluster.world import open_world
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.weights import HuggingFaceFolder
from torchtitan_like.log import log
from torchtitan_like.runtime.step import Step
from torchtitan_like.runtime.task_metrics import is_standard_error
from torchtitan_like.runtime.tasks import Tasks
from torchtitan_like.runtime.tasks.generation import generate
from torchtitan_like.runtime.tasks.likelihood import Likelihood, log_likelihoods
from torchtitan_like.tools import evaluate
from torchtitan_like.tools.tables import as_columns
from torchtitan_like.tools.trained import open_trained

Answers = tuple[list[Likelihood], list[str]]


def compare_tasks(arguments: list[str], batch_sizes: list[int]) -> None:
    """`arguments` are those of the evaluate command."""
    args, flags = evaluate.read_command_line(arguments)
    trained = open_trained(args.checkpoint, flags=flags)
    config = evaluate.config_for(trained, args, flags)
    if not isinstance(trained.stored, HuggingFaceFolder):
        raise UserError(f"lm-eval's backend cannot read {args.checkpoint}. Export it first.")
    with open_world(config.parallelism, config.comm) as world:
        if world.size > 1 or config.model.block != "native":
            raise UserError('The tasks benchmark needs one rank and model.block = "native".')
        tasks = evaluate.tasks_for(trained, config, world, flags)
        ours = partial(_our_answers, tasks, evaluate.load_step(trained, config, world))
        if world.device.type == "cuda" or config.compile.enable:
            ours()  # compiles, and chooses kernels
        runs = {"ours": _timed(ours)}
        del ours
    dtype = compute_dtype(config.training, world.device)
    backend = _their_backend(str(trained.stored.folder), world.device, dtype, tasks)
    for size in batch_sizes:
        backend.batch_size_per_gpu = size
        try:
            runs[f"lm-eval, batch {size}"] = _timed(partial(_their_answers, tasks, backend))
        except torch.OutOfMemoryError:
            log.info(f"lm-eval's backend runs out of memory at a batch of {size}.")
    if len(runs) == 1:
        raise UserError("lm-eval's backend ran at none of the --batch-sizes. Give smaller ones.")
    print(f"{args.checkpoint} in {dtype}, on {device_name(world.device)}")
    print(_report(tasks, runs))


def _our_answers(tasks: Tasks, step: Step) -> Answers:
    assert tasks.harness is not None
    documents = tasks.encoder.documents(tasks.harness.likelihood_requests)
    prompts, (model,) = tasks.encoder.prompts(tasks.harness.text_requests), step.parts.values()
    texts = generate(model, step.world.device, tasks.encoder.tokenizer, prompts, tasks.batch_tokens)
    return log_likelihoods(step, documents, tasks.batch_tokens), texts


def _their_backend(folder: str, device: torch.device, dtype: torch.dtype, tasks: Tasks) -> Any:
    from lm_eval.models.huggingface import HFLM

    backend = HFLM(folder, device=device.type, dtype=dtype, max_length=tasks.encoder.context)
    if device.type == "cpu":  # there torch's fp32 log_softmax is 2e-5 too high for each token
        backend.softmax_dtype = torch.float64
    with torch.no_grad():  # so that no timed run pays for starting the libraries
        backend.model(torch.zeros((1, 8), dtype=torch.int64, device=device))
    return backend


def _their_answers(tasks: Tasks, backend: Any) -> Answers:
    assert tasks.harness is not None
    scored, generated = tasks.harness.scored, tasks.harness.generated
    pairs = [each for each in scored if each.request_type == "loglikelihood"]
    wholes = [each for each in scored if each.request_type != "loglikelihood"]
    of_pairs = iter(backend.loglikelihood(pairs, disable_tqdm=True) if pairs else ())
    of_wholes = iter(backend.loglikelihood_rolling(wholes, disable_tqdm=True) if wholes else ())
    likelihoods = [
        Likelihood(*next(of_pairs))
        if each.request_type == "loglikelihood"
        else Likelihood(next(of_wholes), False)
        for each in scored
    ]
    return likelihoods, backend.generate_until(generated, disable_tqdm=True) if generated else []


def _timed(work: Callable[[], Answers]) -> tuple[float, Answers]:
    start = time.perf_counter()
    answers = work()  # they are on the host, so the device has finished
    return time.perf_counter() - start, answers


def _report(tasks: Tasks, runs: dict[str, tuple[float, Answers]]) -> str:
    assert tasks.harness is not None
    best = min(list(runs)[1:], key=lambda name: runs[name][0])
    (seconds, ours), (their_seconds, theirs) = runs["ours"], runs[best]
    times = [[name, f"{took:.2f}"] for name, (took, _) in runs.items()]
    lines = [as_columns([["backend", "seconds"], *times], left=1)]
    lines.append(f"Ours is {their_seconds / seconds:.2f} times as fast as {best}.")
    if gaps := [abs(a.logprob - b.logprob) for a, b in zip(ours[0], theirs[0], strict=True)]:
        lines.append(f"The {len(gaps):,} log-likelihoods differ by at most {max(gaps):.1e}.")
    if same := [a == b for a, b in zip(ours[1], theirs[1], strict=True)]:
        lines.append(f"Of {len(same):,} generated texts, {sum(same):,} are the same.")
    our_scores, their_scores = (tasks.harness.score(*answers) for answers in (ours, theirs))
    rows = [
        [task, metric, f"{value:.4f}", f"{their_scores[task][metric]:.4f}"]
        for task, metrics in our_scores.items()
        for metric, value in metrics.items()
        if not is_standard_error(metric)
    ]
    return "\n".join([*lines, as_columns([["task", "metric", "ours", "lm-eval"], *rows], left=2)])
