"""Spares a job the probes of the model that an earlier job or another rank has passed.

Each rank of each run tries a narrow copy of the model, which takes longer than a small job's steps.
The verdict depends only on the model's code and on the probe's arguments. So a pass is noted in a
folder that lasts for one run of pytest. A refusal is never noted: each rank finds it for itself.
"""

import fcntl
import hashlib
import os
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from torchtitan_like.model import tuning_check
from torchtitan_like.runtime import model_checks

# check_split_model is not among them, since its ranks communicate.
_PROBES = [
    (model_checks, "check_mixing"),
    (model_checks, "check_stages"),
    (tuning_check, "check_tuned_model"),
]


@contextmanager
def each_probe_once(change=None):
    """`change` names whatever may be patched into the model's code meanwhile."""
    if "PASSED_PROBES" not in os.environ:  # outside pytest, as in a soak, every probe runs
        yield
        return
    with ExitStack() as stack:
        for owner, name in _PROBES:
            once = partial(_unless_passed, getattr(owner, name), change)
            stack.enter_context(patch.object(owner, name, once))
        yield


def _unless_passed(probe, change, *arguments, **options):
    # The file's path tells a fork's copy of the code from the original.
    question = repr((probe.__code__.co_filename, probe.__name__, change, arguments, options))
    path = Path(os.environ["PASSED_PROBES"], hashlib.sha256(question.encode()).hexdigest())
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # the other ranks wait here for the first one's verdict
        if not path.stat().st_size:
            probe(*arguments, **options)
            file.write(question)
