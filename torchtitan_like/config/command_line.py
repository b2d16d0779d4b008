"""train.py's command line, with the two requests that need no training: help and a dry run."""

import os
import sys

from torchtitan_like.config.help import help_text
from torchtitan_like.config.load import load_config, to_toml
from torchtitan_like.config.schema import Config
from torchtitan_like.errors import exit_on_user_error
from torchtitan_like.estimate import GIB, memory_floor
from torchtitan_like.log import log, start_logging

_COMMON_GPU_GIB = 80


def read_command_line() -> Config:
    argv = sys.argv[1:]
    if "--help" in argv or "-h" in argv:
        print(help_text())
        raise SystemExit(0)
    with exit_on_user_error():
        start_logging()
        config = load_config(argv)
    if config.job.dry_run:
        if os.environ.get("RANK", "0") == "0":  # under torchrun, all ranks share one stdout
            _report_memory(config)
            sys.stdout.buffer.write(to_toml(config).encode())  # TOML is UTF-8 in any locale
        raise SystemExit(0)
    return config


def _report_memory(config: Config) -> None:
    """Never an error: the job may be meant for a machine that we know nothing about."""
    compute_bytes = 4 if config.training.mixed_precision_param == "float32" else 2
    ranks = range(config.parallelism.pipeline_parallel_degree)
    need = max(memory_floor(config, compute_bytes, rank).total for rank in ranks) / GIB
    if need > _COMMON_GPU_GIB:
        log.warning(f"A rank needs at least {need:,.1f} GiB, more than a GPU of 80 GB has.")
    else:
        log.info(f"A rank needs at least {need:.1f} GiB.")
