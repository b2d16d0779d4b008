"""A chunk's loss and gradient, against torch's own in fp64, at any width of the vocabulary."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import BASE_JOB, flags, keys
from torchtitan_like.cluster.collectives import Group
from torchtitan_like.cluster.world import open_world
from torchtitan_like.config import load_config
from torchtitan_like.data import IGNORE
from torchtitan_like.model.loss import ChunkedLoss, Matmuls, chunk_loss


@given(width=st.integers(1, 800), spread=st.sampled_from([1, 100]), masked=st.booleans())
@example(width=512, spread=100, masked=True)
@example(width=513, spread=1, masked=False)
def test_loss_and_gradient_equal_torchs(width, spread, masked):
    torch.manual_seed(width)
    logits = torch.randn(6, width) * spread
    first = width // 2 if masked else 0  # the ids before it can never come
    logits[:, :first] = -torch.inf
    labels = torch.tensor([first, width - 1, IGNORE, *torch.randint(first, width, (3,))])
    exact = logits.double().requires_grad_()
    z_loss = exact[labels != IGNORE].logsumexp(dim=1).square().sum() / 1000
    expected = F.cross_entropy(exact, labels, ignore_index=IGNORE, reduction="sum") + z_loss

    ours = chunk_loss(
        logits.requires_grad_(),
        labels,
        lambda log_z, label_logit: log_z - label_logit + log_z**2 / 1000,
        tp=Group("", 1, 0),
        shape=SimpleNamespace(vocab_size=width),
        loss_parallel=True,
    )

    torch.testing.assert_close(ours.double(), expected, rtol=1e-5, atol=1e-5)
    grad, expected_grad = torch.autograd.grad(ours + expected, (logits, exact))
    torch.testing.assert_close(grad.double(), expected_grad, rtol=1e-4, atol=1e-6 * spread)


class MatmulSizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.sizes.update(*(matrix.shape for matrix in args[-2:]))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("vocab", [257, 262, 264])
@pytest.mark.parametrize("has_bias", [False, True])
def test_any_vocabulary_gives_aligned_matmuls_and_the_plain_results(vocab, has_bias):
    torch.manual_seed(0)
    sources = [torch.randn(32, 64), torch.randn(vocab, 64) / 8]
    if has_bias:  # so low that a logit of 0 from the padding would be the likeliest
        sources.append(torch.randn(vocab) - 10)
    hidden, weight, *bias = (each.requires_grad_() for each in sources)
    logprobs = F.linear(*sources).log_softmax(dim=1)
    labels = torch.cat([logprobs[:16].argmax(dim=1), torch.arange(vocab - 16, vocab)])
    expected = F.nll_loss(logprobs, labels, reduction="sum")

    settings = keys(model__vocab_size=vocab, training__loss_chunk_tokens=16)
    config = load_config(flags(BASE_JOB | settings))
    with open_world(config.parallelism, config.comm) as world, MatmulSizes() as matmuls:
        loss = ChunkedLoss(config, world, Matmuls)
        trained = loss(hidden, weight, labels, *bias)
        with torch.no_grad():
            validated = loss(hidden, weight, labels, *bias)
            scores = loss(hidden, weight, labels[:, None], *bias)[:, 0]

    assert max(matmuls.sizes) == (264 if vocab == 264 else 320)
    assert all(size % 8 == 0 for size in matmuls.sizes)
    torch.testing.assert_close((trained, validated), (expected, expected))
    torch.testing.assert_close(*(torch.autograd.grad(x, sources) for x in (trained, expected)))
    torch.testing.assert_close(scores[:, 0], logprobs[range(32), labels])
    assert scores[:, 1].tolist() == (logprobs.argmax(dim=1) == labels).tolist()
