"""LoRA beside PEFT, in both directions, and checkpoints that leave the frozen weights to a base."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import their_family
from tests.support import Case, assert_ran, keys, launch, read_metrics, small_job
from tests.theirs import GRADIENT_ONLY, batch_of, importing, their_loss, their_model
from tests.unit.checkpoint.helpers import SAVING, checkpoints, masters, run, same
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.adapter import peft_parts
from torchtitan_like.optim import initialize
from torchtitan_like.tools import evaluate, export_hf, generate
from torchtitan_like.tools.trained import open_trained

pytestmark = pytest.mark.slow

LORA = keys(lora__rank=4, lora__alpha=12, optimizer__lr=1e-2, training__steps=4)
SPARSE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24)
IDS = torch.arange(3, 51).view(2, 24)


@pytest.fixture
def tuning(job, tmp_path):
    """A LoRA job on a Hugging Face folder."""
    their_model(tmp_path / "base")
    return importing(job, tmp_path / "base") | LORA


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def their_adapter(folder, **settings):
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=12, init_lora_weights=False, **settings)
    model = peft.get_peft_model(load(folder / "base"), config)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data.mul_(0.9)
    model.save_pretrained(folder / "adapter")
    return model


def logits_of(trainer):
    return trainer.parts[0](IDS, torch.arange(24).expand(2, 24)).detach()


def assert_same_logits(ours, theirs):
    assert (ours - theirs).norm() / theirs.norm() < 1e-5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", dict(target_modules="all-linear")),
        ("Qwen2", dict(target_modules=["q_proj", "down_proj"], layers_to_transform=[1])),
        ("Qwen3", dict(target_modules=["o_proj"], modules_to_save=["lm_head"], use_rslora=True)),
    ],
)
def test_the_loss_and_gradients_are_pefts_from_the_same_adapter(job, tmp_path, family, settings):
    their_model(tmp_path / "base", family)
    theirs = their_adapter(tmp_path, **settings)
    job = importing(job, tmp_path / "adapter") | GRADIENT_ONLY | keys(training__steps=1)
    (loss := their_loss(theirs, batch_of(job))).backward()
    gradients = {
        name.replace(".default", "").replace(".modules_to_save", ""): weight.grad
        for name, weight in theirs.named_parameters()
        if weight.requires_grad
    }
    trainer = run(job)
    parts = peft_parts(trainer.config.model)
    ours = {parts[each.name][0]: each.state["exp_avg"] for each in trainer.optimizer.weights}
    assert ours.keys() == gradients.keys()
    worst = max((ours[name] - grad).norm() / grad.norm() for name, grad in gradients.items())
    gap = abs(read_metrics(job["job.dump_folder"])[0]["loss"] - loss.item())
    print(f"{family}: loss {gap:.1e}, gradients {worst:.1e}")
    assert gap < 1e-5 and worst < 1e-5


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("Llama", {}, {}),
        ("Qwen2", {}, keys(lora__targets="wq,layers.1.*.w2", lora__train_in_full="output,norm")),
        ("Llama", dict(tie_word_embeddings=True), keys(lora__train_in_full="tok_embeddings")),
        ("Qwen3Moe", SPARSE, {}),
    ],
)
def test_both_exports_give_the_runs_logits(job, tmp_path, family, shape, settings):
    import peft

    untuned = their_model(tmp_path / "base", family, **shape)(IDS).logits
    ours = logits_of(run(importing(job, tmp_path / "base") | LORA | settings))
    assert (ours - untuned).norm() / untuned.norm() > 0.05
    export_hf.main([job["job.dump_folder"], str(tmp_path / "merged")])
    export_hf.main([job["job.dump_folder"], str(tmp_path / "adapter"), "--adapter"])
    with_adapter = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    for theirs in (load(tmp_path / "merged"), with_adapter):
        print(f"{family}: {(ours - theirs(IDS).logits).norm() / ours.norm():.1e}")
        assert_same_logits(ours, theirs(IDS).logits)
    for source in (job["job.dump_folder"], tmp_path / "adapter"):
        model = generate.load_model(open_trained(source), torch.device("cpu"))
        assert_same_logits(model(IDS, torch.arange(24).expand(2, 24)), ours)


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"use_dora": True}, "use_dora = true, but only plain LoRA"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights = "pissa"'),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"r": "four"}, 'r = "four"'),
        ({"r": 2}, "does not fit the model: .*lora_a"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_an_adapter_that_would_compute_otherwise_is_refused(tuning, tmp_path, change, match):
    their_adapter(tmp_path, target_modules=["q_proj"])
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    job = {name: value for name, value in tuning.items() if not name.startswith("lora.")}
    with pytest.raises(UserError, match=match):
        run(job, checkpoint__initial_load_path=path.parent)


@pytest.mark.parametrize("storage", ["auto", "float8"])
def test_a_checkpoint_has_only_what_was_trained_and_resumes_exactly(tuning, tmp_path, storage):
    job = tuning | keys(lora__train_in_full="norm", training__frozen_dtype=storage)
    whole = masters(run(job, job__dump_folder=tmp_path / "whole"))
    run(job, training__steps=2)
    saved = Stored(checkpoints(job) / "step-2")
    assert {x for x in saved.weight_shapes if ".lora_" not in x} == {"norm.weight"}
    assert saved.manifest.base.path == str(tmp_path / "base")
    assert same(masters(run(job)), whole)


def test_a_run_resumes_on_other_layouts(tuning, tmp_path):
    job = tuning | keys(optimizer__eps=1e-3, optimizer__lr=1e-3, training__frozen_dtype="float8")
    run(job, training__steps=2)
    layouts = {"tp": keys(tp=2), "fsdp": keys(batch=4), "pp": keys(pp=2, microbatch=4)}
    cases = {}
    for name, layout in layouts.items():
        folder = shutil.copytree(job["job.dump_folder"], tmp_path / name)
        cases[name] = Case(job | layout | keys(job__dump_folder=str(folder)))
    expected = masters(run(job))
    for outcome in launch(2, cases, tmp_path / "ranks").values():
        assert_ran(outcome)
        torch.testing.assert_close(
            outcome.tensors["master"], expected, atol=1e-5, rtol=0, check_dtype=False
        )


def test_a_changed_or_missing_base_is_refused_and_a_moved_one_can_be_named(tuning, tmp_path):
    base, folder = tmp_path / "base", tuning["job.dump_folder"]
    run(tuning, training__steps=2)
    resume = keys(job__dump_folder=folder, training__steps=4)
    moved = shutil.copytree(base, tmp_path / "moved")
    file = max(base.glob("*.safetensors"))
    tensors = load_file(file)
    next(iter(tensors.values())).view(-1)[-1] += 1e-3
    save_file(tensors, file, metadata={"format": "pt"})
    for match in ("are not those that .*step-2 was trained on", "no Hugging Face model .* there"):
        for start in (lambda: run(resume), lambda: open_trained(folder)):
            with pytest.raises(UserError, match=f"{match}.*checkpoint.base_path"):
                start()
        shutil.rmtree(base, ignore_errors=True)
    export_hf.main([folder, str(tmp_path / "merged"), "--base", str(moved)])
    run(resume, checkpoint__base_path=moved)
    assert open_trained(folder).stored.manifest.base.path == str(moved)


@pytest.mark.parametrize(
    "change",
    [keys(lora__rank=2), keys(lora__alpha=1), keys(lora__targets="wq"), keys(lora__rank=0)],
)
def test_a_resume_with_other_adapters_is_refused(tuning, change):
    job = {name: value for name, value in tuning.items() if name != "lora.alpha"}
    run(job, training__steps=2)
    with pytest.raises(UserError, match=f"adapters are not those .*{next(iter(change))} is"):
        run(job | change)


def test_a_new_run_trains_a_runs_adapters_on_or_merges_them(tuning, tmp_path):
    first = logits_of(run(tuning, lora__train_in_full="norm"))
    job = {name: value for name, value in tuning.items() if not name.startswith("lora.")}
    job |= keys(checkpoint__initial_load_path=tuning["job.dump_folder"], optimizer__lr=0)
    starts = {
        "adapters": keys(lora__train_in_full=""),
        "merged": keys(lora__rank=0),
        "partly-frozen": keys(lora__rank=0, training__freeze="layers.0,norm"),
    }
    for name, settings in starts.items():
        trainer = run(job | settings, job__dump_folder=tmp_path / name)
        assert trainer.config.lora.rank == (4 if name == "adapters" else 0)
    shutil.rmtree(tuning["job.dump_folder"])  # which none of them needs
    for name in starts:
        model = generate.load_model(open_trained(tmp_path / name), torch.device("cpu"))
        assert_same_logits(model(IDS, torch.arange(24).expand(2, 24)), first)


def test_only_a_finished_runs_checkpoint_is_a_base_since_others_are_pruned(saved, tmp_path):
    for step, is_base in ((4, False), (6, True)):
        job = saved | LORA | keys(job__dump_folder=tmp_path / f"from-{step}")
        run(job, checkpoint__initial_load_path=checkpoints(saved) / f"step-{step}")
        stored = Stored(checkpoints(job) / "step-4")
        assert bool(stored.manifest.base) == is_base == ("norm.weight" not in stored.weight_shapes)
        assert "norm.weight" in open_trained(job["job.dump_folder"]).stored.weight_shapes


def test_evaluate_gives_the_loss_of_the_merged_model(tuning, tmp_path, capsys):
    run(tuning)
    export_hf.main([tuning["job.dump_folder"], str(tmp_path / "merged")])
    losses = []
    for model in (tuning["job.dump_folder"], tmp_path / "merged", tmp_path / "base"):
        capsys.readouterr()
        evaluate.main(
            [str(model), tuning["training.dataset_path"], "--json", "--training.seq_len=32"]
        )
        losses.append(json.loads(capsys.readouterr().out)[0]["loss"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5) and losses[0] < losses[2] - 0.1


def test_only_the_weights_that_are_not_loaded_are_drawn(tuning):
    with patch.object(initialize, "fill_normal", wraps=initialize.fill_normal) as draw:
        run(tuning, training__steps=1)
    names = [call.kwargs["name"] for call in draw.call_args_list]
    assert len(names) == 2 * 7 * 2 and all(".lora_" in name for name in names)


def test_an_adapter_on_a_part_of_their_tensor_is_not_exported_for_peft(job, tmp_path):
    their_family(tmp_path / "base", "gpt-oss")
    run(importing(job, tmp_path / "base") | LORA, training__steps=1)
    with pytest.raises(UserError, match=r"w1\.lora_a is for only a part of .*gate_up_proj"):
        export_hf.main([job["job.dump_folder"], str(tmp_path / "out"), "--adapter"])


def test_new_rows_are_not_left_frozen(tuning):
    grown = tuning | keys(model__vocab_size=264)
    with pytest.raises(UserError, match=r"Add --lora\.train_in_full tok_embeddings,output"):
        run(grown)
    run(grown, lora__train_in_full="tok_embeddings,output")
    assert open_trained(tuning["job.dump_folder"]).model.vocab_size == 264


def test_a_run_from_random_weights_keeps_them_and_has_no_adapter_export(one_rank, tmp_path):
    job = small_job(tmp_path, SAVING | LORA | keys(training__frozen_dtype="float8"))
    whole = masters(run(job, training__steps=5, job__dump_folder=tmp_path / "whole"))
    run(job)
    assert same(masters(run(job, training__steps=5)), whole)
    with pytest.raises(UserError, match="no base model for PEFT"):
        export_hf.main([job["job.dump_folder"], str(tmp_path / "out"), "--adapter"])
    assert not any(Path(tmp_path / "out").glob("*"))
