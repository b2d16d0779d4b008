"""The export's folder, on a disk or in a bucket. It is taken for a model only once it is whole."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from torchtitan_like.checkpoint.folder import clear_scratch, scratch_path
from torchtitan_like.errors import UserError, writing
from torchtitan_like.formats.hugging_face.hub import ADAPTER_CONFIG
from torchtitan_like.storage import Location, Url, names_in


def check_is_empty(output: Location) -> None:
    with writing(output):
        if isinstance(output, Path) and output.exists():
            clear_scratch(output)
        if names_in(output):
            raise UserError(f"{output} is not empty. Give a new folder, or empty this one.")


@contextmanager
def new_folder(output: Location) -> Iterator[Path]:
    """Give a temporary folder to write into, and move its files to `output` once they are whole."""
    if isinstance(output, Url):
        with TemporaryDirectory() as name, writing(name):
            yield (local := Path(name))
            with writing(output):
                for path in _config_last(filter(Path.is_file, local.rglob("*"))):
                    (output / path.relative_to(local).as_posix()).upload(path)
        return
    scratch = scratch_path(output)
    try:
        with writing(output):
            scratch.mkdir(parents=True)
            yield scratch
            for path in _config_last(scratch.iterdir()):
                path.rename(output / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _config_last(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.name in ("config.json", ADAPTER_CONFIG))
