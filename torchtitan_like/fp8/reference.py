"""Checks that the model still computes what a TE block and an export both assume.

Transformer Engine (TE) and `transformers` compute Llama, with the options in [model], whatever a
fork does to the model's code. `_llama_block` is their block,
written independently of ours, and the tests hold both to it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.config.weights import block_weights
from torchtitan_like.errors import UserError
from torchtitan_like.model import Llama, rope_angles, rope_gain

_NARROW = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "ffn_dim": 48, "vocab_size": 8}
_NARROW |= {"expert_ffn_dim": 8}
_TOLERANCE = 1e-3  # in fp32, where equal maths agree within 1e-5


def check_te_maths(shape: Model, seq_len: int) -> None:
    if difference := block_difference(shape, seq_len):
        raise UserError(
            f"model.block = {shape.block} computes Llama's block, and this model's {difference}. "
            'Set model.block = "native", which runs the model\'s own code, in FP8 too.'
        )


def check_is_llama(shape: Model, seq_len: int) -> None:
    if difference := block_difference(shape, seq_len) or _difference_outside_blocks(shape):
        raise UserError(
            f"transformers would run the export as a Llama, and this model's {difference}. To "
            "export it as another architecture, see docs/forking.md."
        )


@contextmanager
def narrow_model(shape: Model, device: str = "cpu") -> Iterator[Llama]:
    """Build a narrow copy from a private seed, with weights large enough for a soft cap to show."""
    with torch.random.fork_rng([] if device == "cpu" else [torch.cuda.current_device()]):
        torch.default_generator.manual_seed(0)
        model = Llama(replace(shape, **_NARROW))  # type: ignore[arg-type]
        for name, weight in model.named_parameters():
            nn.init.normal_(weight, mean=float("norm" in name), std=0.3)
        yield model.to(device)


def block_difference(shape: Model, seq_len: int) -> str | None:
    """Name the first block whose parameters, result or gradients are not Llama's.

    Every block is also run at the full length, since a window may be in some layers only. To keep
    that quick it is a forward with small heads, on a GPU if there is one.
    """
    if difference := _first_difference(shape, min(seq_len, 64), "cpu"):
        return difference
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.no_grad():
        return _first_difference(replace(shape, head_dim=16), seq_len, device)


def _first_difference(shape: Model, tokens: int, device: str) -> str | None:
    differences: list[str] = []

    def compare(name: str, block: nn.Module, inputs: tuple, result: Any) -> Tensor:
        out, _, picked = result if isinstance(result, tuple) else (result, None, 0)
        if what := _what_differs(block, int(name), inputs[0], out, picked, model.shape):
            differences.append(f"layers.{name} differs in {what}")
        return torch.randn_like(out).requires_grad_()  # each block is tried at the same scale

    with narrow_model(shape, device) as model:
        for name, block in model.layers.items():
            block.register_forward_hook(partial(compare, name))
        ids = torch.randint(model.shape.vocab_size, (1, tokens), device=device)
        model(ids, torch.arange(tokens, device=device)[None])
    return next(iter(differences), None)


def _what_differs(
    block: nn.Module, layer: int, x: Tensor, out: Tensor, picked: Any, shape: Model
) -> str | None:
    weights = dict(block.named_parameters())
    if differing := {spec.name for spec in block_weights(shape, shape.is_sparse(layer))} ^ {
        *weights
    }:
        return ", ".join(sorted(differing))
    expected = _llama_block(x, weights, shape, layer, picked)
    pairs = [("result", out - x, expected - x)]
    if torch.is_grad_enabled():
        sources, probe = [x, *weights.values()], torch.randn_like(x)
        grads = (
            torch.autograd.grad(y, sources, probe, materialize_grads=True) for y in (out, expected)
        )
        pairs += [("gradients", a, b) for a, b in zip(*grads, strict=True)]
    for what, ours, theirs in pairs:
        if not (ours - theirs).norm() <= _TOLERANCE * theirs.norm():
            return f"its {what}"
    return None


def _llama_block(
    x: Tensor, weights: dict[str, nn.Parameter], shape: Model, layer: int, picked: Any = 0
) -> Tensor:
    places = torch.arange(x.shape[1], device=x.device)
    angles = rope_angles(shape, places)[:, None]

    def stacked(group: str) -> Tensor:
        return torch.cat([weights[s.name] for s in block_weights(shape) if s.te_group == group])

    def normed(x: Tensor, norm: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], stacked(norm), shape.norm_eps)

    def rotated(x: Tensor) -> Tensor:
        z = torch.complex(*x.chunk(2, dim=-1)) * torch.complex(angles.cos(), angles.sin())
        return torch.cat([z.real, z.imag], dim=-1) * rope_gain(shape)

    qkv = normed(x, "attention_norm") @ stacked("qkv").T
    qkv = qkv + stacked("qkv_bias") if shape.qkv_bias else qkv
    q, k, v = qkv.unflatten(-1, (3, shape.n_heads, shape.head_dim)).unbind(2)
    q, k = (normed(q, "q_norm"), normed(k, "k_norm")) if shape.qk_norm else (q, k)
    q, k, v = (each.transpose(1, 2) for each in (rotated(q), rotated(k), v))
    seen = None
    if window := shape.window(layer):
        seen = (places <= places[:, None]) & (places > places[:, None] - window)
    attended = F.scaled_dot_product_attention(q, k, v, seen, is_causal=seen is None)
    x = x + attended.transpose(1, 2).flatten(2) @ stacked("proj").T
    x = x + stacked("wo_bias") if shape.wo_bias else x
    if shape.is_sparse(layer):
        return x + _mixture(normed(x, "ffn_norm")[0], weights, shape, picked)
    b1, b3, b2 = (weights.get(f"feed_forward.w{number}.bias", 0) for number in (1, 3, 2))
    gate, value = (normed(x, "ffn_norm") @ stacked("fc1").T).chunk(2, dim=-1)
    return x + (F.silu(gate + b1) * (value + b3)) @ stacked("fc2").T + b2


def _mixture(x: Tensor, weights: dict[str, nn.Parameter], shape: Model, picked: Any) -> Tensor:
    """Run every expert on every token. A near tie goes to the expert that the model `picked`."""
    logits = x @ weights["moe.router.weight"].T
    top = (logits + 1e-3 * picked).topk(shape.experts_per_token).indices
    gates = logits.softmax(dim=1) * torch.zeros_like(logits).scatter(1, top, 1)
    gates = gates / gates.sum(dim=1, keepdim=True) if shape.router_renormalize else gates
    w1, w3, w2 = (weights[f"moe.experts.w{number}.weight"] for number in (1, 3, 2))
    hidden = (F.silu(x @ w1.T) * (x @ w3.T)).unflatten(1, (shape.n_experts, -1)) * gates[..., None]
    return torch.einsum("teh,edh->td", hidden, w2.unflatten(0, (shape.n_experts, -1)))


@torch.no_grad()
def _difference_outside_blocks(shape: Model) -> str | None:
    with narrow_model(shape) as model:
        ids = positions = torch.arange(model.shape.vocab_size)[None]
        logits = model(ids, positions)
    x = model.tok_embeddings.weight[ids]
    for name, block in model.layers.items():
        x = _llama_block(x, dict(block.named_parameters()), model.shape, int(name))
    x = F.rms_norm(x, [model.shape.dim], model.norm.weight, shape.norm_eps)
    output = model.tok_embeddings if shape.tie_embeddings else model.output
    same = (logits - x @ output.weight.T).norm() <= _TOLERANCE * logits.norm()
    return None if same else "forward differs outside its blocks"
