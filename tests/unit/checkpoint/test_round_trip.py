"""A Hugging Face folder goes in and comes out with all that decides how it is used."""

import json
import shutil
from unittest.mock import patch

import pytest
import safetensors.torch
import torch

from tests.support import keys, read_metrics
from tests.theirs import batch_of, importing, their_loss, their_model
from tests.unit.checkpoint.helpers import checkpoints, first_tokens, masters, run
from tests.unit.data.helpers import prose
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.errors import UserError
from torchtitan_like.tools import export_hf, generate
from torchtitan_like.tools.trained import open_trained

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

IDS = 264  # of the tokenizer.json in `tokenizer_files`
START = 262


@pytest.fixture
def source(tmp_path, tokenizer_files):
    def make(**changes):
        model = their_model(tmp_path / "in", **{"vocab_size": IDS} | changes)
        shutil.copytree(tokenizer_files["huggingface"], tmp_path / "in", dirs_exist_ok=True)
        names = {"bos_token": "<|go|>", "eos_token": "<|stop|>"}
        names["tokenizer_class"] = "PreTrainedTokenizerFast"
        (tmp_path / "in/tokenizer_config.json").write_text(json.dumps(names))
        return model

    return make


@pytest.fixture
def text_job(job, tmp_path):
    (tmp_path / "text.txt").write_text(prose(20000), encoding="utf-8")
    return job | keys(training__dataset_path=tmp_path / "text.txt", training__document_mask=True)


def exported(job, tmp_path):
    export_hf.main([str(checkpoints(job)), str(tmp_path / "out")])
    return tmp_path / "out"


def test_stop_ids_padding_sampling_and_templates_come_out_as_they_went_in(
    text_job, source, tmp_path
):
    source(eos_token_id=[0, 2], pad_token_id=7)
    sampling = dict(eos_token_id=[0, 2], pad_token_id=7, do_sample=True, temperature=0.6)
    transformers.GenerationConfig(**sampling).save_pretrained(tmp_path / "in")
    (tmp_path / "in/additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tools.jinja"):
        (tmp_path / "in" / name).write_text("{{ messages[0].content }}" + name)
    (tmp_path / "in/._tokenizer.json").write_bytes(b"\x00\x05\x16\x07Mac OS X")
    run(importing(text_job, tmp_path / "in"))
    kept = (tmp_path / "in").rename(tmp_path / "moved")  # the checkpoint needs it no more
    out = exported(text_job, tmp_path)
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert {name: getattr(generation, name) for name in sampling} == sampling
    config = transformers.AutoConfig.from_pretrained(out)
    assert (config.eos_token_id, config.pad_token_id) == ([0, 2], 7)
    for path in [*kept.glob("tokenizer*"), *kept.rglob("*.jinja")]:
        assert (out / path.relative_to(kept)).read_bytes() == path.read_bytes()


def test_a_broken_generation_config_gives_way_to_the_configs_ids(source, tmp_path):
    source(eos_token_id=[0, 2])
    (tmp_path / "in/generation_config.json").write_text('{"eos_token_id": 5,}')
    assert generate.stop_ids(open_trained(tmp_path / "in")) == {0, 2}
    export_hf.main([str(tmp_path / "in"), str(tmp_path / "out")])
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [0, 2]


@pytest.mark.parametrize("factor", [8.0, 32.0])
@pytest.mark.parametrize("imported", [False, True])
def test_the_context_length_is_the_sources_or_the_one_trained_on(
    job, source, tmp_path, factor, imported
):
    rope = dict(rope_type="llama3", factor=factor, low_freq_factor=1.0, high_freq_factor=4.0)
    rope["original_max_position_embeddings"] = 8192
    source(rope_scaling=rope, max_position_embeddings=131072)
    own = job | keys(model__rope_scaling_factor=factor, training__steps=1)
    run(importing(job, tmp_path / "in") if imported else own)
    config = transformers.AutoConfig.from_pretrained(exported(job, tmp_path))
    assert config.max_position_embeddings == (131072 if imported else 32)
    assert config.rope_parameters["factor"] == factor


def trained_on_start_token(job, **changes):
    with first_tokens() as seen:
        run(job, **changes)
    return START in seen


@pytest.fixture
def short_texts(job, tmp_path):
    """Each document has 32 tokens with a start token, so that one would begin each sample."""
    lines = (json.dumps({"text": f"{n:04d}".replace("7", "x") + "b" * 26}) for n in range(200))
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    return job | keys(training__dataset_path=tmp_path / "text.jsonl")


@pytest.mark.parametrize(
    ("start", "changes", "expected"),
    [
        ("pretrained", {}, False),
        ("pretrained", {"data__start_token": True}, True),
        ("new", {}, False),
        ("new", {"data__start_token": True}, True),
    ],
)
def test_training_and_the_export_start_a_text_alike(
    short_texts, source, tmp_path, start, changes, expected
):
    source()
    own = short_texts | keys(model__tokenizer_path=tmp_path / "in", model__vocab_size=IDS)
    job = importing(short_texts, tmp_path / "in") if start == "pretrained" else own
    assert trained_on_start_token(job, **changes) == expected
    theirs = transformers.AutoTokenizer.from_pretrained(exported(job, tmp_path))
    assert theirs.encode("b") == [START] * expected + [ord("b")]


def test_a_resume_and_a_further_tuning_keep_the_start_tokens(short_texts, source, tmp_path):
    source()
    job = importing(short_texts, tmp_path / "in")
    run(job, data__start_token=True)
    assert trained_on_start_token(job, training__steps=4)
    further = keys(checkpoint__initial_load_path=job["job.dump_folder"])
    assert trained_on_start_token(job | further, job__dump_folder=tmp_path / "further")


def test_llama_3s_special_tokens_have_their_names(text_job, tokenizer_files, tmp_path):
    tokenizer = keys(model__tokenizer_path=tokenizer_files["tiktoken"], model__vocab_size=520)
    run(text_job | tokenizer, training__steps=1)
    theirs = transformers.AutoTokenizer.from_pretrained(exported(text_job, tmp_path))
    text = "<|start_header_id|><|end_header_id|><|eot_id|>"
    assert theirs.encode(text) == [262 + offset for offset in (0, 6, 7, 9)]  # as in Meta's models


@pytest.mark.parametrize("tied", [False, True])
def test_the_embedding_grows_to_the_tokenizer_as_the_error_advises(
    text_job, source, tmp_path, tied
):
    model = source(vocab_size=IDS - 1, tie_word_embeddings=tied)
    job = importing(text_job, tmp_path / "in") | keys(optimizer__lr=0)
    with pytest.raises(UserError, match=rf"model\.vocab_size.* {IDS}"):
        run(job)
    ours = masters(run(job, model__vocab_size=IDS))
    tables = {"tok_embeddings.weight": model.model.embed_tokens, "output.weight": model.lm_head}
    for name in tables.keys() & ours.keys():
        old = tables[name].weight.detach()
        torch.testing.assert_close(ours[name], torch.cat([old, old.mean(0, keepdim=True)]))
    grown = transformers.AutoModelForCausalLM.from_pretrained(exported(job, tmp_path))
    assert grown.lm_head.weight.shape[0] == IDS


@pytest.mark.parametrize("when", ["verify", "export"])
def test_exporting_a_checkpoint_that_its_run_removes_says_to_try_again(saved, tmp_path, when):
    stored, verify = checkpoints(saved) / "step-6", Stored.verify

    def verify_and_prune(self, *arguments, **options):
        if when == "export":
            verify(self, *arguments, **options)
        shutil.rmtree(stored)
        if when == "verify":
            verify(self, *arguments, **options)

    with patch.object(Stored, "verify", verify_and_prune), pytest.raises(UserError) as error:
        exported(saved, tmp_path)
    assert "Try again" in str(error.value) and "Restore" not in str(error.value)
    assert (exported(saved, tmp_path) / "config.json").exists()


def pickled(tensors):
    return tensors


def with_a_head_of_its_own(tensors):
    return tensors | {"lm_head.weight": torch.randn_like(tensors["model.embed_tokens.weight"]) / 3}


def with_a_copy_as_head(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}


def with_unused_weights(tensors):
    rope = "model.layers.0.self_attn.rotary_emb.inv_freq"
    return tensors | {"v_head.weight": torch.ones(1, 48), rope: torch.ones(8)}


def without_the_prefix(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def in_float16(tensors):
    return {name: tensor.half() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "change",
    [
        pickled,
        with_a_head_of_its_own,
        with_a_copy_as_head,
        with_unused_weights,
        without_the_prefix,
        in_float16,
    ],
)
def test_a_folder_that_transformers_loads_gives_its_loss(job, tmp_path, change):
    their_model(folder := tmp_path / "in", tie_word_embeddings=True)
    tensors = {}
    for path in folder.glob("model*"):
        tensors |= safetensors.torch.load_file(path) if path.suffix != ".json" else {}
        path.unlink()
    if change is pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        safetensors.torch.save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not info["missing_keys"]
    run(job := importing(job, folder), optimizer__lr=0)
    loss = their_loss(theirs, batch_of(job)).item()
    assert read_metrics(job["job.dump_folder"])[0]["loss"] == pytest.approx(loss, abs=1e-5)
    again = transformers.AutoModelForCausalLM.from_pretrained(exported(job, tmp_path))
    assert their_loss(again, batch_of(job)).item() == pytest.approx(loss, abs=1e-5)


@torch.no_grad()
def test_smollm2_comes_out_with_its_logits_and_its_files(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        trained = open_trained(name)
    except UserError as error:
        pytest.skip(f"needs a download: {error}")
    export_hf.export(trained, tmp_path, "float32")
    folders = (trained.stored.folder, tmp_path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompts = [
        transformers.AutoTokenizer.from_pretrained(x).apply_chat_template(chat, return_tensors="pt")
        for x in folders
    ]
    assert prompts[0].input_ids.equal(ids := prompts[1].input_ids)
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32) for x in folders
    )
    assert before(ids).logits.equal(after(ids).logits)
    assert before.generation_config == after.generation_config
