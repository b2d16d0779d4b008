"""Hugging Face's architectures that our own `Block` computes, with some of its switches."""

from dataclasses import replace
from typing import Any, NamedTuple

from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face import mapping
from torchtitan_like.formats.hugging_face.mapping import FULL, SLIDING, HuggingFace, Joined


class LlamaLike(NamedTuple):
    architecture: str
    always: tuple[str, ...]  # our switches that are on in each of its models
    switches: dict[str, tuple[str, ...]]  # its own, each with those of ours that it sets
    windows: str | None  # "all" layers have the window, or "some" do
    experts: tuple[str, ...] = ()  # for softmax routing: its keys for their number and width
    is_qwen: bool = False  # it has a switch for the window, and options for its experts
    is_glm: bool = False  # it has sigmoid routing with a bias, and shared experts


_ATTENTION_BIAS: dict[str, tuple[str, ...]] = {"attention_bias": ("qkv_bias", "wo_bias")}
_GLM_SWITCHES: dict[str, tuple[str, ...]] = {
    "attention_bias": ("qkv_bias",),
    "use_qk_norm": ("qk_norm",),
}
_QWEN_EXPERTS = ("num_experts", "moe_intermediate_size")
LLAMA_LIKE = {  # by model_type. An export takes the first that computes the model.
    "llama": LlamaLike("Llama", (), _ATTENTION_BIAS | {"mlp_bias": ("ffn_bias",)}, None),
    "mistral": LlamaLike("Mistral", (), {}, "all"),
    "ministral": LlamaLike("Ministral", (), {}, "some"),
    "qwen2": LlamaLike("Qwen2", ("qkv_bias",), {}, "some", is_qwen=True),
    "qwen3": LlamaLike("Qwen3", ("qk_norm",), _ATTENTION_BIAS, "some", is_qwen=True),
    "mixtral": LlamaLike("Mixtral", (), {}, "all", ("num_local_experts", "intermediate_size")),
    "qwen3_moe": LlamaLike("Qwen3Moe", ("qk_norm",), _ATTENTION_BIAS, "all", _QWEN_EXPERTS, True),
    "glm4_moe": LlamaLike("Glm4Moe", (), _GLM_SWITCHES, None, is_glm=True),
}
SWITCHES = ("qk_norm", "qkv_bias", "wo_bias", "ffn_bias")
# With these, GLM-4.5's block is ours. Its published models have other values.
_PLAIN_GLM = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
_PLAIN_GLM |= {"partial_rotary_factor": 1.0}


def _read(theirs: dict[str, Any]) -> dict[str, Any]:
    family = LLAMA_LIKE[theirs["model_type"]]
    shape: dict[str, Any] = dict.fromkeys(family.always, True)
    for switch, names_here in family.switches.items():
        shape |= dict.fromkeys(names_here, theirs[switch])
    if family.windows == "some":
        shape |= mapping.read_windows(theirs)
    elif family.windows and theirs.get("sliding_window"):
        shape["sliding_window"] = theirs["sliding_window"]
    if family.experts:
        shape |= mapping.read_experts(theirs, *family.experts)
    if family.experts and family.is_qwen:
        step, dense = theirs["decoder_sparse_step"], theirs.get("mlp_only_layers", ())
        layers = range(theirs["num_hidden_layers"])
        shape["dense_layers"] = [n for n in layers if n in dense or (n + 1) % step]
        shape["router_renormalize"] = theirs["norm_topk_prob"]
    if family.is_glm:
        mapping.require(theirs, **_PLAIN_GLM)
        shape |= mapping.read_sigmoid_experts(theirs)
    return shape


def _sparse_options(model: Model) -> list[str]:
    """List the keys by which the model's feed-forward layers are not Llama's."""
    names = ("n_experts", "n_shared_experts", "router_scores", "router_renormalize", "dense_layers")
    changed = [name for name in names if getattr(model, name) != getattr(Model, name)]
    return [*changed, "balance"] if model.balance == "bias" else changed


def _has_experts(family: LlamaLike, model: Model) -> bool:
    """Tell whether the family computes the model's feed-forward layers."""
    if family.is_glm:
        starts_dense = sorted(model.dense_layers) == list(range(len(model.dense_layers)))
        return model.n_experts > 1 and model.router_scores == "sigmoid" and starts_dense
    free = {"router_renormalize", "dense_layers"} if family.is_qwen else set()
    return set(_sparse_options(model)) - free == ({"n_experts"} if family.experts else set())


def _write(model: Model) -> dict[str, Any]:
    on = {name for name in SWITCHES if getattr(model, name)}
    windows = mapping.layer_types(model)
    need = ("all", "some") if FULL not in windows else ("some",)
    for kind, family in LLAMA_LIKE.items():
        switches = {name: on >= set(ours) for name, ours in family.switches.items()}
        theirs = {x for name, is_on in switches.items() if is_on for x in family.switches[name]}
        has_window = family.windows in need or not model.sliding_window
        if on != theirs | set(family.always) or not has_window or not _has_experts(family, model):
            continue
        config = mapping.named(kind, family.architecture) | {"hidden_act": "silu", **switches}
        if family.experts:
            config |= mapping.write_experts(model, *family.experts)
        if family.experts and family.is_qwen:
            config |= {"norm_topk_prob": model.router_renormalize, "decoder_sparse_step": 1}
            config["mlp_only_layers"] = list(model.dense_layers)
        if family.is_glm:
            config |= _PLAIN_GLM | mapping.write_sigmoid_experts(model)
        if family.windows:
            config["sliding_window"] = model.sliding_window
        if family.windows == "some":
            config["layer_types"] = windows
        if family.is_qwen:
            config["use_sliding_window"] = bool(model.sliding_window)
            config["max_window_layers"] = [*windows, SLIDING].index(SLIDING)
        return config
    features = [f"model.{name}" for name in sorted(on)]
    features += ["this window"] if SLIDING in windows else []
    features += [f"model.{name} = {getattr(model, name)}" for name in _sparse_options(model)]
    raise UserError(
        f"No architecture of transformers has {' with '.join(features)} and nothing more. Export "
        "it with --remote-code, or add a row to LLAMA_LIKE in formats/hugging_face/llama_like.py."
    )


def _absent_in_glm(model: Model, layer: int) -> dict[str, Joined]:
    absent = mapping.absent_shared_experts(model, layer)
    if model.is_sparse(layer) and model.balance != "bias":
        absent[mapping.SIGMOID_EXPERT_NAMES["moe.bias"]] = Joined((model.n_experts,), {})
    return absent


_IN_MIXTRAL_BLOCK = {
    "moe.router": "block_sparse_moe.gate",
    **{f"moe.experts.{w}": f"block_sparse_moe.experts.{{}}.{w}" for w in ("w1", "w2", "w3")},
}


def llama_like(model_type: str) -> HuggingFace:
    plain = HuggingFace(_read, _write)
    if model_type == "mixtral":
        return replace(plain, names=_IN_MIXTRAL_BLOCK)
    if model_type == "glm4_moe":
        return replace(plain, names=mapping.SIGMOID_EXPERT_NAMES, joined=_absent_in_glm)
    return plain
