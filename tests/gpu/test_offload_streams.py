"""Offload with real streams and pinned memory gives what resident state gives."""

import pytest
import torch

from tests.gpu.parity import SHAPE, launcher
from tests.support import assert_same_training, keys
from torchtitan_like.optim.offload import host_zeros

JOB = SHAPE | keys(
    training__steps=4,
    training__max_norm=0.1,
    batch=2,
    debug__deterministic=True,
    validation__enable=True,
    validation__freq=3,
    data__holdout_fraction=0.15,
)
OFFLOAD = keys(optimizer__offload="cpu")
OFFLOADS = {"offload": OFFLOAD, "prefetch": OFFLOAD | keys(optimizer__offload_prefetch=9)}
LAYOUTS = {
    "one": {
        "plain": {},
        "lone-gradient": keys(batch=8),
        "compiled": keys(compile__enable=True, compile__components="optimizer"),
    },
    "two": {"fsdp": {}, "pp": keys(pp=2)},
}
FP32 = keys(precision="float32")
LAUNCHES = {
    launch: (
        ranks,
        LAYOUTS[launch]
        | {
            f"{name}-{kind}": (layout | offload, "slow_offload")
            for name, layout in LAYOUTS[launch].items()
            for kind, offload in OFFLOADS.items()
            if (name, kind) != ("pp", "prefetch")
        }
        | {"fp32": FP32, "everything": FP32 | keys(training__enable_cpu_offload=True)},
    )
    for launch, ranks in (("one", 1), ("two", 2))
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return launcher(tmp_path_factory, LAUNCHES, JOB)


@pytest.mark.parametrize(("launch", "name"), [(k, n) for k, each in LAYOUTS.items() for n in each])
def test_offload_matches_resident_state(run, launch, name):
    for kind in ["offload"] if name == "pp" else OFFLOADS:
        assert_same_training(run(launch)[f"{name}-{kind}"], run(launch)[name])


@pytest.mark.parametrize("launch", LAYOUTS)
def test_fsdps_own_offload_matches_too(run, launch):
    assert_same_training(run(launch)["everything"], run(launch)["fp32"])


def test_host_state_is_pinned_and_not_rounded_up():
    state = host_zeros((3, 1025, 1024), torch.device("cuda"))
    assert state.untyped_storage().nbytes() == 12 * 1025 * 1024
    assert state[2, 1024].is_pinned()
    assert not state.any()
