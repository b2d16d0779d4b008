"""How a family tells its keys and weights in Hugging Face's terms, and the parts that many share.

config.py handles the keys that all models have, and weights.py the names of Llama's weights.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchtitan_like.config.schema import Model

FULL, SLIDING = "full_attention", "sliding_attention"
UNUSED_WINDOW = 4096  # some of their models need a window even if no layer has one


class Cut(NamedTuple):
    """Where a matrix or a vector is inside a joined tensor."""

    rows: range
    expert: int | None = None  # an index into the tensor's first dim, which comes before the rows
    transposed: bool = False  # the rows are stored as columns


class Joined(NamedTuple):
    """A tensor of theirs that holds several weights. With no cuts, it is exported as zeros."""

    shape: tuple[int, ...]
    cuts: Mapping[str, Cut]  # by the name that each would have as a tensor of its own


@dataclass(frozen=True)
class HuggingFace:
    # Their config, with its defaults and RoPE's keys at the top -> our keys of [model]. config.py
    # then refuses some keys that Llama lacks, so `read` removes those that the family computes.
    read: Callable[[dict[str, Any]], dict[str, Any]]
    write: Callable[[Any], dict[str, Any]]  # our shape -> their config's keys
    # Our path of a module or a weight in a block -> theirs, where that is not as in Llama
    names: Mapping[str, str] = field(default_factory=dict)
    joined: Callable[[Any, int], dict[str, Joined]] | None = None  # (shape, layer), by their name


class NotComputed(Exception):
    """A config asks for what the message names."""


def require(theirs: dict[str, Any], **expected: Any) -> None:
    """Refuse a config that gives one of these keys another value."""
    for name, value in expected.items():
        if theirs.get(name, value) != value:
            raise NotComputed(f"{name} = {theirs[name]!r}")


def named(model_type: str, architecture: str) -> dict[str, Any]:
    return {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}


def read_attention_bias(theirs: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "wo_bias"), theirs["attention_bias"])


def read_windows(theirs: dict[str, Any]) -> dict[str, Any]:
    every = list(range(theirs["num_hidden_layers"]))
    if not theirs.get("sliding_window"):
        return {}
    layers = [layer for layer in every if theirs["layer_types"][layer] == SLIDING]
    some = {} if layers == every else {"window_layers": layers}
    return {"sliding_window": theirs["sliding_window"], **some} if layers else {}


def layer_types(model: Model) -> list[str]:
    return [SLIDING if model.window(layer) else FULL for layer in range(model.n_layers)]


# By their type of scaling: our key -> theirs
ROPE_NAMES = {
    "default": {},
    "llama3": {
        "rope_scaling_factor": "factor",
        "rope_low_freq_factor": "low_freq_factor",
        "rope_high_freq_factor": "high_freq_factor",
        "rope_original_seq_len": "original_max_position_embeddings",
    },
    "linear": {"rope_scaling_factor": "factor"},
    "yarn": {
        "rope_scaling_factor": "factor",
        "rope_original_seq_len": "original_max_position_embeddings",
        **{f"rope_{name}": name for name in ("beta_fast", "beta_slow", "truncate")},
        "rope_attention_factor": "attention_factor",
    },
}


def rope_scaling(model: Model) -> dict[str, Any] | None:
    if model.rope_scaling_factor == 1 and not model.rope_attention_factor:
        return None
    rope = {name: getattr(model, ours) for ours, name in ROPE_NAMES[model.rope_scaling].items()}
    return {"rope_type": model.rope_scaling, **present(rope)}


def take_rope_by_layer(theirs: dict[str, Any]) -> float:
    """Move the full layers' RoPE to the config's top, and return the sliding layers' base."""
    if FULL not in theirs:  # an early transformers 5 has one RoPE for all of OLMo 3's layers
        return theirs["rope_theta"]
    sliding = theirs.pop(SLIDING)
    if sliding.get("rope_type", "default") != "default":
        raise NotComputed("RoPE scaling in the layers with a window")
    theirs.update(present(theirs.pop(FULL)))
    return sliding["rope_theta"]


def present(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


# Our keys in a model whose layers all have experts, picked by a renormalized softmax
SOFTMAX_EXPERTS: dict[str, Any] = {
    "router_scores": "softmax",
    "router_renormalize": True,
    "dense_layers": (),
    "n_shared_experts": 0,
}


def read_experts(theirs: dict[str, Any], count: str, width: str) -> dict[str, Any]:
    """Read the experts' sizes, given their keys for how many there are and how wide."""
    balances = theirs.get("output_router_logits") and theirs.get("router_aux_loss_coef") != 0
    return {
        "n_experts": theirs.get("num_local_experts") or theirs[count],
        "experts_per_token": theirs["num_experts_per_tok"],
        "expert_ffn_dim": theirs[width],
        "balance": "aux_loss" if balances else "none",
        "router_renormalize": True,
        "dense_layers": [],
    }


def write_experts(model: Model, count: str, width: str) -> dict[str, Any]:
    sizes = {count: model.n_experts, width: model.expert_dim}
    return sizes | {"num_experts_per_tok": model.experts_per_token}


# DeepSeek V3's experts, which GLM-4.5 has too: sigmoid scores with a bias, and shared experts.
SIGMOID_EXPERT_NAMES = {
    "moe.bias": "mlp.gate.e_score_correction_bias",
    "shared_experts.w1": "mlp.shared_experts.gate_proj",
    "shared_experts.w3": "mlp.shared_experts.up_proj",
    "shared_experts.w2": "mlp.shared_experts.down_proj",
}


def read_sigmoid_experts(theirs: dict[str, Any]) -> dict[str, Any]:
    dense = min(theirs["first_k_dense_replace"], theirs["num_hidden_layers"])
    return read_experts(theirs, "n_routed_experts", "moe_intermediate_size") | {
        "router_scores": "sigmoid",
        "balance": "bias",
        "router_renormalize": theirs["norm_topk_prob"],
        "n_shared_experts": theirs["n_shared_experts"],
        "dense_layers": list(range(dense)),
    }


def write_sigmoid_experts(model: Model) -> dict[str, Any]:
    return write_experts(model, "n_routed_experts", "moe_intermediate_size") | {
        "norm_topk_prob": model.router_renormalize,
        "n_shared_experts": model.n_shared_experts,
        "first_k_dense_replace": len(model.dense_layers),
        "num_nextn_predict_layers": 0,
    }


def absent_shared_experts(model: Model, layer: int) -> dict[str, Joined]:
    """Where a layer has no shared experts, `transformers` still expects their empty matrices."""
    if model.n_shared_experts or not model.is_sparse(layer):
        return {}
    shapes = {"gate": (0, model.dim), "up": (0, model.dim), "down": (model.dim, 0)}
    return {f"mlp.shared_experts.{x}_proj.weight": Joined(shapes[x], {}) for x in shapes}
