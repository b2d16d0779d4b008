"""Tokenize text or chat into a token store, on all cores. If interrupted, run it again."""

import argparse
import os
import shlex
import time
from decimal import Decimal, InvalidOperation
from pathlib import Path

from torchtitan_like.config.schema import Data
from torchtitan_like.data.store import MANIFEST, Manifest, check_store, digest, is_store
from torchtitan_like.data.tokenizer import Bytes, Tokenizer
from torchtitan_like.errors import UserError, refuse_url
from torchtitan_like.formats.prepare.advice import PREFIX
from torchtitan_like.formats.prepare.cache import file_states
from torchtitan_like.formats.prepare.writer import (
    Job,
    check_folder,
    prepare,
    with_date_of_store,
)
from torchtitan_like.formats.readers.documents import Input, file_inputs
from torchtitan_like.formats.readers.find import find_files
from torchtitan_like.formats.token_files import is_token_file
from torchtitan_like.formats.tokenizers import load_tokenizer, with_chat_keys
from torchtitan_like.log import log
from torchtitan_like.tools.arguments import Parser
from torchtitan_like.tools.data_flags import add_data_flags, data_of
from torchtitan_like.tools.prepare_data import hub
from torchtitan_like.tools.prepare_data.train_tokenizer import train_tokenizer

# The keys of [data] that decide a store's content. Each is a flag here, with the same meaning.
_DATA_KEYS = (
    *("text_field", "special_tokens", "start_token", "added_tokens", "prefer_chat", "chat_columns"),
    *("chat_template", "chat_template_kwargs", "chat_date", "chat_accept_loss"),
)


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    for name in args.inputs:
        if not name.startswith(PREFIX):
            refuse_url(name, "An input")
    if args.check:
        if args != _parser().parse_args(["--check", "--", *args.inputs]):
            raise UserError("--check takes stores, and no other option. Drop the others.")
        return _check(args.inputs)
    refuse_url(args.output, "--output")
    output, started = Path(os.path.expanduser(args.output)), time.monotonic()
    try:
        was_finished = os.path.exists(output / MANIFEST)
        data = with_date_of_store(data_of(args, _DATA_KEYS), output)
        inputs, identity, notes = _inputs(args.inputs, data)
        check_folder(output)
        if args.train_tokenizer is None:
            tokenizer = load_tokenizer(args.tokenizer)
        else:
            log.info(f"Training a tokenizer of {args.train_tokenizer:,} ids.")
            tokenizer = train_tokenizer(inputs, args.train_tokenizer, data)
        tokenizer = with_chat_keys(tokenizer, data)
        job = Job(inputs, identity, tokenizer, data, args.holdout_fraction, args.max_tokens, notes)
        store = prepare(job, output)
        if was_finished:
            check_store(output)
    except OSError as error:
        raise UserError(
            f"--output {output} cannot be written: {error}. Make room or give another folder, "
            "then run the command again."
        ) from None
    except KeyboardInterrupt:
        raise UserError("Interrupted. The same command goes on from where it stopped.") from None
    print(f"Prepared {output} in {time.monotonic() - started:.1f} s")
    _report(store, tokenizer, output)


def _report(store: Manifest, tokenizer: Tokenizer, output: Path) -> None:
    print(f"  documents  {store.documents:,}{' of chat' if store.roles_sha256 else ''}")
    print(
        f"  tokens     {store.tokens:,}, of which about {store.holdout_tokens:,} are held out if a "
        "run validates on them"
    )
    print(f"  tokenizer  {tokenizer}")
    for note in store.notes or ["Nothing was skipped."]:
        print(f"  {note}")
    train = f"Train with --training.dataset_path {shlex.quote(str(output))}"
    if isinstance(tokenizer, Bytes):
        print(
            f"{train}. Each token is one byte, which suits only a small example model. For any "
            "other model, prepare the store with its --tokenizer, or with --train-tokenizer."
        )
    else:
        print(f"{train} and a model.vocab_size of at least {tokenizer.vocab_size}.")


def _check(names: list[str]) -> None:
    for name in names:
        if not is_store(folder := Path(os.path.expanduser(name))):
            raise UserError(f"{name} is no token store. Give --check the folder of one.")
        print(f"{name} is whole: {check_store(folder).tokens:,} tokens.")


def _inputs(names: list[str], data: Data) -> tuple[list[Input], str, list[str]]:
    """Return the inputs (files first, then streams), a hash of them, and what was skipped."""
    streams = [name for name in names if name.startswith(hub.PREFIX)]
    inputs = [hub.hub_input(name, data) for name in streams]
    patterns = [name for name in names if name not in streams]
    if not patterns:
        return inputs, digest(streams), []
    found = find_files(patterns, "prepare_data")
    if tokens := next(filter(is_token_file, found.files), None):
        raise UserError(
            f"{tokens} holds tokens, which need no preparing. Give it as training.dataset_path, "
            "and leave it out here."
        )
    inputs = file_inputs(found.files, data) + inputs
    return inputs, digest(file_states(found.files), streams), found.notes


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="prepare_data", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a file, folder or glob of plain text, JSON Lines, JSON, CSV or Parquet, compressed "
        "or not; or hf:NAME[:CONFIG[:SPLIT]] to stream a Hugging Face dataset",
    )
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--output", metavar="DIR", help="a new or empty folder")
    task.add_argument(
        "--check", action="store_true", help="the inputs are stores: read them whole, for damage"
    )
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--tokenizer",
        metavar="PATH",
        help="a SentencePiece model, a tokenizer.json, Llama 3's tokenizer.model, or a folder "
        "or Hub name with one (default: bytes)",
    )
    either.add_argument(
        "--train-tokenizer",
        type=_count,
        metavar="VOCAB_SIZE",
        help="train a SentencePiece tokenizer on the input; the store keeps it",
    )
    add_data_flags(parser, _DATA_KEYS)
    parser.add_argument(
        "--max-tokens", type=_count, metavar="N", help="stop after this many, such as 1e9"
    )
    parser.add_argument(
        "--holdout-fraction",
        type=_fraction,
        default=Data.holdout_fraction,
        metavar="F",
        help="the share of the data that a run holds out, spread over the store, if it validates "
        "on this store (default: %(default)s)",
    )
    return parser


def _count(word: str) -> int:
    try:
        number = Decimal(word)
        if 1 <= number < 2**63 and number % 1 == 0:
            return int(number)
    except InvalidOperation:
        pass
    raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0, like 32000 or 1e9")


def _fraction(word: str) -> float:
    try:
        if 0 <= float(word) < 1:
            return float(word)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{word!r} is not at least 0 and below 1, like 0.01")
