"""Tells whether checkpoint.initial_load_path still has the weights that a run began with."""

import hashlib
import json

from torchtitan_like.checkpoint.compatible import Source
from torchtitan_like.checkpoint.files import reading
from torchtitan_like.checkpoint.record import Record, is_torchtitans, locate
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.checkpoint.tensors import METADATA
from torchtitan_like.config import Config
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.hub import is_adapter_folder, is_hub_name, weight_patterns
from torchtitan_like.log import heartbeat
from torchtitan_like.storage import Location, exists, location

# A file of up to 256 MiB is hashed whole. Of a larger one, as much is read, evenly spread.
_BLOCKS, _BLOCK_BYTES = 256, 2**20


def weights_digest(source: Source) -> str:
    return _digest_of_record(source) if isinstance(source, Stored) else _digest_of(source.folder)


def check_same_origin(stored: Stored, config: Config) -> None:
    """Refuse to resume if checkpoint.initial_load_path names weights that would not be loaded."""
    asked, before = config.initial_load_path, stored.history.origin
    if not asked:
        return
    fix = "Use a new job.dump_folder to load those weights, or unset the key to resume."
    if not stored.history.started_from(asked):
        raise UserError(
            f"checkpoint.initial_load_path asks for {asked}, but {stored.folder} is from a run "
            f"that {f'started from {before}' if before else 'did not ask for it'}. {fix}"
        )
    digest = stored.history.origin_digest
    if digest is None or is_hub_name(asked):  # a name is pinned to its commit
        return
    if _digest_at(location(asked)) not in (None, digest):
        raise UserError(
            f"The weights at checkpoint.initial_load_path ({asked}) have changed since the run of "
            f"{stored.folder} started from them. {fix}"
        )


def _digest_at(path: Location) -> str | None:
    """Hash the weights at a path, or return None if they have been removed."""
    if exists(path / "config.json") or is_adapter_folder(path):
        return _digest_of(path) if _weight_files(path) else None
    checkpoint = locate(path)
    if checkpoint and is_torchtitans(checkpoint):
        return _digest_of(checkpoint)
    return _digest_of_record(Record(checkpoint)) if checkpoint else None


def _digest_of_record(record: Record) -> str:
    sums = {name: each for name, each in record.manifest.files.items() if "weights-" in name}
    return hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()


def _weight_files(folder: Location) -> list[Location]:
    for pattern in weight_patterns(folder):
        if files := list[Location](folder.glob(pattern)):
            return sorted(files, key=str)
    return []


def _digest_of(folder: Location) -> str:
    digest = hashlib.sha256()
    # torchtitan's index has an id that is new for each save.
    for path in [folder / METADATA] if is_torchtitans(folder) else _weight_files(folder):
        with reading(path), path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
                heartbeat.tick()
    return digest.hexdigest()
