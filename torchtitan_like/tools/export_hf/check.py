"""Checks that `transformers` computes this model from its export, whatever a fork has changed.

A narrow copy with random weights is exported, loaded by `transformers`, and run both ways.
"""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.config import allowing_short_context, describe_model
from torchtitan_like.formats.hugging_face.files import WEIGHTS
from torchtitan_like.formats.hugging_face.weights import Region, their_tensors
from torchtitan_like.model import Llama
from torchtitan_like.model.narrow import Sample, narrow_shape, random_model

SHORT, _LONGEST = 64, 8192  # tokens
_TOLERANCE = 1e-3  # of a token's result, in fp32
_MOST_TOKENS = 0.02  # that may differ, since rounding can send a token to another expert


def check_export(shape: Model, seq_len: int) -> None:
    """Compare a short text, and with small heads a long one, in which a window would show."""
    narrow = narrow_shape(shape)
    trials = [(narrow, SHORT)]
    if seq_len > SHORT:
        trials.append((narrow_shape(replace(narrow, head_dim=16)), min(seq_len, _LONGEST)))
    for trial, tokens in trials:
        ours = random_model(trial, torch.device("cpu")).eval()
        if difference := difference_between(ours, in_transformers(ours, tokens), tokens):
            architecture = describe_model(shape)["architectures"][0]
            raise UserError(
                f"transformers would run the export as {architecture}, and this model's "
                f"{difference}. To export it as another architecture, see docs/forking.md."
            )


@torch.no_grad()
def difference_between(ours: Llama, theirs: Any, tokens: int) -> str | None:
    shape, sample = ours.shape, Sample.random(ours, 1, tokens)
    streams: list[Tensor] = []  # the inputs of our blocks, and then of the final norm
    for module in (*ours.layers.values(), ours.norm):
        module.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    logits = ours(sample.tokens, sample.positions)
    if len(streams) != shape.n_layers + 1:
        return "forward differs outside its blocks"

    # Each of their modules gets our input in place of its own, so that rounding does not pile up.
    wrong: list[int] = []

    def compare(_module: Any, inputs: tuple) -> tuple:
        layer = shape.n_layers + 1 - len(streams)
        if _differs(inputs[0], streams[0]):
            wrong.append(layer - 1)
        return streams.pop(0), *inputs[1:]

    for module in (*theirs.model.layers, theirs.model.norm):
        module.register_forward_pre_hook(compare)
    if _differs(theirs(sample.tokens, use_cache=False).logits, logits):
        wrong.append(-1)
    if not wrong:
        return None
    return "forward differs outside its blocks" if wrong[0] < 0 else f"layers.{wrong[0]} differs"


def _differs(theirs: Tensor, ours: Tensor) -> bool:
    agrees = (theirs - ours).norm(dim=-1) <= _TOLERANCE * ours.norm(dim=-1)
    return bool((~agrees).float().mean() > _MOST_TOKENS)


def in_transformers(model: Llama, tokens: int) -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(
            "An export is checked by running it in transformers, which is not installed. Run: "
            "pip install transformers"
        ) from None
    transformers.logging.disable_progress_bar()
    config = describe_model(model.shape) | {"max_position_embeddings": tokens}
    weights = model.state_dict()

    def read(name: str, region: Region, out: Tensor) -> None:
        out.copy_(weights[name][tuple(slice(each.start, each.stop) for each in region)])

    tensors = {
        name: torch.cat([x.flatten() for x in each.blocks(read, torch.float32)]).view(each.shape)
        for name, each in their_tensors(model.shape, str(config["model_type"])).items()
    }
    with TemporaryDirectory() as folder, allowing_short_context():
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(tensors, Path(folder, WEIGHTS), metadata={"format": "pt"})
        return transformers.AutoModelForCausalLM.from_pretrained(folder).float()
