"""How a job starts: its stages' compilers, its groups, its hosts, and the step's communication."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, Case, assert_same_training, flags, keys, launch, small_job

pytestmark = pytest.mark.slow

JOB = keys(
    model__tie_embeddings=True,
    validation__enable=True,
    validation__freq=2,
    validation__seq_len=24,
    data__holdout_fraction=0.05,
    checkpoint__enable=True,
    metrics__layer_norms=True,
    training__steps=5,
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    compiled = keys(pp=4, compile__enable=True, compile__backend="eager")
    compiled |= keys(compile__components="model,loss")
    four = {
        "pipeline": Case(small_job(folder / "a", JOB | compiled), "tests.faults:timeline"),
        "sharded": Case(small_job(folder / "b", JOB | keys(tp=2, replicate=2, batch=4))),
    }
    one = {"one": Case(small_job(folder / "c", JOB))}
    return launch(4, four, folder / "four") | launch(1, one, folder / "one")


@pytest.mark.parametrize("name", ["pipeline", "sharded"])
def test_warming_up_changes_nothing_and_layer_norms_match_one_process(outcomes, name):
    assert_same_training(outcomes[name], outcomes["one"])
    ours, theirs = (outcomes[each].metrics[-1] for each in (name, "one"))
    norms = [key for key in theirs if "_norm/" in key]
    assert len(norms) == 2 * 6
    assert [ours[key] for key in norms] == pytest.approx([theirs[key] for key in norms], rel=1e-4)


def test_every_stage_compiles_all_its_graphs_before_it_first_hears_from_another(outcomes):
    for events in outcomes["pipeline"].notes:
        before, after = events[: events.index("step")], events[events.index("step") :]
        assert before.count("compile") >= 2 and "compile" not in after and "transfer" not in before


def test_the_pipelines_group_is_first_used_by_all_of_its_ranks(outcomes):
    for events in outcomes["pipeline"].notes:
        assert events.index("all_reduce on 4") < events.index("transfer")


def test_an_ordinary_step_pickles_nothing(outcomes):
    for events in outcomes["pipeline"].notes:
        steps = [at for at, event in enumerate(events) if event == "step"]
        assert "pickle" not in events[steps[1] : steps[4]]
        assert "pickle" in events[steps[4] :]  # the save


TWO_HOSTS = """
set -e
ip link set lo up
unshare --net sleep 300 & other=$!
trap 'kill $other' EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
there="nsenter --net=/proc/$other/ns/net"
ip link add name wire type veth peer name wire netns $other
ip addr add 10.99.0.1/24 dev wire && ip link set wire up
$there sh -c 'ip link set lo up && ip addr add 10.99.0.2/24 dev wire && ip link set wire up'
export MASTER_ADDR=10.99.0.1 MASTER_PORT=29500 WORLD_SIZE=2
set +e
for fix in "" GLOO_SOCKET_IFNAME=wire; do
    $there env $fix RANK=1 "$@" & second=$!
    env $fix RANK=0 "$@"; echo -n "$? "
    wait $second; echo -n "$? "
done
"""


def test_two_hosts_whose_names_resolve_to_loopback_are_told_the_fix_which_works(tmp_path):
    """The hosts are network namespaces, joined by a virtual cable and to nothing else."""
    private = ["unshare", "--map-root-user", "--net", "--uts"]
    probe = [*private, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs network namespaces with veth")
    job = flags(small_job(tmp_path, keys(batch=4, model__n_layers=1, checkpoint__enable=True)))
    script = f"echo localhost > /proc/sys/kernel/hostname || hostname localhost\n{TWO_HOSTS}"
    done = subprocess.run(
        [*private, "bash", "-c", script, "bash", sys.executable, "train.py", *job],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.stdout.split() == ["1", "1", "0", "0"], done.stderr
    assert "set GLOO_SOCKET_IFNAME to its interface (there: wire)" in done.stderr
