"""Write a checkpoint as a Hugging Face folder: weights, config and tokenizer."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from torchtitan_like.checkpoint.base import merged
from torchtitan_like.checkpoint.state import buffer_names
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.config import describe_model
from torchtitan_like.formats.hugging_face.files import INDEX, WEIGHTS
from torchtitan_like.formats.hugging_face.weights import TheirTensor, their_tensors
from torchtitan_like.storage import Location, location
from torchtitan_like.tools.export_hf import remote_code
from torchtitan_like.tools.export_hf.adapter import write_adapter
from torchtitan_like.tools.export_hf.check import check_export
from torchtitan_like.tools.export_hf.output import check_is_empty, new_folder
from torchtitan_like.tools.export_hf.settings import write_json, write_settings
from torchtitan_like.tools.trained import Trained, open_trained, parser_for_checkpoint

FILE_BYTES = 5 * 10**9
_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}  # with safetensors' names


def main(argv: list[str]) -> None:
    parser = parser_for_checkpoint("export_hf", __doc__)
    parser.add_argument("output", metavar="OUTPUT_DIR", help="a new or empty folder")
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: %(default)s")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--adapter", action="store_true", help="of a LoRA run: write what PEFT loads, unmerged"
    )
    form.add_argument(
        "--remote-code",
        action="store_true",
        help="include the model's own code, which transformers runs with trust_remote_code",
    )
    args = parser.parse_args(argv)
    if args.adapter and args.average > 1:
        parser.error(
            "the mean of several adapters is none of their rank: drop --average or --adapter"
        )
    output = location(args.output)
    check_is_empty(output)
    trained = open_trained(args.checkpoint, args.tokenizer, average=args.average, base=args.base)
    if args.adapter:
        with new_folder(output) as scratch:
            write_adapter(trained, scratch, args.dtype)
    else:
        export(trained, output, args.dtype, with_code=args.remote_code)
    mean = f"the mean of {args.average} checkpoints up to " if args.average > 1 else ""
    print(f"Exported {mean}{trained.stored.folder} to {output} in {args.dtype}.")


def export(
    trained: Trained,
    output: Location,
    dtype: str,
    file_bytes: int = FILE_BYTES,
    with_code: bool = False,
) -> None:
    model = trained.model
    if with_code:
        tensors = remote_code.own_tensors(model)
        remote_code.check_code(model)
    else:
        tensors = their_tensors(model, describe_model(model)["model_type"])
        check_export(model, trained.seq_len)
    with new_folder(output) as scratch:
        write_settings(
            trained, scratch, dtype, remote_code.own_config(model) if with_code else None
        )
        if with_code:
            remote_code.write_code(model, scratch)
        plain = replace(trained, stored=merged(trained.stored))
        _write_weights(plain, tensors, scratch, dtype, file_bytes)


def _write_weights(
    trained: Trained, tensors: dict[str, TheirTensor], folder: Path, dtype: str, file_bytes: int
) -> None:
    buffers = buffer_names(trained.model)  # rounding a router's bias would change what it picks
    dtypes, sizes = {}, {}
    for name, (shape, pieces) in tensors.items():
        dtypes[name] = "float32" if any(ours in buffers for ours, *_ in pieces) else dtype
        sizes[name] = math.prod(shape) * getattr(torch, dtypes[name]).itemsize
    groups: list[dict[str, int]] = []
    for name, size in sizes.items():
        if not groups or sum(groups[-1].values()) + size > file_bytes:
            groups.append({})
        groups[-1][name] = size
    files = [f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups))]
    files = files if len(files) > 1 else [WEIGHTS]
    with tqdm(total=sum(sizes.values()), unit="B", unit_scale=True, disable=None) as progress:
        for file, group in zip(files, groups, strict=True):
            _write_safetensors(trained, tensors, folder / file, group, dtypes, progress)
    if len(files) > 1:
        where = {name: file for file, group in zip(files, groups, strict=True) for name in group}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
        write_json(folder / INDEX, index)


def _write_safetensors(
    trained: Trained,
    tensors: dict[str, TheirTensor],
    path: Path,
    sizes: dict[str, int],
    dtypes: dict[str, str],
    bar: tqdm,
) -> None:
    """Write a block of rows at a time. The library's writer needs the whole file in memory."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        offsets, shape = [end, end := end + size], tensors[name].shape
        entries[name] = dict(dtype=_DTYPES[dtypes[name]], shape=shape, data_offsets=offsets)
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in filter(sizes.get, sizes):  # an empty tensor has no bytes
            dtype = getattr(torch, dtypes[name])
            for values in tensors[name].blocks(trained.stored.tensors.read, dtype):
                if dtype == torch.float16 and values.isinf().any():
                    raise UserError(f"{name} is too large for --dtype float16. Use bfloat16.")
                file.write(values.view(torch.uint8).numpy().data)
                bar.update(values.nbytes)
