"""tests/probes.py leaves out only a probe that has passed for the same model."""

from dataclasses import replace

import pytest

from tests.probes import each_probe_once
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.runtime import model_checks


def test_a_probe_runs_again_after_a_refusal_and_for_any_other_model(monkeypatch):
    shape, calls = load_config([]).model, []

    def probe(shape, documents=False):
        calls.append(shape)
        if documents:
            raise UserError("refused")

    def runs(shape, change=None, **options):
        calls.clear()
        with each_probe_once(change):
            model_checks.check_mixing(shape, **options)
        return bool(calls)

    monkeypatch.setattr(model_checks, "check_mixing", probe)
    assert runs(shape) and not runs(shape)
    assert runs(replace(shape, qk_norm=not shape.qk_norm))
    assert runs(shape, change="tests.faults:dropout")
    for _ in range(2):
        with pytest.raises(UserError, match="refused"):
            runs(shape, documents=True)
