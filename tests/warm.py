"""Starts Python programs as forks of a server that has imported torch, which saves seconds each.

Each is a real process, with its own arguments, environment, folder and exit status. It imports the
project itself, so it can run a copy of the code. It sees no GPU.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.preload"])


def start(arguments, env, cwd, stdout, stderr):
    """Start `python ARGUMENTS`, a script or -m and a module. Its output is added to two files."""
    process = _SERVER.Process(target=_become, args=(arguments, env, cwd, stdout, stderr))
    process.start()
    return process


def _become(arguments, env, cwd, stdout, stderr):
    for descriptor, path in ((1, stdout), (2, stderr)):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    is_module = arguments[0] == "-m"
    sys.argv = list(map(str, arguments[is_module:]))
    first = os.getcwd() if is_module else str(Path(sys.argv[0]).resolve().parent)
    sys.path[:0] = [first, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
