"""The ordinary command trains on what the user meant and keeps it, or stops and says why."""

import json
import math
import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch

from tests.support import flags, keys, read_metrics, write_tokens
from tests.unit.checkpoint.helpers import contents, during_step, masters, same
from tests.unit.data.helpers import prepare, prose
from torchtitan_like.checkpoint.record import Record
from torchtitan_like.cluster.start import start_process_group
from torchtitan_like.config import load_config
from torchtitan_like.config.schema import Comm
from torchtitan_like.config.sources import SHIPPED_CONFIGS, SHIPPED_NAMES
from torchtitan_like.errors import UserError
from torchtitan_like.tools import evaluate, export_hf
from train import train

SHAPE = {f"model.{name}": 16 for name in ("dim", "ffn_dim")}
SHAPE |= keys(model__n_layers=1, model__n_heads=2, model__n_kv_heads=1, model__vocab_size=400)
SHORT = keys(training__seq_len=16, training__steps=4, lr_scheduler__warmup_steps=1)
SHORT |= keys(metrics__log_freq=1, training__dataset_path="a.txt")
TINY = SHAPE | SHORT | keys(job__dump_folder="run")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(autouse=True)
def folder(one_rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(prose(600))
    Path("t.jinja").write_text(TEMPLATE)


def config_of(job, ranks=1, **changes):
    return load_config(flags(job | keys(**changes)), ranks)


def run(job, **changes):
    return train(config_of(job, **changes))


def steps_saved(run_folder="run"):
    return sorted(int(path.name[5:]) for path in Path(run_folder).glob("checkpoint/step-*"))


def write_chats(weight=1):
    def record(n):
        turns = [{"role": role, "content": f"{n}"} for role in ["user", "assistant"] * 2]
        turns[1]["weight"] = weight
        return json.dumps({"messages": turns, "text": f"some text {n}"}) + "\n"

    Path("chat.jsonl").write_text("".join(map(record, range(40))))
    return keys(
        training__dataset_path="chat.jsonl", data__chat_template="t.jinja", training__seq_len=64
    )


@pytest.fixture
def pretrained(tokenizer_files):
    """A run with a tokenizer and unusual RoPE, in `base`, and its export, in `hf`."""
    unusual = keys(model__rope_theta=777.0, model__rope_scaling_factor=1)
    tokenizer = tokenizer_files["sentencepiece"]
    run(TINY | unusual, job__dump_folder="base", model__tokenizer_path=tokenizer)
    export_hf.main(["base", "hf"])


# Keeping the result


def test_the_last_step_is_saved_unless_that_is_turned_off():
    trained = masters(run(TINY))
    assert steps_saved() == [4] and same(masters(run(TINY)), trained)
    run(TINY, job__dump_folder="off", checkpoint__enable=False)
    assert steps_saved("off") == []


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT"])
def test_a_closed_terminal_and_ctrl_c_save_the_step(name):
    number = getattr(signal, name)
    before = signal.signal(number, signal.default_int_handler)  # a CI job may ignore it
    try:
        ending = pytest.raises(KeyboardInterrupt) if name == "SIGINT" else nullcontext()
        with during_step(2, lambda: os.kill(os.getpid(), number)), ending:
            run(TINY)
    finally:
        signal.signal(number, before)
    assert steps_saved() == [2]
    assert same(masters(run(TINY)), masters(run(TINY, job__dump_folder="whole")))


def test_a_finished_run_is_not_repeated_with_another_rate_and_nothing_is_rewritten():
    run(TINY)
    before = contents("run")
    with pytest.raises(UserError, match=r"no effect: optimizer\.lr: 0.0008 -> 0.01\. Use a new"):
        run(TINY, optimizer__lr=0.01)
    run(TINY)
    assert contents("run") == before


def test_a_finished_run_refuses_new_data_and_the_rest_of_a_shipped_config():
    example = TINY | keys(job__config_file="debug_model.toml")
    run(example)
    run(example)
    Path("b.txt").write_text(prose(600, 1))
    with pytest.raises(UserError, match="no effect: the new data"):
        run(example, training__dataset_path="b.txt", checkpoint__allow_data_change=True)
    del example["training.steps"]  # the first run was a trial
    with pytest.raises(UserError, match=r"finished.*train on with --training\.steps=40"):
        run(example)


def test_a_finished_trial_is_not_advised_to_train_on_from_other_weights():
    for name in ("base", "other"):
        run(TINY, job__dump_folder=name)
    example = TINY | keys(job__config_file="debug_model.toml")
    run(example, checkpoint__initial_load_path="base")
    del example["training.steps"]
    with pytest.raises(UserError, match=r"asks for other.*started from .*base\. Use a new"):
        run(example, checkpoint__initial_load_path="other")
    with pytest.raises(UserError, match=r"finished.*train on with"):
        run(example, checkpoint__initial_load_path="./base/")


def test_another_shipped_config_is_the_users_change():
    run(TINY, job__config_file="debug_model.toml")
    again = keys(job__dump_folder="run", training__steps=5)
    with pytest.raises(UserError, match="does not fit the model"):
        run(again, job__config_file="debug_moe.toml", model__dense_layers="")
    assert config_of(again, job__config_file="llama_1b.toml").model.dim == 2048


def test_a_continuation_never_prunes_the_finished_run():
    pruning = keys(checkpoint__interval=1, checkpoint__keep_latest_k=2)
    run(TINY | pruning)
    run(TINY | pruning, training__steps=9)
    assert steps_saved() == [4, 8, 9]


# A resume keeps the run that it began


def test_what_the_user_does_not_set_again_comes_from_the_checkpoint(said):
    first = keys(optimizer__lr=5e-4, training__document_mask=False, optimizer__name="AdamW")
    first |= keys(training__global_batch_size=4, compile__enable=False, debug__seed=3)
    first |= keys(job__config_file="llama_100m.toml", lr_scheduler__total_steps=6)
    whole = masters(run(TINY | first, training__steps=6, job__dump_folder="whole"))
    run(TINY | first)
    again = keys(job__config_file="llama_100m.toml", job__dump_folder="run", training__steps=6)
    assert same(masters(run(again)), whole)
    assert (
        "optimizer.lr stays 0.0005" in said.text and "training.steps changed: 4 -> 6" in said.text
    )


def test_a_file_of_the_users_own_changes_a_resumed_run(said):
    run(TINY, lr_scheduler__min_lr_factor=1)
    Path("mine.toml").write_text("[optimizer]\nlr = 0.01\n[training]\nsteps = 5")
    run(keys(job__config_file="mine.toml", job__dump_folder="run"))
    assert read_metrics("run")[-1]["lr"] == 0.01
    assert "optimizer.lr changed: 0.0008 -> 0.01" in said.text


def test_a_checkpoint_records_every_key():
    run(TINY)
    written = Path("run/checkpoint/step-4/config.toml").read_text()
    for line in ("order_version = 2", 'holdout = "none"', 'decay_ratio = ""'):
        assert line in written


def test_other_maths_in_mid_run_has_to_be_asked_for():
    run(TINY)
    changed = TINY | keys(model__rope_theta=100, training__steps=5)
    with pytest.raises(
        UserError, match=r"rope_theta is 100.0 here and 500000.0.*allow_model_change"
    ):
        run(changed)
    run(changed, checkpoint__allow_model_change=True)
    assert Record(Path("run/checkpoint/step-5")).settings["model.rope_theta"] == 100


@pytest.mark.parametrize("change", [keys(debug__seed=1), keys(training__seq_len=8)])
@pytest.mark.slow
def test_epochs_start_a_new_count_with_the_data_and_keep_it_at_each_restart(change):
    write_tokens("ids.npy", count=16 * 8 * 6 + 1)  # 6 steps of 8 samples of 16 tokens
    job = {k: v for k, v in TINY.items() if k != "training.steps"}
    job |= keys(training__dataset_path="ids.npy", checkpoint__interval=1)
    run(job, training__steps=4)
    job |= change | keys(training__epochs=1, checkpoint__allow_data_change=True)
    last = 4 + 6 * 16 // job["training.seq_len"]
    run(job)
    assert steps_saved()[-1] == last
    for restart in (job, keys(job__dump_folder="run")):
        shutil.rmtree(f"run/checkpoint/step-{last}")
        run(restart)
        assert steps_saved()[-1] == last


def test_other_weight_flags_are_other_data():
    run(TINY | write_chats(weight=1), batch=2)
    changed = TINY | write_chats(weight=0) | keys(training__steps=5, batch=2)
    with pytest.raises(UserError, match=r"other turns .* marked.*allow_data_change"):
        run(changed)
    run(changed, checkpoint__allow_data_change=True)


@pytest.mark.parametrize("origin", ["hf", "base"])
@pytest.mark.slow
def test_other_weights_at_the_initial_path_are_another_model(pretrained, origin):
    job = SHORT | keys(job__dump_folder="run", checkpoint__initial_load_path=origin)
    run(job)
    run(job, training__steps=5)
    run(keys(job__dump_folder="base", training__steps=5))
    weights = safetensors.torch.load_file("hf/model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] + 1e-3
    safetensors.torch.save_file({k: v.clone() for k, v in weights.items()}, "new.safetensors")
    os.replace("new.safetensors", "hf/model.safetensors")
    with pytest.raises(UserError, match=rf"weights at .*\({origin}\) have changed.*unset the key"):
        run(job, training__steps=6)
    run(job, training__steps=6, checkpoint__initial_load_path="")
    shutil.rmtree(origin)  # the run's checkpoints have all that it needs
    run(job, training__steps=7)
    assert steps_saved()[-1] == 7


def test_moments_that_start_in_mid_run_get_their_bias_correction():
    """Adam's first corrected step moves each value by the rate, whatever its gradient."""
    job = TINY | keys(optimizer__beta2=0.999, optimizer__weight_decay=0, optimizer__eps=1e-12)
    job |= keys(lr_scheduler__min_lr_factor=1, checkpoint__allow_optimizer_change=True)
    name = "layers.0.feed_forward.w1.weight"
    before = masters(run(job, optimizer__name="Muon", training__steps=9))[name].clone()
    shutil.copytree("run", "unbroken")
    after = masters(run(job, optimizer__name="AdamW", training__steps=10))[name]
    assert (after - before).abs().median().item() == pytest.approx(8e-4, rel=1e-3)
    unbroken = run(job, optimizer__name="AdamW", training__steps=12, job__dump_folder="unbroken")
    assert same(masters(run(job, training__steps=12)), masters(unbroken))


# Stand-ins


def test_a_run_without_data_is_refused():
    for job in (SHAPE, SHAPE | keys(job__config_file="llama_100m.toml", compile__enable=False)):
        with pytest.raises(UserError, match=r"no data to train on\. Set training\.dataset_path"):
            run(job)
    example = keys(job__config_file="debug_model.toml")
    assert config_of(example).training.dataset == "builtin"
    assert config_of(example, model__flavor="1B").training.dataset is None


@pytest.mark.parametrize("data", ["a.txt", "store"])
def test_bytes_under_a_large_vocabulary_are_refused_until_they_are_asked_for(data):
    prepare("a.txt", "--output=store")
    job = TINY | keys(model__vocab_size=4096, training__dataset_path=data)
    with pytest.raises(UserError, match=r'4,096.*model\.tokenizer_path = "bytes"'):
        run(job)
    run(job, model__tokenizer_path="bytes")
    assert steps_saved() == [4]


def test_the_tuning_config_needs_a_model():
    with pytest.raises(UserError, match=r"Set checkpoint\.initial_load_path"):
        run(keys(job__config_file="chat_tuning.toml") | write_chats())


# Tuning


@pytest.mark.parametrize("config", [{}, keys(job__config_file="debug_model.toml")])
@pytest.mark.parametrize("origin", ["hf", "base"])
def test_trained_weights_bring_their_shape_and_tokenizer_and_get_a_tuning_rate(
    pretrained, origin, config
):
    job = SHORT | config | keys(job__dump_folder="run", checkpoint__initial_load_path=origin)
    run(job)
    ours, theirs = (Record(Path(name, "checkpoint/step-4")) for name in ("run", "base"))
    for name in ("dim", "n_layers", "n_kv_heads", "vocab_size", "rope_theta"):
        assert ours.shape[name] == theirs.shape[name]
    first = [read_metrics(name)[0] for name in ("run", "base")]
    assert first[0]["lr"] == 2e-5 and first[0]["loss"] < first[1]["loss"]
    assert config_of(job, optimizer__lr=1e-3).optimizer.lr == 1e-3


def test_a_named_flavor_does_not_replace_the_models_rope(pretrained):
    job = TINY | keys(model__flavor="debugmodel", checkpoint__initial_load_path="hf")
    run(job)
    run(SHORT, job__dump_folder="plain", checkpoint__initial_load_path="hf")
    assert read_metrics("run")[0]["loss"] == read_metrics("plain")[0]["loss"]
    assert (config_of(job).model.rope_theta, config_of(job).model.rope_scaling_factor) == (777, 1)
    assert config_of(job, model__rope_theta=5, job__dump_folder="new").model.rope_theta == 5
    with pytest.raises(UserError, match=r"another model: .*model\.dim is 256"):
        run(SHORT, model__flavor="debugmodel", checkpoint__initial_load_path="hf")


def test_a_sparse_models_coefficient_gives_its_auxiliary_loss():
    """With even routing their loss is the experts a token takes, and ours is 1 for each layer."""
    config = dict(model_type="mixtral", num_hidden_layers=4, num_experts_per_tok=2)
    config |= dict(output_router_logits=True, router_aux_loss_coef=0.5)
    Path("moe").mkdir()
    Path("moe/config.json").write_text(json.dumps(config))
    job = keys(checkpoint__initial_load_path="moe")
    assert config_of(job).model.aux_loss_weight * 4 == 0.5 * 2
    assert config_of(job, model__aux_loss_weight=0.1).model.aux_loss_weight == 0.1
    assert config_of(job, model__balance="none").model.balance == "none"


def test_text_that_spells_a_trained_models_special_token_needs_a_decision(pretrained):
    Path("b.txt").write_text((prose(30) + "</s>") * 20)
    job = SHORT | keys(training__dataset_path="b.txt", checkpoint__initial_load_path="base")
    with pytest.raises(UserError, match=r"b\.txt spells .* 20 time.*data\.special_tokens = true"):
        run(job)
    for meaning in (True, False):
        run(job, data__special_tokens=meaning, job__dump_folder=f"run{meaning}")
    assert read_metrics("runTrue")[0]["loss"] != read_metrics("runFalse")[0]["loss"]


def test_so_does_such_text_that_a_tuning_run_changes_to(pretrained):
    Path("b.txt").write_text((prose(30) + "</s>") * 20)
    job = SHORT | keys(job__dump_folder="run", checkpoint__initial_load_path="base")
    run(job)
    job |= keys(training__steps=5, checkpoint__allow_data_change=True)
    with pytest.raises(UserError, match=r"b\.txt spells"):
        run(job, training__dataset_path="b.txt")


# Evaluating


def evaluated(capsys, *arguments):
    capsys.readouterr()
    evaluate.main([*arguments, "--json"])
    (result,) = json.loads(capsys.readouterr().out)
    return result


def test_a_run_and_its_export_have_one_loss_and_the_context_that_was_trained_on(pretrained, capsys):
    tuning = keys(job__dump_folder="run", training__document_mask=True, training__seq_len=8)
    run(SHORT | tuning, checkpoint__initial_load_path="hf")
    export_hf.main(["run", "tuned"])
    for name, export in (("base", "hf"), ("run", "tuned")):
        assert evaluated(capsys, name, "a.txt") == pytest.approx(evaluated(capsys, export, "a.txt"))
        assert json.loads(Path(export, "config.json").read_text())["max_position_embeddings"] == 16


def test_a_model_that_saw_no_start_token_is_evaluated_without_one(tokenizer_files, capsys):
    job = keys(model__tokenizer_path=tokenizer_files["sentencepiece"], data__start_token=False)
    run(TINY | job)
    export_hf.main(["run", "hf"])
    without = evaluated(capsys, "run", "a.txt", "--data.start_token=false")
    assert evaluated(capsys, "run", "a.txt") == without == evaluated(capsys, "hf", "a.txt")
    assert evaluated(capsys, "run", "a.txt", "--data.start_token=true") != without


def test_an_export_with_yarn_has_the_length_that_gives_its_factor():
    yarn = keys(model__rope_scaling="yarn", model__rope_scaling_factor=4)
    run(TINY | yarn, model__rope_original_seq_len=16)
    export_hf.main(["run", "hf"])
    assert json.loads(Path("hf/config.json").read_text())["max_position_embeddings"] == 64


def test_all_commands_read_a_record_with_text_and_chat_alike(pretrained, capsys):
    chat = write_chats()
    prepare("chat.jsonl", "--output=store", "--tokenizer=hf", "--chat-template=t.jinja")
    job = SHORT | chat | keys(checkpoint__initial_load_path="hf", batch=2)
    raw = run(job, job__dump_folder="raw")
    assert same(masters(raw), masters(run(job, training__dataset_path="store")))
    assert evaluated(capsys, "raw", "chat.jsonl") | {"name": "store"} == evaluated(
        capsys, "raw", "store"
    )


def test_all_commands_start_a_text_alike(tokenizer_files, capsys):
    tokenizer = tokenizer_files["huggingface"]  # it has a start token, and does not add it
    prepare("a.txt", "--output=store", f"--tokenizer={tokenizer}")
    raw = run(TINY, model__tokenizer_path=tokenizer)
    stored = run(TINY, training__dataset_path="store", job__dump_folder="stored")
    assert same(masters(raw), masters(stored))
    assert evaluated(capsys, "run", "a.txt")["loss"] == evaluated(capsys, "run", "store")["loss"]


# The machine


@pytest.mark.parametrize(
    "key",
    ["job.dump_folder", "checkpoint.folder", "checkpoint.initial_load_path", "data.cache_folder"],
)
def test_a_url_is_refused_as_a_folder(key):
    with pytest.raises(UserError, match=rf"{key} in the command line is a URL \(memory") as caught:
        run(TINY | {key: "memory://user:secret@bucket/run"})
    assert "secret" not in str(caught.value) and sorted(os.listdir()) == ["a.txt", "t.jinja"]


def test_gpus_that_torch_cannot_use_are_refused():
    with (
        patch.object(torch.cuda, "device_count", lambda: 8),
        patch.object(torch.cuda, "is_available", lambda: False),
        pytest.raises(UserError, match=r"8 GPU.*driver.*pip install .*torch==2.*cu126"),
    ):
        start_process_group(1, Comm())


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_a_shipped_config_has_one_global_batch_on_any_number_of_ranks(name):
    sizes = {"llama_70b": (64, 128), "llama_405b": (512, 1024), "qwen3_30b_a3b": (8, 16)}
    job = keys(job__config_file=SHIPPED_CONFIGS / f"{name}.toml")
    few, many = (config_of(job, ranks).training for ranks in sizes.get(name, (1, 8)))
    assert few.global_batch_size == many.global_batch_size


def test_nccl_does_not_register_the_buffers_of_a_cuda_graph(monkeypatch):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    seen = []
    with patch.object(torch.distributed, "init_process_group") as start:
        start.side_effect = lambda *_, **__: seen.append(os.environ["NCCL_GRAPH_REGISTER"])
        start_process_group(1, Comm())
    assert seen == ["0"]


def test_a_lone_expert_keeps_its_gate_so_that_the_router_learns():
    sparse = TINY | keys(model__n_experts=4, model__experts_per_token=1, model__balance="none")
    (router,) = (each for each in run(sparse).weights if "router" in each.name)
    assert router.state["exp_avg"].abs().max() > 1e-7 and math.isfinite(router.master.sum())
