"""Object storage, through fsspec. This is the only module that talks to a bucket.

A `Url` has the methods of a `Path` that checkpoints and stores are read with, so the same code
reads either. It is not path-like: code that needs a local file fails on it, and does not make a
folder named `s3:`. Retries and credentials are the client library's.
"""

import errno
import fnmatch
import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NamedTuple

from torchtitan_like.errors import UserError, is_url

# A URL's scheme -> the package that speaks it, and our extra that installs that package
_CLIENTS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
_PLAIN_URL = re.compile(r"[a-z0-9]+://[\w.-]+(/.*)?")
_QUERY = re.compile(r"\?[\w.-]+=")
_USER_INFO = re.compile(r"(?<=://)\S*@")


class Entry(NamedTuple):
    st_size: int
    version: str  # changes when the object does


@dataclass(frozen=True)
class Url:
    text: str  # with no slash at its end

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0]) if self.text.count("/") > 2 else self

    @property
    def parents(self) -> list["Url"]:
        return [] if self.parent == self else [self.parent, *self.parent.parents]

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def resolve(self) -> "Url":
        return self

    def exists(self) -> bool:
        return self._info() is not None

    def is_file(self) -> bool:
        return (info := self._info()) is not None and info["type"] == "file"

    def is_dir(self) -> bool:
        return (info := self._info()) is not None and info["type"] != "file"

    def stat(self) -> Entry:
        with self._client() as client:
            return _entry(client.info(self.text))

    def iterdir(self) -> list["Url"]:
        """List what is directly in this folder. A folder with nothing in it does not exist."""
        try:
            with self._client() as client:
                keys = client.ls(self.text, detail=False)
        except FileNotFoundError:
            return []
        return [self / name for name in sorted(filter(None, map(self._relative, keys)))]

    def glob(self, pattern: str) -> list["Url"]:
        return [each for each in self.iterdir() if fnmatch.fnmatchcase(each.name, pattern)]

    def files(self, *, deep: bool = True) -> dict[str, Entry]:
        """List the objects in this folder, and if `deep` below it, by their names from here."""
        with self._client() as client:
            found = client.find(self.text, maxdepth=None if deep else 1, detail=True)
        named = ((self._relative(key), info) for key, info in found.items() if key[-1] != "/")
        return {name: _entry(info) for name, info in named if name}

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self._client() as client:
            return client.cat_file(self.text, start=start, end=stop)

    def write_bytes(self, content: bytes) -> None:
        """Replace the object. A reader sees all of the old one, or all of the new one."""
        with self._client() as client:
            client.pipe_file(self.text, content)

    @contextmanager
    def open(self, mode: str) -> Iterator[BinaryIO]:
        """Open the object to read, "rb", or to replace. Nothing is read ahead."""
        mode = "rb" if mode == "rb" else "wb"
        with self._client() as client, client.open(self.text, mode, cache_type="none") as file:
            yield file

    def upload(self, file: Path) -> None:
        with self._client() as client:
            client.put_file(str(file), self.text)

    def copy_to(self, target: "Url") -> None:
        """Copy the object within its storage, without fetching it."""
        with self._client() as client:
            client.cp_file(self.text, target.text)

    def unlink(self) -> None:
        with self._client() as client:
            client.rm_file(self.text)

    def _relative(self, key: str) -> str:
        return key.removeprefix(self.text.partition("://")[2]).strip("/")

    def _info(self) -> dict[str, Any] | None:
        """Give None only if the storage says so. fsspec's `exists` takes an outage for that too."""
        try:
            with self._client() as client:
                return client.info(self.text)
        except FileNotFoundError:
            return None

    @contextmanager
    def _client(self) -> Iterator[Any]:
        """Give the client, and turn what it raises into an error that holds no credentials."""
        import fsspec

        try:
            # Other ranks write here, so no listing may be remembered.
            yield fsspec.filesystem(self.text.partition(":")[0], use_listings_cache=False)
        except UserError:
            raise
        except FileNotFoundError as error:
            if "bucket does not exist" in str(error):
                message = f"The bucket of {self} does not exist. Create it, or check its name."
                raise StorageError(message) from None
            raise FileNotFoundError(errno.ENOENT, "No such object", self.text) from None
        except Exception as error:  # the clients' errors have no common base
            cause = _USER_INFO.sub("", " ".join(str(error).split())) or type(error).__name__
            message = f"{self} cannot be reached: {cause[:300].rstrip('.')}."
            raise StorageError(f"{message} {StorageError.ADVICE}") from None


class StorageError(UserError):
    """The storage could not be reached, or refused a request. That says nothing of its content."""

    ADVICE = "Check the connection and the credentials, and start the same command again."


Location = Path | Url


def _entry(info: dict[str, Any]) -> Entry:
    return Entry(info["size"], str(info.get("ETag") or info.get("etag")))


def location(given: str | Location) -> Location:
    """Turn what a user gave into a URL or a path."""
    if isinstance(given, Url):
        return given
    if not is_url(given):
        return Path(os.path.expanduser(given))
    check_url(str(given), "The path")
    return Url(str(given).rstrip("/"))


def within(folder: str, given: str) -> Location:
    """Place a relative path in a local folder. An absolute path or a URL stays as it is."""
    return location(given) if is_url(given) else Path(folder, given)


def check_url(given: str, name: str) -> None:
    """Refuse a URL that cannot be used. No message repeats it, since it may hold a secret."""
    scheme = given.partition(":")[0]
    if scheme not in _CLIENTS:
        raise UserError(
            f"{name} is a URL ({scheme}://...), but only s3:// and gs:// work. Give one of those, "
            "or copy the files to a local or mounted path."
        )
    if not _PLAIN_URL.fullmatch(given) or _QUERY.search(given):
        raise UserError(
            f"{name} is not of the form {scheme}://BUCKET/PATH. A URL is written to logs and "
            "checkpoints, so it may hold no credentials or options: give those in the client's "
            "environment variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    if {"", ".", ".."} & {*given.rstrip("/").split("/")[2:]}:
        raise UserError(
            f"{name} has // or a . or .. between two slashes, which a bucket takes for part of a "
            "name. Remove that, and check that no variable in it is empty."
        )
    package, extra = _CLIENTS[scheme]
    if not importlib.util.find_spec(package):
        raise UserError(f'{name} is a URL that needs {package}. Run pip install ".[{extra}]".')


def exists(place: Location) -> bool:
    return place.exists() if isinstance(place, Url) else os.path.exists(place)


def names_in(folder: Location) -> list[str]:
    """List a folder, which need not exist."""
    if isinstance(folder, Url):
        return [each.name for each in folder.iterdir()]
    return os.listdir(folder) if os.path.isdir(folder) else []


@contextmanager
def downloaded(folder: Location) -> Iterator[Path]:
    """Give a small folder as a local one, for as long as the context lasts."""
    if isinstance(folder, Path):
        yield folder
        return
    with TemporaryDirectory() as local:
        for name in folder.files():
            if ".." not in Path(name).parts:
                Path(local, name).parent.mkdir(parents=True, exist_ok=True)
                Path(local, name).write_bytes((folder / name).read_bytes())
        yield Path(local)


def read_range(file: Location, start: int, stop: int) -> bytes:
    if isinstance(file, Url):
        return file.read_bytes(start, stop)
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(stop - start)
