"""Measure a model's loss on datasets, or score it on lm-eval's tasks, alone or under torchrun."""

import json
import math
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchtitan_like.checkpoint.load import load_for_inference
from torchtitan_like.cluster.world import World, open_world
from torchtitan_like.config import Config, load_config
from torchtitan_like.config.chat import ChatKeys
from torchtitan_like.config.data import by_name
from torchtitan_like.config.keys import keys_of
from torchtitan_like.config.load import as_flags, read_config
from torchtitan_like.config.sources import read_flags
from torchtitan_like.data import HeldOut, Tokenizer
from torchtitan_like.data.corpus import as_split
from torchtitan_like.data.datasets import Dataset, open_datasets
from torchtitan_like.errors import UserError, writing
from torchtitan_like.fp8.support import check_fp8
from torchtitan_like.log import log
from torchtitan_like.runtime.compile_checks import check_compile
from torchtitan_like.runtime.datasets import rank_0_first
from torchtitan_like.runtime.step import Step
from torchtitan_like.runtime.task_metrics import is_standard_error, standard_error_of
from torchtitan_like.runtime.tasks import Tasks, can_generate_in_place, open_tasks
from torchtitan_like.tools.arguments import split_flags
from torchtitan_like.tools.generate import context_length, load_model, stop_ids
from torchtitan_like.tools.tables import as_columns
from torchtitan_like.tools.trained import Trained, open_trained, parser_for_checkpoint
from torchtitan_like.train import compose

# The keys that can matter to a forward pass.
_IN_USE = (
    *("model.", "parallelism.", "compile.", "comm.", "debug.deterministic"),
    *(f"training.{name}" for name in ("seq_len", "local_batch_size", "document_mask")),
    *(f"training.{name}" for name in ("mixed_precision_param", "loss_chunk_tokens")),
    *("training.varlen_kernel", "training.frozen_dtype"),
    *("validation.seq_len", "validation.local_batch_size"),
    *(f"data.{name}" for name in ("text_field", "cache_folder", "token_dtype", "eos_id")),
    *(f"data.{name}" for name in ("special_tokens", "start_token")),
    *(key.name for key in keys_of(ChatKeys, "data.")),
)
_BATCH_TOKENS = 4096
_TASK_BATCH_TOKENS_ON_GPU = 32768  # a small model's forward on fewer would wait for the host
# The key that each option for tasks stands for
_TASK_KEYS = {
    "task_path": "validation.task_path",
    "limit": "validation.task_limit",
    "num_fewshot": "validation.task_shots",
    "chat": "validation.task_chat",
}


def main(argv: list[str]) -> None:
    args, flags = read_command_line(argv)
    paths = by_name(args.data)
    trained = open_trained(args.checkpoint, args.tokenizer, flags, args.average, args.base)
    config = config_for(trained, args, flags)
    with open_world(config.parallelism, config.comm) as world:
        with world.sync_errors():
            check_fp8(config, world.device)
            check_compile(world, config.compile, config.parallelism)
        data = rank_0_first(
            world, lambda: {name: _open(path, trained, config) for name, path in paths.items()}
        )
        tasks = tasks_for(trained, config, world, flags) if args.tasks else None
        with world.sync_errors():
            if args.samples and world.rank == 0:
                _write_samples(args.samples, {})  # now, so that a wrong path wastes no time
        step = load_step(trained, config, world)
        losses = [{"name": name} | _measure(step, *data[name], config) for name in paths]
        scores = _score(tasks, step, trained, config, args.samples) if tasks else []
    if world.rank == 0 and args.json:
        print(json.dumps([*losses, *scores], indent=1))
    elif world.rank == 0:
        tables = [_loss_table(losses)] if losses else []
        print(*tables, *([_score_table(scores)] if scores else []), sep="\n\n")


def read_command_line(argv: list[str]) -> tuple[Namespace, list[str]]:
    parser = parser_for_checkpoint("evaluate", __doc__)
    parser.epilog = "Flags of the trainer, such as --training.seq_len 1024, go last."
    add = parser.add_argument
    add("data", nargs="*", default=[], metavar="DATA", help="text, chat or tokens; or NAME=PATH")
    add("--json", action="store_true", help="print only a list of objects")
    add("--tasks", nargs="+", metavar="TASK", help="lm-eval's tasks, groups or tags, or your own")
    add("--task-path", metavar="DIR", help="a folder with your own tasks' YAML files")
    add("--limit", type=int, metavar="N", help="score only the first N items of each task")
    add("--num-fewshot", type=int, metavar="N", help="examples in a prompt (default: the task's)")
    add("--chat", action="store_true", default=None, help="put prompts in the chat template")
    add("--chat-template", metavar="FILE", help="a Jinja file, in place of the tokenizer's own")
    add("--samples", metavar="FILE", help="write each item's requests and answers, as JSON lines")
    own, flags = split_flags([word for word in argv if word != "--json"])
    args = parser.parse_intermixed_args(own)
    args.json = "--json" in argv
    if not args.data and not args.tasks:
        parser.error("give DATA to measure the loss on, or --tasks")
    for name in (*_TASK_KEYS, "samples"):
        if not args.tasks and getattr(args, name) is not None:
            parser.error(f"--{name.replace('_', '-')} needs --tasks")
    if args.tasks and not all(name.strip(", ") for name in args.tasks):
        parser.error("--tasks has an empty name")
    if args.chat_template is not None:
        flags = [f"--data.chat_template={args.chat_template}", *flags]
    if "data.chat_template" in read_flags(flags) and not args.data and not args.chat:
        parser.error("tasks use a chat template only with --chat")
    for name in read_flags(flags):
        if not name.startswith(_IN_USE):
            raise UserError(f"{name} has no effect on an evaluation. Drop it.")
    return args, flags


def config_for(trained: Trained, args: Namespace, flags: list[str]) -> Config:
    settings = trained.settings | {"checkpoint.enable": False, "validation.enable": True}
    settings |= {"parallelism.pipeline_parallel_schedule": "GPipe"}
    settings |= {"data.start_token": trained.starts_texts}
    tokens = _BATCH_TOKENS
    if args.tasks:
        given = {key: getattr(args, name) for name, key in _TASK_KEYS.items()}
        settings |= {key: value for key, value in given.items() if value is not None}
        settings["validation.tasks"] = ",".join(args.tasks)
        tokens = _TASK_BATCH_TOKENS_ON_GPU if torch.cuda.is_available() else tokens
    ours = [*trained.flags, *as_flags(settings)]
    if not args.data:  # tasks are packed to a length of their own, so this only has to be legal
        layout = read_config([*ours, *flags]).parallelism
        multiple = 2 * layout.context_parallel_degree * layout.tensor_parallel_degree
        ours.append(f"--training.seq_len={math.ceil(trained.seq_len / multiple) * multiple}")
    samples = math.ceil(tokens / load_config([*ours, *flags]).validation_seq_len)
    ours.append(f"--training.local_batch_size={samples}")
    if args.tasks and "training.local_batch_size" not in read_flags(flags):
        ours.append(f"--validation.local_batch_size={samples}")  # a pipeline's default is 1
    return load_config([*ours, *flags])


def tasks_for(trained: Trained, config: Config, world: World, flags: list[str]) -> Tasks:
    """Load the tasks. A request may fill the model's context, unless a flag gives a length."""
    given = read_flags(flags).keys()
    has_length = given & {"training.seq_len", "validation.seq_len"}
    context = config.validation_seq_len if has_length else context_length(trained)
    starts_texts = trained.settings.get("data.start_token")
    if "data.start_token" in given:
        starts_texts = config.data.start_token
    return open_tasks(config, world, trained.tokenizer, starts_texts, context, stop_ids(trained))


def _score(
    tasks: Tasks, step: Step, trained: Trained, config: Config, samples: str | None
) -> list[dict[str, Any]]:
    world, whole_model = step.world, None
    with world.sync_errors():
        if tasks.generates and world.rank == 0 and not can_generate_in_place(config, world):
            whole_model = load_model(trained, world.device).eval()
    if tasks.harness and samples:
        tasks.harness.samples = {}
    scores = tasks.score(step, whole_model)
    with world.sync_errors():
        if tasks.harness and samples:
            _write_samples(samples, tasks.harness.samples or {})
    # Strict JSON has no NaN or infinity.
    return [
        {"name": name} | {key: x if math.isfinite(x) else None for key, x in metrics.items()}
        for name, metrics in scores.items()
    ]


def _write_samples(given: str, samples: dict[str, list[dict[str, Any]]]) -> None:
    path = Path(given).expanduser()
    # The first call, with no samples, must not empty an earlier file.
    with writing(path), path.open("w" if samples else "a", encoding="utf-8") as file:
        for task, items in samples.items():
            file.writelines(json.dumps({"task": task} | x, default=str) + "\n" for x in items)


def _open(path: str, trained: Trained, config: Config) -> tuple[Dataset, HeldOut]:
    (dataset,), tokenizer = open_datasets(
        "evaluate", [path], trained.tokenizer, config.model, config.data
    )
    if trained.tokenizer is None and dataset.tokenizer and dataset.own_holdout is None:
        raise UserError(
            f"{path} is text, but {trained.stored.folder} has no tokenizer. Give the model's own "
            "as --model.tokenizer_path."
        )
    split = as_split(dataset, tokenizer, config.model, config.data, config.training.document_mask)
    split, seq_len = replace(split, whole=True), config.validation_seq_len
    log.info(f"{path}: {split.describe(seq_len)}.")
    return dataset, HeldOut((split,), (1,), seq_len, split.samples(seq_len))


def load_step(trained: Trained, config: Config, world: World) -> Step:
    """Build the model with no optimizer, and read this rank's shards into it."""
    step = compose(config, world)
    with world.sync_errors():
        for part in step.parts.values():
            load_for_inference(trained.stored, part, world.device)
    return step


def _measure(step: Step, dataset: Dataset, data: HeldOut, config: Config) -> dict[str, Any]:
    world = step.world
    batches = data.batches(config.validation_local_batch_size, world.dp_rank, world.dp_size)
    nats, labels = step.summed_loss(batches)
    if not labels:
        raise UserError(f"{dataset.name} has no token to predict. Give more, or see data.train_on.")
    if not math.isfinite(nats):
        raise UserError(f"The loss on {dataset.name} is not finite. Use an earlier checkpoint.")
    result: dict[str, Any] = {"loss": nats / labels, "tokens": labels}
    if dataset.roles is None and dataset.tokenizer is not None:
        size = dataset.text_bytes or _decoded_bytes(dataset, dataset.tokenizer, config)
        result["bits_per_byte"] = nats / math.log(2) / max(size, 1)
    return result


def _decoded_bytes(dataset: Dataset, tokenizer: Tokenizer, config: Config) -> int:
    """Measure the text of token files, or of a store that does not record its size."""
    total, tokens = 0, dataset.tokens
    for start in range(0, len(tokens), 2**20):
        ids = tokens.read(start, min(start + 2**20, len(tokens)), config.model.vocab_size)
        total += len(tokenizer.decode(ids.tolist()).encode())
    return total


def _loss_table(results: list[dict[str, Any]]) -> str:
    rows = [["dataset", "loss", "tokens", "bits per byte"]]
    for each in results:
        bits = f"{each['bits_per_byte']:.4f}" if "bits_per_byte" in each else ""
        rows.append([each["name"], f"{each['loss']:.4f}", f"{each['tokens']:,}", bits])
    return as_columns(rows, left=1)


def _score_table(scores: list[dict[str, Any]]) -> str:
    def shown(value: float | None) -> str:
        return "" if value is None else f"{value:.4f}"

    rows = [["task", "metric", "value", "standard error"]]
    for each in scores:
        for metric in (key for key in each if key != "name" and not is_standard_error(key)):
            error = each.get(standard_error_of(metric))
            rows.append([each["name"], metric, shown(each[metric]), shown(error)])
    return as_columns(rows, left=2)
