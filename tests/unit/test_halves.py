"""A model that the halves of a microbatch would train wrongly is refused before training."""

from dataclasses import replace

import pytest
import torch

from tests.support import BASE_JOB, flags
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.model import Llama
from torchtitan_like.parallel.halves import check_halves

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def family(name):
    return load_config([f"--model.name={name}", "--model.flavor=debugmodel"]).model


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("name", ["smollm3", "olmo", "gemma3", "deepseek_v3", "gpt_oss"])
def test_each_family_of_attention_can_be_halved(name, samples):
    check_halves(family(name), samples, CPU)


def test_a_recurrence_can_be_halved_only_between_samples():
    check_halves(family("qwen3_5"), 2, CPU)
    with pytest.raises(UserError, match="is not attention"):
        check_halves(family("qwen3_5"), 1, CPU)


def test_a_context_that_the_models_forward_changes_is_refused(monkeypatch):
    def forward(self, x, positions):
        x, context = self.tok_embeddings(x), self.make_context(positions)
        backwards = {name: rope._replace(sin=-rope.sin) for name, rope in context.rope.items()}
        for block in self.layers.values():
            x = block(x, replace(context, rope=backwards)).stream
        return x

    monkeypatch.setattr(Llama, "forward", forward)
    with pytest.raises(UserError, match="would change this model's results"):
        check_halves(load_config(flags(BASE_JOB)).model, 2, CPU)
