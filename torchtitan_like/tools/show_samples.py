"""Print the samples that a step trains on, decoded, each with its dataset.

In conversations, the tokens that count in the loss are between [[ and ]].
"""

import os
import re
from itertools import groupby
from pathlib import Path

import numpy as np
import tomli

from torchtitan_like.checkpoint.record import TOKENIZER, locate
from torchtitan_like.checkpoint.upgrade import upgrade_settings
from torchtitan_like.config import Config, load_config
from torchtitan_like.config.load import as_flags, read_config
from torchtitan_like.config.sources import dotted, read_toml
from torchtitan_like.data import IGNORE, Corpus, Tokenizer, load_tokenizer, open_corpus
from torchtitan_like.data.order import Place
from torchtitan_like.data.splits import ChatSplit, Row
from torchtitan_like.errors import UserError, refuse_url
from torchtitan_like.runtime.starts import start_before
from torchtitan_like.storage import downloaded, location
from torchtitan_like.tools.arguments import Parser, split_flags


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="show_samples",
        description=__doc__,
        epilog="Flags of the trainer go last. Without RUN, they describe the job.",
        allow_abbrev=False,
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run's job.dump_folder")
    parser.add_argument("--step", type=int, default=1, help="counted from 1 (default: 1)")
    parser.add_argument("--samples", type=int, metavar="N", help="only the first N of the batch")
    own, flags = split_flags(argv)
    args = parser.parse_args(own)
    if args.step < 1 or (args.samples is not None and args.samples < 1):
        raise UserError("--step and --samples count from 1.")

    start = {"step": 0, "samples": 0, "data": None}
    if args.run is None:
        config = load_config(flags)
    else:
        refuse_url(args.run, "RUN")
        start, config = _as_it_ran(Path(os.path.expanduser(args.run)), args.step, start, flags)
    corpus = open_corpus(
        config.model,
        config.training,
        config.data,
        seed=config.debug.seed,
        validation=config.validation,
        inherited=_inherited_tokenizer(config),
    )
    if start["data"] not in (None, corpus.fingerprint):
        raise UserError(
            f"The data is not what step {args.step} of {args.run} trained on. Run this where the "
            "job was started, or give the same data and tokenizer with the trainer's flags."
        )
    places: dict = start.get("places") or {}  # type: ignore[assignment]
    corpus = (
        corpus.going_on_from({key: Place(*at) for key, at in places.items()}) if places else corpus
    )
    size = corpus.global_batch_size
    first = start["samples"] + (args.step - 1 - start["step"]) * size  # type: ignore[operator]
    for row, (dataset, index) in enumerate(corpus.picks(first, min(args.samples or size, size))):
        name = corpus.training[dataset].name
        print(f"--- step {args.step}, sample {row + 1} of {size}: {name}, its sample {index}")
        print(_printable(_decoded(corpus, dataset, index)))


def _as_it_ran(folder: Path, step: int, start: dict, flags: list[str]) -> tuple[dict, Config]:
    """Find the start of the run that this step belongs to, and the config that it had then."""
    if not (path := folder / "config.toml").is_file():
        raise UserError(f"{folder} has no config.toml. Give a run's job.dump_folder.")
    start = start_before(folder, step) or start
    table = tomli.loads(start["config"]) if "config" in start else read_toml(path)
    settings = upgrade_settings(dotted(table, str(path))) | {"job.dump_folder": str(folder)}
    return start, read_config([*as_flags(settings), *flags])


def _inherited_tokenizer(config: Config) -> Tokenizer | None:
    """Load the tokenizer of the checkpoint that the job would start from, if there is one."""
    for path in filter(None, [config.checkpoint_folder, config.initial_load_path]):
        if (found := locate(location(path))) and (found / TOKENIZER).is_dir():
            with downloaded(found / TOKENIZER) as folder:
                return load_tokenizer(folder, as_saved=True)
    return None


def _decoded(corpus: Corpus, dataset: int, index: int) -> str:
    ids = corpus.training[dataset].sample(index, corpus.seq_len).tolist()
    if (tokenizer := corpus.tokenizer) is None:
        return " ".join(map(str, ids))
    if isinstance(corpus.training[dataset], ChatSplit):
        return _marked(corpus.training[dataset].row(index, corpus.seq_len), tokenizer)
    documents: list[list[int]] = [[]]
    for id in ids:
        documents[-1].append(id)
        if id == tokenizer.eos_id:
            documents.append([])
    return "<end of document>\n".join(map(tokenizer.decode, documents))


def _marked(row: Row, tokenizer: Tokenizer) -> str:
    """Spell a sample's conversations out, with their special tokens and their labels marked."""
    names, texts = {id: name for name, id in tokenizer.specials.items()}, []
    counted = np.append(False, row.labels[:-1] != IGNORE)  # a label is the next token
    tokens = zip(row.tokens.tolist(), (row.positions == 0).cumsum(), counted, strict=True)
    for _, conversation in groupby(tokens, key=lambda token: token[1]):
        for is_counted, run in groupby(conversation, key=lambda token: token[2]):
            stretches = groupby((id for id, _, _ in run), key=names.__contains__)
            text = "".join(
                "".join(names[id] for id in ids) if special else tokenizer.decode(list(ids))
                for special, ids in stretches
            )
            texts.append(f"[[{text}]]" if is_counted else text)
        texts.append("<end of conversation>\n")
    return "".join(texts).rstrip("\n")


def _printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
