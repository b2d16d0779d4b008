"""Names on the Hugging Face Hub, against a stand-in for it that serves one small model."""

import hashlib
import json
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import flags, keys, read_metrics, run_python, small_job, torchrun
from tests.theirs import batch_of, importing, their_loss, their_model

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")

COMMIT = "c0ffee" * 6 + "c0ff"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        if "/us/tiny" not in path and "/us/gated" not in path:
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if "/nowhere" in path:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if "/tree/" in path:
            tree = [dict(type="file", path=x, size=len(files[x]), oid=hashes[x]) for x in files]
            return self.answer(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            info = {"id": "us/tiny", "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}
            return self.answer(200, json.dumps(info).encode())
        if "/us/gated" in path:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        name = path.rpartition("/")[2]
        self.server.downloads[name] += self.command == "GET"
        self.answer(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{hashes[name]}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.model, server.downloads = their_model(tmp_path / "model", "Qwen3"), Counter()
        server.files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
        server.files["weights.onnx"] = b"of no use here"
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": ""}
        server.env |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        server.env |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_two_ranks_fetch_it_once_and_record_its_revision(hub, tmp_path):
    job = importing(small_job(tmp_path), "us/tiny") | keys(batch=4)
    done = torchrun(2, "train.py", *flags(job), env=hub.env)
    assert done.returncode == 0, done.stderr
    assert hub.downloads == {name: 1 for name in hub.files if name != "weights.onnx"}
    loss = their_loss(hub.model, batch_of(importing(job, tmp_path / "model"))).item()
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(loss, abs=1e-5)
    assert f'initial_load_path = "us/tiny@{COMMIT}"' in (tmp_path / "run/config.toml").read_text()


@pytest.mark.parametrize(
    ("name", "offline", "advice"),
    [
        ("us/gated", "0", "It is gated"),
        ("us/absent", "0", "no such model"),
        ("us/tiny@nowhere", "0", "no revision nowhere"),
        ("us/tiny", "1", "offline"),
    ],
)
def test_a_name_that_cannot_be_fetched_gets_its_cause(hub, tmp_path, name, offline, advice):
    env, start = hub.env | {"HF_HUB_OFFLINE": offline}, f"--checkpoint.initial_load_path={name}"
    folder = f"--job.dump_folder={tmp_path / 'run'}"
    done = run_python("train.py", start, folder, "--job.dry_run", env=env)
    assert done.returncode == 1 and advice in done.stderr and "Traceback" not in done.stderr


def test_a_resume_keeps_its_revision_when_the_name_has_moved_on(hub, tmp_path, monkeypatch):
    job = flags(importing(small_job(tmp_path), "us/tiny") | keys(checkpoint__enable=True))
    assert run_python("train.py", *job, env=hub.env).returncode == 0
    monkeypatch.setitem(globals(), "COMMIT", "beef" * 10)
    done = run_python("train.py", *job, "--training.steps=3", env=hub.env)
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "cache/models--us--tiny/snapshots" / COMMIT).exists()
    assert "beefbeef" not in (tmp_path / "run/config.toml").read_text()


def test_an_offline_cache_is_only_read(hub, tmp_path):
    job = flags(importing(small_job(tmp_path), "us/tiny"))
    assert run_python("train.py", *job, env=hub.env).returncode == 0
    shutil.rmtree(tmp_path / "cache/.locks")
    before = sorted((tmp_path / "cache").rglob("*"))
    done = run_python("train.py", *job, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    assert sorted((tmp_path / "cache").rglob("*")) == before
