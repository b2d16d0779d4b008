"""Time the real trainer on a named workload, beside each peer that is installed.

The peers are torchtitan and Megatron-Core, or DeepSpeed where all optimizer state is offloaded.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchtitan_like.config import Config, load_config
from torchtitan_like.errors import UserError, writing
from torchtitan_like.estimate import GIB
from torchtitan_like.log import log
from torchtitan_like.tools.arguments import Parser, split_flags
from torchtitan_like.tools.benchmark.text import DOCUMENT_TOKENS, write_documents
from torchtitan_like.tools.processes import tied_to_us, trainer_environment

_8B = "--model.flavor 8B --training.seq_len 8192"
WORKLOADS = {
    "8b-l8": f"{_8B} --model.n_layers 8 --training.local_batch_size 2",
    "8b-l8-docs": f"{_8B} --model.n_layers 8 --training.local_batch_size 2 "
    "--training.document_mask",
    "qwen-1.7b": "--model.name qwen3 --model.flavor 1.7B --training.seq_len 4096 "
    "--training.local_batch_size 4",
    "moe-l4": "--model.name qwen3 --model.flavor 30B-A3B --model.n_layers 4 "
    "--model.init torchtitan --training.seq_len 4096 --training.local_batch_size 4",
    "1b": "--model.flavor 1B --model.no-tie_embeddings --training.seq_len 8192 "
    "--training.local_batch_size 4",
    "8b": f"{_8B} --training.local_batch_size 1 --training.global_batch_size 16 "
    "--optimizer.offload auto --activation_checkpoint.mode auto "
    "--training.steps 4 --metrics.log_freq 1",
}
FOLDING, SAVING = "folding", "saving"  # not training runs: each has a module of its name

VARIANTS = {
    "bf16": "",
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
PEERS = ("torchtitan", "torchtitan-varlen", "torchtitan-flex", "megatron", "deepspeed")
_EVERY_RUN = "--compile.enable --optimizer.lr 3e-4 --metrics.log_freq 5 --training.steps 20"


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
        choices=[*WORKLOADS, FOLDING, SAVING],
        metavar="WORKLOAD",
        help=", ".join([*WORKLOADS, FOLDING, SAVING]),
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
    parser.add_argument("--output", type=Path, help="keep each run's folder and log in here")
    own, overrides = split_flags(argv)
    arguments = parser.parse_args(own)

    peers = () if arguments.alone else arguments.peers
    with tempfile.TemporaryDirectory() as scratch:
        folder, results = arguments.output or Path(scratch), []
        for workload in arguments.workloads:
            if workload == FOLDING:
                from torchtitan_like.tools.benchmark.folding import compare_folding

                compare_folding(overrides)
                continue
            if workload == SAVING:
                from torchtitan_like.tools.benchmark.saving import time_saves

                time_saves(overrides)
                continue
            for result in _run_workload(workload, arguments.variants, overrides, peers, folder):
                log.info(_row(result))
                results.append(result)
    if results:
        speed = f"{'tokens/s':>9}  {'(range)':<18}"
        print(f"{'workload':<12}{'trainer':<24}{speed}peak GiB  host GiB  last loss")
        print("\n".join(_row(result) for result in results))
    if not all(result.speeds for result in results):
        raise UserError("Not every run finished. The end of each one's log is above.")


def _run_workload(
    workload: str, variants: list[str], overrides: list[str], wanted: Sequence[str], folder: Path
) -> Iterator[Result]:
    ours: dict[str, tuple[str, list[str], int]] = {}
    peers = ours.copy()
    for name in variants:
        flags = [*f"{_EVERY_RUN} {WORKLOADS[workload]} {VARIANTS[name]}".split(), *overrides]
        config = load_config(flags, 1)
        if config.training.document_mask and not config.training.dataset_path:
            with writing(folder):  # one of a document's tokens is its end
                text = write_documents(folder / "documents.jsonl", DOCUMENT_TOKENS - 1)
            flags.append(f"--training.dataset_path={text}")
        warm_up = config.metrics.log_freq
        if config.training.steps <= warm_up:
            raise UserError(f"training.steps must be above {warm_up}, which only warm up.")
        if config.optimizer.offload != "none" and warm_up == 1 and config.training.steps > 2:
            warm_up = 2  # an offloaded update first runs, and is compiled, in the second step
        ours[name] = ("torchtitan_like.train", flags, warm_up)
        for peer in (each for each in _peers(config) if each in wanted):
            package, *kernel = peer.split("-")
            if importlib.util.find_spec(package):
                label = "-".join([package, "fp8" if config.fp8.enable else "bf16", *kernel])
                peers.setdefault(label, (f"{__name__}.{package}_peer", kernel + flags, warm_up))
    for name, run in (ours | peers).items():
        yield _run(workload, name, *run, folder.resolve() / f"{workload}-{name}")


def _peers(config: Config) -> list[str]:
    """List the peers that are set up here to run such a job."""
    if config.optimizer.name == "Muon":
        return []
    if config.optimizer.offload != "none":
        return ["deepspeed"] * (config.optimizer.offload == "cpu" and not config.fp8.enable)
    if config.training.document_mask:
        return ["torchtitan-varlen", "torchtitan-flex"]
    return ["torchtitan", *["megatron"] * (config.activation_checkpoint.mode == "none")]


def _run(
    workload: str, trainer: str, module: str, flags: list[str], warm_up: int, folder: Path
) -> Result:
    """Run one variant in its own process, so that it inherits no memory or caches."""
    command = [sys.executable, *tied_to_us(module), *flags, f"--job.dump_folder={folder}"]
    log.info(f"running {trainer} on {workload}")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "log.txt").open("w") as output:
            process = subprocess.Popen(
                command, env=trainer_environment(), stdout=output, stderr=output
            )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        ending = "\n".join((folder / "log.txt").read_text().splitlines()[-15:])
        log.warning(f"{trainer} failed on {workload}. Its log ends:\n{ending}")
        return Result(workload, trainer, speeds=[])
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return Result(
        workload,
        trainer,
        speeds=[line["tokens_per_second"] for line in lines if line["step"] > warm_up],
        peak_memory_gib=max(line["peak_memory_gib"] for line in lines),
        host_memory_gib=usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB,
        last_loss=lines[-1]["loss"],
    )


def _row(result: Result) -> str:
    if not result.speeds:
        return f"{result.workload:<12}{result.trainer:<24}{'failed':>9}"
    spread = f"({min(result.speeds):,.0f} - {max(result.speeds):,.0f})"
    loss = "not finite" if result.last_loss is None else f"{result.last_loss:.3f}"
    return (
        f"{result.workload:<12}{result.trainer:<24}{statistics.median(result.speeds):>9,.0f}  "
        f"{spread:<18}{result.peak_memory_gib:>8.1f}{result.host_memory_gib:>10.1f}{loss:>11}"
    )
