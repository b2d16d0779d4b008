"""Ways to load a config in the tests. Unlike tests.support, this does not import torch."""

import logging
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from operator import attrgetter
from pathlib import Path

import pytest

from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

ROOT = Path(__file__).resolve().parents[3]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load(flags="", file=None, ranks=1):
    words = shlex.split(flags) if isinstance(flags, str) else flags
    return load_config([*(["--job.config_file", file] if file else []), *words], ranks)


def refusal(flags="", file=None, ranks=1):
    with pytest.raises(UserError) as caught:
        load(flags, file, ranks)
    return str(caught.value)


def picked(config, names):
    return {name: attrgetter(name)(config) for name in names}


@contextmanager
def logged():
    """Gives a list that holds the log's lines once the block has ended."""
    handler, level, lines = BufferingHandler(1000), log.level, []
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield lines
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    for record in handler.buffer:
        lines += [line.strip() for line in record.getMessage().splitlines()]


def run_train(*words, env=None, python=()):
    return subprocess.run(
        [sys.executable, *python, ROOT / "train.py", *map(str, words)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {}),
        capture_output=True,
        encoding="utf-8",
        timeout=240,
    )
