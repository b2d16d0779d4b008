"""The shipped FP8 config turns on all that a job can have, and gives way to any flag."""

import pytest

from tests.unit.config.configs import load, logged, refusal, write
from torchtitan_like.config import to_toml

FILE = "llama_8b_fp8.toml"


@pytest.mark.parametrize(
    ("flags", "expected", "announced"),
    [
        ("", (True, True), []),
        ("--model.block te_layer --fp8.recipe current", (True, True), []),
        ("--model.block native", (True, False), ["params"]),
        ("--model.block native --fp8.emulate", (False, False), ["output", "params"]),
        ("--fp8.recipe block", (True, False), ["params"]),
        ("--model.vocab_size 32001", (False, True), ["output"]),
        ("--fp8.no-output", (False, True), []),
        ("--fp8.params false", (True, False), []),
        (
            "--model.converters float8 --quantize.linear.float8.filter_fqns output",
            (False, False),
            ["params"],
        ),
        ("--fp8.where_possible []", (False, False), []),
        ("--fp8.no-enable", (False, False), []),
    ],
)
def test_what_is_turned_on(tmp_path, flags, expected, announced):
    with logged() as lines:
        config = load(flags, FILE)
    assert (config.fp8.output, config.fp8.params) == expected
    assert [line.split()[0][4:] for line in lines if "stays off" in line] == announced
    assert load(file=write(tmp_path / "resolved.toml", to_toml(config))).fp8 == config.fp8


def test_what_is_asked_for_by_name_is_still_refused():
    assert "has no fp8.params" in refusal("--model.block native --fp8.params", FILE)
    assert "fp8.where_possible" in refusal("--fp8.where_possible loss", FILE)
