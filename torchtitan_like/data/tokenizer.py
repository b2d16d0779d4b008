"""What a run needs of a tokenizer, and the one that needs no file: bytes.

`readers/tokenizers.py` has the others. In all, text that spells a special token stays text.
"""

import hashlib
import os
import uuid
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

BYTES_FILE, BYTES_CONTENT = "byte_tokenizer.json", b'{"kind": "bytes"}\n'
FILES = ("tokenizer.json", "tokenizer.model", "original/tokenizer.model", BYTES_FILE)
COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


class Tokenizer:
    """What the kinds share. Each gives `encode_batch` and `_decode`."""

    kind: str
    file_name: str
    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None
    piece_chars = 2**15  # longer text is cut up, because tokenizers slow down and swell on it

    def __init__(self, content: bytes, companions: dict[str, bytes]) -> None:
        self._files = companions | {self.file_name: content}

    def encode_batch(self, texts: list[str]) -> list[Any]:
        """Return a list or array of ids for each text, without holding the GIL."""
        raise NotImplementedError

    def _decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        """Return the text's ids, with no special tokens."""
        return np.asarray(self.encode_batch([text])[0]).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids. Special tokens give no text, and ids that only the model has give U+FFFD."""
        parts, known = [], []
        for id in ids:
            if 0 <= id < self.vocab_size:
                known.append(int(id))
            else:
                parts += [self._decode(known), "\ufffd"]
                known = []
        return "".join([*parts, self._decode(known)])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(f"{self.kind} {self.bos_id} {self.eos_id} ".encode())
        digest.update(self._identity())
        return digest.hexdigest()

    def _identity(self) -> bytes:
        return self._files[self.file_name]

    def save(self, folder: str | Path) -> None:
        """Write the files from which `load_tokenizer(folder)` gives this tokenizer back."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in (*FILES, *COMPANIONS):  # another tokenizer's files would be found first
            if name not in self._files and "/" not in name:
                Path(folder, name).unlink(missing_ok=True)
        for name, content in self._files.items():
            write_atomically(Path(folder, name), content)

    def __str__(self) -> str:
        return f"{self.kind}, {self.vocab_size:,} ids, {self.fingerprint[:8]}"


class Bytes(Tokenizer):
    kind, file_name, vocab_size = "bytes", BYTES_FILE, 256
    eos_id = 0xFF  # valid UTF-8 never has this byte

    def __init__(self) -> None:
        super().__init__(BYTES_CONTENT, {})

    def encode_batch(self, texts: list[str]) -> list[Any]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return bytes(id for id in ids if id != self.eos_id).decode(errors="replace")


def write_atomically(path: Path, content: bytes) -> None:
    """Write a small file whole or not at all, also if another process writes it too."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)
