"""Published weights of the families, against `transformers` in fp32.

These download gigabytes, and a model of 3B takes 14 GiB of memory. So they run only for the models
that REAL_MODELS lists, such as "HuggingFaceTB/SmolLM3-3B allenai/OLMo-2-0425-1B-Instruct".
"""

import gc
import os

import pytest
import torch
import torch.nn.functional as F

from tests.support import relative_error
from tests.theirs import gradients_by_our_names
from torchtitan_like.model.sampling import Continuation
from torchtitan_like.tools import generate
from torchtitan_like.tools.trained import open_trained

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")
NOT_ASKED = pytest.param(None, marks=pytest.mark.skip(reason="REAL_MODELS names no download"))
MODELS = os.environ.get("REAL_MODELS", "").split() or [NOT_ASKED]
TEXT = (
    "The river had risen in the night, and by morning the lower field was a grey sheet of water. "
    "We counted the sheep twice, found one missing, and went to look for it along the"
)
CPU = torch.device("cpu")


def ids_for(name):
    return transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids


def in_transformers(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_loss_and_the_greedy_tokens(name):
    theirs, ids = in_transformers(name), ids_for(name)
    loss = theirs(ids, labels=ids).loss.item()
    options = dict(max_new_tokens=6, do_sample=False, eos_token_id=None, use_cache=True)
    tokens = theirs.generate(ids, **options)[0, ids.shape[1] :].tolist()
    del theirs
    gc.collect()

    ours = generate.load_model(open_trained(name), CPU)
    logits = ours(ids, torch.arange(ids.shape[1])[None])
    found = F.cross_entropy(logits[0, :-1], ids[0, 1:]).item()
    print(f"{name}: loss {found:.7f}, theirs {loss:.7f}")
    assert found == pytest.approx(loss, abs=1e-5)
    text, new = Continuation(ours), ids[0].tolist()
    for token in tokens:
        new = [int(text.extend(new).argmax())]
        assert new == [token]


@pytest.mark.parametrize("name", MODELS)
def test_the_gradients_of_the_first_four_layers_as_a_model(name, tmp_path):
    config, ids = transformers.AutoConfig.from_pretrained(name).get_text_config(), ids_for(name)
    config.num_hidden_layers = 4
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:4]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype="float32")
    theirs.save_pretrained(tmp_path)
    theirs(ids, labels=ids).loss.backward()
    expected = gradients_by_our_names(theirs)
    del theirs

    ours = generate.load_model(open_trained(tmp_path), CPU).requires_grad_()
    logits = ours(ids, torch.arange(ids.shape[1])[None])
    F.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
    errors = {key: relative_error(x.grad, expected[key]) for key, x in ours.named_parameters()}
    print(f"{name}: gradients within {max(errors.values()):.1e}")
    assert all(error < 1e-5 for error in errors.values())
