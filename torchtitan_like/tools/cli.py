"""`torchtitan-like COMMAND ...`, which the files in `scripts/` also go through."""

import importlib
import os
import sys

from torchtitan_like.errors import UserError, did_you_mean, exit_on_user_error
from torchtitan_like.log import start_logging

COMMANDS = {
    "ablate": "run the variants of a study, and compare them",
    "evaluate": "measure a model's loss on datasets, or score it on lm-eval's tasks",
    "export_hf": "write a checkpoint as a Hugging Face folder",
    "generate": "sample text from a model, or chat with it",
    "measure_links": "measure a cluster's links under torchrun, for emulation and plans",
    "plan": "rank a job's layouts on some GPUs, without having them",
    "prepare_data": "tokenize text or chat into a token store",
    "show_samples": "print the samples that a step trains on",
}


def main(argv: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: torchtitan-like COMMAND [--help]\n")
        print("\n".join(f"  {name:<14}{summary}" for name, summary in COMMANDS.items()))
        print("\nTo train: torchrun -m torchtitan_like.train --job.config_file FILE")
        return
    with exit_on_user_error():
        name = command.replace("-", "_")
        if name not in COMMANDS:
            hint = did_you_mean(name, COMMANDS) or " --help lists them."
            raise UserError(f"There is no command {command}.{hint}")
    run_command(f"torchtitan_like.tools.{name}", rest)


def run_command(module: str, arguments: list[str]) -> None:
    """Call a module's `main`, with the log on stderr and a user's mistake as one message."""
    with exit_on_user_error():
        start_logging()
        try:
            importlib.import_module(module).main(arguments)
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`. Python would fail again on its last flush.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(1) from None
