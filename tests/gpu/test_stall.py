"""On NCCL, where a wait does not block the host at once, a stall is still blamed on its rank."""

import os
import pickle
import re

import pytest

from tests.distributed.test_faults import HOST, SCRIPT, SHORT
from tests.support import ROOT, flags, keys, small_job, torchrun

SHARING = {"SHARE_GPU": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@pytest.mark.parametrize(
    "layout", [{}, keys(pp=2, batch=8, microbatch=2)], ids=["fsdp", "pipeline"]
)
def test_a_stall_names_the_rank_and_leaves_a_flight_record(tmp_path, layout):
    (tmp_path / "faulty.py").write_text(SCRIPT)
    job = small_job(tmp_path, SHORT | layout | keys(comm__train_timeout_seconds=10))
    fault = "1 optim.optimizer:Optimizer.step 3 time.sleep(200)"
    search_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    env = SHARING | {"CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": search_path}
    done = torchrun(2, tmp_path / "faulty.py", fault, *flags(job), env=env, cold=True, timeout=180)
    assert done.returncode != 0
    (message,) = re.findall("^error: .*", done.stderr, re.MULTILINE)  # NCCL adds lines of its own
    assert re.search(f"Rank 1 on {HOST}, in step 3, did not arrive. It is at", message), message
    waiting, asleep = (
        pickle.loads((tmp_path / f"run/comm_traces/rank_{rank}").read_bytes())["entries"]
        for rank in (0, 1)
    )
    assert len(waiting) > len(asleep) > 0
