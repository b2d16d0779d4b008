"""The weight table says what the plain model holds."""

import pytest
import torch

from tests.support import BASE_JOB, flags, keys
from torchtitan_like.config import load_config
from torchtitan_like.config.stages import plan_stages
from torchtitan_like.config.weights import block_weights, end_weights, kind_and_init
from torchtitan_like.estimate import parameter_count
from torchtitan_like.model import Llama
from torchtitan_like.parallel.pipeline import cut_to_stage

KINDS = {"Linear": "matrix", "RMSNorm": "norm", "Embedding": "embedding", "Output": "output"}


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize(
    "switch", ["", "tie_embeddings", "qk_norm", "qkv_bias", "wo_bias", "ffn_bias"]
)
def test_its_rows_are_the_named_parameters_of_every_stage(switch, stages):
    job = keys(model__head_dim=10, pp=stages)  # all sizes differ
    job |= {f"model.{switch}": True} if switch else {}
    config = load_config(flags(BASE_JOB | job), stages)
    for stage in plan_stages(config.model, config.parallelism, 32):
        with torch.device("meta"):
            model = cut_to_stage(Llama(config.model), stage)
        rows = {
            f"layers.{n}.{spec.name}": spec
            for n in stage.layers
            for spec in block_weights(config.model)
        }
        rows |= {spec.name: spec for spec in end_weights(config.model, stage.first, stage.last)}
        held = dict(model.named_parameters())
        assert {n: spec.shape(config.model) for n, spec in rows.items()} == {
            name: tuple(each.shape) for name, each in held.items()
        }
        assert parameter_count(config.model, stage) == sum(x.numel() for x in held.values())
        for name, spec in rows.items():
            module = model.get_submodule(name.rpartition(".")[0])
            kind = "bias" if name.endswith(".bias") else KINDS[type(module).__name__]
            assert kind_and_init(name) == (kind, spec.init)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("layers.3.attention.out_norm.weight", ("norm", "ones")),
        ("layers.3.attention.gate.bias", ("bias", "zeros")),
        ("layers.3.shared.w2.weight", ("matrix", "residual")),
        ("layers.3.gate", ("matrix", "normal")),
    ],
)
def test_a_forks_weight_with_no_row_is_judged_by_its_name(name, expected):
    assert kind_and_init(name) == expected
