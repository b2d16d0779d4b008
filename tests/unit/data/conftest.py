import base64
import json
import logging

import pytest

from tests.unit.data.helpers import prose
from torchtitan_like.log import log


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def said(caplog, monkeypatch):
    """The log, whether or not an earlier test has configured it."""
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.INFO, log.name)
    return caplog


@pytest.fixture(scope="session")
def tokenizer_files(tmp_path_factory):
    """A folder for each kind, written by its own library where that can write one."""
    import sentencepiece

    root = tmp_path_factory.mktemp("tokenizers")
    folders = {kind: root / kind for kind in ("sentencepiece", "huggingface", "tiktoken")}
    for folder in folders.values():
        folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(20000).splitlines()),
        model_prefix=str(folders["sentencepiece"] / "tokenizer"),
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    merges = [(b"k", b"a"), (b"t", b"o"), (b" ", b"ka"), (b" ", b" "), (b"\n", b"\n"), (b"7", b"7")]
    tokens = [bytes([byte]) for byte in range(256)] + [a + b for a, b in merges]
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (folders["tiktoken"] / "tokenizer.model").write_bytes(b"".join(lines))
    (folders["huggingface"] / "tokenizer.json").write_text(json.dumps(_byte_level(tokens, merges)))
    names = {"bos_token": "<|go|>", "eos_token": {"content": "<|stop|>"}}
    (folders["huggingface"] / "tokenizer_config.json").write_text(json.dumps(names))
    return folders


def _byte_level(tokens, merges):
    """A GPT-2 style tokenizer.json that truncates, as some published ones do."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: chr(256 + i) for i, byte in enumerate(hidden)}

    def spell(token):
        return token.decode("latin-1").translate(letters)

    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "added_tokens": [
            {"id": len(tokens) + i, "content": name, "special": True, **off}
            for i, name in enumerate(("<|go|>", "<|stop|>"))
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {spell(token): id for id, token in enumerate(tokens)},
            "merges": [f"{spell(a)} {spell(b)}" for a, b in merges],
        },
    }
