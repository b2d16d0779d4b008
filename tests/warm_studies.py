"""Runs a study in this process, with the runs of its variants as warm processes: see warm.py.

A new interpreter would spend most of such a short run on imports. The tests that call ablate.py as
a script still start their runs as users do.
"""

import os
from unittest.mock import patch

from tests import warm
from tests.support import torchrun_arguments
from torchtitan_like.tools import ablate, processes
from torchtitan_like.tools.ablate import launch


def run_study(*arguments):
    """Do what `scripts/ablate.py ARGUMENTS` does, off any GPU."""
    with (
        patch.object(launch, "run_within", _run_warm),
        patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
    ):
        ablate.main(list(map(str, arguments)))


def _run_warm(command, env, output, seconds, _stopped):
    """Start the command that `run_within` was given as a warm process, and return its status."""
    arguments = command[1:]
    if "torch.distributed.run" in arguments:  # it can fork ranks for a file, but not for a module
        module = arguments.index(processes.__name__)
        ranks = arguments[module - 2].removeprefix("--nproc_per_node=")
        arguments = torchrun_arguments(ranks, processes.__file__, *arguments[module + 1 :])
    process = warm.start(arguments, env, os.getcwd(), output.name, output.name)
    process.join(min(seconds, 240))
    if process.exitcode is None:
        process.kill()
        return None
    return process.exitcode
