"""The loop and its reports, in one process."""

import json
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import faults
from tests.support import BASE_JOB, flags, keys, read_metrics, relative_error, small_job
from torchtitan_like import model
from torchtitan_like.cluster import machine
from torchtitan_like.config import load_config
from torchtitan_like.data import Batch
from torchtitan_like.errors import UserError, exit_on_user_error
from torchtitan_like.model import loss
from torchtitan_like.runtime.run import make_reproducible
from train import build, train


def run(folder, **settings):
    train(load_config(flags(small_job(folder, keys(model__n_layers=1, **settings)))))
    return read_metrics(folder / "run")


def test_the_run_folder(tmp_path):
    lines = run(
        tmp_path,
        training__steps=12,
        optimizer__lr=1e-2,
        metrics__log_freq=5,
        metrics__enable_tensorboard=True,
        validation__enable=True,
        validation__freq=8,
        data__holdout_fraction=0.1,
    )
    assert [line["step"] for line in lines] == [1, 5, 8, 10, 12]
    assert [line["step"] for line in lines if "val_loss" in line] == [8, 12]
    for line in lines:
        assert {"loss", "grad_norm", "lr", "tokens_per_second", "peak_memory_gib"} <= line.keys()
        assert "mfu" not in line  # a CPU has no known peak
        assert line["tokens_per_second"] * line["step_seconds"] == pytest.approx(8 * 32)
    assert lines[0]["loss"] == pytest.approx(5.545, abs=0.1)  # ln 256
    assert lines[-1]["val_loss"] < lines[0]["loss"] - 1

    events = EventAccumulator(str(tmp_path / "run" / "tb")).Reload()
    assert [e.value for e in events.Scalars("loss")] == pytest.approx([x["loss"] for x in lines])
    assert load_config(["--job.config_file", tmp_path / "run" / "config.toml"]).training.steps == 12


def test_validation_reports_cross_entropy_whatever_the_objective(tmp_path, monkeypatch):
    job = {"training__steps": 1, "optimizer__lr": 0, "validation__enable": True}
    (plain,) = run(tmp_path / "a", **job)
    monkeypatch.setattr(loss, "objective", lambda _, log_z, label_logit: log_z - label_logit + 1)
    (changed,) = run(tmp_path / "b", **job)
    assert changed["loss"] == pytest.approx(plain["loss"] + 1)
    assert changed["val_loss"] == plain["val_loss"]


def test_the_logged_mfu_equals_a_hand_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "device_name", lambda device: "NVIDIA H100 80GB HBM3")
    matmuls = 64 * 64 + 64 * 32 + 64 * 32 + 64 * 64 + 3 * 64 * 96 + 256 * 64
    # Two for a multiply-add, three passes; scores and their weighted sum for each of 32 keys.
    in_a_step = 8 * 32 * 2 * 3 * (matmuls + 2 * 32 * 64)
    for line in run(tmp_path, batch=4):
        assert line["mfu"] == pytest.approx(in_a_step / line["step_seconds"] / 989e12, rel=1e-9)


def test_a_forks_dropout_repeats_and_resumes(tmp_path):
    def losses(name, **settings):
        torch.seed()
        job = keys(checkpoint__enable=True, lr_scheduler__total_steps=3, **settings)
        return [line["loss"] for line in run(tmp_path / name, **job)]

    plain = losses("plain")
    with faults.dropout():
        whole = losses("whole")
        losses("halves", training__steps=1)
        assert losses("halves") == whole != plain


def test_each_step_and_seed_draws_other_numbers_and_tensor_ranks_draw_alike():
    def draw(seed=0, step=1, rank=0):
        tp = SimpleNamespace(size=lambda: 2)
        world = SimpleNamespace(device=torch.device("cpu"), rank=rank, tp=tp)
        make_reproducible(load_config([f"--debug.seed={seed}"]), world, step)
        return torch.rand(()).item()

    assert draw(rank=1) == draw()
    assert len({draw(), draw(seed=1), draw(step=2), draw(rank=2)}) == 4


def test_build_applies_deterministic_kernels_and_train_undoes_that(tmp_path):
    run(tmp_path, debug__deterministic=True)
    assert not torch.are_deterministic_algorithms_enabled()
    try:
        build(load_config(flags(small_job(tmp_path, keys(debug__deterministic=True)))))
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, 1e-5), (keys(fp8__enable=True, fp8__emulate=True, model__block="native"), 0.3)],
)
def test_a_forks_biases_are_added_and_trained(settings, tolerance):
    """Against a plain copy of the model, with torch's own layers and loss."""
    config = load_config(flags(BASE_JOB | keys(model__n_layers=1) | settings))
    with faults.biases():
        trainer, plain = build(config), model.Llama(config.model)
    plain.load_state_dict({weight.name: weight.master for weight in trainer.weights})
    plain.output.forward = lambda x, _: torch.nn.Linear.forward(plain.output, x)
    text = torch.arange(8 * 32).view(8, 32)
    logits = plain(text, torch.arange(32).expand(8, 32))
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), text.flatten())
    expected.backward()

    assert trainer.step.evaluate([Batch(text, text)]) == pytest.approx(expected.item(), abs=1e-5)
    trainer.step.forward_backward(Batch(text, text))
    for weight in trainer.weights:
        if not weight.name.endswith("wk.bias"):  # a softmax all but cancels it
            error = relative_error(weight.grad, plain.get_parameter(weight.name).grad)
            assert error < tolerance, weight.name


def test_fp8_keys_without_fp8_get_a_warning():
    with faults.messages() as said:
        load_config([])
        load_config(["--fp8.enable", "--fp8.output"])
        assert said == []
        load_config(["--fp8.output", "--fp8.recipe=current"])
    (warning,) = said
    assert warning.startswith("fp8.enable is off, so these have no effect: fp8.recipe, fp8.output.")


@pytest.mark.parametrize(("first", "count"), [("Adam", 12), ("Muon", 7)])
def test_a_resume_under_another_rule_has_to_be_asked_for(tmp_path, first, count):
    run(tmp_path, checkpoint__enable=True, training__steps=1, optimizer__name=first)
    rules = json.loads((tmp_path / "run/checkpoint/step-1/optimizer-rules.json").read_text())
    assert rules["layers.0.attention.wq.weight"] == first and len(rules) == 12
    with pytest.raises(UserError, match=rf"{count} weight\(s\) from {first} to AdamW. Set optim"):
        run(tmp_path, checkpoint__enable=True, optimizer__name="AdamW")
    asked = keys(checkpoint__enable=True, checkpoint__allow_optimizer_change=True)
    asked |= keys(optimizer__name="AdamW")
    job = small_job(
        tmp_path, asked | keys(model__n_layers=1, training__steps=2, training__skip_steps=2)
    )
    moments = {each.name: each.state["exp_avg"] for each in train(load_config(flags(job))).weights}
    assert moments["norm.weight"].any()
    assert moments["layers.0.attention.wq.weight"].any() == (first == "Adam")
    assert len(run(tmp_path, **asked)) == 3


@faults.changing_the_model()
def test_a_buffer_is_refused_rather_than_left_uninitialized(tmp_path, monkeypatch):
    init = model.Block.__init__

    def with_buffer(self, *arguments):
        init(self, *arguments)
        self.register_buffer("gain", torch.ones(1))

    monkeypatch.setattr(model.Block, "__init__", with_buffer)
    with pytest.raises(UserError, match=r"a buffer, layers\.0\.gain"):
        run(tmp_path)


def test_validation_does_not_change_training(tmp_path):
    with_it = run(tmp_path / "a", validation__enable=True, validation__freq=1)
    without = run(tmp_path / "b", data__holdout="spread")
    assert [line["loss"] for line in with_it] == [line["loss"] for line in without]


def test_an_earlier_runs_metrics_are_set_aside(tmp_path):
    run(tmp_path, training__steps=2)
    before = (tmp_path / "run" / "metrics.jsonl").read_text()
    assert len(run(tmp_path, training__steps=1)) == 1
    assert (tmp_path / "run" / "metrics.1.jsonl").read_text() == before


def test_traces_are_written_on_schedule(tmp_path):
    run(tmp_path, training__steps=9, profiling__enable_profiling=True, profiling__profile_freq=4)
    traces = sorted((tmp_path / "run" / "profile_traces").glob("*/*"))
    assert [path.parent.name for path in traces] == ["step-4", "step-8"]
    assert any(e["name"] == "aten::mm" for e in json.loads(traces[0].read_text())["traceEvents"])


def test_non_finite_steps_in_a_row_stop_the_run(tmp_path):
    with faults.nan_from_step_3(), pytest.raises(UserError, match=r"3 step.* up to step 5"):
        run(tmp_path, training__steps=10, metrics__log_freq=10)
    lines = read_metrics(tmp_path / "run")
    assert [(line["step"], line["grad_norm"]) for line in lines[1:]] == [
        (3, None),
        (4, None),
        (5, None),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (keys(profiling__enable_memory_snapshot=True), "enable_memory_snapshot .* no GPU"),
        (keys(compile__enable=True, compile__backend="fast"), "compile.backend is 'fast'"),
        (keys(fp8__enable=True, precision="auto"), 'te_modules needs an NVIDIA GPU.*"native"'),
        (keys(fp8__enable=True, precision="auto", model__block="native"), "needs Ada or Hopper"),
        (keys(training__seq_len=4096), "tokens.npy has 6,000 tokens, but .* needs 32,769"),
        (
            keys(model__dim=2**20, model__ffn_dim=2**20),
            r"needs at least [\d.]+ GiB .* is [\d.]+ GiB",
        ),
        (keys(job__dump_folder="/dev/null/run"), "/dev/null/run"),
    ],
)
def test_what_cannot_run_here_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(load_config(flags(small_job(tmp_path, settings))))
    assert not (tmp_path / "run").exists()


def test_build_and_train_refuse_what_they_would_ignore(tmp_path):
    job = flags(small_job(tmp_path))
    with pytest.raises(UserError, match=r"job\.dry_run"):
        train(load_config([*job, "--job.dry_run"]))
    with pytest.raises(UserError, match=r"checkpoint\.initial_load_path"):
        build(load_config([*job, "--checkpoint.initial_load_path", tmp_path]))


def test_a_run_without_checkpoints_leaves_a_checkpointed_one_alone(tmp_path):
    before = run(tmp_path, checkpoint__enable=True)
    with pytest.raises(UserError, match=r"holds a run's checkpoints.*job\.dump_folder"):
        run(tmp_path)
    assert read_metrics(tmp_path / "run") == before


@pytest.mark.slow
def test_a_sweep_in_one_process_compiles_afresh(tmp_path):
    compiled = keys(compile__enable=True, compile__backend="eager", compile__components="model")
    with torch._dynamo.config.patch(recompile_limit=1):
        for seq_len in (16, 32):
            assert run(tmp_path / str(seq_len), **compiled, training__seq_len=seq_len)


@pytest.mark.slow
def test_parts_that_are_built_apart_share_a_compilation(tmp_path, monkeypatch):
    """As a rank's pipeline stages are. Inductor gets its real options, but makes no kernels."""
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph)
    compiled = keys(model__n_layers=1, compile__enable=True, compile__components="model")
    config = load_config(flags(small_job(tmp_path, compiled)))
    tokens = torch.zeros(8, 32, dtype=torch.int64)
    torch.compiler.reset()
    with faults.compiled_graphs() as counts:
        for trainer in (build(config), build(config)):
            trainer.step.evaluate([Batch(tokens, tokens)])
    torch.compiler.reset()
    assert counts == [1]


def test_ctrl_c_ends_with_one_line(capsys):
    with pytest.raises(SystemExit, match="130"), exit_on_user_error():
        raise KeyboardInterrupt
    assert capsys.readouterr().err == "interrupted\n"
