"""train.py's command line, with the two requests that need no training: help and a dry run."""

import sys

from torchtitan_like.config.help import help_text
from torchtitan_like.config.load import load_config, to_toml
from torchtitan_like.config.schema import Config
from torchtitan_like.errors import exit_on_user_error
from torchtitan_like.log import start_logging


def read_command_line() -> Config:
    argv = sys.argv[1:]
    if "--help" in argv or "-h" in argv:
        print(help_text())
        raise SystemExit(0)
    with exit_on_user_error():
        start_logging()
        config = load_config(argv)
    if config.job.dry_run:
        print(to_toml(config), end="")
        raise SystemExit(0)
    return config
