"""An export is refused if `transformers` would compute something else than the model."""

import logging
from pathlib import Path

import pytest
import torch

from tests.other_maths import IN_BLOCKS, SAME, changed
from tests.support import BASE_JOB, flags, keys
from torchtitan_like import model
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.config import describe_model, shape_of
from torchtitan_like.tools.export_hf.check import check_export

PREDICT = model.Llama.predict


def with_scaled_embedding(self, *arguments, init=model.Llama.__init__):
    init(self, *arguments)
    self.tok_embeddings.register_forward_hook(lambda _module, _ids, rows: 8 * rows)


OUTSIDE_BLOCKS = {
    "embedding": (model.Llama, "__init__", with_scaled_embedding),
    "logits": (model.Llama, "predict", lambda *given: 10 * torch.tanh(PREDICT(*given) / 10)),
    "each block twice": (
        torch.nn.ModuleDict,
        "items",
        lambda self: [item for item in self._modules.items() for _ in range(2)],
    ),
}


def check(seq_len=256, **settings):
    check_export(load_config(flags(BASE_JOB | keys(**settings))).model, seq_len)


def test_the_same_maths_pass_however_written():
    check(model__rope_theta=100, model__norm_eps=0.1, model__tie_embeddings=True)
    check(model__n_experts=8, model__expert_ffn_dim=16, model__qk_norm=True)
    with changed(SAME):
        check()


def test_a_context_below_ropes_original_is_exported_and_read_with_no_warning(caplog, monkeypatch):
    from transformers import AutoConfig

    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    shape = load_config(flags(BASE_JOB | keys(model__rope_scaling_factor=8))).model
    written = describe_model(shape) | {"max_position_embeddings": 64}
    check_export(shape, 64)
    assert shape_of(written, Path("config.json"))["rope_original_seq_len"] == 8192
    assert "max_position_embeddings" not in caplog.text
    AutoConfig.for_model(**written)  # once this is quiet too, the filter can go
    assert "max_position_embeddings" in caplog.text


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_another_block_is_refused_by_its_layer(name):
    layer = 3 if name == "last layer" else 0
    with changed(IN_BLOCKS[name]), pytest.raises(UserError, match=rf"layers\.{layer} differs"):
        check()


def test_a_window_passes_where_no_sample_is_longer():
    with changed(IN_BLOCKS["window"]):
        check(seq_len=200)


@pytest.mark.parametrize("name", OUTSIDE_BLOCKS)
def test_other_maths_outside_the_blocks_are_refused(name):
    with changed(OUTSIDE_BLOCKS[name]), pytest.raises(UserError, match="outside its blocks"):
        check()
