"""Initial weights, the update and the learning rate."""

from itertools import combinations
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import BASE_JOB, flags, keys
from torchtitan_like.cluster.shards import piece
from torchtitan_like.config import load_config
from torchtitan_like.config.schema import LRScheduler, Optimizer
from torchtitan_like.data import Batch
from torchtitan_like.optim import initialize, learning_rate, weights
from torchtitan_like.optim.adamw import make_update
from torchtitan_like.optim.fused import update_each
from torchtitan_like.optim.rule import Rule
from torchtitan_like.parallel.context import own_tokens
from train import build, train_step


def built(**settings):
    return build(load_config(flags(BASE_JOB | keys(**settings))))


def masters(trainer):
    return {weight.name: weight.master for weight in trainer.weights}


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"warmup_steps": 0}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"warmup_steps": 2}, [0.5, 1, 1, 2 / 3, 1 / 3]),
        ({"warmup_steps": 5}, [0.2, 0.4, 0.6, 0.8, 1]),
        ({"warmup_steps": 50}, [0.2, 0.4, 0.6, 0.8, 1]),
        ({"warmup_steps": 2, "decay_type": "cosine"}, [0.5, 1, 1, 0.75, 0.25]),
        ({"warmup_steps": 1, "decay_type": "sqrt"}, [1, 1, 0.5, 0.29289322, 0.1339746]),
        ({"warmup_steps": 1, "decay_ratio": 0.4}, [1, 1, 1, 1, 0.5]),
        ({"warmup_steps": 1, "decay_ratio": 0}, [1, 1, 1, 1, 1]),
        ({"warmup_steps": 2, "decay_ratio": 1}, [0.5, 1, 1, 2 / 3, 1 / 3]),
        ({"warmup_steps": 0, "min_lr_factor": 0.5}, [1, 0.9, 0.8, 0.7, 0.6]),
        ({"warmup_steps": 0, "total_steps": 10}, [1, 0.9, 0.8, 0.7, 0.6]),
        ({"warmup_steps": 0, "total_steps": 2}, [1, 0.5, 0.5, 0.5, 0.5]),
    ],
)
def test_learning_rates_equal_a_written_table(settings, rates):
    found = [learning_rate(step, 2.0, LRScheduler(**settings), 5) for step in range(1, 6)]
    assert found == pytest.approx([2 * rate for rate in rates])


@given(
    steps=st.integers(1, 40),
    schedule=st.builds(
        LRScheduler,
        warmup_steps=st.integers(0, 50),
        total_steps=st.none() | st.integers(1, 50),
        decay_ratio=st.none() | st.floats(0, 1),
        decay_type=st.sampled_from(["linear", "sqrt", "cosine"]),
    ),
)
def test_no_step_runs_at_rate_zero(steps, schedule):
    assert all(0 < learning_rate(step, 1, schedule, steps) <= 1 for step in range(1, steps + 1))


@pytest.mark.parametrize("name", ["AdamW", "Adam"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_clipping_and_update_equal_torchs(name, compiled):
    trainer = built(
        model__n_layers=1,
        optimizer__name=name,
        compile__enable=compiled,
        compile__components="optimizer",
        compile__backend="eager",
    )
    theirs = [torch.nn.Parameter(weight.master.clone()) for weight in trainer.weights]
    optimizer = getattr(torch.optim, name)(theirs, betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1)
    torch.manual_seed(0)
    for lr, max_norm in [(1e-2, 0.1), (3e-3, 100), (1e-3, 0.5)]:
        text = torch.randint(256, (8, 32))
        trainer.step.forward_backward(Batch(text, text))
        for parameter, weight in zip(theirs, trainer.weights, strict=True):
            parameter.grad = weight.grad.clone()
        norm = trainer.optimizer.grad_norm().item()
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs, max_norm).item())
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        trainer.optimizer.step(lr, norm, max_norm)
        trainer.optimizer.zero_grad()
    for parameter, weight in zip(theirs, trainer.weights, strict=True):
        torch.testing.assert_close(weight.master, parameter.data, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_compiled_update_tells_a_cast_the_largest_new_values(monkeypatch):
    seen = []
    casts = {"layers.0": seen.append}
    monkeypatch.setattr("torchtitan_like.fp8.parameter_casts", lambda *_: casts)
    compiled = keys(compile__enable=True, compile__components="optimizer", compile__backend="eager")
    trainers = built(model__n_layers=1), built(model__n_layers=1, **compiled)
    for trainer in trainers:
        text = torch.arange(8 * 32).view(8, 32)
        trainer.step.forward_backward(Batch(text, text))
        trainer.optimizer.step(1e-2, 1, 1)
    plain, updated = seen[-2:]
    for name in (name for name, master in plain.items() if master.dim() == 2):
        found = updated[f"{name}.amax"]
        torch.testing.assert_close(updated[name], plain[name], atol=1e-6, rtol=0)
        assert found.max() == updated[name].abs().max()
        assert found.numel() * 1024 == updated[name].numel()


@pytest.mark.slow
def test_weights_that_share_memory_and_a_compiled_call_each_get_their_own_update():
    """TE's blocks stack their copies and gradients, and FSDP's gradients are in one buffer."""
    torch.manual_seed(0)
    torch.compiler.reset()
    update = make_update(Optimizer(), "aot_eager", 1e-2, 1, 1, torch.device("cpu"), False)
    for sizes in ([2048, 2048, 1024, 7], [3072, 2048, 5, 5]):
        master, grad = torch.randn(2, sum(sizes))
        expected = torch.nn.Parameter(master.clone())
        expected.grad = grad.clone()
        torch.optim.AdamW([expected], 1e-2, (0.9, 0.95), weight_decay=0.1).step()
        copy = torch.zeros(sum(sizes), dtype=torch.bfloat16)
        wholes = grad, master, torch.zeros_like(master), torch.zeros_like(master), copy
        update_each(update, [*map(list, zip(*(x.split(sizes) for x in wholes), strict=True))])
        torch.testing.assert_close(master, expected.data)
        assert copy.equal(master.bfloat16())


@pytest.mark.parametrize("offload", ["none", "cpu"])
@pytest.mark.parametrize(
    ("exempt", "tied", "spared"),
    [
        ("norm", False, ("norm.weight",)),
        ("norm,bias,embedding", False, ("norm.weight", "tok_embeddings.weight")),
        ("embedding", True, ("tok_embeddings.weight",)),
    ],
)
def test_exempt_weights_equal_torchs_parameter_groups(exempt, tied, spared, offload):
    trainer = built(
        model__n_layers=1,
        model__tie_embeddings=tied,
        optimizer__weight_decay_exempt=exempt,
        optimizer__offload=offload,
    )
    theirs = {weight.name: torch.nn.Parameter(weight.master.clone()) for weight in trainer.weights}
    groups = [
        {"params": [each], "weight_decay": 0 if name.endswith(spared) else 0.1}
        for name, each in theirs.items()
    ]
    optimizer = torch.optim.AdamW(groups, 0.1, betas=(0.9, 0.95), eps=1e-6)
    backward(trainer)
    for weight in trainer.weights:
        theirs[weight.name].grad = weight.grad.clone()
    optimizer.step()
    trainer.optimizer.step(0.1, 1, 2)
    trainer.optimizer.wait()
    for weight in trainer.weights:
        torch.testing.assert_close(weight.master, theirs[weight.name].data, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("name", "decay"), [("AdamW", 0.1 / 20), ("Adam", 0.1)])
def test_the_embeddings_own_rate_equals_a_parameter_group_of_torchs(name, decay):
    trainer = built(model__n_layers=1, optimizer__name=name, optimizer__embedding_lr_scale=20)
    theirs = {weight.name: torch.nn.Parameter(weight.master.clone()) for weight in trainer.weights}
    own = {"tok_embeddings.weight": {"lr": 0.2, "weight_decay": decay}}
    groups = [{"params": [each], **own.get(key, {})} for key, each in theirs.items()]
    rule = getattr(torch.optim, name)(groups, 0.01, (0.9, 0.95), 1e-6, weight_decay=0.1)
    backward(trainer)
    for weight in trainer.weights:
        theirs[weight.name].grad = weight.grad.clone()
    rule.step()
    trainer.optimizer.step(0.01, 1, 2)
    for weight in trainer.weights:
        torch.testing.assert_close(weight.master, theirs[weight.name].data, atol=1e-6, rtol=0)


def backward(trainer):
    text = torch.arange(8 * 32).view(8, 32)
    trainer.step.forward_backward(Batch(text, text))


def summing_sgd(settings, _backend, lr, clip, *_):
    def update(grad, master, total, *copies):
        master.mul_(1 - lr * settings.weight_decay).sub_(total.add_(grad * clip), alpha=lr)
        for copy in copies:
            copy.copy_(master)

    return update


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_each_weight_has_its_own_rule_state_rate_and_decay(monkeypatch, offload):
    rules = {
        "layers.0.attention.wq.weight": Rule("sum", summing_sgd, ("total",), 0.5, 3),
        "layers.0.attention.wk.weight": Rule("sum", summing_sgd, ("other",), 1, 0),
    }
    monkeypatch.setattr(weights, "rule_for", lambda weight, _: rules.get(weight.name, Rule()))
    trainer = built(model__n_layers=1, precision="bfloat16", optimizer__offload=offload)
    backward(trainer)
    wq, wk = (next(w for w in trainer.weights if w.name == name) for name in rules)
    expected = (
        wq.master * (1 - 0.05 * 0.3) - 0.05 * wq.grad.float(),
        wk.master - 0.1 * wk.grad.float(),
    )
    trainer.optimizer.step(0.1, 1, 2)
    trainer.optimizer.wait()
    torch.testing.assert_close((wq.master, wk.master), expected, atol=1e-6, rtol=0)
    assert (list(wq.state), list(wk.state)) == (["total"], ["other"])
    assert all(w.parameters[0].equal(w.master.bfloat16()) for w in trainer.weights)
    assert all(w.state["exp_avg"].any() for w in trainer.weights if w.name not in rules)


def test_bf16_gradients_accumulate_in_fp32():
    trainer = built(precision="bfloat16", batch=1, model__n_layers=1)
    text = torch.randint(256, (8, 32))
    trainer.step.forward_backward(Batch(text, text))
    for weight in trainer.weights:
        assert weight.parameters[0].dtype == torch.bfloat16
        assert weight.master.dtype == weight.grad.dtype == torch.float32
        assert not weight.grad.equal(weight.grad.bfloat16().float())
    trainer.optimizer.step(1e-2, 1, 1)
    assert all(w.parameters[0].equal(w.master.bfloat16()) for w in trainer.weights)


def test_initial_weights_depend_on_the_seed_and_the_name_alone():
    first = masters(built())
    for name, weight in masters(built(precision="bfloat16", model__tie_embeddings=True)).items():
        assert weight.equal(first[name])
    matrices = [weight for weight in first.values() if weight.dim() == 2]
    assert not any(a[0, :8].equal(b[0, :8]) for a, b in combinations(matrices, 2))
    assert not masters(built(debug__seed=1))["output.weight"].equal(first["output.weight"])
    assert first["output.weight"].std().item() == pytest.approx(0.02, rel=0.03)
    assert first["layers.0.attention.wo.weight"].std().item() == pytest.approx(
        0.02 / 8**0.5, rel=0.05
    )
    assert first["norm.weight"].eq(1).all()


@pytest.mark.parametrize("tied", [False, True])
def test_torchtitans_initial_weights(tied):
    sparse = keys(model__n_experts=32, model__dense_layers="0,1", model__tie_embeddings=tied)
    found = masters(built(model__init="torchtitan", **sparse))
    expected = {
        "tok_embeddings": 1 / 8 if tied else 1,
        **({} if tied else {"output": 1 / 8}),
        "layers.0.attention.wq": 0.02,
        "layers.0.attention.wo": 0.02 / 2**0.5,
        "layers.1.feed_forward.w1": 0.02,
        "layers.1.feed_forward.w2": 0.01,
        "layers.1.feed_forward.w3": 0.01,
        "layers.3.moe.router": 0.02 / 8**0.5,
        "layers.3.moe.experts.w1": 0.02,
        "layers.3.moe.experts.w3": 0.02 / 8**0.5,
    }
    deviations = {name: found[f"{name}.weight"].std().item() for name in expected}
    assert deviations == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("tied", [False, True])
def test_under_identity_each_block_starts_by_changing_nothing(tied):
    sparse = keys(model__n_experts=32, model__dense_layers="0,1", model__n_shared_experts=1)
    trainer = built(model__init="identity", model__tie_embeddings=tied, **sparse)
    deviations = {name: x.std().item() for name, x in masters(trainer).items() if x.ndim > 1}
    expected = {name: 0 if ".wo." in name or ".w2." in name else 1 / 8 for name in deviations}
    expected["tok_embeddings.weight"] = 1 / 8 if tied else 1
    assert deviations == pytest.approx(expected, rel=0.1)

    (model,), ids = trainer.parts, torch.arange(16)[None]
    head = model.tok_embeddings if tied else model.output
    without_blocks = model.norm(model.tok_embeddings(ids)) @ head.weight.T
    torch.testing.assert_close(model(ids, ids).view_as(without_blocks), without_blocks)


@given(data=st.data(), rows=st.integers(1, 30), columns=st.integers(1, 9))
def test_any_region_is_a_slice_of_the_whole_draw(data, rows, columns):
    def draw(region):
        out = torch.full([len(each) for each in region], torch.nan)
        with patch.object(initialize, "_BLOCK_VALUES", 16):
            initialize.fill_normal(out, (rows, columns), region, mean=0, std=1, seed=3, name="w")
        return out

    bounds = [sorted(data.draw(st.tuples(*[st.integers(0, n)] * 2))) for n in (rows, columns)]
    whole = draw((range(rows), range(columns)))
    assert len(whole.unique()) == whole.numel()
    assert draw(tuple(range(*pair) for pair in bounds)).equal(whole[*(slice(*b) for b in bounds)])


@given(start=st.integers(0, 5), size=st.integers(1, 40), count=st.integers(1, 9))
def test_pieces_are_torchs_chunks(start, size, count):
    chunks = [chunk.tolist() for chunk in torch.arange(start, start + size).chunk(count)]
    pieces = [list(piece(range(start, start + size), count, index)) for index in range(count)]
    assert pieces == chunks + [[]] * (count - len(chunks))


@given(degree=st.integers(1, 8), length=st.integers(1, 5))
def test_context_ranks_split_the_tokens_and_the_causal_work_equally(degree, length):
    positions = torch.arange(2 * degree * length)[None]
    shares = [own_tokens(positions, rank, degree) for rank in range(degree)]
    assert torch.cat(shares, dim=1).sort().values.equal(positions)
    assert len({share.sum().item() for share in shares}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
@pytest.mark.parametrize("poisoned", ["gradient", "loss"])
def test_a_compiled_update_skips_a_step_without_asking_the_host(name, poisoned):
    trainer = built(
        model__n_layers=1,
        model__n_experts=4,
        model__expert_ffn_dim=16,
        model__balance="bias",
        precision="bfloat16",
        optimizer__name=name,
        compile__enable=True,
        compile__components="optimizer",
        compile__backend="eager",
    )
    text, passes = torch.arange(8 * 32).view(8, 32), trainer.step.forward_backward

    def everything():
        held = (x for each in trainer.weights for x in (each.master, *each.state.values()))
        return [x.detach().clone() for x in (*held, *trainer.parts[0].state_dict().values())]

    def with_a_nan(batch):
        loss = passes(batch)
        if poisoned == "gradient":
            trainer.weights[0].grad[0] = torch.nan
        return loss + (torch.inf if poisoned == "loss" else 0)

    assert train_step(trainer, Batch(text, text), 1).applied
    before = everything()
    with (
        patch.object(trainer.step, "forward_backward", with_a_nan),
        patch.object(trainer.optimizer, "_apply", wraps=trainer.optimizer._apply) as kernels,
    ):
        assert not train_step(trainer, Batch(text, text), 2).applied
    assert kernels.called and trainer.optimizer.updates == 1
    assert all(map(torch.equal, everything(), before))
    assert train_step(trainer, Batch(text, text), 3).applied
    assert all(x.isfinite().all() for x in everything())
    assert not torch.equal(everything()[0], before[0])
