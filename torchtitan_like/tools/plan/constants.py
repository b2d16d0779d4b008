"""The rates behind the planner's estimates of time: the numbers to tune.

"Measured" is on one H100 80GB HBM3 at 700 W, with torch 2.11 and Transformer Engine 2.21.
"""

# Sustained rates, as shares of the datasheet's dense BF16 rate. Measured.
BF16_MATMUL = 692 / 989
FP8_MATMUL = 1260 / 989
ATTENTION = 434 / 989  # cuDNN's, counting the causal half, and a backward as two forwards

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
GROUPED_MATMUL = 538 / 692  # of BF16_MATMUL, with 128 experts of 768. Measured.
ROUTED_PASSES = 14.0  # over the experts' rows, compiled: routing, dispatch and combine. Fitted.
HOST_LINK = 38e9  # bytes/s each way at once. Measured, on machines that gave from 26 to 46.
HOST_ADAM = 4.6e9  # parameters/s of a node's CPUs. Measured on 16 cores.
BLOCK_LAUNCH_SECONDS = 4e-3  # the host's, for a compiled block both ways. Measured under TP.
# The same under expert parallelism, where the host waits for the counts and so cannot run ahead.
# Fitted to Qwen3-30B-A3B on 8 GPUs, emulated.
EXPERT_LAUNCH_SECONDS = 13e-3

# The share of a hidden collective's time that compute loses, mostly with the SMs. Fitted to three
# emulated layouts of Llama 70B on an H200.
OVERLAP_COST = 0.2
# The share of tensor parallelism's time on the wire that async-TP saves, after what its smaller
# matmuls cost. Fitted to Llama 70B at TP 8, emulated.
ASYNC_TP_HIDES = 0.25
# The share of TP's and EP's time on the wire that the passes wait for, by parallelism.overlap.
# Not measured: these are from the simulation in parallel/overlap.py, for Llama 8B at TP 8.
OVERLAP_WAITS = {"none": 1.0, "reorder": 0.5, "halves": 0.2}
NETWORK_EFFICIENCY = 46 / 50  # of a card's nominal speed, as in emulation/presets/h100.toml
# With a block's passes shorter than this, the host may set the speed, and hosts differ.
SHORT_BLOCK_SECONDS = 4 * BLOCK_LAUNCH_SECONDS

# How much shorter and how much longer than its estimate a step may be, by what its layout uses.
# docs/planning.md has the errors that these cover.
ERRORS = {
    "compute": (0.05, 0.07),
    "links": (0.1, 0.25),
    "host": (0.1, 0.5),
    "async_tp": (0.1, 0.5),
    "experts": (0.2, 0.4),
    "offload": (0.05, 0.45),
}

# All assumed.
CONTEXT_PASSES = 16.0  # over queries and gathered keys: ordering pieces, and joining two parts
ADAPTER_PASSES = 3.5  # over a block's activations: three over each matrix's input and result
FP32_MATMUL = 0.05  # of the BF16 rate: fp32 does not use the tensor cores
MEMORY_EFFICIENCY = 0.9  # of the datasheet's bandwidth
