import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.data.helpers import corpus_of, write_ids
from torchtitan_like.data.readers.find import find_files
from torchtitan_like.data.readers.token_files import open_token_files
from torchtitan_like.errors import UserError

MEGATRON = Path(__file__).with_name("megatron")


def ids_at(pattern):
    tokens = open_token_files(find_files([str(pattern)], "test").files)
    return tokens.read(0, len(tokens), 2**20).tolist()


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx", ".*"])
@pytest.mark.parametrize(("name", "top"), [("uint16", 65535), ("int32", 128255)])
def test_files_that_megatron_wrote(name, top, suffix):
    assert ids_at(MEGATRON / (name + suffix)) == [1, 2, 3, 4, 5, top, 0, 7]


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("int32.bin", 28, "28 bytes, but int32.idx describes 32"),
        ("int32.idx", 60, "int32.idx is cut off"),
        ("int32.idx", 5, "not a Megatron index"),
        ("int32.idx", None, "has no int32.idx"),
    ],
)
def test_a_broken_megatron_pair(tmp_path, name, keep, message):
    folder = shutil.copytree(MEGATRON, tmp_path / "copy")
    (folder / name).unlink()
    if keep:
        (folder / name).write_bytes((MEGATRON / name).read_bytes()[:keep])
    with pytest.raises(UserError, match=message):
        ids_at(folder)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "<i4", "<u8"])
def test_npy_of_any_integer_type(tmp_path, dtype):
    assert ids_at(write_ids(tmp_path / "a.npy", np.array([3, 255, 0], dtype))) == [3, 255, 0]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((9, 9), int), r"shape \(9, 9\)"),
        (np.zeros(99), "float64"),
        (np.array([{}], object), "no .npy file of numbers"),
        (np.zeros(0, int), "has 0 tokens"),
        (np.arange(1990, 2050), "id 2049 at position 59, but the vocabulary has 2048"),
        (np.arange(-1, 60), "id -1 at position 0"),
    ],
)
def test_an_unusable_npy(tmp_path, array, message):
    with pytest.raises(UserError, match=rf"a\.npy.*{message}"):
        corpus_of(write_ids(tmp_path / "a.npy", array))


@pytest.mark.parametrize("keep", [0, 20, 200])
def test_a_cut_off_npy(tmp_path, keep):
    path = write_ids(tmp_path / "a.npy", range(99))
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UserError, match=r"a\.npy is cut off"):
        corpus_of(path)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.data())
def test_reads_run_across_files(tmp_path_factory, lengths, data):
    folder, ids = tmp_path_factory.mktemp("shards"), np.arange(sum(lengths) + 1)
    shards = np.split(ids, np.cumsum(lengths))
    tokens = open_token_files([write_ids(folder / f"{i}.npy", s) for i, s in enumerate(shards)])
    start = data.draw(st.integers(0, len(ids) - 1))
    stop = data.draw(st.integers(start + 1, len(ids)))
    assert tokens.read(start, stop, 99).tolist() == list(range(start, stop))


@pytest.mark.slow
def test_many_files_hold_few_descriptors(tmp_path):
    tokens = open_token_files([write_ids(tmp_path / f"{i}.npy", [i]) for i in range(400)])
    before = psutil.Process().num_fds()
    assert tokens.read(0, 400, 400).tolist() == list(range(400))
    assert psutil.Process().num_fds() - before < 200
