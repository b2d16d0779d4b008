"""The balance of experts, against plain loops."""

import pytest
import torch

from tests.support import BASE_JOB, flags, keys, relative_error
from torchtitan_like.config import load_config
from torchtitan_like.data import IGNORE, Batch
from torchtitan_like.errors import UserError
from torchtitan_like.estimate import flops_per_token
from torchtitan_like.formats.hugging_face.config import describe_model
from torchtitan_like.runtime.graphs import uses_cuda_graphs
from train import build

SPARSE = keys(model__n_layers=2, model__n_experts=4, model__expert_ffn_dim=24, batch=4)
LENGTHS = [32, 5, 32, 20, 1, 32, 9, 32]  # the rest of each sample is padding


def stepped(**settings):
    """Run a step's passes. Return the trainer, and each layer's routing of each sample's tokens."""
    trainer = build(load_config(flags(BASE_JOB | SPARSE | keys(**settings))))
    seen = {layer: [] for layer in trainer.parts[0].layers}
    for layer, block in trainer.parts[0].layers.items():
        block.moe.register_forward_hook(
            lambda _, x, out, own=seen[layer]: own.append((x[0], out[1]))
        )
    torch.manual_seed(0)
    positions = torch.arange(32).where(torch.arange(32) < torch.tensor(LENGTHS)[:, None], -1)
    tokens = torch.randint(256, (8, 32))
    trainer.step.forward_backward(Batch(tokens, tokens.where(positions >= 0, IGNORE), positions))

    def by_sample(tensors):
        return [x[:n].detach() for x, n in zip(torch.cat(tensors).split(32), LENGTHS, strict=True)]

    return trainer, {
        layer: (by_sample([x for x, _ in own]), by_sample([x.picked for _, x in own]))
        for layer, own in seen.items()
    }


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_the_auxiliary_loss_and_its_gradient_are_each_samples_without_padding(recompute):
    plain, seen = stepped(model__balance="none")
    trainer, _ = stepped(model__aux_loss_weight=0.5, recompute=recompute)
    routers = {x: plain.parts[0].layers[x].moe.router.weight for x in seen}
    losses = [
        sum(
            4 * (picked.sum(dim=0) / picked.sum()) @ (x @ routers[layer].T).softmax(1).mean(dim=0)
            for x, picked in zip(*seen[layer], strict=True)
        )
        / 8
        for layer in seen
    ]
    assert trainer.step.model_metrics()["aux_loss"].item() == pytest.approx(sum(losses).item() / 2)
    (expected,) = torch.autograd.grad(0.5 * losses[-1], routers["1"])
    added = trainer.parts[0].layers["1"].moe.router.weight.grad - routers["1"].grad
    assert relative_error(added, expected) < 1e-4


def test_the_bias_follows_the_whole_steps_counts_without_padding():
    trainer, seen = stepped(model__balance="bias", model__bias_rate=0.25)
    trainer.step.update(trainer.optimizer, 0, torch.tensor(1.0))
    counts = {layer: torch.cat(picked).sum(dim=0) for layer, (_, picked) in seen.items()}
    even = 2 * sum(LENGTHS) / 4
    for layer, own in counts.items():
        assert trainer.parts[0].layers[layer].moe.bias.equal(0.25 * (even - own).sign())
    loads = torch.cat([*counts.values()]) / even
    found = [trainer.step.model_metrics()[f"expert_load_{end}"].item() for end in ("min", "max")]
    assert found == pytest.approx([loads.min().item(), loads.max().item()])


def test_flops_count_a_tokens_own_experts():
    sparse, dense = (
        load_config(flags(BASE_JOB | keys(model__n_layers=2) | x)).model
        for x in (SPARSE, keys(model__ffn_dim=2 * 24))
    )
    assert flops_per_token(sparse, 32) - flops_per_token(dense, 32) == 6 * 2 * 4 * 64  # the routers


def test_the_laptop_model_is_a_qwen3_moe_unless_it_has_a_bias():
    job = ["--job.config_file=debug_moe.toml"]
    assert describe_model(load_config(job).model)["model_type"] == "qwen3_moe"
    with pytest.raises(UserError, match=r"model\.balance = bias and nothing more"):
        describe_model(load_config([*job, "--model.balance=bias"]).model)


@pytest.mark.parametrize(
    ("capability", "precision", "n_experts", "expected"),
    [
        (9, "bfloat16", 4, True),
        (8, "bfloat16", 4, False),
        (9, "float32", 4, False),
        (8, "float32", 0, True),
    ],
)
def test_automatic_cuda_graphs_need_a_grouped_kernel_for_experts(
    monkeypatch, capability, precision, n_experts, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    job = keys(compile__enable=True, compile__cuda_graphs="auto", precision=precision)
    config = load_config(flags(job | keys(model__n_experts=n_experts)), 1)
    assert uses_cuda_graphs(config, torch.device("cuda")) == expected
    assert not uses_cuda_graphs(config, torch.device("cpu"))
