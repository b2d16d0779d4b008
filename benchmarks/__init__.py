"""Time the real trainer on a named workload, beside each peer that is installed.

The peers are torchtitan and Megatron-Core, or DeepSpeed where all optimizer state is offloaded,
or PEFT with Liger's kernels for LoRA.
A family that torchtitan lacks runs beside `transformers`.
"""

import argparse
import importlib.util
import math
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from benchmarks.launch import OURS, launch, peer_module
from benchmarks.text import with_text
from benchmarks.time_to_loss import Settings, time_to_loss
from torchtitan_like.config import Config, load_config
from torchtitan_like.config.data import by_name
from torchtitan_like.emulation.metric_names import NOT_REAL
from torchtitan_like.errors import UserError, refuse_url
from torchtitan_like.estimate import fit_memory
from torchtitan_like.estimate.constants import GPUS
from torchtitan_like.log import log
from torchtitan_like.tools.arguments import Parser, split_flags

_8B = "--model.flavor 8B --training.seq_len 8192"
_L8 = f"{_8B} --model.n_layers 8 --training.local_batch_size 2"
_FAMILY = "--training.seq_len 8192 --training.local_batch_size 1"
_ONE_RANK = f"{_L8} --comm.mode emulated"
_SHIPPED = "--validation.no-enable --training.steps 4 --lr_scheduler.total_steps 1000 "
_SHIPPED += "--metrics.log_freq 1"
# Published figures have no document mask, and no peer has `auto` settings.
_CLUSTER = f"{_SHIPPED} --comm.mode emulated --training.no-document_mask --optimizer.offload none"
# The tuning configs choose for themselves whether to compile, here as for a run of 1,000 steps.
_TUNING = f"{_SHIPPED} --training.steps 12 --compile.enable auto "
_TUNING += "--checkpoint.no-initial_load_required --validation.no-at_start"
# The size of each emulated job, of whose ranks only the first runs
RANKS = {"fsdp8": 8, "cp8": 8, "tp8": 8, "8b-node": 8, "70b-64": 64, "moe-node": 8}
WORKLOADS = {
    "8b-l8": _L8,
    "8b-l8-docs": f"{_L8} --training.document_mask",
    "fsdp8": _ONE_RANK,
    "cp8": f"{_ONE_RANK} --parallelism.context_parallel_degree 8 --training.seq_len 65536 "
    "--training.local_batch_size 1",
    "tp8": f"{_ONE_RANK} --parallelism.tensor_parallel_degree 8",
    "100m": "--job.config_file llama_100m.toml --training.local_batch_size 8 "
    "--training.global_batch_size -1 "
    "--optimizer.name AdamW --training.no-document_mask --validation.no-enable "
    "--checkpoint.no-enable --training.steps 200 --metrics.log_freq 50 "
    "--compile.cuda_graphs false",
    "qwen-1.7b": "--model.name qwen3 --model.flavor 1.7B --training.seq_len 4096 "
    "--training.local_batch_size 4",
    "moe-l4": "--model.name qwen3 --model.flavor 30B-A3B --model.n_layers 4 "
    "--training.seq_len 4096 --training.local_batch_size 4",
    # Each family at its real width, with as many layers as fit one GPU beside a peer's logits
    "smollm3-l12": f"--model.name smollm3 --model.flavor 3B --model.n_layers 12 {_FAMILY}",
    "olmo3-l8": f"--model.name olmo --model.flavor 3-7B --model.n_layers 8 {_FAMILY}",
    "gemma3-l6": f"--model.name gemma3 --model.flavor 4B --model.n_layers 6 {_FAMILY}",
    "deepseek-l4": f"--model.name deepseek_v3 --model.flavor 16B-A3B --model.n_layers 4 {_FAMILY}",
    "gpt-oss-l2": f"--model.name gpt_oss --model.flavor 20B --model.n_layers 2 {_FAMILY}",
    "qwen3.5-l8": f"--model.name qwen3_5 --model.flavor 4B --model.n_layers 8 {_FAMILY}",
    "qwen3.5-moe": "--model.name qwen3_5 --model.flavor 35B-A3B --model.n_layers 4 "
    f"--model.n_experts 128 {_FAMILY}",
    "1b": "--model.flavor 1B --model.no-tie_embeddings --training.seq_len 8192 "
    "--training.local_batch_size 4",
    "8b": f"{_8B} --training.local_batch_size 1 --training.global_batch_size 16 "
    "--optimizer.offload auto --activation_checkpoint.mode auto "
    "--training.steps 4 --metrics.log_freq 1",
    "8b-lora": "--model.flavor 8B --lora.rank 16 --training.seq_len 4096 "
    "--training.local_batch_size 2 --training.loss_chunk_tokens 1024",
    "8b-tuning": f"--job.config_file lora_tuning.toml --model.flavor 8B {_TUNING}",
    "qwen-tuning": "--job.config_file chat_tuning.toml --model.name qwen3 --model.flavor 0.6B "
    f"{_TUNING}",
    "8b-shipped": f"--job.config_file llama_8b.toml {_SHIPPED}",
    "8b-node": f"--job.config_file llama_8b.toml {_CLUSTER}",
    "70b-64": f"--job.config_file llama_70b.toml {_CLUSTER}",
    "moe-node": f"--job.config_file qwen3_30b_a3b.toml {_CLUSTER}",
}
# Each of these has a module of its name, and a table of its own.
_OTHERS = "emulation", "folding", "saving", "scaling", "tasks", "time-to-loss"
EMULATION, FOLDING, SAVING, SCALING, TASKS, TIME_TO_LOSS = _OTHERS

_SHIPPED_FP8 = "--fp8.enable --fp8.where_possible output,params --training.loss_chunk_tokens 1024"
_OVERLAP = "--parallelism.no-enable_async_tensor_parallel --parallelism.overlap"
VARIANTS = {
    "bf16": "",
    "fp8": _SHIPPED_FP8,
    "graphs": "--compile.cuda_graphs",
    "fp8-graphs": f"{_SHIPPED_FP8} --compile.cuda_graphs",
    "fp8-storage": "--training.frozen_dtype float8",
    "no-overlap": f"{_OVERLAP} none",
    "async": "--parallelism.enable_async_tensor_parallel",
    "halves": f"{_OVERLAP} halves",
    "te-fp8": f"{_SHIPPED_FP8} {_OVERLAP} none",
    "muon": "--optimizer.name Muon",
    "offload": "--optimizer.offload cpu",
    "offload-prefetch": "--optimizer.offload cpu --optimizer.offload_prefetch 22",
    "te_modules-bf16": "--model.block te_modules",
    "te_layer-bf16": "--model.block te_layer",
    "native-fp8": "--fp8.enable --model.block native",
    "te_modules-fp8": "--fp8.enable --model.block te_modules",
    "te_layer-fp8": "--fp8.enable --model.block te_layer",
    "fp8-output": "--fp8.enable --fp8.output",
    "fp8-params": "--fp8.enable --fp8.output --fp8.params",
    "fp8-all": "--fp8.enable --fp8.output --fp8.params --fp8.attention dpa",
}
PEERS: tuple[str, ...] = (
    "torchtitan",
    "torchtitan-varlen",
    "torchtitan-flex",
    "megatron",
    "deepspeed",
    "peft",
)
PEERS += ("transformers",)
_GRAPH_STEPS = 3  # until a step has been captured
_IN_TORCHTITAN = ("deepseek_v3", "gpt_oss")  # the families that 0.2.2 has
_EVERY_RUN = "--compile.enable --optimizer.lr 3e-4 --metrics.log_freq 5 --training.steps 20 "
_EVERY_RUN += "--checkpoint.no-enable --model.init torchtitan"


@dataclass(frozen=True)
class Result:
    workload: str
    trainer: str
    speeds: list[float]  # tokens/s between logged steps, after the warm-up; none if it failed
    peak_memory_gib: float = 0
    host_memory_gib: float = 0
    last_loss: float | None = None


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="benchmark",
        description=__doc__,
        epilog="Flags of the trainer, such as --training.steps 40, go last and apply to each run.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "workloads",
        nargs="+",
        choices=[*WORKLOADS, *_OTHERS],
        metavar="WORKLOAD",
        help=", ".join([*WORKLOADS, *_OTHERS]),
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=VARIANTS,
        default=["bf16"],
        metavar="NAME",
        help=", ".join(VARIANTS) + " (default: bf16)",
    )
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS, default=PEERS, metavar="NAME", help=", ".join(PEERS)
    )
    parser.add_argument("--output", help="keep each run's folder and log in here")
    parser.add_argument_group(SCALING, "Its --output is outputs/scaling by default.").add_argument(
        "--ranks", type=int, choices=range(1, 73), metavar="N", help="(default: all GPUs here)"
    )
    _add_task_options(parser)
    _add_race_options(parser)
    own, overrides = split_flags(argv)
    arguments = parser.parse_args(own)

    if arguments.output:
        refuse_url(arguments.output, "--output")
        arguments.output = Path(arguments.output)
    peers = () if arguments.alone else arguments.peers
    with tempfile.TemporaryDirectory() as scratch:
        folder, results = arguments.output or Path(scratch), []
        for workload in arguments.workloads:
            if workload == EMULATION:
                from benchmarks.emulation import check_emulation

                check_emulation(overrides)
            elif workload == FOLDING:
                from benchmarks.folding import compare_folding

                compare_folding(overrides)
            elif workload == SAVING:
                from benchmarks.saving import time_saves

                time_saves(overrides)
            elif workload == SCALING:
                from benchmarks.scaling import scaling

                scaling(overrides, arguments.ranks, arguments.output or Path("outputs/scaling"))
            elif workload == TASKS:
                from benchmarks.tasks import compare_tasks

                compare_tasks([*_evaluate_arguments(arguments), *overrides], arguments.batch_sizes)
            elif workload == TIME_TO_LOSS:
                settings = Settings(
                    **{x.name: getattr(arguments, x.name) for x in fields(Settings)}
                )
                time_to_loss(overrides, by_name(arguments.corpora), settings, folder.resolve())
            else:
                for result in _run_workload(workload, arguments.variants, overrides, peers, folder):
                    log.info(_row(result))
                    results.append(result)
    if results:
        speed = f"{'tokens/s':>9}  {'(range)':<18}"
        print(f"{'workload':<12}{'trainer':<24}{speed}peak GiB  host GiB  last loss")
        print("\n".join(_row(result) for result in results))
    if emulated := [name for name in arguments.workloads if name in RANKS]:
        print(
            f"Emulated, as one rank on one GPU: {', '.join(emulated)}. Their losses are not real."
        )
    if not all(result.speeds for result in results):
        raise UserError("Not every run gave a speed. The cause for each is above.")


def _add_task_options(parser: Parser) -> None:
    group = parser.add_argument_group(TASKS, "Beside lm-eval's own backend. The defaults download.")
    add = group.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="(default: %(default)s)")
    add("--tasks", nargs="+", default=["hellaswag"], metavar="TASK", help="(default: hellaswag)")
    add("--task-path", metavar="DIR", help="as for evaluate")
    add("--limit", metavar="N", help="as for evaluate")
    add("--batch-sizes", nargs="+", type=_count, default=[32, 128, 512], metavar="N", help="to try")


def _evaluate_arguments(arguments: argparse.Namespace) -> list[str]:
    options = {"--task-path": arguments.task_path, "--limit": arguments.limit}
    given = [f"{option}={value}" for option, value in options.items() if value is not None]
    return [arguments.model, *given, "--tasks", *arguments.tasks]


def _add_race_options(parser: Parser) -> None:
    race = parser.add_argument_group(TIME_TO_LOSS, "Runs that --output holds are not repeated.")
    race.add_argument("--corpora", nargs="+", default=[], metavar="STORE", help="or NAME=STORE")
    one, several = race.add_argument, partial(race.add_argument, type=_positive, nargs="+")
    one("--tokens", type=_positive, help="torchtitan's, in one pass (default: %(default)g)")
    several("--share", dest="shares", help="of those, for our recipe (default: %(default)s)")
    several("--rates", help="to tune torchtitan with (default: %(default)s)")
    several("--decays", help="the same (default: %(default)s)")
    one("--seeds", type=_count, help="(default: %(default)s)")
    one("--at-once", type=_count, help="runs that share the GPU (default: %(default)s)")
    one("--from-our-weights", action="store_true", help="also start torchtitan from our weights")
    parser.set_defaults(**vars(Settings()))


def _count(word: str) -> int:
    if word.isdecimal() and int(word) > 0:
        return int(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")


def _positive(word: str) -> float:
    with suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not a number above 0, like 0.5 or 5e7")


def _run_workload(
    workload: str, variants: list[str], overrides: list[str], wanted: Sequence[str], folder: Path
) -> Iterator[Result]:
    ours: dict[str, tuple[str, list[str], int]] = {}
    peers = ours.copy()
    for name in variants:
        flags = [*f"{_EVERY_RUN} {WORKLOADS[workload]} {VARIANTS[name]}".split(), *overrides]
        flags = with_text(flags, folder)
        config = load_config(flags, RANKS.get(workload, 1), resume=False)
        warm_up = max(config.metrics.log_freq, _GRAPH_STEPS if config.compile.cuda_graphs else 0)
        if config.training.steps <= warm_up:
            raise UserError(f"training.steps must be above {warm_up}, which only warm up.")
        if config.optimizer.offload != "none" and warm_up == 1 and config.training.steps > 2:
            warm_up = 2  # an offloaded update first runs, and is compiled, in the second step
        ours[name] = (OURS, flags, warm_up)
        if config.activation_checkpoint.mode == "auto":
            flags = [*flags, *_recompute_for_peers(config)]
            config = load_config(flags, RANKS.get(workload, 1), resume=False)
        for peer in (each for each in _peers(config) if each in wanted):
            package = peer.partition("-")[0]
            if importlib.util.find_spec(package):
                label, theirs = _label_and_flags(peer, config, flags)
                peers.setdefault(label, (peer_module(package), theirs, warm_up))
    for name, run in (ours | peers).items():
        yield _run(workload, name, *run, folder.resolve() / f"{workload}-{name}")


def _recompute_for_peers(config: Config) -> list[str]:
    """Replace `auto`: a peer recomputes nothing if we do not on an H100, and else all blocks."""
    ours = fit_memory(config, 2, GPUS["H100"].memory).activation_checkpoint
    recomputes = any(map(ours.covers, range(config.model.n_layers)))
    return [f"--activation_checkpoint.mode={'full' if recomputes else 'none'}"]


def _peers(config: Config) -> list[str]:
    """List the peers that are set up here to run such a job."""
    layout = config.parallelism
    not_passed_on = (
        layout.pipeline_parallel_degree,
        layout.expert_parallel_degree,
        layout.data_parallel_replicate_degree,
    )
    if config.optimizer.name == "Muon" or max(not_passed_on) > 1:
        return []
    if config.freezes:
        is_plain = max(layout.mesh_shape) == 1 and not config.training.document_mask
        return ["peft"] if config.lora.rank and is_plain and not config.model.n_experts else []
    if config.model.architecture != "llama":
        is_plain = max(layout.mesh_shape) == 1 and config.optimizer.offload == "none"
        if not is_plain or config.training.document_mask or config.fp8.enable:
            return []
        return ["torchtitan" if config.model.architecture in _IN_TORCHTITAN else "transformers"]
    if config.optimizer.offload != "none":
        is_plain = max(layout.mesh_shape) == 1 and not config.fp8.enable
        return ["deepspeed"] if config.optimizer.offload == "cpu" and is_plain else []
    if config.training.document_mask:
        return ["torchtitan-varlen", "torchtitan-flex"]
    if config.activation_checkpoint.mode != "none":
        return ["torchtitan"]
    return ["torchtitan", "megatron"]


def _label_and_flags(peer: str, config: Config, flags: list[str]) -> tuple[str, list[str]]:
    """Name a peer's run of our job, and give its flags. Variants with one name share the run."""
    package, *kernel = peer.split("-")
    in_fp8 = config.fp8.enable and package != "peft"  # which has no FP8 training
    label = "-".join([package, "fp8" if in_fp8 else "bf16", *kernel])
    # Only Megatron-Core has CUDA graphs, and its dispatch to the experts waits for the GPU.
    if package == "megatron" and config.compile.cuda_graphs and not config.model.n_experts:
        return f"{label}-graphs", [*kernel, *flags]
    return label, [*kernel, *flags, "--compile.cuda_graphs=false"]


def _run(
    workload: str, trainer: str, module: str, flags: list[str], warm_up: int, folder: Path
) -> Result:
    log.info(f"running {trainer} on {workload}")
    if not (finished := launch(module, flags, folder, RANKS.get(workload, 1))):
        return Result(workload, trainer, speeds=[])
    key = f"{NOT_REAL}loss" if f"{NOT_REAL}loss" in finished.lines[0] else "loss"
    losses = {line["step"]: line[key] for line in finished.lines if key in line}
    for step, loss in losses.items():
        if loss is None or not math.isfinite(loss):  # our log has null for it, and torchtitan's NaN
            log.warning(
                f"{folder.name}'s loss is not finite at step {step}. "
                "Its speed is left out, since a GPU multiplies NaNs faster than numbers."
            )
            return Result(workload, trainer, speeds=[])
    return Result(
        workload,
        trainer,
        speeds=[line["tokens_per_second"] for line in finished.lines if line["step"] > warm_up],
        peak_memory_gib=max(line["peak_memory_gib"] for line in finished.lines),
        host_memory_gib=finished.host_memory_gib,
        last_loss=losses[max(losses)],
    )


def _row(result: Result) -> str:
    if not result.speeds:
        return f"{result.workload:<12}{result.trainer:<24}{'failed':>9}"
    spread = f"({min(result.speeds):,.0f} - {max(result.speeds):,.0f})"
    return (
        f"{result.workload:<12}{result.trainer:<24}{statistics.median(result.speeds):>9,.0f}  "
        f"{spread:<18}{result.peak_memory_gib:>8.1f}{result.host_memory_gib:>10.1f}"
        f"{result.last_loss:>11.3f}"
    )
