"""Record what a release stores: python -m tests.released.record RELEASE CHECKOUT.

CHECKOUT is a clone at the release's commit. Every file and figure comes from running that code.
The result is a folder named RELEASE beside this file. A test copies that folder and works inside
the copy, so all paths in the recorded flags are relative.
"""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SAMPLING = ["--prompt=the red", "--temperature=0", "--max-tokens=10"]
WORDS = [["the", "a"], ["red", "old", "shy"], ["fox", "owl"], ["sleeps.", "hunts.", "waits."]]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Release:
    """Runs a release's commands inside the folder of its fixtures."""

    def __init__(self, name, checkout):
        self.folder, self.checkout = HERE / name, Path(checkout).resolve()
        self.folder.mkdir(exist_ok=True)

    def python(self, *arguments):
        env = {"PYTHONPATH": str(self.checkout), "CUDA_VISIBLE_DEVICES": ""}
        env["XDG_CACHE_HOME"] = str(self.folder / "cache")
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.folder, env=os.environ | env, text=True)

    def script(self, name, *arguments):
        return self.python(self.checkout / "scripts" / f"{name}.py", *arguments)

    def train(self, flags, ranks=1):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
        words = (f"--{name}={value}" for name, value in flags.items())
        self.python(*launcher, self.checkout / "train.py", *words)
        path = self.folder / flags["job.dump_folder"] / "metrics.jsonl"
        kept = ("step", "loss", "grad_norm", "lr", "val_loss")
        lines = map(json.loads, path.read_text().splitlines())
        return [{key: line[key] for key in kept if key in line} for line in lines]

    def keep_only_step(self, run, step):
        for path in (self.folder / run / "checkpoint").glob("step-*"):
            if path.name != f"step-{step}":
                shutil.rmtree(path)

    def write_records(self, name, records):
        (self.folder / name).write_text("".join(json.dumps(each) + "\n" for each in records))

    def write_json(self, name, value):
        (self.folder / name).write_text(json.dumps(value, indent=1) + "\n")

    def clean(self):
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        for lock in self.folder.glob("**/.lock"):
            lock.unlink()


def sentences(rng):
    return " ".join(rng.choice(each) for _ in range(rng.randint(1, 6)) for each in WORDS)


def write_text_and_store(release):
    rng = random.Random(0)
    release.write_records("text.jsonl", ({"text": sentences(rng)} for _ in range(120)))
    options = ["--output=store", "--train-tokenizer=300", "--holdout-fraction=0.1"]
    release.script("prepare_data", "text.jsonl", *options)


# b5615ec

FIRST_FLAGS = {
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
FIRST_MIXTURE_FLAGS = {k: v for k, v in FIRST_FLAGS.items() if "dataset" not in k} | {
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


def record_upgrade_stores(release):
    """Take CHANGELOG.md's upgrade step: make stores of the raw text with the release's code."""
    write_mixture(release.folder)
    for name in ("plain", "texts"):
        release.script("prepare_data", name, f"--output={name}-store")
        shutil.rmtree(release.folder / name)


def record_b5615ec(release):
    folder = release.folder
    write_text_and_store(release)
    from_start = release.train(FIRST_FLAGS, ranks=2)
    release.keep_only_step("run", 20)
    shutil.copytree(folder / "run/checkpoint", folder / "checkpoint")
    sample = release.script("generate", "run", *SAMPLING)
    release.script("export_hf", "run", "exported")
    shutil.copy(folder / "exported/model.safetensors", folder / "exported.safetensors")
    record = {
        "flags": FIRST_FLAGS,
        "from_start": from_start,
        "resumed": release.train(FIRST_FLAGS, ranks=2)[20:],
        "generate": {"options": SAMPLING, "output": sample},
        "exported_config": json.loads((folder / "exported/config.json").read_text()),
    }
    release.write_json("run.json", record)
    for name in ("run", "exported"):
        shutil.rmtree(folder / name)

    write_mixture(folder)
    figures = release.train(FIRST_MIXTURE_FLAGS)
    shutil.copytree(folder / "run/checkpoint/step-2", folder / "mixture-checkpoint/step-2")
    release.write_json("mixture.json", {"flags": FIRST_MIXTURE_FLAGS, "resumed": figures[2:]})
    shutil.rmtree(folder / "run")
    record_upgrade_stores(release)


# 0804229

SAVED_STEP = 4
SHAPE = {f"model.{name}": 16 for name in ("dim", "ffn_dim")}
SHAPE |= {"model.n_layers": 1, "model.n_heads": 2, "model.n_kv_heads": 1, "model.vocab_size": 304}
SHORT = {
    "training.seq_len": 32,
    "training.local_batch_size": 4,
    "optimizer.eps": 1e-6,
    "lr_scheduler.warmup_steps": 2,
    "metrics.log_freq": 1,
    "checkpoint.enable": True,
    "checkpoint.interval": 2,
    "checkpoint.keep_latest_k": 0,
}
PRETRAINING = SHAPE | SHORT | {"training.steps": 8}
TUNING = SHORT | {
    "job.config_file": "chat_tuning.toml",
    "checkpoint.initial_load_path": "pretrained",
    "training.seq_len": 256,
    "training.global_batch_size": 4,
    "optimizer.lr": 2e-3,
}
# Each run's flags. They leave as much as they can to the release's defaults and shipped configs.
RUNS = {
    "muon": PRETRAINING
    | {"job.config_file": "llama_100m.toml", "training.dataset_path": "store"}
    | {"compile.enable": False},
    "experts": PRETRAINING
    | {"job.config_file": "debug_moe.toml", "training.dataset_path": "store"}
    | {"model.n_layers": 2, "model.n_experts": 4, "model.expert_ffn_dim": 8},
    "chat": TUNING | {"training.dataset_path": "chat.jsonl"},
    "chat-store": TUNING | {"training.dataset_path": "chat-store", "training.steps": 8},
    "mixture": PRETRAINING
    | {"data.mixture": "store,other.txt,text.jsonl", "data.mixture_weights": "2,3,2"}
    | {"lr_scheduler.total_steps": 8, "checkpoint.allow_data_change": True},
}
MIXTURE_BEFORE = {"data.mixture": "store,text.jsonl", "data.mixture_weights": "1,2"}


def record_0804229(release):
    folder, rng, records = release.folder, random.Random(1), {}
    write_text_and_store(release)
    (folder / "other.txt").write_text("\n".join(sentences(rng) for _ in range(60)) + "\n")
    roles = (["user", "assistant"] * rng.randint(1, 2) for _ in range(60))
    turns = ([{"role": role, "content": sentences(rng)} for role in each] for each in roles)
    release.write_records("chat.jsonl", ({"messages": each} for each in turns))
    for name, flags in RUNS.items():
        flags = flags | {"job.dump_folder": f"runs/{name}"}
        if name == "chat":
            release.script("export_hf", "runs/muon", "pretrained")
            (folder / "pretrained/chat_template.jinja").write_text(TEMPLATE)
            options = ["--tokenizer=pretrained", "--holdout-fraction=0.05", "--output=chat-store"]
            release.script("prepare_data", "chat.jsonl", *options, "--chat-template=chatml.jinja")
        if name == "mixture":
            release.train(flags | MIXTURE_BEFORE | {"training.steps": 2})
        release.train(flags)
        release.keep_only_step(f"runs/{name}", SAVED_STEP)
        shutil.copytree(folder / "runs" / name, folder / "copy")
        lines = release.train(flags | {"job.dump_folder": "copy"})
        shutil.rmtree(folder / "copy")
        release.script("export_hf", f"runs/{name}", "exported")
        exported = hashlib.sha256((folder / "exported/model.safetensors").read_bytes()).hexdigest()
        shutil.rmtree(folder / "exported")
        records[name] = {
            "exported_sha256": exported,
            "flags": flags,
            "resumed": [line for line in lines if line["step"] > SAVED_STEP],
            "sample": release.script("generate", f"runs/{name}", *SAMPLING),
            "batch": release.script("show_samples", f"runs/{name}", "--step=3", "--samples=2"),
        }
    release.write_json("runs.json", records)
    record_chat_upgrade(release)


def record_chat_upgrade(release):
    """Record a run on chat that is now read otherwise, and the store of its upgrade step."""
    rng = random.Random(2)
    fields = ("prompt", "context", "completion")  # the release left the context out
    release.write_records("context.jsonl", ({x: sentences(rng) for x in fields} for _ in range(60)))
    flags = TUNING | {"training.dataset_path": "context.jsonl", "job.dump_folder": "runs/context"}
    lines = release.train(flags)
    release.keep_only_step("runs/context", SAVED_STEP)
    options = ["--tokenizer=pretrained", "--holdout-fraction=0.05", "--output=context-store"]
    release.script("prepare_data", "context.jsonl", *options)
    resumed = [line for line in lines if line["step"] > SAVED_STEP]
    release.write_json("context.json", {"flags": flags, "resumed": resumed})


# 0.2.0

LORA = TUNING | {
    "job.config_file": "lora_tuning.toml",
    "job.dump_folder": "lora-run",
    "training.dataset_path": "chat.jsonl",
    "training.steps": 8,
    "lora.rank": 2,
    "lora.train_in_full": "norm",
    "training.frozen_dtype": "float8",
}


def record_lora(release):
    """Record checkpoint 3, which names 0804229's `pretrained` as its base, at a path now gone."""
    home = release.folder
    with tempfile.TemporaryDirectory() as scratch:
        release.folder = shutil.copytree(HERE / "0804229", Path(scratch, "copy"))
        lines = release.train(LORA)
        release.keep_only_step("lora-run", SAVED_STEP)
        sample = release.script("generate", "lora-run", *SAMPLING)
        shutil.copytree(release.folder / "lora-run/checkpoint", home / "lora-run/checkpoint")
    release.folder = home
    resumed = [line for line in lines if line["step"] > SAVED_STEP]
    release.write_json("lora.json", {"resumed": resumed, "sample": sample})


if __name__ == "__main__":
    name, checkout = sys.argv[1:]
    release = Release(name, checkout)
    {"b5615ec": record_b5615ec, "0804229": record_0804229, "0.2.0": record_lora}[name](release)
    release.clean()
