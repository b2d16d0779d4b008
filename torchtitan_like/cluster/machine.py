"""What this machine has: its device, its precision and its memory."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from torchtitan_like.config.launcher import ranks_here
from torchtitan_like.config.schema import Training

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def compute_dtype(training: Training, device: torch.device) -> torch.dtype:
    if training.mixed_precision_param != "auto":
        return getattr(torch, training.mixed_precision_param)
    if training.gradient_dtype == "bfloat16":
        return torch.bfloat16
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def host_memory() -> int:
    """Return the machine's bytes of memory, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def peak_memory(device: torch.device) -> int:
    """Return the most bytes held so far: by the GPU's allocator, or by the process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def device_capacity(device: torch.device) -> int:
    """Return the bytes of this rank's GPU, or of its share of the machine if it has none."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory() // ranks_here()
