"""The gated delta rule (arXiv:2412.06464), in plain torch and through the kernels of `fla-core`.

Each head keeps a matrix S, [key_dim, value_dim]. A token first decays it, then moves what S holds
under the token's key towards the token's value, and then reads it with its query:

    S = exp(log_decay) * S
    S = S + outer(k, write * (v - k @ S))
    out = q @ S / sqrt(key_dim)

Queries and keys are [batch, seq, key_heads, key_dim], and the values may have a multiple of their
heads. `log_decay` and `write` are [batch, seq, value_heads], in fp32. A `log_decay` of -inf wipes
the state. That is how a document starts, so no kernel needs the documents' offsets.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.errors import UserError

_CHUNK = 64  # tokens
# The kernels subtract running sums of `log_decay`, which must be finite, and small enough for fp32
# to resolve the other terms. This leaves 1e-13 of a state, a million times below fp32's rounding.
_WIPE = -30.0


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor) -> Tensor:
    """Run the rule from an empty state. The meta device, which estimates use, stands for a GPU."""
    if q.device.type == "cpu" or q.dtype.itemsize > 2:
        return in_chunks(q, k, v, log_decay, write)[0]
    return in_kernels(q, k, v, log_decay, write)


def flops_per_token(key_dim: int, value_dim: int) -> int:
    """Count one head's forward and backward: three products with the state, as written above."""
    return 18 * key_dim * value_dim


def in_chunks(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the result and the last state, [batch, value_heads, key_dim, value_dim].

    Inside a chunk, what each token adds to the state depends linearly on what the earlier ones add.
    So one triangular solve finds all of it, and only the chunks have to run in turn.
    """
    dtype, (batch, seq, heads, value_dim), key_dim = v.dtype, v.shape, k.shape[-1]
    size = min(_CHUNK, seq)

    def chunked(x: Tensor) -> Tensor:
        """[batch, seq, heads, n] -> [batch, heads, chunks, size, n]. Padding changes no state."""
        x = x.float().repeat_interleave(heads // x.shape[2], dim=2).transpose(1, 2)
        return F.pad(x, (0, 0, 0, -seq % size)).unflatten(2, (-1, size))

    q, k, v, log_decay, write = map(chunked, (q, k, v, log_decay[..., None], write[..., None]))
    from_start = log_decay.cumsum(dim=-2).exp()
    # decay[i, j] is what token i still has of token j. Each is its own sum, because differences of
    # running sums would lose precision, and are undefined behind -inf.
    is_later = torch.ones(size, size, dtype=torch.bool, device=q.device).tril(-1)
    decay = torch.where(is_later, log_decay, 0).cumsum(dim=-2).exp().tril()
    overlap, scores = write * decay * (k @ k.mT), decay * (q @ k.mT)
    targets = write * torch.cat([v, from_start * k], dim=-1)
    solved = torch.linalg.solve_triangular(overlap, targets, upper=False, unitriangular=True)
    from_values, from_state = solved.split([value_dim, key_dim], dim=-1)
    queries, keys = from_start * q, (decay[..., -1, :, None] * k).mT

    state = q.new_zeros(batch, heads, key_dim, value_dim) if state is None else state
    results = []
    by_chunk = (from_values, from_state, queries, scores, keys, from_start[..., -1:, :])
    for own, inherited, query, score, key, kept in zip(
        *(x.unbind(2) for x in by_chunk), strict=True
    ):
        added = own - inherited @ state
        results.append(query @ state + score @ added)
        state = kept * state + key @ added
    out = torch.cat(results, dim=2)[:, :, :seq].transpose(1, 2) * key_dim**-0.5
    return out.to(dtype), state


def in_kernels(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor) -> Tensor:
    return _forward(q, k, v, log_decay.clamp(min=_WIPE), write)[0]


@cache
def _kernels() -> tuple[Any, Any]:
    """Import fla's forward and backward. Its public function would break a compiled graph."""
    try:
        from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
        from fla.ops.gated_delta_rule.chunk_bwd_wy import chunk_gated_delta_rule_bwd_kernel_wy_dqkg
        from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd
        from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1
    except ImportError as error:
        raise UserError(
            f"On a GPU, Gated DeltaNet needs the kernels of fla-core, which do not import "
            f"({error}). Run: pip install 'fla-core>=0.6.2,<0.7'"
        ) from None
    if IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1:
        # There, Triton miscompiles this kernel's predecessor at a tile of 64 key features, and not
        # at 32 or 128 (fla-org/flash-linear-attention#640). So the autotuner may not choose 64.
        tuner = chunk_gated_delta_rule_bwd_kernel_wy_dqkg.fn
        tuner.configs = [config for config in tuner.configs if config.kwargs["BK"] != 64]
    return chunk_gated_delta_rule_fwd, chunk_gated_delta_rule_bwd


@torch.library.custom_op("torchtitan_like::delta_rule", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, and for the backward each chunk's running decay and solved matrix."""
    inputs = (x.contiguous() for x in (q, k, v, log_decay, write))
    decays, out, solved, *_ = _kernels()[0](*inputs, k.shape[-1] ** -0.5, None, False)
    return out, decays, solved


@torch.library.custom_op("torchtitan_like::delta_rule_backward", mutates_args=())
def _backward(grad: Tensor, saved: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    saved, scale = [x.contiguous() for x in saved], saved[1].shape[-1] ** -0.5
    dq, dk, dv, write_grad, decay_grad, *_ = _kernels()[1](
        *saved, scale, None, grad.contiguous(), None
    )
    return dq, dk, dv, decay_grad, write_grad


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    (q, k, v, _, write), (_, decays, solved) = inputs, output
    ctx.save_for_backward(q, k, v, decays, write, solved)
    ctx.mark_non_differentiable(decays, solved)


def _results_like(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, write: Tensor) -> tuple:
    return v.new_empty(v.shape), write.new_empty(write.shape), k.new_empty(*write.shape, _CHUNK)


_forward.register_autograd(
    lambda ctx, grad, *_: _backward(grad, [*ctx.saved_tensors]), setup_context=_save
)
_forward.register_fake(_results_like)
_backward.register_fake(lambda _, saved: tuple(x.new_empty(x.shape) for x in saved[:5]))


def check_kernels(
    key_heads: int, value_heads: int, key_dim: int, value_dim: int, device: torch.device
) -> None:
    """Refuse kernels whose results or gradients are not the plain form's, here and at these sizes.

    Triton has miscompiled some of fla's kernels on Hopper, depending on the tile and the version.
    fla tunes its kernels in their first call, so this tries the tiles that the run then uses.
    """
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(1, 32 * _CHUNK + 7, *shape, generator=generator, device=device)

    q, k = (F.normalize(random(key_heads, key_dim), dim=-1).bfloat16() for _ in range(2))
    v, grad = (random(value_heads, value_dim).bfloat16() for _ in range(2))
    log_decay, write = -0.05 * random(value_heads).abs(), random(value_heads).sigmoid()
    log_decay[:, [70, 71, 4 * _CHUNK]] = -torch.inf
    inputs = [x.requires_grad_() for x in (q, k, v, log_decay, write)]
    found, expected = (
        (out, *torch.autograd.grad(out, inputs, grad))
        for out in (in_kernels(*inputs), in_chunks(*inputs)[0])
    )
    names = ("result", *(f"gradient of {name}" for name in ("q", "k", "v", "log_decay", "write")))
    for name, ours, plain in zip(names, found, expected, strict=True):
        error = (ours.float() - plain.float()).norm() / plain.float().norm()
        if not error < 0.03:
            raise UserError(
                f"fla-core's kernels for Gated DeltaNet are wrong on this GPU: their {name} is off "
                f"by {error:.0%}. Install a torch with Triton 3.7.1 or later, or set "
                'training.mixed_precision_param = "float32", which does not use them.'
            )
