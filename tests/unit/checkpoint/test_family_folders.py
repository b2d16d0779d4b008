"""The families' folders as they are published: quantized, or with a vision tower."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import MODELS, their_family
from tests.support import flags, keys, relative_error, small_job
from tests.theirs import SHAPE, importing, their_model, weights_in
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.weights import HuggingFaceFolder
from torchtitan_like.tools import export_hf, generate
from torchtitan_like.tools.trained import open_trained
from train import train

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")
IDS = torch.arange(3, 27)[None]


def stored_in(folder):
    return {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}


def write_folder(folder, source, tensors, **changes):
    """Each tensor goes into another file than the one before, so no scale is beside its weight."""
    folder.mkdir()
    files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file(
            {k: x.contiguous() for k, x in tensors.items() if files[k] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def our_logits(folder):
    model = generate.load_model(open_trained(folder), torch.device("cpu"))
    return model(IDS, torch.arange(IDS.shape[1])[None])


def test_mxfp4_is_decoded_as_transformers_does_and_exported_plain(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    their_family(source := tmp_path / "source", "gpt-oss", hidden_size=64, intermediate_size=96)
    plain, packed = stored_in(source), {}
    for name, x in plain.items():
        if x.dim() < 3:
            packed[name] = x
            continue
        groups = (x.shape[0], x.shape[2], x.shape[1] // 32)
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(118, 126, groups, dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales).float()
    mxfp4 = {"quantization_config": {"quant_method": "mxfp4"}}
    quantized = write_folder(tmp_path / "mxfp4", source, packed, **mxfp4)
    expected = weights_in(write_folder(tmp_path / "plain", source, plain))
    torch.testing.assert_close(weights_in(quantized), expected, atol=0, rtol=0)
    name, shard = "layers.1.moe.experts.w3.weight", torch.empty(150, 30)
    HuggingFaceFolder(quantized).tensors.read(name, (range(51, 201), range(7, 37)), shard)
    assert shard.equal(expected[name][51:201, 7:37])

    export_hf.export(open_trained(quantized), tmp_path / "export", "float32")
    assert "quantization_config" not in (tmp_path / "export/config.json").read_text()
    torch.testing.assert_close(stored_in(tmp_path / "export"), plain, atol=0, rtol=0)

    del packed["model.layers.0.mlp.experts.down_proj_scales"]
    with pytest.raises(UserError, match=r"no model\.layers\.0\.mlp\.experts\.down_proj_scales"):
        weights_in(write_folder(tmp_path / "incomplete", source, packed, **mxfp4))


def test_fp8_in_blocks_is_decoded_and_the_prediction_layer_is_named(tmp_path, caplog):
    their_family(source := tmp_path / "source", "deepseek")
    plain, packed = stored_in(source), {}
    for name, x in plain.items():
        if "proj" not in name:
            packed[name] = x
            continue
        values = packed[name] = (8 * x).to(torch.float8_e4m3fn)
        scales = packed[f"{name}_scale_inv"] = torch.rand(-(-len(x) // 16), -(-x.shape[1] // 32))
        plain[name] = values.float() * scales.kron(torch.ones(16, 32))[: len(x), : x.shape[1]]
    packed["model.layers.2.enorm.weight"] = torch.ones(48)
    changes = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 32]}}
    quantized = write_folder(tmp_path / "fp8", source, packed, **changes)
    with caplog.at_level(logging.WARNING):
        found = weights_in(quantized)
        export_hf.export(open_trained(quantized), tmp_path / "export", "bfloat16")
    torch.testing.assert_close(found, weights_in(write_folder(tmp_path / "plain", source, plain)))
    assert "1 in model.layers.2" in caplog.text
    assert "without its multi-token prediction layers" in caplog.text
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"  # BF16 would reorder the experts
    assert stored_in(tmp_path / "export")[bias].equal(plain[bias])


TOWER = dict(hidden_size=16, intermediate_size=16)
GEMMAS_TOWER = TOWER | dict(num_hidden_layers=1, num_attention_heads=2, image_size=32)
QWENS_TOWER = TOWER | dict(depth=1, num_heads=2, out_hidden_size=48)


def multimodal(folder, name):
    architecture, own = MODELS[name]
    model_class = getattr(transformers, f"{architecture}ForConditionalGeneration")
    text = SHAPE | json.loads(json.dumps(own)) | {"initializer_range": 0.15}
    tower, is_tied = GEMMAS_TOWER if name == "gemma3" else QWENS_TOWER, name != "qwen3.5-moe"
    torch.manual_seed(0)
    theirs = model_class(
        model_class.config_class(text_config=text, vision_config=tower, tie_word_embeddings=is_tied)
    )
    theirs.eval().save_pretrained(folder)
    return theirs


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_an_adapter_for_a_multimodal_base_goes_to_peft_and_comes_from_it(name, tmp_path):
    peft = pytest.importorskip("peft")
    theirs = multimodal(base := tmp_path / "base", name)
    job = importing(small_job(tmp_path), base) | keys(
        lora__rank=4, lora__alpha=12, optimizer__lr=0.02
    )
    train(load_config(flags(job | keys(checkpoint__enable=True))))
    export_hf.main([str(tmp_path / "run"), str(tmp_path / "ours"), "--adapter"])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(base)
    expected = our_logits(tmp_path / "run")
    assert relative_error(loaded(input_ids=IDS).logits, expected) > 0.1
    found = peft.PeftModel.from_pretrained(loaded, tmp_path / "ours")(input_ids=IDS).logits
    assert relative_error(found, expected) < 1e-5

    targets = r".*language_model.*\.(in_proj_qkv|q_proj)"
    theirs = peft.get_peft_model(
        theirs, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    theirs.peft_config["default"].base_model_name_or_path = str(base)
    theirs.save_pretrained(tmp_path / "theirs")
    assert relative_error(our_logits(tmp_path / "theirs"), theirs(input_ids=IDS).logits) < 1e-5


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5-moe"])
@torch.no_grad()
def test_the_text_model_comes_out_of_a_multimodal_folder(name, tmp_path, caplog):
    architecture, _ = MODELS[name]
    expected = multimodal(tmp_path / "both", name)(input_ids=IDS).logits
    with caplog.at_level(logging.WARNING):
        torch.testing.assert_close(our_logits(tmp_path / "both"), expected, atol=1e-5, rtol=1e-5)
        export_hf.export(open_trained(tmp_path / "both"), tmp_path / "export", "float32")
    assert "in vision_tower" in caplog.text or "in model.vis" in caplog.text
    assert "without its vision tower" in caplog.text
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert exported.config.architectures == [f"{architecture}ForCausalLM"]
    torch.testing.assert_close(exported(IDS).logits, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "part"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("glm", {"routed_scaling_factor": 2.5}, "routed_scaling_factor = 2.5"),
        ("qwen3.5", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("qwen3.5", {"linear_key_head_dim": 8}, "has the shape .* but config.json describes"),
    ],
)
def test_a_config_that_a_family_does_not_compute_is_refused(name, change, part, tmp_path):
    their_family(source := tmp_path / "source", name)
    with pytest.raises(UserError, match=part):
        HuggingFaceFolder(write_folder(tmp_path / "changed", source, stored_in(source), **change))


SIGMOID = keys(model__n_experts=4, model__expert_ffn_dim=24, model__router_scores="sigmoid")


@pytest.mark.parametrize(
    "settings",
    [{}, keys(model__n_shared_experts=2, model__balance="bias", model__bias_rate=0.05)],
    ids=["neither-bias-nor-shared", "both"],
)
def test_our_own_sigmoid_router_and_shared_experts_are_exported(settings, tmp_path):
    job = SIGMOID | settings | keys(model__dense_layers=0, checkpoint__enable=True)
    train(load_config(flags(small_job(tmp_path, job))))
    export_hf.export(open_trained(tmp_path / "run"), tmp_path / "export", "float32")
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert not any(info.values()), info
    for folder in ("run", "export"):
        torch.testing.assert_close(our_logits(tmp_path / folder), theirs(IDS).logits)


def test_a_run_keeps_its_familys_keys_when_it_resumes(tmp_path):
    their_family(tmp_path / "source", "gemma3")
    job = importing(small_job(tmp_path), tmp_path / "source") | keys(checkpoint__enable=True)
    train(load_config([*flags(job), "--model.gemma3.score_divisor=5"]))
    longer = flags(job | keys(training__steps=3))
    with pytest.raises(UserError, match=r"gemma3\.score_divisor is 6 here and 5 there"):
        train(load_config([*longer, "--model.gemma3.score_divisor=6"]))
    assert train(load_config(longer)).config.model.gemma3.score_divisor == 5


def exported_after_a_longer_context(folder, source):
    job = small_job(folder, keys(training__seq_len=128, batch=1, training__global_batch_size=1))
    job = importing(job, source) | keys(training__steps=1, optimizer__lr=0, checkpoint__enable=True)
    train(load_config(flags(job)))
    export_hf.main([job["job.dump_folder"], str(folder / "export")])
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "export").eval()


@pytest.mark.parametrize("name", ["deepseek", "gpt-oss", "gemma3", "olmo3", "llama"])
def test_an_export_keeps_its_rope_when_the_context_has_grown(tmp_path, name):
    if name == "llama":
        rope = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0)
        rope |= dict(high_freq_factor=4.0, original_max_position_embeddings=16)
        their_model(tmp_path / "source", max_position_embeddings=64, rope_parameters=rope)
    else:
        their_family(tmp_path / "source", name, max_position_embeddings=64)
    source = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source").eval()
    export = exported_after_a_longer_context(tmp_path, tmp_path / "source")
    assert export.config.max_position_embeddings == 128
    assert relative_error(export(IDS).logits, source(IDS).logits) < 1e-5


def test_an_export_keeps_a_context_that_its_source_left_at_the_default(tmp_path):
    their_family(source := tmp_path / "source", "gemma3")
    config = json.loads((source / "config.json").read_text())
    del config["max_position_embeddings"]
    (source / "config.json").write_text(json.dumps(config))
    export = exported_after_a_longer_context(tmp_path, source)
    assert export.config.max_position_embeddings == 131072


@pytest.mark.parametrize(
    ("config", "rank", "rate"), [("lora_tuning.toml", 0, 2e-5), ("chat_tuning.toml", 4, 2e-4)]
)
def test_the_shipped_rate_follows_whether_adapters_are_trained(tmp_path, config, rank, rate):
    their_model(tmp_path)
    job = keys(job__config_file=config, checkpoint__initial_load_path=tmp_path, lora__rank=rank)
    assert load_config(flags(job), resume=False).optimizer.lr == rate
