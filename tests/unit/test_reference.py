"""A TE block, and an export, refuse a model that is no longer Llama."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tests.faults import qk_norm
from tests.support import flags, keys
from torchtitan_like import model
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.fp8.reference import check_is_llama, check_te_maths

ROTATE, ATTEND, BLOCK = model.rotate, model.causal_attention, model.Block.forward


def check(**settings):
    job = keys(model__block="te_layer", model__n_layers=4, model__head_dim=64, **settings)
    check_te_maths(load_config(flags(job)).model, 256)


def by_hand(q, k, v, window=256, cap=None):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = cap * torch.tanh(scores / cap) if cap else scores
    seen = torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - window)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)


def no_rope_in_the_last(self, x, cos, sin):
    no_rope_in_the_last.calls = getattr(no_rope_in_the_last, "calls", 0) + 1
    last = no_rope_in_the_last.calls == 4
    return BLOCK(self, x, *((cos**0, sin * 0) if last else (cos, sin)))


def rope_on_32_values(x, cos, sin):
    turned = ROTATE(x[..., :32], cos[..., :16], sin[..., :16])
    return torch.cat([turned, x[..., 32:]], dim=-1)


CHANGES = {
    "gelu": (model.FeedForward, "forward", lambda m, x: m.w2(F.gelu(m.w1(x)) * m.w3(x))),
    "window": (model, "causal_attention", partial(by_hand, window=200)),
    "soft cap": (model, "causal_attention", partial(by_hand, cap=50)),
    "rope the other way": (model, "rotate", lambda x, cos, sin: ROTATE(x, cos, -sin)),
    "norm without weights": (
        model,
        "rotate",
        lambda x, *a: ROTATE(F.rms_norm(x, x.shape[-1:]), *a),
    ),
    "dropout": (model, "causal_attention", lambda *qkv: F.dropout(ATTEND(*qkv), 0.01)),
    "stopped gradient": (model, "causal_attention", lambda q, k, v: ATTEND(q, k.detach(), v)),
    "rope on part of a head": (model, "rotate", rope_on_32_values),
    "one layer": (model.Block, "forward", no_rope_in_the_last),
}


@pytest.mark.parametrize("name", CHANGES)
def test_other_maths_are_refused(name, monkeypatch):
    monkeypatch.setattr(*CHANGES[name])
    layer = 3 if name == "one layer" else 0
    what = "gradients" if name == "stopped gradient" else "result"
    with pytest.raises(UserError, match=rf'layers\.{layer} differs in its {what}.*"native"'):
        check()


def test_another_parameter_is_refused_by_name():
    with qk_norm(), pytest.raises(UserError, match=r"differs in attention\.q_norm\.weight"):
        check()


def test_the_same_maths_pass_however_written_and_leave_the_seed_alone(monkeypatch):
    before = torch.get_rng_state()
    check(model__rope_theta=100, model__norm_eps=0.1, model__tie_embeddings=True)
    monkeypatch.setattr(model, "causal_attention", by_hand)
    check()
    assert torch.get_rng_state().equal(before)


FORWARD = model.Llama.forward


def each_block_twice(self, *given):
    twice = {f"{name}{x}": block for x in "ab" for name, block in self.layers.items()}
    with patch.dict(self._modules, layers=torch.nn.ModuleDict(twice)):
        return FORWARD(self, *given)


OTHER_ENDS = {
    "embedding": (torch.nn.Embedding, "forward", lambda m, ids: 8 * F.embedding(ids, m.weight)),
    "logits": (model.Llama, "forward", lambda *given: 30 * torch.tanh(FORWARD(*given) / 30)),
    "between": (model.Llama, "forward", each_block_twice),
    "block": CHANGES["gelu"],
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", OTHER_ENDS)
def test_an_export_refuses_other_maths_outside_the_blocks_too(name, tied, monkeypatch):
    shape = load_config(flags(keys(model__tie_embeddings=tied))).model
    check_is_llama(shape, 32)
    monkeypatch.setattr(*OTHER_ENDS[name])
    with pytest.raises(UserError, match="layers.0" if name == "block" else "outside its blocks"):
        check_is_llama(shape, 32)


@pytest.mark.parametrize("check_model", [check_te_maths, check_is_llama])
def test_a_window_in_later_layers_is_found(check_model, monkeypatch):
    init = model.Llama.__init__

    def windowed(self, shape):
        init(self, shape)
        for layer in "23":
            self.layers[layer].attention.attend = partial(by_hand, window=100)

    monkeypatch.setattr(model.Llama, "__init__", windowed)
    shape = load_config(flags(keys(model__n_layers=4))).model
    check_model(shape, 100)
    with pytest.raises(UserError, match=r"layers\.2 differs in its result"):
        check_model(shape, 256)
