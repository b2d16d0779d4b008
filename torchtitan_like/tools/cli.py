"""`torchtitan-like COMMAND ...`, which the files in `scripts/` also go through."""

import importlib
import os
import sys

from torchtitan_like.errors import UserError, did_you_mean, exit_on_user_error
from torchtitan_like.log import start_logging

COMMANDS = {
    "ablate": "run the variants of a study, and compare them",
    "benchmark": "time the trainer on a named workload",
    "evaluate": "measure a model's loss on datasets",
    "export_hf": "write a checkpoint as a Hugging Face folder",
    "generate": "sample text from a model, or chat with it",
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
        start_logging()
        name = command.replace("-", "_")
        if name not in COMMANDS:
            hint = did_you_mean(name, COMMANDS) or " --help lists them."
            raise UserError(f"There is no command {command}.{hint}")
        try:
            importlib.import_module(f"torchtitan_like.tools.{name}").main(rest)
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`. Python would fail again on its last flush.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(1) from None
