"""Initial weights, which depend only on the seed and the parameter's name.

A parameter is drawn in blocks of rows, each from its own generator, so a rank draws little more
than it keeps. The draws run on the CPU, which makes them the same on every kind of device.
"""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from torchtitan_like.config import Config
from torchtitan_like.launcher import cores, ranks_here
from torchtitan_like.model.description import describe
from torchtitan_like.model.weights import initial_distribution

_BLOCK_VALUES = 2**20


def initialize(config: Config, name: str, region: tuple[range, ...], out: Tensor) -> None:
    weight = describe(config.model, config.tuning).weights[name]
    mean, std = initial_distribution(config.model, weight)
    fill_normal(out, weight.shape, region, mean=mean, std=std, seed=config.debug.seed, name=name)


def fill_normal(
    out: Tensor,
    shape: tuple[int, ...],
    region: tuple[range, ...],
    *,
    mean: float,
    std: float,
    seed: int,
    name: str,
) -> None:
    """Fill `out` with the `region` of the whole parameter."""
    if std == 0 or out.numel() == 0:
        out.fill_(mean)
        return
    rows, *columns = region
    block_rows = max(1, _BLOCK_VALUES // math.prod(shape[1:]))
    name_key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:16])

    def fill(block: int) -> None:
        top = block * block_rows
        start, stop = max(top, rows.start), min(top + block_rows, rows.stop)
        generator = np.random.default_rng([name_key, block, seed])
        values = generator.standard_normal((stop - top, *shape[1:]), dtype=np.float32)
        kept = values[start - top :, *(slice(each.start, each.stop) for each in columns)]
        out[start - rows.start : stop - rows.start] = torch.from_numpy(kept * std + mean)

    threads = max(1, cores() // ranks_here())
    with ThreadPoolExecutor(min(threads, 32)) as pool:
        list(pool.map(fill, range(rows.start // block_rows, math.ceil(rows.stop / block_rows))))
