"""Starts trainers from a command, so that they end when the command does, even by `kill -9`.

`python -m torchtitan_like.tools.processes PARENT MODULE ...` runs MODULE while PARENT lives.
"""

import os
import runpy
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil


def trainer_environment() -> dict[str, str]:
    """Add this copy of the package and the launch scripts' allocator setting to os.environ."""
    search_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
    }


def tied_to_us(module: str) -> list[str]:
    """Give the arguments with which Python or torchrun runs a module while this process lives."""
    return ["-m", "torchtitan_like.tools.processes", str(os.getpid()), module]


def _end_with(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
