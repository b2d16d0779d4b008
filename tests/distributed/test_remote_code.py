"""An export with its own code runs in `transformers` where this package cannot be imported."""

import pytest
import torch

from tests.families import their_family
from tests.support import run_python
from torchtitan_like.tools import export_hf

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")

# Loads each folder, and saves its results for `tokens` of which the second row is padded.
USER = """
import sys, torch
sys.modules["torchtitan_like"] = None
from transformers import AutoModelForCausalLM
models = {x: AutoModelForCausalLM.from_pretrained(x, trust_remote_code=True) for x in sys.argv[1:]}
tokens, mask = torch.arange(3, 27).view(2, 12), torch.ones(2, 12, dtype=torch.long)
mask[1, :5] = 0
for folder, model in models.items():
    options = dict(attention_mask=mask, max_new_tokens=6, do_sample=False, pad_token_id=0)
    results = dict(
        logits=model(tokens, attention_mask=mask).logits.detach(),
        loss=model(tokens, labels=tokens).loss.item(),
        sampled=model.generate(tokens, use_cache=True, **options),
    )
    torch.save(results, f"{folder}/results.pt")
"""
TOKENS = torch.arange(3, 27).view(2, 12)


def results_of(tmp_path, *folders):
    (tmp_path / "user.py").write_text(USER)
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    done = run_python("user.py", *folders, env=env, cwd=tmp_path, cold=True)
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / "results.pt") for folder in folders]


@torch.no_grad()
def test_the_copied_code_computes_the_model_with_padding_too(tmp_path):
    models = {name: their_family(tmp_path / name, name) for name in ("glm", "qwen3.5-moe")}
    folders = [tmp_path / f"{name} with code" for name in models]
    for name, folder in zip(models, folders, strict=True):
        export_hf.main([str(tmp_path / name), str(folder), "--remote-code"])
    for model, found in zip(models.values(), results_of(tmp_path, *folders), strict=True):
        assert found["loss"] == pytest.approx(model(TOKENS, labels=TOKENS).loss.item(), abs=1e-5)
        for row, start in enumerate((0, 5)):
            text = TOKENS[row : row + 1, start:]
            expected = model(text).logits[0]
            torch.testing.assert_close(found["logits"][row, start:], expected, atol=2e-5, rtol=0)
            sampled = model.generate(text, max_new_tokens=6, do_sample=False)
            assert found["sampled"][row, start:].equal(sampled[0])
    assert not (folders[0] / "families__qwen3_5.py").exists()
