"""What folding saves one rank of TP 8, at 8B's width and 8,192 tokens a sample.

The process group is fake, so this is one rank's compute with no communication.
"""

import statistics
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.model import rope_angles
from torchtitan_like.train import build

_RANKS = 8
_JOB = (
    "--model.flavor 8B --model.n_layers 1 --model.vocab_size 256 --training.seq_len 8192 "
    f"--parallelism.tensor_parallel_degree {_RANKS} --comm.mode fake_backend"
)
_ROUNDS, _PASSES = 7, 20


def compare_folding(overrides: list[str]) -> None:
    if not torch.cuda.is_available():
        raise UserError("The folding workload times GPU kernels, and this machine has no GPU.")
    print("forward and backward, ms     unfolded   folded   saved")
    for compiled, batch in product((False, True), (1, 2)):
        torch.compiler.reset()
        unfolded, folded = (_passes(fold, batch, compiled, overrides) for fold in (False, True))
        for name in folded:
            # In turns, so that a drift in the GPU's clock falls on both alike.
            rounds = [(_time(unfolded[name]), _time(folded[name])) for _ in range(1 + _ROUNDS)]
            slow, fast = map(statistics.median, zip(*rounds[1:], strict=True))
            label = f"{name}, batch {batch}, {'compiled' if compiled else 'eager'}"
            print(f"{label:<32}{slow:5.2f}{fast:9.2f}{1 - fast / slow:8.1%}", flush=True)


def _passes(fold: bool, batch: int, compiled: bool, overrides: list[str]) -> dict[str, Callable]:
    flags = [
        f"--parallelism.fold_batch_sequence={fold}",
        f"--training.local_batch_size={batch}",
        f"--compile.enable={compiled}",
    ]
    config = load_config([*_JOB.split(), *flags, *overrides], _RANKS)
    block, seq_len = build(config).parts[0].layers["0"], config.training.seq_len
    feed_forward = block.get_submodule("feed_forward")
    x = torch.randn(batch, seq_len // _RANKS, config.model.dim, device="cuda", dtype=torch.bfloat16)
    x = (x.flatten(0, 1) if fold else x).clone().requires_grad_()
    positions = torch.arange(seq_len, device="cuda").expand(batch, seq_len)
    angles = rope_angles(config.model, positions)[:, :, None]

    def both_ways(forward: Callable, *rest: Tensor) -> Callable:
        return lambda: torch.autograd.grad(
            forward(x, *rest), [x, *block.parameters()], x.detach(), allow_unused=True
        )

    alone = torch.compile(feed_forward, dynamic=False) if compiled else feed_forward
    return {"feed-forward": both_ways(alone), "block": both_ways(block, angles.cos(), angles.sin())}


def _time(run: Callable) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(_PASSES):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / _PASSES
