"""Checkpoints, models and data in object storage, against a real S3 server on loopback."""

import json
import os
import random
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.bucket import SECRET, serving
from tests.soak import soak
from tests.support import ROOT, flags, keys, read_metrics, small_job
from torchtitan_like.checkpoint.bucket import hold_bucket
from torchtitan_like.checkpoint.record import saved_steps
from torchtitan_like.checkpoint.tensors import TensorWriter
from torchtitan_like.config import load_config
from torchtitan_like.data import fetched, open_corpus
from torchtitan_like.errors import UserError
from torchtitan_like.formats.mirror import mirror_data
from torchtitan_like.storage import Url
from torchtitan_like.tools import ablate, evaluate, export_hf, prepare_data, show_samples
from torchtitan_like.train import train

pytestmark = pytest.mark.slow

SAVING = keys(model__n_layers=1, checkpoint__enable=True, checkpoint__interval=2)
SAVING |= keys(training__steps=8, lr_scheduler__total_steps=8, checkpoint__keep_latest_k=2)


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running


@pytest.fixture
def bucket(server):
    return server.new_bucket()


def run(job, **changes):
    trainer = train(load_config(flags(job | keys(**changes))))
    return {weight.name: weight.master.clone() for weight in trainer.weights}


def losses(folder):
    return [line["loss"] for line in read_metrics(folder)]


def folders(server, url):
    return {name.partition("/")[0] for name in server.names(url) if "/" in name}


def write_text(path, seed, documents=400):
    rng = random.Random(seed)
    texts = ("".join(rng.choices("abcdefgh ", k=rng.randint(5, 400))) for _ in range(documents))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def first_batch(path, **changes):
    job = keys(training__dataset_path=path, training__seq_len=64, training__document_mask=True)
    config = load_config(flags(job | keys(**changes)), resume=False)
    corpus = open_corpus(
        config.model, config.training, config.data, seed=0, validation=config.validation
    )
    batch = next(batches := corpus.batches(0, 0, 1))
    batches.close()
    return corpus.fingerprint, batch.tokens.tolist(), batch.labels.tolist()


def test_a_run_resumes_on_an_empty_disk_from_the_bucket_alone(server, bucket, tmp_path):
    job = small_job(tmp_path, SAVING | keys(optimizer__lr=3e-3))
    whole = run(job, job__dump_folder=tmp_path / "whole")
    job |= keys(checkpoint__folder=f"{bucket}/run/")
    run(job, training__steps=3)
    shutil.rmtree(tmp_path / "run")
    del job["optimizer.lr"]  # a resume finds its settings there too
    resumed = run(job, checkpoint__async_mode="async")

    assert all(torch.equal(resumed[name], whole[name]) for name in whole)
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")
    assert folders(server, f"{bucket}/run") == {"step-3", "step-6", "step-8"}
    assert not (tmp_path / "run/checkpoint").exists() and not Path("s3:").exists()
    written = [server.client.cat_file(f"{bucket}/run/{x}") for x in server.names(f"{bucket}/run")]
    assert not any(SECRET.encode() in content for content in written)

    # A copy on a disk is an ordinary checkpoint, and going back keeps what it passes over.
    server.client.get(f"{bucket}/run/step-6", str(tmp_path / "copy"), recursive=True)
    start = keys(checkpoint__initial_load_model_only=False, checkpoint__folder="checkpoint")
    for number, path in enumerate([tmp_path / "copy", f"{bucket}/run/step-6"]):
        folder = tmp_path / f"again-{number}"
        again = run(job | start, checkpoint__initial_load_path=path, job__dump_folder=folder)
        assert all(torch.equal(again[name], whole[name]) for name in whole)
    run(job, checkpoint__load_step=6)
    assert "step-8.superseded/checkpoint.json" in server.names(f"{bucket}/run")


def test_a_damaged_object_is_passed_over_and_an_outage_is_not(server, bucket, tmp_path):
    job = small_job(tmp_path, SAVING | keys(checkpoint__folder=bucket + "/run"))
    run(job, training__steps=4)
    with server.outage(), pytest.raises(UserError, match="cannot be reached"):
        run(job)
    (name,) = (x for x in server.names(f"{bucket}/run") if x.startswith("step-4/weights"))
    content = bytearray(server.client.cat_file(f"{bucket}/run/{name}"))
    content[1000] ^= 1
    server.client.pipe_file(f"{bucket}/run/{name}", bytes(content))
    run(job, training__steps=3)
    assert folders(server, f"{bucket}/run") == {"step-2", "step-3", "step-4.damaged"}


def test_two_jobs_cannot_share_a_folder(server, bucket, tmp_path):
    folder = Url(f"{bucket}/run")
    job = small_job(tmp_path, SAVING | keys(checkpoint__folder=folder))
    with hold_bucket(folder, tmp_path, 5), pytest.raises(UserError, match="Another job is running"):
        run(job)

    # A killed job's lease, in version 1 of the format.
    dead = b'{"version":1,"run":"abc","holder":"def","renewals":7,"seconds":0.1}'
    (folder / "lease.json").write_bytes(dead)

    def taken_over(*arguments, finish=TensorWriter.finish):
        (folder / "lease.json").write_bytes(dead)
        return finish(*arguments)

    with patch.object(TensorWriter, "finish", taken_over), pytest.raises(UserError, match="over"):
        run(job)
    assert saved_steps(folder) == [] and folders(server, str(folder)) == {"step-2"}


def test_an_export_goes_to_a_bucket_and_is_tuned_from_there(server, bucket, tmp_path, capsys):
    write_text(tmp_path / "text.jsonl", 0, documents=40)
    job = small_job(tmp_path, SAVING | keys(training__dataset_path=tmp_path / "text.jsonl"))
    trained = run(job, checkpoint__folder=f"{bucket}/run", training__steps=2)
    export_hf.main([f"{bucket}/run", f"{bucket}/model"])
    with pytest.raises(UserError, match="not empty"):
        export_hf.main([f"{bucket}/run", f"{bucket}/model"])

    results = []
    for model in ("run", "model"):
        capsys.readouterr()
        evaluate.main([f"{bucket}/{model}", str(tmp_path / "text.jsonl"), "--json"])
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == results[1]
    job |= keys(checkpoint__initial_load_path=f"{bucket}/model", job__dump_folder=tmp_path / "b")
    job |= keys(lora__rank=2, optimizer__lr=1e-3)
    run(job, training__steps=2)
    manifest = json.loads((tmp_path / "b/checkpoint/step-2/checkpoint.json").read_text())
    assert manifest["base"]["path"] == f"{bucket}/model"
    with patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "new node")):
        tuned = train(load_config(flags(job))).parts[0].tok_embeddings.weight
    assert torch.equal(tuned, trained["tok_embeddings.weight"])


def test_text_reads_as_on_a_disk_also_after_it_has_changed(server, bucket, tmp_path):
    for number, name in enumerate(["a.jsonl", "deep/b.jsonl", "c.jsonl", "d.jsonl"]):
        write_text(tmp_path / "text" / name, number, documents=40)
    url, path = server.upload(tmp_path / "text", f"{bucket}/text"), tmp_path / "text"
    for part in ("/a.jsonl", "/[ac].jsonl", "/**/b.*", ""):
        assert first_batch(f"{url}{part}") == first_batch(f"{path}{part}")
    left_out = [first_batch(x, validation__dataset_path=f"{x}/c.jsonl") for x in (url, path)]
    assert left_out[0] == left_out[1] != first_batch(path)

    (path / "c.jsonl").unlink()
    server.client.rm_file(f"{url}/c.jsonl")
    write_text(path / "a.jsonl", 9, documents=40)
    assert first_batch(server.upload(path, url)) == first_batch(path)
    with pytest.raises(UserError, match="There is nothing at"):
        first_batch(f"{bucket}/missing/text")


def test_a_store_is_fetched_as_it_is_needed_and_checked(server, bucket, tmp_path, monkeypatch):
    write_text(tmp_path / "text.jsonl", 0)
    prepare_data.main([str(tmp_path / "text.jsonl"), "--output", str(tmp_path / "store")])
    url = server.upload(tmp_path / "store", f"{bucket}/store")
    cache = keys(data__cache_folder=tmp_path / "cache", validation__enable=True)
    assert first_batch(url, **cache) == first_batch(tmp_path / "store", **cache)

    tokens = np.fromfile(tmp_path / "store/tokens.bin", np.uint8)
    tokens[5000] ^= 1
    server.client.pipe_file(f"{url}/tokens.bin", tokens.tobytes())
    with pytest.raises(UserError, match=r"s3://.*tokens.bin is damaged: bytes 0 to"):
        first_batch(url, **cache)


@pytest.fixture(scope="module")
def an_object(server):
    content, url = random.Random(0).randbytes(1000), Url(f"{server.new_bucket()}/object")
    url.write_bytes(content)
    return url, content


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 300)), max_size=4), st.booleans())
def test_the_cache_gives_the_objects_bytes_within_its_bound(
    an_object, tmp_path_factory, reads, tear
):
    (url, content), folder = an_object, tmp_path_factory.mktemp("pieces")
    with patch.multiple(fetched, PIECE_BYTES=128, _SLOT_BYTES=160):
        for start, size in reads:
            stop, of_one_rank = min(start + size, 1000), fetched.PieceCache(folder, 500)
            assert of_one_rank.read(url, 1000, "v", start, stop) == content[start:stop]
            for file in folder.iterdir():
                assert file.stat().st_size <= 500
                if tear:
                    file.write_bytes(file.read_bytes()[:-1] + b"?")


def test_a_second_rank_fetches_nothing_that_the_first_has(server, an_object, tmp_path):
    url, content = an_object
    fetched.PieceCache(tmp_path, 2**20).read(url, 1000, "v", 0, 10)
    with server.outage():
        assert fetched.PieceCache(tmp_path, 2**20).read(url, 1000, "v", 5, 99) == content[5:99]


@pytest.mark.parametrize(
    "flag",
    [
        "--checkpoint.folder=s3://key:hidden@bucket/run",
        "--checkpoint.folder=s3://key:hid/den/hidden@bucket/run",
        "--checkpoint.initial_load_path=s3://bucket/model?X-Amz-Signature=hidden",
        "--training.dataset_path=https://user:hidden@localhost/text",
        "--validation.datasets=name=s3://key:hidden@bucket/text",
        "--data.mixture=simplecache::s3://key:hidden@bucket/text",
        "--job.dump_folder=s3://bucket/hidden",
        "--job.config_file=s3://key:hidden@bucket/job.toml",
        "--validation.tasks=s3://key:hidden@bucket/task",
    ],
)
def test_a_url_that_may_hold_a_secret_is_refused_and_not_repeated(flag):
    with pytest.raises(UserError, match="URL") as caught:
        load_config([flag])
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize("tool", [prepare_data, show_samples, ablate, evaluate])
def test_no_command_repeats_such_a_url(tool, tmp_path):
    rest = {prepare_data: ["--output", tmp_path], ablate: ["--output", tmp_path], evaluate: ["a"]}
    with pytest.raises(UserError, match="URL") as caught:
        tool.main(["s3://key:hidden@bucket/x", *map(str, rest.get(tool, []))])
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize(
    ("folder", "message"),
    [("{}//run", "no variable in it is empty"), ("s3://absent/run", "bucket of .* does not exist")],
)
def test_a_folder_that_could_not_be_found_again_is_refused(bucket, tmp_path, folder, message):
    with pytest.raises(UserError, match=message):
        run(small_job(tmp_path, SAVING), checkpoint__folder=folder.format(bucket))


def test_a_file_that_goes_during_a_save_costs_no_checkpoint_and_no_metrics(
    server, bucket, tmp_path
):
    folder = Url(f"{bucket}/run")

    def robbed(writer, scratch, sums, finish=TensorWriter.finish):
        if scratch.name == "step-4":
            (scratch / next(iter(sums))).unlink()
        return finish(writer, scratch, sums)

    job = small_job(tmp_path, SAVING | keys(checkpoint__folder=folder, checkpoint__keep_latest_k=1))
    with patch.object(TensorWriter, "finish", robbed), pytest.raises(UserError, match="removed"):
        run(job)
    assert saved_steps(folder) == [2]
    assert len((folder / "metrics.jsonl").read_bytes().splitlines()) == 4


@pytest.mark.parametrize("name", ["uint16", "uint16.bin", "u*.bin", "u*.idx"])
def test_either_name_of_megatrons_pair_fetches_both(server, bucket, tmp_path, name):
    url = server.upload(ROOT / "tests/unit/data/megatron", f"{bucket}/tokens")
    local = mirror_data(Url(f"{url}/{name}"), tmp_path)
    assert sorted(os.listdir(local.parent)) == ["uint16.bin", "uint16.idx"]


def test_a_slice_of_the_soak(server, tmp_path):
    soak(tmp_path, [("kill", "save"), ("outage", "save")], random.Random(3), server)
