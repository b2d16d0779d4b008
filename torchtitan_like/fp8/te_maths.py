"""A TE block computes Llama's block whatever model.py says, so check that the two still agree.

No TE is needed here: `_llama_block` is what TE computes, and tests/gpu holds TE to it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError
from torchtitan_like.fp8.fused import MATRICES, NORMS
from torchtitan_like.model import Llama, rope_angles

_NARROW = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "ffn_dim": 48, "vocab_size": 8}
_TOLERANCE = 1e-3  # in fp32, where equal maths agree within 1e-5


def check_te_maths(shape: Model, seq_len: int) -> None:
    if difference := block_difference(shape, seq_len):
        raise UserError(
            f"model.block = {shape.block} computes Llama's block, and this model's {difference}. "
            'Set model.block = "native", which runs model.py, in FP8 too.'
        )


@contextmanager
def narrow_model(shape: Model) -> Iterator[Llama]:
    """On the CPU, with a seed of its own, and weights large enough for a soft cap to show."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = Llama(replace(shape, **_NARROW))  # type: ignore[arg-type]
        for name, weight in model.named_parameters():
            nn.init.normal_(weight, mean=float("norm" in name), std=0.3)
        yield model


def block_difference(shape: Model, seq_len: int) -> str | None:
    """The first block whose parameters, result or gradients are not Llama's, and which it is.

    A long sample makes a window show. To keep that quick, two blocks get it, with small heads.
    """
    short = _first_difference(shape, min(seq_len, 64), shape.n_layers)
    return short or _first_difference(replace(shape, head_dim=16), min(seq_len, 8192), 2)


def _first_difference(shape: Model, tokens: int, blocks: int) -> str | None:
    differences: list[str] = []

    def compare(name: str, block: nn.Module, inputs: tuple, out: Tensor) -> Tensor:
        if what := _what_differs(block, inputs[0], out, model.shape):
            differences.append(f"layers.{name} differs in {what}")
        return torch.randn_like(out).requires_grad_()  # each block is tried at the same scale

    with narrow_model(shape) as model:
        model.layers = nn.ModuleDict(dict(islice(model.layers.items(), blocks)))
        for name, block in model.layers.items():
            block.register_forward_hook(partial(compare, name))
        model(torch.randint(model.shape.vocab_size, (1, tokens)), torch.arange(tokens)[None])
    return next(iter(differences), None)


def _what_differs(block: nn.Module, x: Tensor, out: Tensor, shape: Model) -> str | None:
    weights = dict(block.named_parameters())
    known = {*NORMS.values(), *(name for names in MATRICES.values() for name in names)}
    if differing := known ^ weights.keys():
        return ", ".join(sorted(differing))
    sources, probe = [x, *weights.values()], torch.randn_like(x)
    ours, theirs = (
        [y - x, *torch.autograd.grad(y, sources, probe, materialize_grads=True)]
        for y in (out, _llama_block(x, weights, shape))
    )
    for what, a, b in zip(["result", *["gradients"] * len(sources)], ours, theirs, strict=True):
        if not (a - b).norm() <= _TOLERANCE * b.norm():
            return f"its {what}"
    return None


def _llama_block(x: Tensor, weights: dict[str, nn.Parameter], shape: Model) -> Tensor:
    angles = rope_angles(shape, torch.arange(x.shape[1]))[:, None]

    def norm(x: Tensor, key: str) -> Tensor:
        return F.rms_norm(x, [shape.dim], weights[NORMS[key]], shape.norm_eps)

    def matmul(x: Tensor, key: str) -> Tensor:
        return F.linear(x, torch.cat([weights[name] for name in MATRICES[key]]))

    def turned(x: Tensor) -> Tensor:
        z = torch.complex(*x.chunk(2, dim=-1)) * torch.complex(angles.cos(), angles.sin())
        return torch.cat([z.real, z.imag], dim=-1)

    qkv = matmul(norm(x, "attention_norm"), "qkv")
    q, k, v = qkv.unflatten(-1, (3, shape.n_heads, shape.head_dim)).unbind(2)
    q, k, v = (each.transpose(1, 2) for each in (turned(q), turned(k), v))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + matmul(attended.transpose(1, 2).flatten(2), "proj")
    gate, value = matmul(norm(x, "ffn_norm"), "fc1").chunk(2, dim=-1)
    return x + matmul(F.silu(gate) * value, "fc2")
