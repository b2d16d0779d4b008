"""Write a checkpoint as a Hugging Face folder: weights, config and tokenizer."""

import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from torchtitan_like.checkpoint.folder import clear_scratch, scratch_path
from torchtitan_like.checkpoint.state import row_blocks
from torchtitan_like.cluster.shards import piece
from torchtitan_like.errors import UserError, refuse_url, writing
from torchtitan_like.formats.hugging_face.config import describe_model
from torchtitan_like.formats.hugging_face.weights import INDEX, WEIGHTS, their_parts
from torchtitan_like.tools.export_hf.check import check_export
from torchtitan_like.tools.export_hf.settings import write_json, write_settings
from torchtitan_like.tools.trained import Trained, open_trained, parser_for_checkpoint

FILE_BYTES = 5 * 10**9
_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}  # with safetensors' names
# Their name of each tensor -> our name of the weight that it is in, and its region there
Regions = dict[str, tuple[str, tuple[range, ...]]]


def main(argv: list[str]) -> None:
    parser = parser_for_checkpoint("export_hf", __doc__)
    parser.add_argument("output", metavar="OUTPUT_DIR", help="a new or empty folder")
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: %(default)s")
    args = parser.parse_args(argv)
    refuse_url(args.output, "OUTPUT_DIR")
    output = Path(os.path.expanduser(args.output))
    with writing(output):
        if output.exists():
            clear_scratch(output)
            if any(output.iterdir()):
                raise UserError(f"{output} is not empty. Give a new folder, or empty this one.")
    trained = open_trained(args.checkpoint, args.tokenizer, average=args.average)
    export(trained, output, args.dtype)
    mean = f"the mean of {args.average} checkpoints up to " if args.average > 1 else ""
    print(f"Exported {mean}{trained.stored.folder} to {output} in {args.dtype}.")


def export(trained: Trained, output: Path, dtype: str, file_bytes: int = FILE_BYTES) -> None:
    model_type = describe_model(trained.model)["model_type"]
    tensors = _their_tensors(trained, model_type)
    check_export(trained.model, trained.seq_len)
    scratch = scratch_path(output)
    try:
        with writing(output):
            scratch.mkdir(parents=True)
            write_settings(trained, scratch, dtype)
            _write_weights(trained, tensors, scratch, dtype, file_bytes)
            # config.json goes last: without it, nothing takes the folder for a model.
            for path in sorted(scratch.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(output / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _their_tensors(trained: Trained, model_type: str) -> Regions:
    parts, tensors = their_parts(trained.model, model_type), {}
    for name, (rows, *columns) in trained.shapes.items():
        if name not in parts:
            raise UserError(
                f"{name} has no name in Hugging Face's model. If transformers has such a weight, "
                "add it to IN_BLOCK in formats/hugging_face/weights.py."
            )
        for number, theirs in enumerate(parts[name]):
            own = piece(range(rows), len(parts[name]), number)
            tensors[theirs] = name, (own, *map(range, columns))
    return tensors


def _write_weights(
    trained: Trained, tensors: Regions, folder: Path, dtype: str, file_bytes: int
) -> None:
    itemsize = getattr(torch, dtype).itemsize
    sizes = {name: math.prod(map(len, region)) * itemsize for name, (_, region) in tensors.items()}
    groups: list[dict[str, int]] = []
    for name, size in sizes.items():
        if not groups or sum(groups[-1].values()) + size > file_bytes:
            groups.append({})
        groups[-1][name] = size
    files = [f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups))]
    files = files if len(files) > 1 else [WEIGHTS]
    with tqdm(total=sum(sizes.values()), unit="B", unit_scale=True, disable=None) as progress:
        for file, group in zip(files, groups, strict=True):
            _write_safetensors(trained, tensors, folder / file, group, dtype, progress)
    if len(files) > 1:
        where = {name: file for file, group in zip(files, groups, strict=True) for name in group}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
        write_json(folder / INDEX, index)


def _write_safetensors(
    trained: Trained, tensors: Regions, path: Path, sizes: dict[str, int], dtype: str, bar: tqdm
) -> None:
    """Write a block of rows at a time. The library's writer needs the whole file in memory."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        offsets, shape = [end, end := end + size], [*map(len, tensors[name][1])]
        entries[name] = dict(dtype=_DTYPES[dtype], shape=shape, data_offsets=offsets)
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, region in map(tensors.__getitem__, sizes):
            for block in row_blocks(region):
                values = torch.empty([len(each) for each in block], dtype=getattr(torch, dtype))
                trained.stored.tensors.read(name, block, values)
                if dtype == "float16" and values.isinf().any():
                    raise UserError(f"{name} is too large for --dtype float16. Use bfloat16.")
                file.write(values.view(torch.uint8).numpy().data)
                bar.update(values.nbytes)
