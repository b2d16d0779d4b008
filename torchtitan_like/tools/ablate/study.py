"""A study file, and the jobs that its variants come to."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from torchtitan_like.config import Config, load_config
from torchtitan_like.config.keys import Key, key, keys_of
from torchtitan_like.config.load import as_flags
from torchtitan_like.config.schema import KEYS, key_named
from torchtitan_like.config.sources import (
    SHIPPED_CONFIGS,
    Setting,
    dotted,
    find_config,
    read_flags,
    read_toml,
    shorten,
)
from torchtitan_like.config.values import typed_value
from torchtitan_like.errors import UserError, did_you_mean, is_url, refuse_url
from torchtitan_like.estimate.advice import Changes
from torchtitan_like.formats.torchtitan import present_name
from torchtitan_like.formats.torchtitan.keys import ACCEPTED, SECTIONS
from torchtitan_like.log import log

MAX_VARIANTS = 1000
SHIPPED_STUDIES = SHIPPED_CONFIGS / "ablations"
EMULATED_FLAGS = ("--comm.mode=emulated", "--validation.enable=false", "--validation.tasks=")

# Variants that differed in these would not see the same samples.
_SHARED = (
    *("debug.seed", "data.", "model.tokenizer_path", "model.hf_assets_path"),
    *("validation.enable", "validation.dataset"),  # these decide what is held out of training
)
_SHARED_TRAINING = ("dataset", "dataset_path", "global_batch_size", "seq_len", "steps")
_READING = (
    *("text_field", "eos_id", "start_token", "special_tokens"),
    *("prefer_chat", "chat_template", "train_on", "overlong"),
)
_TASKS = ("tasks", "task_path", "task_limit", "task_shots", "task_chat")
_ONLY_FOR = dict.fromkeys(("baseline", "loss_tolerance", "grad_norm_tolerance"), "layouts")
_ONLY_FOR |= dict.fromkeys(("seeds", "rank_by"), "recipes")
_NOT_FOR_A_STUDY = {
    "job.dump_folder": "each variant gets a folder under --output",
    "job.dry_run": "a study trains",
    "metrics.log_freq": "a study logs every step",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keys at the top of a study file."""

    description: str = key("", "What the study compares, for its report.")
    kind: Literal["layouts", "recipes"] = key(
        "layouts", "Layouts must agree with the baseline. Recipes are ranked by validation loss."
    )
    seeds: int = key(3, "Runs of each recipe, from debug.seed up.", at_least=1, at_most=100)
    rank_by: tuple[str, ...] = key(
        (), "Rank by the mean of these TASK/METRIC of validation.tasks, and not by the loss."
    )
    at_once: int = key(1, "Runs at the same time, dealt over the GPUs.", at_least=1, at_most=256)
    config_file: str | None = key(None, "The job: relative to the study, or a shipped config.")
    ranks: int = key(1, "Ranks of a variant that names none.", at_least=1, at_most=2**20)
    cpu: bool = key(False, "Run on the CPU, even where there are GPUs.")
    baseline: str | None = key(None, "The variant to compare with. Default: the first.")
    timeout_seconds: float = key(1800.0, "For each variant, with its start.", above=0)
    untimed_steps: int = key(2, "Steps at the start, for warming up and counting.", at_least=2)
    loss_tolerance: float = key(0.01, "A larger gap in any step is flagged.", at_least=0)
    grad_norm_tolerance: float = key(0.05, "The same, as a share of the baseline's.", at_least=0)


_OPTIONS = {each.name: each for each in keys_of(Options)}


@dataclass(frozen=True)
class Variant:
    name: str
    ranks: int
    changes: Changes  # what sets it apart
    flags: tuple[str, ...] = ()  # all of its job
    config: Config | None = None  # None if the trainer refuses the job
    refusal: str = ""
    recipe: str = ""  # in a study of recipes, its name without the seed

    @property
    def is_emulated(self) -> bool:
        return self.config is not None and self.config.comm.mode == "emulated"


@dataclass(frozen=True)
class Study:
    path: Path
    options: Options
    variants: list[Variant]
    baseline: str
    higher_is_better: bool = False  # of the metrics in `rank_by`

    @property
    def ranks_recipes(self) -> bool:
        return self.options.kind == "recipes"


def read_study(name: str, words: list[str], emulated_ranks: int | None = None) -> Study:
    """Read a study. `words` are flags of the trainer's, which win over its [settings].

    With `emulated_ranks`, each variant is emulated, on that many ranks unless it names its own.
    """
    path = _find(name)
    table = read_toml(path)
    shared = _changes(_flat(table.pop("settings", {}), f"[settings] of {path}"), str(path))
    listed, grid = _listed(table.pop("variant", []), path), _grid(table.pop("grid", {}), path)
    options = Options(**{name: _option(name, value, path) for name, value in table.items()})
    if emulated_ranks is not None:
        ranks = typed_value(_OPTIONS["ranks"], Setting(emulated_ranks, "--emulate"))
        options, words = replace(options, ranks=ranks), [*EMULATED_FLAGS, *words]
        if options.kind == "recipes":
            raise UserError(f"{path} ranks recipes, and --emulate gives no real loss. Drop it.")
    for unused in table.keys() & _ONLY_FOR.keys():
        if (kind := _ONLY_FOR[unused]) != options.kind:
            raise UserError(f'{unused} in {path} is for kind = "{kind}". Set that, or remove it.')
    if not listed and not grid:
        raise UserError(f"{path} has no variants. Give it [[variant]] tables, a [grid], or both.")
    count = max(len(listed), 1) * math.prod(map(len, grid.values()))
    count *= options.seeds if options.kind == "recipes" else 1
    if count > MAX_VARIANTS:
        raise UserError(
            f"{path} makes {count:,} variants. The limit is {MAX_VARIANTS:,}: split it."
        )
    variants = list(_cross(listed or [Variant("", 0, {})], grid, options.ranks, path))
    for variant in variants if options.kind == "layouts" else ():
        _refuse_other_samples(variant, path)

    names = [variant.name for variant in variants]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"{path} has two variants named {twice!r}. Rename or remove one.")
    baseline = options.baseline or names[0]
    if baseline not in names:
        raise UserError(
            f"baseline in {path} is {baseline!r}, which is no variant's name."
            + (did_you_mean(baseline, names) or f" The first is {names[0]!r}.")
        )
    for flag, setting in read_flags(words).items():
        typed_value(_key(flag, "the command line"), setting)
        if any(present_name(flag) in map(present_name, each.changes) for each in variants):
            raise UserError(f"--{flag} is what variants of {path} differ in. Drop the flag.")

    common = as_flags({"checkpoint.enable": False, "metrics.log_freq": 1})
    if options.kind == "recipes":
        common.append("--validation.enable")
    if options.config_file:
        file = find_config(options.config_file, path.parent, f"config_file in {path}")
        common.append(f"--job.config_file={file}")
    common += [*as_flags(shared), *words]
    variants = _with_jobs(variants, common, baseline, options)
    if options.kind == "recipes":
        _check_comparable(variants)
        variants = [_seeded(each, n) for each in variants for n in range(options.seeds)]
    return Study(path, options, variants, baseline, _is_higher_better(options, variants, path))


def _is_higher_better(options: Options, variants: list[Variant], path: Path) -> bool:
    """Check `rank_by` against the tasks' own metrics, before anything is trained."""
    job = next((variant.config for variant in variants if variant.config), None)
    if not options.rank_by or job is None:
        return False
    if not job.validation.tasks:
        raise UserError(f"rank_by in {path} needs tasks. Set validation.tasks in [settings].")
    from torchtitan_like.runtime.tasks import open_harness

    directions = {
        f"{task}/{metric}": is_higher_better
        for task, metrics in open_harness(job.validation).check_metrics().items()
        for metric, is_higher_better in metrics.items()
        if is_higher_better is not None
    }
    for name in options.rank_by:
        if name not in directions:
            raise UserError(
                f"rank_by in {path} has {name!r}, which is no TASK/METRIC of validation.tasks."
                + (
                    did_you_mean(name, directions)
                    or f" Those are {shorten(', '.join(directions))}."
                )
            )
    if len({directions[name] for name in options.rank_by}) > 1:
        raise UserError(
            f"rank_by in {path} has metrics of which higher is better, and others of which lower "
            "is, so their mean says nothing. Keep one kind."
        )
    return directions[options.rank_by[0]]


def _find(name: str) -> Path:
    refuse_url(name, "The study")
    for path in (Path(os.path.expanduser(name)), SHIPPED_STUDIES / name):
        if os.path.exists(path):
            return path
    shipped = sorted(path.name for path in SHIPPED_STUDIES.glob("*.toml"))
    raise UserError(
        f"There is no study {shorten(name)}.{did_you_mean(Path(name).name, shipped)} Give a path, "
        f"or one of the shipped studies: {', '.join(shipped)}."
    )


def _option(name: str, value: Any, path: Path) -> Any:
    if name not in _OPTIONS:
        hint = did_you_mean(name, [*_OPTIONS, "settings", "variant", "grid"])
        if any(known.startswith(f"{name}.") for known in KEYS):
            hint = " The trainer's keys go under [settings], or in the file that config_file names."
        raise UserError(
            f"{shorten(ascii(name))} in {path} is not a key of a study."
            + (hint or f" Those are {', '.join(_OPTIONS)}, [settings], [[variant]] and [grid].")
        )
    if name == "description":  # like the job's, it may have several lines
        return typed_value(KEYS["job.description"], Setting(value, str(path)))
    return typed_value(_OPTIONS[name], Setting(value, str(path)))


def _flat(table: Any, where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UserError(f"{where} is not a table. Write it as section.key = value, line by line.")
    flat = dotted(table, where)
    return {name: value for name, value in flat.items() if name not in SECTIONS or value != {}}


def _key(name: str, where: str, varies: bool = False) -> Key:
    if not (key := ACCEPTED.get(name) or key_named(name)):
        whole = [known for known in KEYS if known.endswith(f".{name}")]
        hint = f" Did you mean {whole[0]}?" if whole else did_you_mean(name, KEYS)
        if name in _OPTIONS:
            hint = " A study's own keys go at the top of its file, above every table."
        raise UserError(
            f"{shorten(ascii(name))} in {where} is not a key of the trainer's."
            + (hint or " train.py --help lists them.")
        )
    ours = present_name(name)
    if ours in _NOT_FOR_A_STUDY:
        raise UserError(f"{name} is set in {where}, but {_NOT_FOR_A_STUDY[ours]}. Remove it.")
    if varies and ours in ("job.config_file", "job.extends"):
        raise UserError(f"{name} is set in {where}, but all variants have the same job. Remove it.")
    return key


def _refuse_other_samples(variant: Variant, path: Path) -> None:
    for name in variant.changes:
        ours = present_name(name)
        if ours.startswith(_SHARED) or ours.removeprefix("training.") in _SHARED_TRAINING:
            raise UserError(
                f"{name} differs among the variants of {path}, but layouts are compared on the "
                "same job, seed, data and global batch. Move it to [settings], or put "
                'kind = "recipes" at the top to rank the variants by validation loss.'
            )


def _changes(flat: dict[str, Any], where: str, varies: bool = False) -> Changes:
    return {
        name: typed_value(_key(name, where, varies), Setting(value, where))
        for name, value in flat.items()
    }


def _listed(tables: Any, path: Path) -> list[Variant]:
    if not isinstance(tables, list):
        raise UserError(f"variant in {path} is not a list. Start each one with [[variant]].")
    variants = []
    for number, table in enumerate(tables, start=1):
        where = f"variant {number} of {path}"
        flat = _flat(table, where)
        name = flat.pop("name", "")
        if not isinstance(name, str) or not name.isprintable() or len(name) > 200:
            raise UserError(f"name in {where} must be one line of text, of up to 200 characters.")
        ranks = 0
        if "ranks" in flat:
            ranks = typed_value(_OPTIONS["ranks"], Setting(flat.pop("ranks"), where))
        variants.append(Variant(name.strip(), ranks, _changes(flat, where, varies=True)))
    return variants


def _grid(table: Any, path: Path) -> dict[str, list[Any]]:
    where, grid = f"[grid] of {path}", {}
    for name, values in _flat(table, where).items():
        declared = _OPTIONS[name] if name == "ranks" else _key(name, where, varies=True)
        if not isinstance(values, list) or not values:
            raise UserError(f"{name} in {where} must list its values, as in {name} = [a, b].")
        grid[name] = [typed_value(declared, Setting(value, where)) for value in values]
    return grid


def _cross(
    listed: list[Variant], grid: dict[str, list[Any]], ranks: int, path: Path
) -> Iterator[Variant]:
    for variant, *values in product(listed, *grid.values()):
        own = variant.changes | ({"ranks": variant.ranks} if variant.ranks else {})
        if both := own.keys() & grid.keys():
            raise UserError(f"{path} sets {min(both)} in a variant and in its grid. Keep one.")
        point = dict(zip(grid, values, strict=True))
        # A variant with no name is called by what it sets.
        changes = own | point
        named = (point if variant.name else changes).items()
        words = [as_flags({key.rpartition(".")[2]: value})[0][2:] for key, value in named]
        name = ", ".join(filter(None, [variant.name, *words])) or "unchanged"
        yield Variant(name, changes.pop("ranks", ranks), changes)


def _with_jobs(
    variants: list[Variant], common: list[str], baseline: str, options: Options
) -> list[Variant]:
    """Resolve each variant's config. Layouts get the global batch of the baseline, if legal."""
    ordered = sorted(variants, key=lambda variant: variant.name != baseline)
    jobs = (_with_job(variant, common).config for variant in ordered)
    first, level = next(filter(None, jobs), None), log.level
    if first is not None and options.kind == "layouts":
        common = [*common, f"--training.global_batch_size={first.training.global_batch_size}"]
    log.setLevel(logging.ERROR)  # how the job's file is read has been said
    try:
        variants = [_with_job(variant, common) for variant in variants]
    finally:
        log.setLevel(level)
    for training in (variant.config.training for variant in variants if variant.config):
        if training.epochs:
            raise UserError("A study counts in steps, not training.epochs. Give training.steps.")
        if training.steps <= options.untimed_steps:
            raise UserError(
                f"training.steps is {training.steps}, but a study does not time the first "
                f"{options.untimed_steps} (untimed_steps). Train for more steps."
            )
    for variant in variants:
        _check_emulated(variant, options)
    return variants


def _check_emulated(variant: Variant, options: Options) -> None:
    if variant.config is None or not variant.is_emulated:
        return
    if variant.config.training.steps < options.untimed_steps + 2:
        raise UserError(
            f"An emulated run does not time its first {options.untimed_steps} steps, nor its last, "
            f"which is profiled. Set training.steps to {options.untimed_steps + 2} or more."
        )
    if variant.config.profiling.enable_profiling:
        raise UserError(
            "A study profiles each emulated run itself. Turn profiling.enable_profiling off, and "
            "for a trace, run train.py with the variant's flags."
        )


def _with_job(variant: Variant, common: list[str]) -> Variant:
    flags = (*common, *as_flags(variant.changes))
    try:
        config = load_config(flags, variant.ranks, resume=False)
        if config.checkpoint.enable and not _is_inside(config.checkpoint.folder):
            raise UserError(
                "checkpoint.folder lies outside the variant's own folder, so all variants would "
                "share it. Give a relative path."
            )
        return replace(variant, flags=flags, config=config)
    except UserError as error:
        return replace(variant, refusal=str(error))


def _is_inside(folder: str) -> bool:
    return not (is_url(folder) or os.path.isabs(folder) or ".." in Path(folder).parts)


def _seeded(variant: Variant, number: int) -> Variant:
    name, config = variant.name, variant.config
    seed = number + (config.debug.seed if config else 0)
    config = config and replace(config, debug=replace(config.debug, seed=seed))
    flags = (*variant.flags, f"--debug.seed={seed}")
    return replace(variant, name=f"{name}, seed {seed}", flags=flags, config=config, recipe=name)


def _check_comparable(variants: list[Variant]) -> None:
    """Refuse recipes whose validation losses would not be of the same tokens."""
    configs = [variant.config for variant in variants if variant.config]
    if not all(job.validation.enable and job.comm.mode == "default" for job in configs):
        raise UserError(
            "Recipes are ranked by their validation loss, so they need validation.enable and no "
            "comm.mode. Remove what changes those."
        )

    def held_out(job: Config) -> Any:
        own = job.training.dataset, job.training.dataset_path, job.data
        return job.validation.dataset_path or job.validation.datasets or own

    alike: dict[str, Callable[[Config], Any]] = {
        "tokenizer. Move it to [settings]": attrgetter(
            "model.tokenizer_path", "model.hf_assets_path"
        ),
        "data. Give all of them one validation.dataset_path, in [settings]": held_out,
        **{f"data.{x}. Move it to [settings]": attrgetter(f"data.{x}") for x in _READING},
        **{f"validation.{x}. Move it to [settings]": attrgetter(f"validation.{x}") for x in _TASKS},
        "length of sample. Set validation.seq_len in [settings]": attrgetter("validation_seq_len"),
        "number of samples. Set validation.steps = -1 in [settings]": attrgetter(
            "validation_samples"
        ),
    }
    for what, of in alike.items():
        if any(of(job) != of(configs[0]) for job in configs):
            raise UserError(f"The recipes would not be validated with the same {what}.")
