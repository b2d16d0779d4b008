"""Sample text from a model, or chat with it, on one GPU or the CPU."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any

import torch

from torchtitan_like.checkpoint.load import load_for_inference
from torchtitan_like.cluster import machine
from torchtitan_like.config.schema import Training
from torchtitan_like.data import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.estimate import GIB
from torchtitan_like.formats.chat.template import ChatTemplate
from torchtitan_like.formats.tokenizers import extends, with_template_file
from torchtitan_like.log import log
from torchtitan_like.model import Llama
from torchtitan_like.model.sampling import Continuation
from torchtitan_like.model.tuning import apply_tuning
from torchtitan_like.parallel.fsdp import cast_parameters
from torchtitan_like.tools.data_flags import add_data_flags, data_of
from torchtitan_like.tools.export_hf.settings import (
    CONFIG,
    GENERATION,
    longest_context,
    read_generation,
)
from torchtitan_like.tools.trained import Trained, open_trained, parser_for_checkpoint

_TEXT_TOKENS = 100  # how far a text is continued by default
_TEMPLATE_KEYS = ("chat_template", "chat_template_kwargs", "chat_date")


def main(argv: list[str]) -> None:
    parser = parser_for_checkpoint("generate", __doc__)
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="the text to continue, or with --chat the user's turn")
    add("--chat", action="store_true", help="answer --prompt, or else each line of the input")
    add("--system", metavar="TEXT", help="a system prompt for --chat")
    add("--tools", metavar="JSON", help="for --chat: a list of tools, or a file that has one")
    add_data_flags(parser, _TEMPLATE_KEYS)
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help=f"new ones (default: {_TEXT_TOKENS}, but with --chat the whole turn)",
    )
    add("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
    add("--top-k", type=int, default=0, metavar="K", help="only the likeliest (default: all)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(argv)
    for name in ("max_tokens", "temperature", "top_k", "seed"):
        if not 0 <= (value := getattr(args, name) or 0) < 2**63:
            parser.error(f"--{name.replace('_', '-')} is {value}, but must be from 0 to 2^63")
    if args.prompt is None and not args.chat:
        parser.error("give --prompt, which may be empty, or --chat")
    for name in ("system", "tools", *_TEMPLATE_KEYS):
        if not args.chat and getattr(args, name) is not None:
            parser.error(f"--{name.replace('_', '-')} needs --chat")

    trained = open_trained(args.checkpoint, args.tokenizer, average=args.average, base=args.base)
    if (tokenizer := trained.tokenizer) is None:
        raise UserError(
            f"{trained.stored.folder} has no tokenizer, as after a run on token files. Give the "
            "model's own as --tokenizer."
        )
    machine.check_driver()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if args.chat:
        return _chat(trained, tokenizer, device, args)
    count = _TEXT_TOKENS if args.max_tokens is None else args.max_tokens
    ids = _prompt_ids(args.prompt, tokenizer, trained.starts_texts)
    if trained.settings and len(ids) + count > trained.seq_len + 1:
        log.warning(f"The text may run past the {trained.seq_len} tokens of the training samples.")
    model, stops = load_model(trained, device), stop_ids(trained)
    samples = sample(model, ids, tokenizer, args.temperature, args.top_k, args.seed)
    samples = takewhile(lambda id: id not in stops, samples)
    print(tokenizer.decode([*ids, *islice(samples, count)]))


def _chat(trained: Trained, tokenizer: Tokenizer, device: torch.device, args: Namespace) -> None:
    data = data_of(args, _TEMPLATE_KEYS)
    if data.chat_template_kwargs is None and data.chat_template is None:  # as it was tuned
        data = replace(data, chat_template_kwargs=trained.settings.get("data.chat_template_kwargs"))
    template = ChatTemplate(with_template_file(tokenizer, data.chat_template), data)
    tools, context, end = _read_tools(args.tools), context_length(trained), template.end_of_turn()
    messages = [] if args.system is None else [{"role": "system", "content": _valid(args.system)}]
    template.check_is_shown(messages, tools)
    model, stops = load_model(trained, device), stop_ids(trained) | template.stop_ids()
    for turn in filter(str.strip, sys.stdin) if args.prompt is None else [args.prompt]:
        content = turn.rstrip("\n") if args.prompt is None else turn
        messages.append({"role": "user", "content": _valid(content)})
        prompt = template.prompt(messages, tools)
        limit, cause = args.max_tokens, f"--max-tokens {args.max_tokens}"
        if limit is None:
            limit, cause = context - len(prompt), f"the model's context of {context:,} tokens"
            if limit <= 0:
                raise UserError(
                    f"The conversation has {len(prompt):,} tokens, which fills {cause}. Shorten "
                    "it, or give --max-tokens to go on past the context."
                )
        samples = sample(model, prompt, tokenizer, args.temperature, args.top_k, args.seed)
        answer, is_whole = _one_turn(
            takewhile(lambda id: id not in stops, samples), tokenizer, end, limit
        )
        messages.append({"role": "assistant", "content": answer})
        print(answer, flush=True)
        if not is_whole:
            print(f"[The answer is cut short by {cause}.]", file=sys.stderr, flush=True)


def _one_turn(
    samples: Iterator[int], tokenizer: Tokenizer, end: str, limit: int
) -> tuple[str, bool]:
    """Take ids until the turn ends. Return its text, and whether it ended within the limit."""
    ids: list[int] = []
    for id in samples:
        if len(ids) == limit:
            return _spelled(ids, tokenizer), False
        ids.append(id)
        if end and end in tokenizer.decode(ids[-len(end.encode()) - 1 :]):  # it is ordinary text
            return _spelled(ids, tokenizer).partition(end)[0], True
    return _spelled(ids, tokenizer), True


def _spelled(ids: list[int], tokenizer: Tokenizer) -> str:
    """Decode ids with their special tokens, which may mark a turn's reasoning or its calls."""
    names = {id: name for name, id in tokenizer.specials.items()}
    return "".join(
        "".join(names[id] for id in run) if is_special else tokenizer.decode(list(run))
        for is_special, run in groupby(ids, lambda id: id in names)
    )


def _read_tools(given: str | None) -> list[Any] | None:
    if given is None:
        return None
    try:
        is_json = given.lstrip().startswith(("[", "{"))
        tools = json.loads(given if is_json else Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"--tools cannot be read ({error}). Give a JSON list of tools, or a file that has one."
        ) from None
    return (tools if isinstance(tools, list) else [tools]) or None


def context_length(trained: Trained) -> int:
    """Return the length that the model was trained on, here or before it was tuned."""
    return longest_context(trained, json.loads(trained.stored.source_files().get(CONFIG, b"{}")))


def stop_ids(trained: Trained) -> set[int]:
    """Return the ids at which the Hugging Face model that this one is, or began as, stops."""
    tokenizer, sources = trained.tokenizer, trained.stored.source_tokenizers()
    if tokenizer is None or not any(extends(tokenizer, source) for source in sources):
        return set()
    files = trained.stored.source_files()
    settings = read_generation(files.get(GENERATION)) or json.loads(files.get(CONFIG, b"{}"))
    ids = settings.get("eos_token_id")
    return {each for each in (ids if isinstance(ids, list) else [ids]) if each is not None}


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _prompt_ids(prompt: str, tokenizer: Tokenizer, starts_texts: bool) -> list[int]:
    """Encode the prompt as a document began in training: after a start or an end token."""
    if ids := tokenizer.start_ids(starts_texts) + tokenizer.encode(_valid(prompt)):
        return ids
    if tokenizer.eos_id is None:
        raise UserError("--prompt is empty, and the tokenizer has no start token. Give some text.")
    return [tokenizer.eos_id]


def load_model(trained: Trained, device: torch.device) -> Llama:
    dtype = machine.compute_dtype(Training(), device)
    with torch.device("meta"):
        model = apply_tuning(Llama(trained.model), trained.tuning).requires_grad_(False)
    cast_parameters(model, trained=dtype, frozen=dtype)
    need = sum(weight.numel() * weight.itemsize for weight in model.parameters())
    room = torch.cuda.mem_get_info()[0] if device.type == "cuda" else machine.host_memory()
    if need > room:
        raise UserError(
            f"The model needs {need / GIB:.1f} GiB, but the {machine.device_name(device)} has "
            f"{room / GIB:.1f} GiB. Export it with export_hf, and serve it on several GPUs."
        )
    load_for_inference(trained.stored, model, device)
    return model


def sample(
    model: Llama, prompt: list[int], tokenizer: Tokenizer, temperature: float, top_k: int, seed: int
) -> Iterator[int]:
    """Yield the ids that follow, until the model ends the document."""
    text, new, generator = Continuation(model), prompt, torch.Generator().manual_seed(seed)
    while True:
        logits = text.extend(new)[: tokenizer.vocab_size].double().cpu()  # the rest have no text
        if not logits.isfinite().all():
            raise UserError("The model's logits are not finite. Use an earlier checkpoint.")
        logits, ids = logits.topk(1 if temperature == 0 else min(top_k or len(logits), len(logits)))
        weights = ((logits - logits[0]) / (temperature or 1)).exp()
        chosen = int(ids[torch.multinomial(weights, 1, generator=generator)])
        if chosen == tokenizer.eos_id:
            return
        yield chosen
        new = [chosen]
