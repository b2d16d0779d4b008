import gc
import os
import sys
from unittest.mock import patch

import pytest
from hypothesis import settings

# The jobs are tiny and run side by side, where threads that spin for each other only slow them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Hundreds of processes import the project, and each would compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays to the end, so the garbage collector need not go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)  # at the default of 700, the collector runs far more often
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tokenized text goes to the user's cache folder, which is no place for a test's."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def passed_probes(tmp_path_factory):
    """probes.py notes the probes that have passed in this folder, which the ranks inherit."""
    os.environ["PASSED_PROBES"] = str(tmp_path_factory.mktemp("probes"))


@pytest.fixture(autouse=True, scope="session")
def prompt_prefetcher():
    """The end of each run waits until torchdata's thread wakes, which by default takes 0.1 s."""
    with patch("torchdata.nodes._populate_queue.QUEUE_TIMEOUT", 0.02):
        yield


@pytest.fixture(autouse=True, scope="module")
def no_leftover_process_group():
    """`build`, and a run that ends in an error, leave theirs open."""
    yield
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        dist.destroy_process_group()
