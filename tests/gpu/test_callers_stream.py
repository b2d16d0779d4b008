"""A program may call `train` on a stream of its own."""

from tests.gpu.parity import launcher
from tests.support import assert_same_training, keys


def test_the_callers_stream_changes_no_bit(tmp_path_factory):
    job = keys(debug__deterministic=True)
    cases = {"default": job, "own": (job, "on_a_busy_stream")}
    outcomes = launcher(tmp_path_factory, {"one": (1, cases)})("one")
    assert_same_training(outcomes["own"], outcomes["default"], tolerance=0)
