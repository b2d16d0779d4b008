"""What this machine has: its device, its precision and its memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from torchtitan_like.config.schema import Training
from torchtitan_like.errors import UserError

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def compute_dtype(training: Training, device: torch.device) -> torch.dtype:
    if training.mixed_precision_param != "auto":
        return getattr(torch, training.mixed_precision_param)
    if training.gradient_dtype == "bfloat16":
        return torch.bfloat16
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def check_driver() -> None:
    """Refuse a machine whose GPUs torch can count but not use, where it would take the CPU."""
    # The count comes from NVML, which any driver has. Availability needs the CUDA runtime.
    if torch.cuda.is_available() or not (count := torch.cuda.device_count()):
        return
    release = torch.__version__.partition("+")[0]
    raise UserError(
        f"This machine has {count} GPU(s), but torch {torch.__version__} cannot use them. The "
        f"usual cause is a driver that is too old for its CUDA {torch.version.cuda}. Update the "
        "driver, or install the build for CUDA 12.6: pip install --force-reinstall "
        f"torch=={release} --index-url https://download.pytorch.org/whl/cu126. To use the CPU, "
        'set CUDA_VISIBLE_DEVICES="".'
    )


def check_gpu(training: Training, device: torch.device) -> None:
    """Refuse a GPU that the attention kernels do not run on, before one of them fails."""
    if device.type != "cuda":
        return
    if torch.version.hip:
        raise UserError(
            "This torch is built for AMD GPUs, and the trainer calls kernels that only NVIDIA's "
            'have. To use the CPU, set CUDA_VISIBLE_DEVICES="".'
        )
    is_old = torch.cuda.get_device_capability(device) < (8, 0)
    if is_old and compute_dtype(training, device) == torch.bfloat16:
        raise UserError(
            f"The {device_name(device)} cannot compute in bfloat16, which needs an A100 or later. "
            "Set training.mixed_precision_param and training.gradient_dtype to float32."
        )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def host_memory() -> int:
    """Return the machine's bytes of memory, or the job's or container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())])


def free_host_memory() -> int:
    left = (limit - used for limit, used in _cgroup_limits())
    return min([psutil.virtual_memory().available, *left])


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and use of this process's cgroup and its parents. Slurm nests a job's."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        if "memory" in controllers.split(","):  # version 1
            root, names = "memory", ("limit_in_bytes", "usage_in_bytes", "total_")
        elif not controllers:
            root, names = "", ("max", "current", "")
        else:
            continue
        for group in (Path(own), *Path(own).parents):
            folder = _CGROUP_ROOT / root / group.relative_to("/")
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names[:2])
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # The kernel gives the page cache back when it is needed.
                cached = (stat.get(f"{names[2]}{x}_file", 0) for x in ("active", "inactive"))
                yield limit, used - sum(map(int, cached))
