"""torchtitan's Float8 settings."""

import pytest

from tests.unit.config.configs import load, picked, refusal, write

FLOAT8 = "--quantize.linear.float8."
CONVERT = "--model.converters quantize.linear.float8"


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--training.fp8_linear", {}),
        ("--model.converters float8 --float8.recipe_name tensorwise", {}),
        ("--model.converters float8 --float8.emulate", {"emulate": True}),
        (f"{CONVERT} --model.vocab_size 257", {"output": False}),
        (f"{CONVERT} --fp8.no-output", {"output": False}),
        (f"{CONVERT} {FLOAT8}filter_fqns wk,output", {"output": False, "skip_modules": ("wk",)}),
        (f"{CONVERT} {FLOAT8}filter_fqns out", {"output": False, "skip_modules": ("out",)}),
        (f"{CONVERT} {FLOAT8}recipe_name rowwise --fp8.output", {"recipe": "rowwise"}),
        (
            f"{CONVERT} {FLOAT8}recipe_name rowwise {FLOAT8}filter_fqns output",
            {"recipe": "rowwise", "output": False},
        ),
        (
            f"{CONVERT} {FLOAT8}filter_fqns auto_filter_small_kn --model.flavor 8B",
            {"skip_modules": ("attention.wk", "attention.wv")},
        ),
    ],
)
def test_float8_selects_the_native_block(flags, changes):
    expected = dict(enable=True, recipe="current", output=True, skip_modules=(), emulate=False)
    config = load(flags)
    assert config.model.block == "native"
    assert picked(config.fp8, expected) == expected | changes


def test_a_rowwise_output_layer_is_refused():
    assert 'Add "output" to' in refusal(f"{CONVERT} {FLOAT8}recipe_name rowwise")


def test_flags_can_turn_a_files_float8_off_or_move_it_to_te(tmp_path):
    path = write(
        tmp_path / "theirs.toml", 'model.converters = ["float8"]\nfloat8.filter_fqns = ["output"]'
    )
    assert not load("--fp8.no-enable", path).fp8.enable
    assert not load("--model.converters=", path).fp8.enable
    assert load("--model.block te_layer", path).fp8.recipe == "delayed"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_the_size_filter_chooses_the_layers_that_torchao_does(recipe):
    float8 = pytest.importorskip("torchao.float8")
    import torch

    from torchtitan_like.model import Llama

    converts = float8._auto_filter_for_recipe(recipe, filter_fqns=[])
    flags = (
        f"{CONVERT} {FLOAT8}recipe_name {recipe} {FLOAT8}filter_fqns auto_filter_small_kn,output"
    )
    shapes = [f"--model.flavor {flavor}" for flavor in ("debugmodel", "1B", "3B", "8B", "70B")]
    for shape in [
        *shapes,
        "--model.dim 2048 --model.ffn_dim 4096",
        "--model.dim 1024 --model.ffn_dim 8192",
    ]:
        config = load(f"{flags} {shape} --model.n_layers 1")
        with torch.device("meta"):
            modules = dict(Llama(config.model).layers.named_modules(prefix="layers"))
        linears = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear)]
        ours = [name for name in linears if not any(s in name for s in config.fp8.skip_modules)]
        assert len(linears) == 7
        assert ours == [name for name in linears if converts(modules[name], name)], shape
