"""OLMo 2 and 3: norms after the branches, and one norm across all heads of queries and of keys.

OLMo 3 adds a window to three layers of four. Those layers keep RoPE unscaled.
"""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.cluster.collectives import CopyToRegion, Group, ReduceFromRegion
from torchtitan_like.config.families import Family
from torchtitan_like.config.schema import Model
from torchtitan_like.families.shared import PLAIN_ROPE, all_but_every, unscaled_rope
from torchtitan_like.formats.hugging_face import mapping
from torchtitan_like.model import Attention, Block, BlockOutput, FeedForward, Llama
from torchtitan_like.model.context import Context, ContextBuilder
from torchtitan_like.model.rope import rotate
from torchtitan_like.model.styles import Colwise, Plan


class WideNorm(nn.RMSNorm):
    """An RMSNorm over features that tensor parallelism splits. Only a sum of squares travels."""

    split_over: Group | None = None

    def forward(self, x: Tensor) -> Tensor:
        if (group := self.split_over) is None:
            return super().forward(x)
        squares = x.float().square().sum(dim=-1, keepdim=True)
        # Each rank uses the total for other features, so its gradient is a sum over ranks too.
        squares = CopyToRegion.apply(ReduceFromRegion.apply(squares, group), group)
        mean = squares / self.normalized_shape[0]
        return (x * (mean + self.eps).rsqrt() * self.weight).type_as(x)


class SplitNorm(Colwise):
    """The style of a `WideNorm`."""

    def _apply(self, module: nn.Module, mesh: DeviceMesh) -> nn.Module:
        module.split_over = self.edges.group
        return super()._apply(module, mesh)


class OlmoAttention(Attention):
    def __init__(self, shape: Model, window: int) -> None:
        super().__init__(shape, window)
        self.q_norm = WideNorm(shape.q_dim, eps=shape.norm_eps)
        self.k_norm = WideNorm(shape.kv_dim, eps=shape.norm_eps)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        by_head = (*context.positions.shape, -1, self.head_dim)
        cos, sin = context.rope[self.layer_type]
        q = rotate(self.q_norm(self.wq(x)).view(by_head), cos, sin)
        k = rotate(self.k_norm(self.wk(x)).view(by_head), cos, sin)
        out = self.attend(q, k, self.wv(x).view(by_head), context)
        return self.wo(out.reshape(*x.shape[:-1], -1))


class OlmoBlock(nn.Module):
    PLAN: ClassVar[Plan] = Block.PLAN | {
        "attention.q_norm": SplitNorm(),
        "attention.k_norm": SplitNorm(),
    }

    def __init__(self, shape: Model, layer: int) -> None:
        super().__init__()
        self.attention = OlmoAttention(shape, shape.window(layer))
        self.attention_norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)
        self.feed_forward = FeedForward(shape)
        self.ffn_norm = nn.RMSNorm(shape.dim, eps=shape.norm_eps)

    def forward(self, x: Tensor, context: Context) -> BlockOutput:
        x = x + self.attention_norm(self.attention(x, context))
        return BlockOutput(x + self.ffn_norm(self.feed_forward(x)))


def _adapt(model: Llama) -> None:
    model.make_context = ContextBuilder(model.shape, sliding=unscaled_rope(model.shape))


def _read(theirs: dict[str, Any]) -> dict[str, Any]:
    shape = mapping.read_attention_bias(theirs)
    if theirs["model_type"] == "olmo3":
        shape |= mapping.read_windows(theirs)
        if mapping.take_rope_by_layer(theirs) != theirs["rope_theta"] and "sliding_window" in shape:
            raise mapping.NotComputed("another rope_theta in the layers with a window")
    return shape


def _write(shape: Model) -> dict[str, Any]:
    config = {"attention_bias": shape.qkv_bias}
    if not shape.sliding_window:
        return config | mapping.named("olmo2", "Olmo2")
    plain = {"rope_type": "default", "rope_theta": shape.rope_theta}
    return config | {
        **mapping.named("olmo3", "Olmo3"),
        "sliding_window": shape.sliding_window,
        "layer_types": mapping.layer_types(shape),
        # transformers 5 would give the layers with a window its default, and not rope_theta.
        "rope_parameters": {mapping.FULL: dict(plain), mapping.SLIDING: dict(plain)},
    }


_NAMES = {"attention_norm": "post_attention_layernorm", "ffn_norm": "post_feedforward_layernorm"}
_OLMO2 = PLAIN_ROPE | {"tie_embeddings": False, "norm_eps": 1e-6, "rope_theta": 5e5}
_OLMO2 |= {"vocab_size": 100352}
_OLMO3 = _OLMO2 | {"sliding_window": 4096, "window_layers": all_but_every(4)}
_OLMO3 |= {"vocab_size": 100278, "rope_scaling": "yarn", "rope_scaling_factor": 8.0}
_7B = {"dim": 4096, "n_layers": 32, "n_heads": 32, "ffn_dim": 11008}
_32B = {"dim": 5120, "n_layers": 64, "n_heads": 40, "n_kv_heads": 8, "ffn_dim": 27648}

FAMILY = Family(
    block=OlmoBlock,
    adapt=_adapt,
    fixed={"qk_norm": False, "ffn_bias": False, "n_experts": 0},
    hugging_face=mapping.HuggingFace(_read, _write, _NAMES),
    flavors={
        "debugmodel": dict(_OLMO3, dim=256, n_layers=4, n_heads=16, ffn_dim=768, vocab_size=2048),
        "2-1B": dict(_OLMO2, dim=2048, n_layers=16, n_heads=16, ffn_dim=8192),
        "2-7B": _OLMO2 | _7B,
        "2-13B": dict(_OLMO2, dim=5120, n_layers=40, n_heads=40, ffn_dim=13824),
        "2-32B": _OLMO2 | _32B,
        "3-7B": _OLMO3 | _7B,
        "3-32B": _OLMO3 | _32B,
    },
)
