import shutil

import pytest
import torch
import torch.distributed as dist

from tests.probes import each_probe_once
from tests.support import keys, small_job
from tests.unit.checkpoint.helpers import SAVING, masters, run
from tests.unit.data.conftest import said, tokenizer_files  # noqa: F401

TWO_LAYERS = SAVING | keys(model__n_layers=2, checkpoint__interval=2, training__steps=6)


@pytest.fixture(autouse=True, scope="module")
def probes_once():
    """No test here changes the model's code."""
    with each_probe_once():
        yield


@pytest.fixture(scope="module")
def one_rank():
    """A gloo group keeps `train` on the CPU, and outlives the runs that end in an error."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    torch.set_num_threads(threads)


@pytest.fixture
def job(one_rank, tmp_path):
    return small_job(tmp_path, TWO_LAYERS)


@pytest.fixture(scope="module")
def finished(one_rank, tmp_path_factory):
    """The folder and the final weights of `job`, run without a break."""
    job = small_job(tmp_path_factory.mktemp("finished"), TWO_LAYERS)
    return job["job.dump_folder"], masters(run(job))


@pytest.fixture
def saved(job, finished):
    """`job`, with the checkpoints of steps 2, 4 and 6 in its folder."""
    shutil.copytree(finished[0], job["job.dump_folder"])
    return job
