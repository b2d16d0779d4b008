"""Muon: Nesterov momentum, orthogonalised by Newton-Schulz iterations, then a step with decay.

The gradient's own memory carries the update from each of those three to the next. So the first and
the last are elementwise, and stream through the device like AdamW when the state is offloaded.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.config.schema import Optimizer
from torchtitan_like.optim.fused import Scalar, fuse

STATE = ("momentum",)
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # as in torch.optim.Muon
_GRAM_PAYS_ABOVE = 1.5  # the ratio of a matrix's sides at which both methods take equal FLOPs
_ADAMW_RMS = 0.2  # of a typical update of AdamW's. Matching it lets one rate and decay serve both.


def make_momentum(
    s: Optimizer, backend: str | None, clip: Scalar, device: torch.device
) -> Callable:
    return fuse(_add_momentum, [clip, s.momentum], backend, device, amax=False)


def _add_momentum(scalars: Any, grad: Tensor, momentum: Tensor) -> None:
    clipped, kept = grad.float() * scalars[0], scalars[1]
    momentum.copy_(clipped + (momentum - clipped) * kept)
    grad.copy_(clipped + (momentum - clipped) * kept)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [count, rows, columns] near to one size."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    # A CPU's long fp32 sums drift, and differently for each size of batch.
    norms = torch.linalg.vector_norm(x, dim=(1, 2), dtype=None if x.is_cuda else torch.float64)
    x = _iterate(x / norms.clamp(min=1e-7).type_as(x)[:, None, None])
    return x.mT if is_tall else x


def orthogonalise_by_gram(matrices: Tensor) -> Tensor:
    """Do the same in place, with fewer FLOPs and less rounding, by Gram Newton-Schulz.

    The method is from github.com/Dao-AILab/gram-newton-schulz.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    if wide.shape[2] <= _GRAM_PAYS_ABOVE * wide.shape[1]:
        wide.copy_(_iterate(_normalised(wide)))
        return matrices
    # Rounding gives a Gram matrix small negative eigenvalues, which each iteration multiplies by
    # 12. So it is computed afresh after two iterations.
    x = _normalised(wide)
    x = _gram_factor(x @ x.mT, 2) @ x
    factor = _gram_factor(x @ x.mT, _ITERATIONS - 2).mul_(_gain(x))
    return matrices.copy_(x.mT @ factor.mT if is_tall else factor @ x)


def _normalised(x: Tensor) -> Tensor:
    """Divide by the norms, into fp16 in place of BF16: the range is now small, and bits matter."""
    wide_sum = torch.float32 if x.is_cuda else torch.float64
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=wide_sum)
    out = torch.empty_like(x, dtype=torch.float16 if x.dtype == torch.bfloat16 else x.dtype)
    return torch.div(x, norms.float().clamp(min=1e-7), out=out)


def _gain(x: Tensor) -> float:
    return _ADAMW_RMS * math.sqrt(x.shape[2])


def _iterate(x: Tensor) -> Tensor:
    """Repeat X <- (a + b R + c R^2) X, where R = X X^T, and apply the gain. X is not tall."""
    a, b, c = _QUINTIC
    for left in reversed(range(_ITERATIONS)):
        gram, gain = x @ x.mT, 1 if left else _gain(x)
        x = torch.baddbmm(
            x, gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a * gain, alpha=gain
        )
    return x


def _gram_factor(gram: Tensor, iterations: int) -> Tensor:
    """Given R = X X^T, return the square Q for which Q X is X after that many iterations.

    An iteration multiplies X by P = a + b R + c R^2. So it takes Q to P Q and R to P R P, and X
    itself is not needed. P's term `a` is added inside each product, which rounds less.
    """
    a, b, c = _QUINTIC
    terms = gram.baddbmm(gram, gram, beta=b, alpha=c)  # P without a
    factor = terms.clone()
    factor.diagonal(dim1=1, dim2=2).add_(a)
    for _ in range(iterations - 1):
        gram = gram.baddbmm(gram, terms, beta=a)
        gram = gram.baddbmm(terms, gram, beta=a)
        terms = gram.baddbmm(gram, gram, beta=b, alpha=c)
        factor = factor.baddbmm(terms, factor, beta=a)
    return factor


def newton_schulz_cost(shape: tuple[int, ...], by_gram: bool = False) -> int:
    """Count the multiply-adds of all iterations on a matrix."""
    short, long = min(shape), max(shape)
    plain = _ITERATIONS * short**2 * (2 * long + short)
    return min(plain, short**2 * (4 * long + 14 * short)) if by_gram else plain


def make_update(
    s: Optimizer,
    backend: str | None,
    lr: float,
    _clip: Scalar,
    _count: int,
    device: torch.device,
    amax: bool,
) -> Callable:
    return fuse(_step_and_cast, [1 - lr * s.weight_decay, lr], backend, device, amax)


def _step_and_cast(scalars: Any, update: Tensor, master: Tensor, *copies: Tensor) -> Tensor | None:
    master.copy_(master * scalars[0] - update.float() * scalars[1])
    for copy in copies:
        copy.copy_(master)
    return None if copies else master
