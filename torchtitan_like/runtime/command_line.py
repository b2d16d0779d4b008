"""train.py's command line, with the two requests that need no training: help and a dry run."""

import os
import sys

from torchtitan_like.config.load import load_config, to_toml
from torchtitan_like.config.schema import Config
from torchtitan_like.errors import exit_on_user_error
from torchtitan_like.log import log, start_logging


def read_command_line() -> Config:
    argv = sys.argv[1:]
    if "--help" in argv or "-h" in argv:
        from torchtitan_like.config.help import help_text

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
    """Log the estimate. It is never an error: the job may be meant for another kind of GPU."""
    from torchtitan_like.estimate import GIB, memory_floor, usable_memory, worst_memory
    from torchtitan_like.estimate.advice import ways_to_fit
    from torchtitan_like.estimate.auto import with_largest_batch
    from torchtitan_like.estimate.constants import GPUS
    from torchtitan_like.estimate.rank_plan import distinct_ranks, gpu_itemsize

    itemsize, capacity = gpu_itemsize(config), GPUS["H100"].memory
    config = with_largest_batch(config, itemsize, capacity)
    least = max(memory_floor(config, itemsize, rank).total for rank in distinct_ranks(config))
    peak = worst_memory(config, itemsize, capacity)
    report = f"A rank needs at least {least / GIB:,.1f} GiB. Its estimated peak is {peak}"
    if peak.total > usable_memory(config, capacity):
        log.warning(
            f"{report}, too much for a GPU of 80 GB. {ways_to_fit(config, itemsize, capacity)}"
        )
    else:
        log.info(f"{report}.")
