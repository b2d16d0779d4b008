"""Each file in families/ has `transformers`' loss, gradients, logits and greedy tokens.

With FAMILY_LAYOUTS=all, each model also runs under every technique, which takes several minutes.
"""

import os

import pytest
import torch

from tests.families import MODELS, SPARSE, their_family
from tests.support import (
    Case,
    assert_ran,
    assert_same_training,
    flags,
    keys,
    launch,
    relative_error,
    run_python,
    small_job,
    write_documents,
)
from tests.theirs import GRADIENT_ONLY, batch_of, importing, their_loss_and_gradients
from torchtitan_like.tools import export_hf, generate
from torchtitan_like.tools.trained import open_trained

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

MASKED = keys(training__document_mask=True, data__eos_id=0)
COMPILED = keys(compile__enable=True, compile__backend="aot_eager", compile__components="model")
BY_OP = keys(recompute="selective", activation_checkpoint__selective_ac_option="op")
# name -> (ranks, settings). A sparse model's experts are also split wherever `ep` is in the name.
LAYOUTS = {
    "one": (1, keys(checkpoint__enable=True)),
    "masked": (1, MASKED | keys(recompute="full")),
    "tp-cp-masked": (4, MASKED | keys(tp=2, cp=2)),
    "pp-fsdp-ep": (4, keys(pp=2, microbatch=2, batch=4)),
    "compiled-masked": (1, MASKED | COMPILED),
    "tp-cp-ep-unfolded": (4, keys(tp=2, cp=2, fold=False) | BY_OP),
    "cp-compiled": (2, keys(cp=2) | COMPILED),
    "tp-ep-compiled-masked": (2, MASKED | COMPILED | keys(tp=2, recompute="full")),
    "tp-ep-halves": (2, COMPILED | keys(tp=2, parallelism__overlap="halves")),
    "fsdp-offload": (2, keys(batch=2, optimizer__offload="cpu")),
    "zero-bubble": (2, keys(pp=2, microbatch=2, schedule="ZBVZeroBubble")),
}
CASES = [(name, layout) for name in MODELS for layout in LAYOUTS]
IS_THOROUGH = os.environ.get("FAMILY_LAYOUTS") == "all"
if not IS_THOROUGH:
    MAIN = ("smollm3", "olmo3", "gemma3", "deepseek", "gpt-oss", "qwen3.5-moe")
    CASES = [(name, layout) for name in MODELS for layout in ("one", "masked")]
    CASES += [(name, layout) for name in MAIN for layout in ("tp-cp-masked", "pp-fsdp-ep")]
    CASES += [("gpt-oss", "zero-bubble")]  # its biases' gradients are not contiguous


def settings_of(name, layout):
    splits_experts = name in SPARSE and "-ep" in layout
    return LAYOUTS[layout][1] | (keys(ep=2) if splits_experts else {})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, jobs, outcomes = tmp_path_factory.mktemp("families"), {}, {}
    models = {name: their_family(root / name, name) for name in MODELS}
    for name, layout in CASES:
        job = small_job(root / f"{name} {layout}")
        write_documents(job["training.dataset_path"])
        jobs[name, layout] = importing(job, root / name) | GRADIENT_ONLY | keys(training__steps=1)
    for ranks in {LAYOUTS[layout][0] for _, layout in CASES}:
        cases = {
            case: Case(job | settings_of(*case))
            for case, job in jobs.items()
            if LAYOUTS[case[1]][0] == ranks
        }
        outcomes |= launch(ranks, cases, root / f"on {ranks}", timeout=1500)
    return models, jobs, outcomes, {}


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_the_loss_and_gradients_are_those_of_transformers(runs, name, layout):
    models, jobs, outcomes, references = runs
    assert_ran(outcome := outcomes[name, layout])
    is_masked = "masked" in layout
    if (name, is_masked) not in references:
        batch = batch_of(jobs[name, layout] | (MASKED if is_masked else {}))
        references[name, is_masked] = their_loss_and_gradients(models[name], batch)
    loss, gradients = references[name, is_masked]
    assert outcome.metrics[0]["loss"] == pytest.approx(loss, abs=1e-5)
    assert outcome.tensors["exp_avg"].keys() == gradients.keys()
    errors = {
        key: relative_error(outcome.tensors["exp_avg"][key], x) for key, x in gradients.items()
    }
    assert not {key: error for key, error in errors.items() if not error < 1e-5}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_an_export_has_the_same_logits_with_the_sources_config_and_without(runs, name, tmp_path):
    models, jobs, *_ = runs
    # GLM's run has moved its routers' bias. DeepSeek's must have left it as it was.
    source = jobs[name, "one"][
        "job.dump_folder" if name != "glm" else "checkpoint.initial_load_path"
    ]
    trained, ids = open_trained(source), torch.randint(257, (2, 32))
    export_hf.export(trained, tmp_path / "carried", "float32")
    trained.stored.source_files = dict  # as for a model that was trained from scratch
    export_hf.export(trained, tmp_path / "described", "float32")
    for folder in (tmp_path / "carried", tmp_path / "described"):
        theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(info.values()), info
        assert type(theirs) is type(models[name])
        torch.testing.assert_close(theirs(ids).logits, models[name](ids).logits, atol=1e-5, rtol=0)
        assert open_trained(folder).shapes == trained.shapes


@pytest.mark.parametrize("name", MODELS)
def test_greedy_sampling_gives_their_tokens(runs, name):
    models, jobs, *_ = runs
    trained = open_trained(jobs[name, "one"]["checkpoint.initial_load_path"])
    ours, prompt = generate.load_model(trained, torch.device("cpu")), list(range(3, 18))
    theirs = models[name].generate(torch.tensor([prompt]), max_new_tokens=15, do_sample=False)
    everything = type("Tokenizer", (), {"vocab_size": 257, "eos_id": None})
    samples = generate.sample(ours, prompt, everything, 0, 0, 0)
    assert [next(samples) for _ in range(15)] == theirs[0, 15:].tolist()


def test_a_run_imports_only_its_own_familys_file(tmp_path):
    (tmp_path / "listing.py").write_text(
        "import runpy, sys\nrunpy.run_path('train.py', run_name='__main__')\nprint(*sys.modules)"
    )
    job = small_job(tmp_path, keys(model__name="olmo", model__n_layers=1, training__steps=1))
    done = run_python(tmp_path / "listing.py", *flags(job))
    files = {name.rpartition(".")[2] for name in done.stdout.split() if "like.families." in name}
    assert files == {"olmo", "shared"}, done.stderr


# Sizes that FP8 takes, on two ranks too
TINY = keys(model__n_layers=4, model__head_dim=32, training__steps=2, optimizer__eps=1e-4)
EXPERTS = keys(model__n_experts=4, model__experts_per_token=2, model__expert_ffn_dim=32)
OWN = {
    "smollm3": {},
    "olmo": keys(model__sliding_window=5),
    "gemma3": keys(model__sliding_window=5, model__window_layers="0,2"),
    "deepseek_v3": EXPERTS
    | keys(model__n_kv_heads=4, model__deepseek_v3__rope_dim=16, model__deepseek_v3__value_dim=16)
    | keys(model__deepseek_v3__expert_groups=2, model__deepseek_v3__groups_per_token=1),
    "gpt_oss": EXPERTS | keys(model__sliding_window=5),
    "qwen3_5": EXPERTS | keys(model__norm_eps=1e-3),
}
MUON, FP8 = keys(optimizer__name="Muon"), keys(fp8__enable=True, fp8__emulate=True)
TRAINED = {"AdamW": {}, "Muon": MUON, "LoRA": keys(lora__rank=4)}
# name -> (what is trained, the layout on two ranks)
TECHNIQUES = {
    "muon-tp": ("Muon", keys(tp=2)),
    "muon-fsdp": ("Muon", keys(batch=4)),
    "lora-tp": ("LoRA", keys(tp=2)),
    "lora-cp": ("LoRA", keys(cp=2)),
    "zero-bubble": ("AdamW", LAYOUTS["zero-bubble"][1]),
    "fp8-tp": ("AdamW", FP8 | keys(tp=2)),
}


@pytest.mark.skipif(not IS_THOROUGH, reason="takes minutes; set FAMILY_LAYOUTS=all")
@pytest.mark.parametrize("family", OWN)
def test_training_from_scratch_with_each_technique_matches_one_process(family, tmp_path):
    def case(name, settings):
        return Case(
            small_job(tmp_path / name, TINY | OWN[family] | {"model.name": family} | settings)
        )

    splits = keys(ep=2) if "model.n_experts" in OWN[family] else {}
    alone = launch(1, {name: case(name, each) for name, each in TRAINED.items()}, tmp_path / "on 1")
    cases = {
        name: case(
            name, TRAINED[trained] | layout | (splits if name in ("muon-tp", "lora-tp") else {})
        )
        for name, (trained, layout) in TECHNIQUES.items()
    }
    for name, outcome in launch(2, cases, tmp_path / "on 2").items():
        reference = alone[TECHNIQUES[name][0]]
        if "fp8" not in name:
            assert_same_training(outcome, reference)
            continue
        assert_ran(outcome)
        found, exact = (x.metrics[0] for x in (outcome, reference))
        assert 0 < abs(found["loss"] - exact["loss"]) < 0.02
        assert found["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.05)
