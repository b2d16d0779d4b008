"""Attention with sinks and the gated delta rule, against the maths written out in fp64."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tests.families import attention_by_hand, delta_rule_by_token, worst_error
from tests.other_maths import changed
from tests.support import flags, keys
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.families import delta_rule
from torchtitan_like.model import attention
from torchtitan_like.model.context import Mixer, document_mask
from torchtitan_like.model.probe import check_mixing
from torchtitan_like.model.varlen import KERNELS, Kernel


def scores_of(q, k, visible):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)


def forward_like_a_kernel(q, k, v, visible):
    """All are [batch, heads, seq, size]."""
    scores, v = scores_of(q, k, visible), v.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)


def backward_like_a_kernel(grad, q, k, v, out, lse, visible):
    """As FlashAttention does, it believes the result and the log-sum-exp that it is given."""
    group, weights = q.shape[1] // k.shape[1], (scores_of(q, k, visible) - lse).exp()
    k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    scores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    dk, dv = (x.unflatten(1, (-1, group)).sum(2) for x in (scores.mT @ q, weights.mT @ grad))
    return scores @ k, dk, dv


@pytest.fixture
def kernels_written_out(monkeypatch):
    """Stand-ins for the GPU's kernels. They test only what is done with the kernels' results."""

    def causal(q, k, is_causal):
        everything = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
        return everything.tril() if is_causal else everything

    def in_documents(cu_q, cu_k, window_size_left=10**9, window_size_right=0):
        queries, keys = torch.arange(cu_q[-1]), torch.arange(cu_k[-1])
        document = torch.searchsorted(cu_q, queries, right=True)
        own_key = queries + cu_k[document] - cu_q[document]
        first = cu_k[document - 1].maximum(own_key - window_size_left)
        return (keys >= first[:, None]) & (keys <= own_key[:, None])

    def heads_first(*tensors):
        return [x.transpose(0, 1)[None] for x in tensors]

    def flash(q, k, v, cu_q, cu_k, *_, **window):
        out, lse = forward_like_a_kernel(*heads_first(q, k, v), in_documents(cu_q, cu_k, **window))
        return out[0].transpose(0, 1).contiguous(), lse[0, ..., 0]

    def flash_backward(grad, q, k, v, out, lse, cu_q, cu_k, *_, **window):
        tensors, visible = heads_first(grad, q, k, v, out), in_documents(cu_q, cu_k, **window)
        grads = backward_like_a_kernel(*tensors, lse[None, ..., None], visible)
        return [x[0].transpose(0, 1).contiguous() for x in grads]

    stand_ins = {
        "_flash_attention_forward": flash,
        "_flash_attention_backward": flash_backward,
        "_scaled_dot_product_cudnn_attention": lambda q, k, v, *rest: forward_like_a_kernel(
            q, k, v, causal(q, k, rest[-1])
        ),
        "_scaled_dot_product_cudnn_attention_backward": lambda *given: backward_like_a_kernel(
            *given[:6], causal(given[1], given[2], given[-1])
        ),
    }
    # Only while a kernel runs, since the compiler reads the real ops.
    replacing = patch.multiple(torch.ops.aten, **stand_ins)

    def run(function, *given):
        with replacing:
            return function(*given)

    for name, (forward, backward, by_token) in list(KERNELS.items()):
        kernel = Kernel(partial(run, forward), partial(run, backward), by_token)
        monkeypatch.setitem(KERNELS, name, kernel)
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda *_: True)


def error_with_sinks(queries, keys, window, masked, value_dim=8, attend=attention.causal_attention):
    torch.manual_seed(0)
    positions = torch.arange(keys).repeat(2, 1)
    if masked:
        positions[1] %= 23
    positions = positions[:, -queries:]
    mask = document_mask(positions, 12, keys) if masked else None
    sizes = [(2, queries, 4, 8), (2, keys, 2, 8), (2, keys, 2, value_dim), (4,)]
    return worst_error(
        lambda q, k, v, sinks: attend(q, k, v, mask, window, sinks=sinks),
        lambda q, k, v, sinks: attention_by_hand(q, k, v, positions, window, sinks),
        [torch.randn(size) for size in sizes],
    )


# (queries, keys, window, masked): a sample, a context-parallel piece, and a sampled token
CUTS = [(64, 64, 0, False), (64, 128, 0, False), (50, 50, 0, False), (1, 9, 0, False)]
CUTS += [(64, 64, 5, False), (20, 60, 5, True), (64, 64, 0, True), (1, 9, 4, False)]


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_sinks_without_a_kernel(cut):
    assert error_with_sinks(*cut, value_dim=6) < 1e-5


@pytest.mark.usefixtures("kernels_written_out")
@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_sinks_follow_from_each_kernels_log_sum_exp(cut):
    assert error_with_sinks(*cut) < 1e-5


@pytest.mark.slow
@pytest.mark.usefixtures("kernels_written_out")
def test_sinks_compile_as_one_graph():
    compiled = torch.compile(attention.causal_attention, backend="aot_eager", fullgraph=True)
    assert error_with_sinks(64, 64, 5, True, attend=compiled) < 1e-5


def delta_inputs(seq, wipes):
    torch.manual_seed(seq)
    q, k = F.normalize(torch.randn(2, 2, seq, 2, 6), dim=-1)
    log_decay = -0.1 * torch.rand(2, seq, 4)
    log_decay[1, wipes] = -torch.inf
    return [q, k, torch.randn(2, seq, 4, 5), log_decay, torch.rand(2, seq, 4)]


@pytest.mark.parametrize(("seq", "wipes"), [(5, [0]), (64, [63]), (150, [3, 64, 65, 127])])
def test_the_delta_rule_in_chunks_is_the_recurrence(seq, wipes):
    assert worst_error(delta_rule.delta_rule, delta_rule_by_token, delta_inputs(seq, wipes)) < 1e-5


def test_the_delta_rule_goes_on_from_a_state():
    inputs = delta_inputs(100, [80])
    first, state = delta_rule.in_chunks(*(x[:, :70] for x in inputs))
    second, _ = delta_rule.in_chunks(*(x[:, 70:] for x in inputs), state)
    expected = delta_rule_by_token(*inputs).float()
    torch.testing.assert_close(torch.cat([first, second], dim=1), expected, atol=1e-5, rtol=0)


def test_a_document_gets_nothing_of_the_one_before():
    inputs = delta_inputs(100, [70])
    changed_inputs = [x.clone() for x in inputs]
    changed_inputs[2][:, :70] *= 1e6
    first, second = (delta_rule.delta_rule(*each)[1, 70:] for each in (inputs, changed_inputs))
    assert first.equal(second)


@pytest.mark.slow
def test_the_start_refuses_kernels_with_a_wrong_gradient(monkeypatch):
    def kernels(q, k, *rest, share):
        return delta_rule.in_chunks(q, share * k + (1 - share) * k.detach(), *rest)[0]

    monkeypatch.setattr(delta_rule, "in_kernels", partial(kernels, share=1))
    delta_rule.check_kernels(1, 2, 8, 8, torch.device("cpu"))
    monkeypatch.setattr(delta_rule, "in_kernels", partial(kernels, share=0.5))
    with pytest.raises(UserError, match="gradient of k is off by 50%"):
        delta_rule.check_kernels(1, 2, 8, 8, torch.device("cpu"))


@pytest.mark.slow
def test_a_mixer_that_splits_heads_but_not_its_weights_is_refused():
    shape = load_config(flags(keys(model__name="qwen3_5", model__n_layers=1))).model
    first_heads = (Mixer, "own_heads", lambda self, weight: weight.chunk(self.head_share[1])[0])
    with changed(first_heads), pytest.raises(UserError, match=r"delta_net\.mix only some of its"):
        check_mixing(shape, torch.device("cpu"), context_parallel=True)
