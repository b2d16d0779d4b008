"""An export that carries the model's own code, for an architecture that `transformers` lacks."""

import importlib
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file

from torchtitan_like.checkpoint.record import NOT_MATHS
from torchtitan_like.config.families import FAMILIES
from torchtitan_like.config.keys import values_of
from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.files import WEIGHTS
from torchtitan_like.formats.hugging_face.weights import TheirTensor
from torchtitan_like.model.description import describe
from torchtitan_like.model.narrow import Sample, differs, narrow_shape, random_model
from torchtitan_like.tools.export_hf.bundle import bundle

_MODULE, _CLASS = "modeling_torchtitan_like", "TorchtitanLikeForCausalLM"


def own_config(model: Model) -> dict[str, Any]:
    shape = {name: value for name, value in values_of(model).items() if name not in NOT_MATHS}
    return {
        "model_type": "torchtitan_like",
        "architectures": [_CLASS],
        "auto_map": {
            "AutoConfig": f"{_MODULE}.TorchtitanLikeConfig",
            "AutoModelForCausalLM": f"{_MODULE}.{_CLASS}",
        },
        "vocab_size": model.vocab_size,
        "hidden_size": model.dim,
        "num_hidden_layers": model.n_layers,
        "tie_word_embeddings": False,  # the model's own code ties them, where `shape` says so
        "use_cache": False,
        "shape": shape,
    }


def own_tensors(model: Model) -> dict[str, TheirTensor]:
    """Lay the export out under our own names."""
    return {
        f"model.{name}": TheirTensor(weight.shape, [(name, tuple(map(range, weight.shape)), None)])
        for name, weight in describe(model).weights.items()
    }


def write_code(model: Model, folder: Path) -> None:
    is_family = model.architecture in FAMILIES
    family = [f"torchtitan_like.families.{model.architecture}"] if is_family else []
    files = bundle("torchtitan_like.tools.export_hf.remote_model", f"{_MODULE}.py", family)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


@torch.no_grad()
def check_code(shape: Model) -> None:
    """Export a narrow copy with random weights, run its copied code, and compare the logits."""
    ours = random_model(narrow_shape(shape), torch.device("cpu")).eval()
    tokens, positions, *_ = Sample.random(ours, 2, 64)
    with TemporaryDirectory() as parent:
        folder = Path(parent, f"exported_{Path(parent).name}")
        folder.mkdir()
        write_code(shape, folder)
        (folder / "config.json").write_text(json.dumps(own_config(ours.shape)))
        weights = {f"model.{name}": x for name, x in ours.state_dict().items()}
        save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
        sys.path.append(parent)
        try:
            module = importlib.import_module(f"{folder.name}.{_MODULE}")
            logits = getattr(module, _CLASS).from_pretrained(folder).float()(tokens).logits
        except Exception as error:  # it is a fork's code
            raise UserError(
                f"The model's code does not run outside the trainer: {error!r}. It may use only "
                "torchtitan_like's Python files and installed libraries."
            ) from None
        finally:
            sys.path.remove(parent)
    if differs(logits, ours(tokens, positions)):
        raise UserError(
            "A copy of the model's code gives other logits than the trainer does. Move whatever "
            "else changes the model, or makes it random in eval mode, into that code."
        )
