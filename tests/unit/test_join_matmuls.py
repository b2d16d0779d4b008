"""Joining linear layers changes no result, and leaves alone what it must not join."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchtitan_like.parallel import join_matmuls
from torchtitan_like.parallel.cat_in_place import CatInPlace

pytestmark = pytest.mark.slow


def swiglu(layers, x):
    return F.silu(layers[0](x)) * layers[1](x)


def viewed(layers, x):
    return sum(layer(x).view(-1, 2).sin().sum() for layer in [*layers][:3])


def with_a_bias(layers, x):
    return layers[0](x) * layers[3](x)


def one_without_gradients(layers, x):
    with torch.no_grad():
        gate = layers[0](x)
    return gate * layers[1](x)


def input_changed_between(layers, x):
    x = x.clone()
    with torch.no_grad():
        first = layers[0](x)
        second = layers[1](x.mul_(2))
    return first * second * x[:, :1]


def result_changed_in_place(layers, x):
    return F.silu(layers[0](x), inplace=True) * layers[1](x)


def data_changed_between(layers, x):
    first = layers[0](x)
    layers[1].weight.data.clamp_(-0.1, 0.1)
    return first * layers[1](x)


def data_assigned_between(layers, x):
    first = layers[0](x)
    layers[1].weight.data = layers[1].weight.sign()
    return first * layers[1](x)


def one_is_large(layers, x):
    return layers[0](x).sum() * layers[4](x)


@pytest.mark.parametrize(
    ("function", "matmuls"),
    [
        (swiglu, 1),
        (viewed, 1),
        (with_a_bias, 2),
        (one_without_gradients, 2),
        (input_changed_between, 2),
        (result_changed_in_place, 2),
        (data_changed_between, 2),
        (data_assigned_between, 2),
        (one_is_large, 2),
    ],
)
def test_results_and_gradients_stay_the_same(monkeypatch, function, matmuls):
    monkeypatch.setattr(join_matmuls, "_LARGEST", 64)
    torch.manual_seed(0)
    sizes = [(6, False), (6, False), (2, False), (6, True), (9, False)]
    layers = nn.ModuleList(nn.Linear(8, outputs, bias) for outputs, bias in sizes)
    x, counts = torch.randn(5, 8, requires_grad=True), []

    def joining(module, _inputs):
        join_matmuls.JoinMatmuls()(module.graph)
        counts.append(sum(node.target is F.linear for node in module.graph.nodes))
        module.recompile()
        return module

    def results(function):
        out = function(layers, x)
        sources = [x, *layers.parameters()]
        return out, *torch.autograd.grad(out.sum(), sources, materialize_grads=True)

    joined = torch.compile(function, backend=joining, fullgraph=True)
    torch.testing.assert_close(results(joined), results(function))
    assert counts == [matmuls]


@pytest.mark.parametrize(("tokens", "dtype"), [((6,), torch.bfloat16), ((2, 3), torch.float32)])
def test_only_swiglus_gradients_are_concatenated_in_place(tokens, dtype):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(8, 16, bias=False, dtype=dtype) for _ in range(2))
    x, ops = torch.randn(*tokens, 8, dtype=dtype, requires_grad=True), []

    def swapped_halves(layers, x):  # its concatenations, like RoPE's, feed no matmul
        first, second = swiglu(layers, x).chunk(2, dim=-1)
        return torch.cat([2 * second, 3 * first], dim=-1).sin()

    def results(function):
        out = function(layers, x)
        return out, *torch.autograd.grad(out.sum(), [x, *layers.parameters()])

    options = {
        "pre_grad_custom_pass": join_matmuls.JoinMatmuls(),
        "post_grad_custom_pre_pass": CatInPlace(),
        "post_grad_custom_post_pass": lambda graph: ops.extend(str(x.target) for x in graph.nodes),
    }
    torch.compiler.reset()
    compiled = results(torch.compile(swapped_halves, options=options, fullgraph=True))
    assert ops.count("torchtitan_like.cat_in_place.default") == 1
    tolerance = {"atol": 0.05, "rtol": 0.05} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(compiled, results(swapped_halves), **tolerance)
