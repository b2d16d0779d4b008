"""SmolLM3: a Llama in which some layers have no RoPE."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchtitan_like.config import Config
from torchtitan_like.config.families import Family
from torchtitan_like.config.keys import key
from torchtitan_like.config.schema import Model
from torchtitan_like.families.shared import PLAIN_ROPE
from torchtitan_like.formats.hugging_face import mapping
from torchtitan_like.model import Attention, Block
from torchtitan_like.model.context import Context


@dataclass(frozen=True, kw_only=True)
class Keys:
    """SmolLM3's own keys."""

    layers_without_rope: tuple[int, ...] = key((), "The layers without RoPE, counted from 0.")


@dataclass(frozen=True, kw_only=True)
class Shape(Model):
    smollm3: Keys


class AttentionWithoutRope(Attention):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        by_head = (*context.positions.shape, -1, self.head_dim)
        q, k, v = (linear(x).view(by_head) for linear in (self.wq, self.wk, self.wv))
        return self.wo(self.attend(q, k, v, context).reshape(*x.shape[:-1], -1))


class SmolBlock(Block):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__(shape, layer)
        if layer in shape.smollm3.layers_without_rope:
            self.attention = AttentionWithoutRope(shape, shape.window(layer))


def _problems(config: Config) -> Iterator[str]:
    shape: Any = config.model
    for layer in shape.smollm3.layers_without_rope:
        if not 0 <= layer < shape.n_layers:
            yield (
                f"model.smollm3.layers_without_rope has {layer}, but layers go from 0 to "
                f"{shape.n_layers - 1}."
            )


def _read(theirs: dict[str, Any]) -> dict[str, Any]:
    has_rope = theirs["no_rope_layers"]  # despite its name, it has a 1 for each layer with RoPE
    layers = range(theirs["num_hidden_layers"])
    return {
        **mapping.read_windows(theirs),
        **mapping.read_attention_bias(theirs),
        "ffn_bias": theirs["mlp_bias"],
        "smollm3.layers_without_rope": [layer for layer in layers if not has_rope[layer]],
    }


def _write(shape: Shape) -> dict[str, Any]:
    without = shape.smollm3.layers_without_rope
    return {
        **mapping.named("smollm3", "SmolLM3"),
        "attention_bias": shape.qkv_bias,
        "mlp_bias": shape.ffn_bias,
        "no_rope_layers": [int(layer not in without) for layer in range(shape.n_layers)],
        "layer_types": mapping.layer_types(shape),
        "sliding_window": shape.sliding_window,
        "use_sliding_window": bool(shape.sliding_window),
    }


_BASE = PLAIN_ROPE | {"tie_embeddings": True, "norm_eps": 1e-6, "rope_theta": 5e6, "n_heads": 16}
_BASE |= {"n_kv_heads": 4, "smollm3.layers_without_rope": lambda layer: layer % 4 == 3}

FAMILY = Family(
    block=SmolBlock,
    shape=Shape,
    fixed={"qk_norm": False, "n_experts": 0},
    problems=_problems,
    hugging_face=mapping.HuggingFace(_read, _write),
    flavors={
        "debugmodel": dict(_BASE, dim=256, n_layers=4, ffn_dim=768, vocab_size=2048),
        "3B": dict(_BASE, dim=2048, n_layers=36, ffn_dim=11008, vocab_size=128256),
    },
)
