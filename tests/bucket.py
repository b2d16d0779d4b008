"""A real S3-compatible server on loopback, moto's, and an environment that reaches only that."""

import logging
import os
import socket
import threading
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import fsspec

SECRET = "a-secret-that-is-never-written"


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._start()

    def _start(self):
        from moto.server import ThreadedMotoServer

        self._moto = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._moto.start()

    def stop(self):
        self._moto.stop()
        self._moto._server.server_close()

    @contextmanager
    def outage(self):
        """Refuse connections. The objects are in this process, and so they stay."""
        self.stop()
        try:
            yield
        finally:
            self._start()

    @property
    def client(self):
        return fsspec.filesystem("s3", use_listings_cache=False)

    def new_bucket(self):
        self.client.mkdir(name := f"bucket-{uuid.uuid4().hex[:8]}")
        return f"s3://{name}"

    def names(self, url):
        """List the objects below a URL, by looking into the server, so also in an outage."""
        from moto.s3.models import s3_backends

        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        keys = list(s3_backends["123456789012"]["aws"].buckets[bucket].keys)
        return sorted(key.removeprefix(f"{prefix}/") for key in keys if key.startswith(prefix))

    def upload(self, folder, url):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.client.pipe_file(f"{url}/{path.relative_to(folder)}", path.read_bytes())
        return url


@contextmanager
def atomic_objects():
    """moto answers with an error if an object is replaced or deleted while it is being read."""
    from moto.s3.models import S3Backend
    from moto.s3.responses import S3Response

    lock = threading.RLock()

    def locked(method):
        def call(*arguments, **options):
            with lock:
                return method(*arguments, **options)

        return call

    methods = (S3Response, "get_object"), (S3Backend, "put_object"), (S3Backend, "delete_object")
    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(patch.object(owner, name, locked(getattr(owner, name))))
        yield


@contextmanager
def serving():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    ours = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # s3fs has retries of its own
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with patch.dict(os.environ, others | ours, clear=True), atomic_objects():
        try:
            yield server
        finally:
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            server.stop()
