"""What a run needs when one rank stands for a whole job, with emulated links or free ones."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from torchtitan_like.checkpoint.record import CONFIG
from torchtitan_like.config import Config
from torchtitan_like.config.sources import read_toml
from torchtitan_like.errors import UserError
from torchtitan_like.model.moe import MoE


def refuse_a_real_runs_folder(config: Config) -> None:
    """Keep this run's meaningless config, metrics and curves from replacing a real run's."""
    folder = Path(config.job.dump_folder)
    if not (folder / CONFIG).is_file():
        return
    if read_toml(folder / CONFIG).get("comm", {}).get("mode", "default") == "default":
        raise UserError(
            f"{folder} holds a real run, whose config and metrics this one would replace with "
            f"meaningless ones. Give it a folder of its own: --job.dump_folder {folder}_emulated."
        )


def even_out_routing(parts: Iterable[nn.Module], config: Config) -> None:
    """Spread the tokens over the experts, where no exchange of counts lets the emulator do that.

    A gathered router is copies of this rank's rows, and would pick the same few experts.
    """
    is_split = config.parallelism.expert_parallel_degree > 1
    if config.comm.even_routing and not (is_split and config.overlap == "none"):
        for module in (module for part in parts for module in part.modules()):
            if isinstance(module, MoE):
                module.pick = partial(_at_random if is_split else _in_turn, module.k)


def _in_turn(k: int, scores: Tensor) -> Tensor:
    tokens, experts = scores.shape
    return torch.arange(tokens * k, device=scores.device).view(tokens, k) % experts


def _at_random(k: int, scores: Tensor) -> Tensor:
    """Pick by a hash. Dealt in turn, a token's experts would share a rank, and be sent as one."""
    prime, places = 2**31 - 1, torch.arange(scores.numel(), device=scores.device)
    squares = places * places % prime * 48271 % prime
    return (squares * squares % prime).view(scores.shape).topk(k).indices
