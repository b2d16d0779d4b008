"""Every number in the estimates that does not follow from the code: the ones to tune.

"Measured" is on one H100 80GB HBM3 at 700 W, with torch 2.11 and Transformer Engine 2.21.
"""

from dataclasses import dataclass

GIB = 2**30

# Memory. All assumed.
ALLOCATOR_SLACK = 0.02  # reserved and unused, as a share of the tensors, with expandable segments
WORKSPACES = 0.25 * GIB  # cuBLAS's and cuDNN's, which come from torch's allocator
CUDA_CONTEXT = 1.0 * GIB  # outside the allocator, and so outside peak_memory_gib
NCCL_BUFFERS = 2.0 * GIB  # the same, with more than one rank
AUTO_MARGIN = 0.05  # of the GPU, which automatic offload and recompute leave free for error

# Sustained rates, as shares of the datasheet's dense BF16 rate. Measured.
BF16_MATMUL = 692 / 989
FP8_MATMUL = 1260 / 989
ATTENTION = 434 / 989  # cuDNN's, counting the causal half, and a backward as two forwards
FLASH_ATTENTION = 260 / 989  # what the native block calls under context parallelism

# What a block does besides matmuls and attention, in passes over its activations. Fitted to the
# measured time of a Llama 8B block, but for the two eager ones, which are assumed.
PASSES = {
    "eager": 10.0,
    "compiled": 3.8,
    "torchao-eager": 45.0,
    "torchao": 8.7,
    "te": 4.2,
    "delayed": 5.9,
    "current": 7.6,
    "block": 12.0,
}
HOST_LINK = 38e9  # bytes/s each way at once. Measured, on machines that gave from 26 to 46.
HOST_ADAM = 4.6e9  # parameters/s of a node's CPUs. Measured on 16 cores.
BLOCK_LAUNCH_SECONDS = 4e-3  # the host's, for a compiled block both ways. Measured under TP.

# All assumed.
FP32_MATMUL = 0.05  # of the BF16 rate: fp32 does not use the tensor cores
MEMORY_EFFICIENCY = 0.9  # of the datasheet's bandwidth
LINK_EFFICIENCY = 0.75  # of a link's nominal speed
HOP_SECONDS = {"node": 1e-6, "network": 5e-6}  # for each rank of a ring
COLLECTIVE_SECONDS = 10e-6  # to start one
ASYNC_TP_HIDES = 0.5  # of tensor parallelism's time on the wire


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
    "H200 NVL": Gpu(835e12, 139.7 * GIB, 4.8e12, 64e9),
    "H200": Gpu(989e12, 139.7 * GIB, 4.8e12, 450e9),
    "GH200": Gpu(989e12, 94.5 * GIB, 4.0e12, 450e9),
    "A100": Gpu(312e12, 79.1 * GIB, 2.0e12, 300e9, has_fp8=False),
    "GB200": Gpu(2500e12, 184.0 * GIB, 8.0e12, 900e9),
    "B200": Gpu(2250e12, 178.3 * GIB, 7.7e12, 900e9),
    "L40S": Gpu(362e12, 44.4 * GIB, 0.864e12, 32e9),
}


def find_gpu(name: str) -> Gpu | None:
    words = set(name.upper().replace("-", " ").split())
    return next((gpu for known, gpu in GPUS.items() if words >= set(known.upper().split())), None)


def peak_flops(gpu_name: str) -> float | None:
    gpu = find_gpu(gpu_name)
    return gpu.flops if gpu else None
