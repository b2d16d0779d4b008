"""The named shapes of Llama and Qwen3. The other families have theirs in their own files."""

from collections.abc import Collection, Mapping
from typing import Any

from torchtitan_like.config.families import family_named
from torchtitan_like.config.schema import SHAPE_KEYS
from torchtitan_like.errors import UserError

_LLAMA2 = {
    "vocab_size": 32000,
    "tie_embeddings": False,
    "norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "rope_scaling_factor": 1.0,
    "rope_low_freq_factor": 1.0,
    "rope_high_freq_factor": 4.0,
    "rope_original_seq_len": 8192,
}
_LLAMA3_1 = _LLAMA2 | {"vocab_size": 128256, "rope_theta": 500000.0, "rope_scaling_factor": 8.0}
_LLAMA3_2 = _LLAMA3_1 | {"tie_embeddings": True, "rope_scaling_factor": 32.0}
_QWEN3 = _LLAMA2 | {"vocab_size": 151936, "norm_eps": 1e-6, "rope_theta": 1e6, "qk_norm": True}
_QWEN3 |= {"n_kv_heads": 8, "head_dim": 128, "rope_original_seq_len": 32768}
_QWEN3_TIED = _QWEN3 | {"n_heads": 16, "tie_embeddings": True}
_QWEN3_MOE = _QWEN3 | {"n_kv_heads": 4, "n_experts": 128, "experts_per_token": 8}
_QWEN3_MOE |= {"expert_ffn_dim": 768}

FLAVORS: dict[str, dict[str, dict[str, Any]]] = {
    "llama2": {
        "7B": dict(_LLAMA2, dim=4096, n_layers=32, n_heads=32, ffn_dim=11008),
        "13B": dict(_LLAMA2, dim=5120, n_layers=40, n_heads=40, ffn_dim=13824),
        "70B": dict(_LLAMA2, dim=8192, n_layers=80, n_heads=64, n_kv_heads=8, ffn_dim=28672),
    },
    "llama3": {
        "debugmodel": dict(
            _LLAMA3_1, dim=256, n_layers=6, n_heads=16, ffn_dim=768, vocab_size=2048
        ),
        "1B": dict(_LLAMA3_2, dim=2048, n_layers=16, n_heads=32, n_kv_heads=8, ffn_dim=8192),
        "3B": dict(_LLAMA3_2, dim=3072, n_layers=28, n_heads=24, n_kv_heads=8, ffn_dim=8192),
        "8B": dict(_LLAMA3_1, dim=4096, n_layers=32, n_heads=32, n_kv_heads=8, ffn_dim=14336),
        "70B": dict(_LLAMA3_1, dim=8192, n_layers=80, n_heads=64, n_kv_heads=8, ffn_dim=28672),
        "405B": dict(_LLAMA3_1, dim=16384, n_layers=126, n_heads=128, n_kv_heads=8, ffn_dim=53248),
    },
    "qwen3": {
        "debugmodel": dict(_QWEN3_TIED, dim=256, n_layers=8, ffn_dim=3072, vocab_size=2048),
        "0.6B": dict(_QWEN3_TIED, dim=1024, n_layers=28, ffn_dim=3072),
        "1.7B": dict(_QWEN3_TIED, dim=2048, n_layers=28, ffn_dim=6144),
        "4B": dict(_QWEN3_TIED, dim=2560, n_layers=36, n_heads=32, ffn_dim=9728),
        "8B": dict(_QWEN3, dim=4096, n_layers=36, n_heads=32, ffn_dim=12288),
        "14B": dict(_QWEN3, dim=5120, n_layers=40, n_heads=40, ffn_dim=17408),
        "32B": dict(_QWEN3, dim=5120, n_layers=64, n_heads=64, ffn_dim=25600),
        "debugmodel_moe": dict(_QWEN3_MOE, dim=256, n_layers=8, n_heads=16, ffn_dim=3072)
        | dict(n_kv_heads=8, vocab_size=2048, n_experts=64),
        "30B-A3B": dict(_QWEN3_MOE, dim=2048, n_layers=48, n_heads=32, ffn_dim=6144),
        "235B-A22B": dict(_QWEN3_MOE, dim=4096, n_layers=94, n_heads=64, ffn_dim=12288)
        | dict(expert_ffn_dim=1536, rope_theta=5e6),
    },
}
# torchtitan has these as flavors of their own, one for each of its kernels.
_MASKED = ("8b_flex", "8b_varlen", "debugmodel_flex_attn", "debugmodel_varlen_attn")


def with_masked_flavor(given: dict[str, Any]) -> dict[str, Any]:
    """Read such a flavor as the plain one, with training.document_mask."""
    if given.get("model.flavor", "").lower() not in _MASKED:
        return given
    plain = given["model.flavor"].partition("_")[0]
    return {"training.document_mask": True} | given | {"model.flavor": plain}


def flavors_of(name: str) -> Mapping[str, Mapping[str, Any]]:
    family = family_named(name)
    return family.flavors if family else FLAVORS[name]


def with_shape(values: dict[str, Any], given: Collection[str] | None = None) -> dict[str, Any]:
    """Complete `values`, which are under dotted names, with the shape of their flavor.

    `given` names those that were set or inherited. The flavor wins over the others.
    """
    own = {name: values[name] for name in values if given is None or name in given}
    family, asked = values["model.name"], values["model.flavor"]
    if asked.lower() == "hf":
        return _with_hugging_face_shape(values | {"model.flavor": "hf"}, own)
    flavors = flavors_of(family)
    flavor = next((name for name in flavors if name.lower() == asked.lower()), None)
    if flavor is None:
        raise UserError(
            f"model.flavor is {asked!r}, which model.name = {family!r} does not have. "
            f"Choose from {', '.join(flavors)}, hf."
        )
    architecture = own.get("model.architecture", "llama" if family in FLAVORS else family)
    fixed = chosen.fixed if (chosen := family_named(architecture)) else {}
    keys = {**flavors[flavor], **fixed, "architecture": architecture}
    shape = {f"model.{name}": value for name, value in keys.items()}
    values = values | shape | own | {"model.flavor": flavor}
    for name in shape:
        if callable(is_listed := values[name]):  # a list of layers, which follows model.n_layers
            values[name] = tuple(filter(is_listed, range(values["model.n_layers"])))
    dim, n_heads = values["model.dim"], values["model.n_heads"]
    if "model.head_dim" not in values and dim % n_heads:
        raise UserError(
            f"model.dim ({dim}) does not divide by model.n_heads ({n_heads}). "
            "Change one of them, or set model.head_dim."
        )
    return {"model.n_kv_heads": n_heads, "model.head_dim": dim // n_heads} | values


def _with_hugging_face_shape(values: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    if all(f"model.{name}" in values for name in SHAPE_KEYS):  # a resolved config stands alone
        return values
    folder = values["model.hf_assets_path"] or values["checkpoint.initial_load_path"]
    if not folder:
        raise UserError(
            'model.flavor = "hf" needs a folder with a config.json. Set model.hf_assets_path.'
        )
    from torchtitan_like.formats.hugging_face.config import read_aux_loss, read_shape
    from torchtitan_like.formats.hugging_face.hub import local_path

    theirs = read_shape(local_path(folder))
    if own.get("model.balance", theirs.get("balance")) == "aux_loss":
        theirs |= read_aux_loss(local_path(folder), theirs)
    shape = {f"model.{name}": value for name, value in theirs.items()}
    return values | shape | own | {"model.flavor": "hf", "model.hf_assets_path": folder}
