"""The numbers in the memory estimate that do not follow from the code, and GPU datasheets."""

from dataclasses import dataclass

GIB = 2**30

# Memory. All assumed.
ALLOCATOR_SLACK = 0.02  # reserved and unused, as a share of the tensors, with expandable segments
WORKSPACES = 0.25 * GIB  # cuBLAS's and cuDNN's, which come from torch's allocator
CUDA_CONTEXT = 1.0 * GIB  # outside the allocator, and so outside peak_memory_gib
NCCL_BUFFERS = 2.0 * GIB  # the same, with more than one rank
AUTO_MARGIN = 0.05  # of the GPU, which automatic offload and recompute leave free for error

# What `compile.enable = "auto"` weighs. All assumed.
COMPILE_SECONDS = 45  # for the blocks, the loss and the update
EAGER_MFU, COMPILED_MFU = 0.25, 0.42
UNKNOWN_GPU_FLOPS = 150e12  # of a GPU that is not listed below, which is mostly a desktop's


@dataclass(frozen=True)
class Gpu:
    flops: float  # dense BF16, a second
    memory: float  # bytes that CUDA reports
    bandwidth: float  # of that memory, in bytes/s
    link: float  # to the node's other GPUs, in bytes/s each way
    has_fp8: bool = True


# NVIDIA's nominal figures, by words in the GPU's name. The first match counts.
GPUS = {
    "H100 NVL": Gpu(835e12, 93.0 * GIB, 3.9e12, 64e9),
    "H100 PCIe": Gpu(756e12, 79.1 * GIB, 2.0e12, 64e9),
    "H100": Gpu(989e12, 79.1 * GIB, 3.35e12, 450e9),
    "H800 PCIe": Gpu(756e12, 79.1 * GIB, 2.0e12, 64e9),
    "H800": Gpu(989e12, 79.1 * GIB, 3.35e12, 200e9),
    "H20": Gpu(148e12, 95.0 * GIB, 4.0e12, 450e9),
    "H200 NVL": Gpu(835e12, 139.7 * GIB, 4.8e12, 64e9),
    "H200": Gpu(989e12, 139.7 * GIB, 4.8e12, 450e9),
    "GH200": Gpu(989e12, 94.5 * GIB, 4.0e12, 450e9),
    "A100": Gpu(312e12, 79.1 * GIB, 2.0e12, 300e9, has_fp8=False),
    "GB200": Gpu(2500e12, 184.0 * GIB, 8.0e12, 900e9),
    "B200": Gpu(2250e12, 178.3 * GIB, 7.7e12, 900e9),
    "GB300": Gpu(2500e12, 276.5 * GIB, 8.0e12, 900e9),
    "B300": Gpu(2250e12, 267.6 * GIB, 7.7e12, 900e9),
    "L40S": Gpu(362e12, 44.4 * GIB, 0.864e12, 32e9),
}


def find_gpu(name: str) -> Gpu | None:
    words = set(name.upper().replace("-", " ").split())
    return next((gpu for known, gpu in GPUS.items() if words >= set(known.upper().split())), None)


def peak_flops(gpu_name: str) -> float | None:
    gpu = find_gpu(gpu_name)
    return gpu.flops if gpu else None
