"""Watches a step for what the host does in it, which a CUDA graph would not replay."""

import pickle
import random
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


@contextmanager
def rehearsal(parts: Collection[nn.Module], finds_waits: bool) -> Iterator[list[str]]:
    """Give a list, which afterwards says what the step did that rules a graph out."""
    findings: list[str] = []
    before, mode = _python_state(parts), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn" if finds_waits else "default")
        try:
            yield findings
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits = (each for each in caught if "called a synchronizing" in str(each.message))
    findings += (f"waits for the GPU at {each.filename}:{each.lineno}" for each in waits)
    after = _python_state(parts)
    findings += (f"changes {name}" for name in after if after[name] != before.get(name))


def _python_state(parts: Collection[nn.Module]) -> dict[str, Any]:
    """Collect what a fork's forward may change on the host: counters, and the random generators."""
    modules = (each for part in parts for each in part.named_modules(prefix="model"))
    numbers = {
        f"{path}.{name}": repr(value)  # by which a NaN equals itself
        for path, module in modules
        for name, value in vars(module).items()
        if isinstance(value, int | float)
    }
    return numbers | {
        "Python's random generator": random.getstate(),
        "numpy's random generator": pickle.dumps(np.random.get_state()),
        "torch's random generator of the CPU": torch.get_rng_state().numpy().tobytes(),
    }
