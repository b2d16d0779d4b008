"""Changes to the model's code that a TE block and an export must both notice."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F

from tests.faults import changing_the_model
from torchtitan_like import model
from torchtitan_like.model import attention

ROTATE, ATTEND = model.rotate, attention.causal_attention


def by_hand(q, k, v, _mask, window=0, kernel=None, sinks=None, cap=None, most=None):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) / q.shape[-1] ** 0.5
    scores = cap * torch.tanh(scores / cap) if cap else scores
    seen = torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - (most or q.shape[1]))
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.float()).type_as(q)


def _rope_on_half(x, cos, sin):
    half = x.shape[-1] // 2
    turned = ROTATE(x[..., :half], cos[..., : half // 2], sin[..., : half // 2])
    return torch.cat([turned, x[..., half:]], dim=-1)


def _last_layer_doubles(self, shape, layer, init=model.Block.__init__):
    init(self, shape, layer)
    if layer == shape.n_layers - 1:
        self.feed_forward.forward = lambda x: 2 * model.FeedForward.forward(self.feed_forward, x)


IN_BLOCKS = {
    "gelu": (model.FeedForward, "forward", lambda m, x: m.w2(F.gelu(m.w1(x)) * m.w3(x))),
    "window": (attention, "causal_attention", partial(by_hand, most=200)),
    "soft cap": (attention, "causal_attention", partial(by_hand, cap=30)),
    "rope the other way": (model, "rotate", lambda x, cos, sin: ROTATE(x, cos, -sin)),
    "rope on part of a head": (model, "rotate", _rope_on_half),
    "norm without weights": (model, "rotate", lambda x, *a: ROTATE(F.rms_norm(x, x.shape[3:]), *a)),
    "last layer": (model.Block, "__init__", _last_layer_doubles),
}
SAME = (attention, "causal_attention", by_hand)


@contextmanager
def changed(change):
    with changing_the_model(), patch.object(*change):
        yield
