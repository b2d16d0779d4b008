"""Writes a LoRA run as the folder that PEFT loads onto the base model."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from torchtitan_like.checkpoint.base import OnBase
from torchtitan_like.checkpoint.compatible import Source, check_weights
from torchtitan_like.checkpoint.state import Tensors, buffer_names
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.config.schema import Model, Tuning
from torchtitan_like.config.tuning import Lora, is_adapter
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.adapter import (
    join_adapters,
    module_of,
    peft_parts,
    with_tower_prefix,
)
from torchtitan_like.formats.hugging_face.config import describe_model
from torchtitan_like.formats.hugging_face.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_hub_name
from torchtitan_like.formats.hugging_face.weights import their_joined
from torchtitan_like.log import log
from torchtitan_like.model.narrow import narrow_shape, random_model
from torchtitan_like.tools.export_hf.check import SHORT, difference_between, in_transformers
from torchtitan_like.tools.export_hf.settings import CONFIG, write_json, write_settings
from torchtitan_like.tools.trained import Trained

_OR_MERGE = "Drop --adapter to export the merged model."


def write_adapter(trained: Trained, folder: Path, dtype: str) -> None:
    stored, model, lora = trained.stored, trained.model, trained.stored.lora
    if not lora.rank:
        raise UserError(f"{stored.folder} was not trained with lora.rank. Drop --adapter.")
    if not isinstance(tensors := stored.tensors, OnBase):
        raise UserError(
            f"{stored.folder} holds its own frozen weights, so there is no base model for PEFT to "
            f"load the adapter onto. {_OR_MERGE}"
        )
    changes = list(check_weights(tensors.base, model, may_grow=True).values())
    for name in buffer_names(model):
        is_shared = name in tensors.base.weight_shapes
        if not (is_shared and _whole(tensors, name).equal(_whole(tensors.base.tensors, name))):
            changes.append(f"{name} has changed")
    if changes:
        raise UserError(f"An adapter cannot hold that {changes[0]} in the base. {_OR_MERGE}")
    names = [
        x for x in stored.weight_shapes if x in tensors.own.shapes and x not in buffer_names(model)
    ]
    _check_in_peft(model, lora, names)

    def read(name: str) -> Tensor:
        values = _whole(tensors, name).to(getattr(torch, dtype))
        if dtype == "float16" and values.isinf().any():
            raise UserError(f"{name} is too large for --dtype float16. Use bfloat16.")
        return values

    write_settings(trained, folder, dtype)
    (folder / CONFIG).unlink()  # which would describe a whole model
    _write(folder, model, lora, names, read, tensors.base_name, _loads_with_tower(tensors.base))
    if isinstance(tensors.base, Stored):
        log.info(
            f"The base, {tensors.base_name}, is a checkpoint, which PEFT cannot load. Export that "
            "too, and give the model from there to PeftModel.from_pretrained."
        )
    if model.vocab_size != tensors.base.shape["vocab_size"]:
        log.info(
            f"Call resize_token_embeddings({model.vocab_size}) on the base before loading this."
        )


def _loads_with_tower(base: Source) -> bool:
    """Tell whether `AutoModelForCausalLM` loads the base as a multimodal model, as for Gemma 3."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type = json.loads(base.source_files().get(CONFIG, b"{}")).get("model_type")
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "").endswith("ConditionalGeneration")


def _whole(tensors: Tensors, name: str) -> Tensor:
    shape = tensors.shapes[name]
    tensors.read(name, tuple(map(range, shape)), values := torch.empty(shape))
    return values


def _write(
    folder: Path,
    model: Model,
    lora: Lora,
    names: Collection[str],
    read: Callable[[str], Tensor],
    base_name: str,
    in_tower: bool = False,
) -> None:
    """Write the adapters among `names`, and the whole module of each other weight there."""
    parts = peft_parts(model)
    if unnamed := [name for name in names if name not in parts]:
        raise UserError(f"{unnamed[0]} has no name in Hugging Face's model. {_OR_MERGE}")
    joined = their_joined(model, describe_model(model)["model_type"])
    homes = {
        module_of(part): home
        for home, (_, cuts) in joined.items()
        for part, cut in cuts.items()
        if cut.expert is not None  # `join_adapters` handles those of a linear layer
    }
    for name in names:
        if home := homes.get(module_of(parts[name][0])):
            raise UserError(
                f"{name} is for only a part of `transformers`' {home}, which PEFT cannot express. "
                f"{_OR_MERGE} Or train with lora.targets that leave that matrix out."
            )
    whole_modules = {module_of(parts[name][0]) for name in names if not is_adapter(name)}
    if model.tie_embeddings:  # PEFT unties the tables, so each gets the same trained values
        parts["tok_embeddings.weight"] += parts.pop("output.weight")
    tensors: dict[str, Tensor] = {}
    for name, theirs in parts.items():
        if name in names if is_adapter(name) else module_of(theirs[0]) in whole_modules:
            values = read(name)
            is_tied = name == "tok_embeddings.weight" and model.tie_embeddings
            pieces = (values, values) if is_tied else values.chunk(len(theirs))
            tensors |= {part: piece.clone() for part, piece in zip(theirs, pieces, strict=True)}
    join_adapters(tensors, model)
    if in_tower:
        tensors = {with_tower_prefix(name): values for name, values in tensors.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})

    adapted = {module_of(name) for name in tensors if ".lora_" in name}
    others = {module_of(name) for theirs in parts.values() for name in theirs} - adapted
    targets = {path.rpartition(".")[2] for path in adapted}
    if in_tower or any(path.rpartition(".")[2] in targets for path in others):
        # A short name would match more modules.
        targets = adapted
    repo, _, revision = base_name.partition("@") if is_hub_name(base_name) else (base_name, "", "")
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repo,
        "revision": revision or None,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "target_modules": sorted(targets),
        "modules_to_save": sorted({module_of(x) for x in tensors if ".lora_" not in x}) or None,
    }
    ranks = {module_of(name): len(x) for name, x in tensors.items() if ".lora_A." in name}
    if wider := {path: rank for path, rank in ranks.items() if rank != lora.rank}:
        settings["rank_pattern"] = wider
        settings["alpha_pattern"] = {path: lora.scale * rank for path, rank in wider.items()}
    write_json(folder / ADAPTER_CONFIG, settings)


@torch.no_grad()
def _check_in_peft(shape: Model, lora: Lora, names: Collection[str]) -> None:
    """Export a narrow copy with random adapters, load it with PEFT, and compare the two."""
    peft, narrow, cpu = _import_peft(), narrow_shape(shape), torch.device("cpu")
    ours = random_model(narrow, cpu, tuning=Tuning(lora)).eval()
    base, values = random_model(narrow, cpu), ours.state_dict()
    # The base keeps other values for what the adapter's folder holds.
    base.load_state_dict({x: values[x] for x in values if x not in names}, strict=False)
    for name in (name for name in names if not is_adapter(name)):
        base.get_parameter(name).neg_()
    with TemporaryDirectory() as folder:
        _write(Path(folder), narrow, lora, names, values.__getitem__, "")
        try:
            theirs = peft.PeftModel.from_pretrained(in_transformers(base, SHORT), folder)
            problem = difference_between(ours, theirs.get_base_model(), SHORT)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            problem = " ".join(str(error).split())[:300].rstrip(".")
    if problem:
        has_experts = any(".experts." in name for name in names)
        or_leave_out = (
            " Or train with lora.targets that leave the experts out." if has_experts else ""
        )
        raise UserError(
            f"PEFT {peft.__version__} would not compute this model from its adapter: {problem}. "
            f"{_OR_MERGE}{or_leave_out}"
        )


def _import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise UserError(
            "An adapter is checked by running it in PEFT, which is not installed. Run: pip install "
            "peft"
        ) from None
    return peft
