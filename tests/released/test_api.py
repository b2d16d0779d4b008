"""A program written against a release still imports what it used, and may call it the same way."""

import importlib
import importlib.util
import json
from functools import reduce
from pathlib import Path

import pytest
import torch

from tests.released.record import parameters
from tests.support import BASE_JOB, flags
from torchtitan_like import released
from torchtitan_like.config import load_config
from torchtitan_like.config.load import ACCEPTED

RELEASES = {
    path.parent.name: json.loads(path.read_text())
    for path in Path(__file__).parent.glob("*/api.json")
}


def accepts(now, before):
    """Whether every call that fitted the parameters `before` fits those of `now`."""
    now, before = now.split(), before.split()
    by_place = [[x.rstrip("=") for x in each if x[0] not in ":*"] for each in (now, before)]
    known = {x.rstrip("=").lstrip(":"): x.endswith("=") or x[0] == "*" for x in now}
    old = {x.rstrip("=").lstrip(":"): x.endswith("=") for x in before}
    return (
        by_place[0][: len(by_place[1])] == by_place[1]
        and all(name in known and known[name] >= optional for name, optional in old.items())
        and all(optional for name, optional in known.items() if name not in old)
    )


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("a b= :c", True),
        ("a b= d= *rest :c=", True),
        ("a b= c=", True),
        ("a b :c", False),
        ("a d= b= :c", False),
        ("x b= :c", False),
        ("a b=", False),
        ("a b= :c :d", False),
    ],
)
def test_the_comparison_of_signatures(now, fits):
    assert accepts(now, "a b= :c") == fits


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_imports_and_takes_the_same_arguments(release):
    broken = []
    for path, names in RELEASES[release]["modules"].items():
        if names is None:  # it needs Transformer Engine
            assert importlib.util.find_spec(path), path
            continue
        module = importlib.import_module(path)
        for name, before in names.items():
            found = reduce(lambda at, part: getattr(at, part, ...), name.split("."), module)
            if found is ...:
                broken.append(f"{path}.{name} is gone")
            elif before is not None and not accepts(now := parameters(found), before):
                broken.append(f"{path}.{name} took ({before}), and takes ({now})")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("release", RELEASES)
def test_every_config_key_is_still_read(release):
    assert set(RELEASES[release]["config_keys"]) <= ACCEPTED.keys()


def test_an_old_path_is_the_present_module_itself():
    from torchtitan_like import step
    from torchtitan_like.runtime import step as present

    assert step is present and present.__name__ == "torchtitan_like.runtime.step"
    with pytest.raises(ImportError):
        from torchtitan_like.collectives import Nothing  # noqa: F401


def test_the_table_points_at_modules_that_exist():
    for new in released.MOVED.values():
        module = new.partition(":")[0]
        assert module not in released.MOVED
        assert importlib.util.find_spec(f"torchtitan_like.{module}"), new


def test_the_plain_model_and_its_parts_are_called_as_they_were():
    from torchtitan_like.model import Attention, Llama, causal_attention

    model = Llama(load_config(flags(BASE_JOB)).model)
    ids, positions = torch.arange(8)[None], torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    logits = model(ids, positions)
    assert logits.shape == (1, 8, 256)
    # Restarted positions alone mask nothing.
    assert not torch.allclose(logits[:, 3:], model(ids[:, 3:], positions[:, 3:]), atol=1e-3)

    for block in model.layers.values():
        block.forward = lambda x, cos, sin, forward=block.forward: forward(x, cos, sin)
    for module in model.modules():
        if isinstance(module, Attention):
            module.attend = lambda q, k, v: causal_attention(q, k, v)
    assert model(ids, positions).equal(logits)
