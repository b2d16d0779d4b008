"""Record what a release offers and stores: python record.py CHECKOUT OUTPUT_FOLDER.

CHECKOUT is a clone at the release's commit. Every figure comes from running that code.
"""

import ast
import importlib
import inspect
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

FLAGS = {
    "training.dataset_path": "store",
    "job.dump_folder": "run",
    "model.dim": 16,
    "model.n_layers": 2,
    "model.n_heads": 4,
    "model.n_kv_heads": 2,
    "model.ffn_dim": 24,
    "model.vocab_size": 300,
    "training.seq_len": 16,
    "training.local_batch_size": 2,
    "training.global_batch_size": 8,
    "training.steps": 24,
    "optimizer.lr": 2e-2,
    "optimizer.eps": 1e-6,
    "lr_scheduler.warmup_steps": 2,
    "metrics.log_freq": 1,
    "validation.enable": True,
    "checkpoint.enable": True,
    "checkpoint.interval": 20,
}
MIXTURE_FLAGS = {name: value for name, value in FLAGS.items() if "dataset" not in name} | {
    "data.mixture": "plain," * 19 + "texts",
    "data.mixture_weights": "1," * 19 + "57",
    "data.cache_folder": "cache",
    "validation.dataset_path": "texts/dev.txt",
    "model.dim": 8,
    "model.n_layers": 1,
    "model.vocab_size": 256,
    "training.steps": 6,
    "lr_scheduler.total_steps": 6,
    "checkpoint.interval": 2,
}
SAVED_STEP, PROMPT = 20, "the red"
WORDS = [["the", "a"], ["red", "old", "shy"], ["fox", "owl"], ["sleeps.", "hunts.", "waits."]]


def parameters(function):
    """Each parameter as NAME, with * or ** if variadic, : if keyword-only and = if optional."""
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": ":"}
    try:
        declared = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a constant, or a class with a built-in constructor
        return None
    return " ".join(
        marks.get(each.kind.name, "") + each.name + "=" * (each.default is not each.empty)
        for each in declared
    )


def public_names(module):
    """The functions, classes and constants that a module defines or lists in `__all__`."""
    names = list(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [x.id for each in targets for x in ast.walk(each) if isinstance(x, ast.Name)]
    return [name for name in names if not name.startswith("_")]


def record_api(checkout):
    sys.path.insert(0, str(checkout))
    api = {}
    for path in sorted((checkout / "torchtitan_like").rglob("*.py")):
        name = ".".join(path.relative_to(checkout).with_suffix("").parts).removesuffix(".__init__")
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError:  # it needs Transformer Engine or a benchmark's peer
            api[name] = None
            continue
        api[name] = names = {}
        for each in public_names(module):
            value = getattr(module, each)
            is_code = inspect.isclass(value) or inspect.isfunction(value)
            names[each] = parameters(value) if is_code else None
            if inspect.isclass(value) and value.__module__ == name:
                for member in (member for member in vars(value) if not member.startswith("_")):
                    found = getattr(value, member)
                    names[f"{each}.{member}"] = (
                        parameters(found) if inspect.isfunction(found) else None
                    )
    keys = importlib.import_module("torchtitan_like.config.load").ACCEPTED
    return {"modules": api, "config_keys": sorted(keys)}


def run_python(checkout, folder, *arguments):
    env = os.environ | {"PYTHONPATH": str(checkout), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=folder, env=env, text=True)


def run_training(checkout, folder, flags, ranks):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    words = (f"--{name}={value}" for name, value in flags.items())
    run_python(checkout, folder, *launcher, checkout / "train.py", *words)
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    kept = ("step", "loss", "grad_norm", "val_loss")
    return [{key: line[key] for key in kept if key in line} for line in lines]


def write_mixture(folder):
    """Write files that later readers take otherwise, for a mixture that a later order would."""
    for name, content in {
        "plain/small.txt": "a shy owl waits. " * 9,
        "plain/README": "about the texts " * 9,
        "texts/dev.txt": "the old owl sleeps. " * 9,
        "texts/rows.tsv": 'note\ttext\n"open\tone\nx\ttwo\nsize 5"\tthree\nz\tfour\n',
        "texts/zeroed.txt": "the red fox hunts. " * 500 + "\0" * 99,
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode())


def record_mixture(checkout, output):
    with tempfile.TemporaryDirectory() as scratch:
        write_mixture(folder := Path(scratch))
        figures = run_training(checkout, folder, MIXTURE_FLAGS, ranks=1)
        shutil.copytree(folder / "run/checkpoint/step-2", output / "mixture-checkpoint/step-2")
        return {"flags": MIXTURE_FLAGS, "resumed": figures[2:]}


def record_run(checkout, output):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        python = partial(run_python, checkout, folder)
        train = partial(run_training, checkout, folder, FLAGS, ranks=2)

        rng = random.Random(0)
        with (folder / "text.jsonl").open("w") as file:
            for _ in range(120):
                words = [rng.choice(each) for _ in range(rng.randint(1, 6)) for each in WORDS]
                file.write(json.dumps({"text": " ".join(words)}) + "\n")
        options = ["--output=store", "--train-tokenizer=300", "--holdout-fraction=0.1"]
        python(checkout / "scripts/prepare_data.py", "text.jsonl", *options)
        from_start = train()
        shutil.rmtree(folder / f"run/checkpoint/step-{FLAGS['training.steps']}")
        shutil.copytree(folder / "store", output / "store", ignore=shutil.ignore_patterns(".lock"))
        shutil.copytree(folder / "run/checkpoint", output / "checkpoint")
        shutil.copy(folder / "text.jsonl", output)
        options = [f"--prompt={PROMPT}", "--temperature=0", "--max-tokens=10"]
        sample = python(checkout / "scripts/generate.py", "run", *options)
        python(checkout / "scripts/export_hf.py", "run", "exported")
        shutil.copy(folder / "exported/model.safetensors", output / "exported.safetensors")
        return {
            "flags": FLAGS,
            "from_start": from_start,
            "resumed": train()[SAVED_STEP:],
            "generate": {"options": options, "output": sample},
            "exported_config": json.loads((folder / "exported/config.json").read_text()),
        }


if __name__ == "__main__":
    checkout, output = (Path(word).resolve() for word in sys.argv[1:])
    output.mkdir(exist_ok=True)
    records = {"run": record_run(checkout, output), "mixture": record_mixture(checkout, output)}
    for name, facts in (records | {"api": record_api(checkout)}).items():
        (output / f"{name}.json").write_text(json.dumps(facts, indent=1) + "\n")
