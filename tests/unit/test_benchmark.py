"""The benchmark times what the shipped configs train."""

from torchtitan_like.config import load_config
from torchtitan_like.tools.benchmark import VARIANTS


def test_the_fp8_variant_is_the_shipped_fp8_config():
    timed = load_config(["--job.config_file=llama_8b.toml", *VARIANTS["fp8"].split()], 1)
    shipped = load_config(["--job.config_file=llama_8b_fp8.toml"], 1)
    assert shipped.fp8.params and shipped.fp8.output
    assert (timed.model, timed.training, timed.fp8) == (
        shipped.model,
        shipped.training,
        shipped.fp8,
    )
