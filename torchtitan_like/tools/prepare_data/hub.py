"""Hugging Face datasets, streamed. They are named hf:NAME[:CONFIG[:SPLIT]]."""

from collections.abc import Iterator
from functools import partial

from torchtitan_like.data.prepare.advice import PREFIX
from torchtitan_like.data.readers.conversations import row_document
from torchtitan_like.data.readers.documents import Input, Part, StreamBroke
from torchtitan_like.data.readers.fields import DEFAULT_FIELD, BadRecord
from torchtitan_like.errors import UserError


def hub_input(spec: str, field: str | None, prefer_chat: bool = False) -> Input:
    name, config, split, *extra = [*spec.removeprefix(PREFIX).split(":"), "", ""]
    if not name or name.startswith("//") or any(extra):
        raise UserError(f"{spec} is not hf:NAME[:CONFIG[:SPLIT]], such as hf:allenai/c4:en:train.")
    return Input(
        spec, 0, partial(_read, spec, name, config, split, field or DEFAULT_FIELD, prefer_chat)
    )


def _read(
    spec: str, name: str, config: str, split: str, field: str, prefer_chat: bool
) -> Iterator[Part]:
    try:
        import datasets
    except ImportError:
        raise UserError(f"Streaming {spec} needs datasets. Run: pip install datasets") from None
    row = 1
    try:
        stream = datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
        for record in stream:
            yield Part.of(row_document(record, field, prefer_chat, f"{spec}, row {row}"), 0)
            row += 1
    except BadRecord as error:
        raise UserError(f"{spec}, row {row}: {error}") from None
    except Exception as error:  # from datasets, pyarrow, fsspec or the HTTP client
        raise StreamBroke(
            f"{spec} cannot be read at row {row:,}: {' '.join(str(error).split())[:400]} "
            f"({type(error).__name__}). Check the name and the connection. The same command "
            "then goes on from where it stopped."
        ) from None
