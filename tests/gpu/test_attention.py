"""The kernels for a context-parallel piece, against attention that is written out in fp64."""

import pytest
import torch

from tests.support import relative_error
from torchtitan_like.model.attention import causal_attention


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "kernel"),
    [
        (128, 256, 128, "cudnn"),
        (320, 1600, 64, "cudnn"),
        (128, 32768, 128, "cudnn"),
        (100, 300, 128, "flash"),
    ],
)
def test_queries_that_are_the_last_of_their_keys(batch, queries, keys, head_dim, kernel):
    torch.manual_seed(0)
    sizes = [(queries, 8)] * 2 + [(keys, 2)] * 2
    grad, *qkv = (torch.randn(batch, *size, head_dim, device="cuda").bfloat16() for size in sizes)
    ours, exact = (
        [x.to(dtype).detach().requires_grad_() for x in qkv] for dtype in (grad.dtype, float)
    )

    q, k, v = exact[0], *(x.repeat_interleave(4, dim=2) for x in exact[1:])
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * head_dim**-0.5
    hidden = torch.ones(queries, keys, device="cuda").triu(keys - queries + 1).bool()
    wanted = torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = causal_attention(*ours)
    assert any(f"{kernel}_attention" in event.name for event in profile.events())
    assert relative_error(found, wanted) < 0.006
    gradients = (
        torch.autograd.grad(found, ours, grad),
        torch.autograd.grad(wanted, exact, grad.double()),
    )
    assert max(map(relative_error, *gradients)) < 0.008


def test_grouped_heads_in_fp32_hold_no_scores():
    torch.manual_seed(0)
    tokens, heads = 4096, 8
    ours = [torch.randn(1, tokens, count, 64, device="cuda") for count in (heads, 2, 2)]
    exact = [x.double().requires_grad_() for x in ours]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = causal_attention(*(x.requires_grad_() for x in ours))
    gradients = torch.autograd.grad(found.square().sum(), ours)
    assert torch.cuda.max_memory_allocated() - before < 4 * heads * tokens**2 / 4
    wanted = causal_attention(*exact)
    assert relative_error(found, wanted) < 1e-5
    exact_gradients = torch.autograd.grad(wanted.square().sum(), exact)
    assert max(map(relative_error, gradients, exact_gradients)) < 1e-5
