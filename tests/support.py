"""What the tests share: a small job, ways to run it, and ways to compare two runs."""

import json
import math
import os
import re
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from tests import warm

ROOT = Path(__file__).resolve().parents[1]

BASE_JOB = {
    "model.init": "gpt2",
    "model.dim": 64,
    "model.n_layers": 4,
    "model.n_heads": 4,
    "model.n_kv_heads": 2,
    "model.ffn_dim": 96,
    "model.vocab_size": 256,
    "training.seq_len": 32,
    "training.global_batch_size": 8,
    "training.local_batch_size": 8,
    "training.steps": 3,
    "training.loss_chunk_tokens": 48,  # several chunks, the last one short
    "training.mixed_precision_param": "float32",
    # Adam divides a gradient near zero by eps. At 1e-8 that turns the rounding noise of a sum into
    # 1e-5 of a weight, between two runs that are both right.
    "optimizer.eps": 1e-6,
    "lr_scheduler.warmup_steps": 1,
    "metrics.log_freq": 1,
    "checkpoint.enable": False,
    "optimizer.weight_decay_exempt": "",  # as in the plain optimizers that tests compare with
    "comm.init_timeout_seconds": 180,
    "comm.train_timeout_seconds": 180,
}

_SHORT_KEYS = {
    "replicate": "parallelism.data_parallel_replicate_degree",
    "tp": "parallelism.tensor_parallel_degree",
    "cp": "parallelism.context_parallel_degree",
    "ep": "parallelism.expert_parallel_degree",
    "pp": "parallelism.pipeline_parallel_degree",
    "schedule": "parallelism.pipeline_parallel_schedule",
    "microbatch": "parallelism.pipeline_parallel_microbatch_size",
    "fold": "parallelism.fold_batch_sequence",
    "sp": "parallelism.sequence_parallel",
    "async_tp": "parallelism.enable_async_tensor_parallel",
    "overlap": "parallelism.overlap",
    "batch": "training.local_batch_size",
    "precision": "training.mixed_precision_param",
    "recompute": "activation_checkpoint.mode",
}


def keys(**short):
    """keys(tp=2, model__dim=8) -> {"parallelism.tensor_parallel_degree": 2, "model.dim": 8}"""
    return {_SHORT_KEYS.get(name, name.replace("__", ".")): value for name, value in short.items()}


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def write_tokens(path, vocab_size=256, count=6000):
    """Every id occurs, and each mostly follows from the one before, so the loss can fall."""
    steps = np.random.default_rng(0).choice([1, 1, 1, 2, 37], size=count)
    np.save(path, (steps.cumsum() % vocab_size).astype(np.int32))
    return path


def write_documents(path, vocab_size=256, every=12):
    """Id 0 ends a document. Some have one token, and some span context ranks."""
    ids, rng = np.load(write_tokens(path, vocab_size)), np.random.default_rng(1)
    ids[rng.random(len(ids)) < 1 / every] = 0
    ids[np.flatnonzero(ids[:-1] == 0)[::4] + 1] = 0
    np.save(path, ids)


def small_job(folder, settings=None):
    """The base job with `settings` on top, its own tokens, and its run in `folder`/run."""
    job = BASE_JOB | (settings or {})
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokens = write_tokens(Path(folder) / "tokens.npy", job["model.vocab_size"])
    return {"training.dataset_path": str(tokens), "job.dump_folder": f"{folder}/run"} | job


def read_metrics(run_folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    lines = (Path(run_folder) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def run_python(*arguments, env=None, cwd=ROOT, timeout=240, cold=False):
    """Run a real process, off any GPU. Only a `cold` one is a new interpreter: see warm.py."""
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {})
    if cold or re.match("-[^m]", command[1]):  # -c, or an option of the interpreter
        return subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
        )
    with TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = warm.start(command[1:], env, cwd, *outputs)
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(command, timeout, stderr=outputs[1].read_text())
        texts = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(command, process.exitcode, *texts)


def torchrun_arguments(ranks, *arguments, cold=False):
    """Unless they are `cold`, torchrun forks the ranks, which then need not import torch."""
    forks = [] if cold else ["--run-path", "--start-method=fork"]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [*launcher, *forks, *arguments]


def torchrun(ranks, *arguments, cold=False, **options):
    return run_python(*torchrun_arguments(ranks, *arguments, cold=cold), cold=cold, **options)


@dataclass
class Case:
    """One call of `train`. `around` names a context manager, "module:function", to run it in."""

    settings: dict
    around: str | None = None
    more_flags: list = field(default_factory=list)


@dataclass
class Outcome:
    errors: list  # each rank's message or traceback, or None
    notes: list  # what `around` yielded on each rank
    metrics: list
    # "master", or a name of the optimizer's state -> parameter name -> the whole tensor
    tensors: dict = field(default_factory=dict)

    @property
    def refusal(self):
        """The message, if every rank stopped with one before any step, and none crashed."""
        is_message = all(
            error and not re.search("Traceback|Unfinished", error) for error in self.errors
        )
        return self.errors[0] if is_message and not self.metrics else None


def launch(ranks, cases, folder, device="cpu", timeout=600):
    """Run {name: Case} in order on one group of ranks, and give {name: Outcome}.

    A case that kills its ranks fails by itself: those after it run on a new group.
    """
    folder, deadline = Path(folder), time.monotonic() + timeout
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cases.json").write_text(json.dumps([asdict(case) for case in cases.values()]))
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")}
    options = {"env": env, "cold": True} if device == "cuda" else {}
    done = run_python("-m", "tests.ranks", ranks, folder, timeout, timeout=timeout + 30, **options)
    (folder / "log.txt").write_text(done.stderr)
    outcomes = {}
    for index, name in enumerate(cases):
        files = [folder / f"{index}.{rank}.pt" for rank in range(ranks)]
        # The ranks have just written these files, and the restricted unpickler is much slower.
        saved = [torch.load(file, weights_only=False) for file in files if file.exists()]
        if len(saved) == ranks:
            outcomes[name] = _outcome(saved)
        else:
            errors = [rank["error"] for rank in saved] + [f"Unfinished:\n{done.stderr[-12000:]}"]
            outcomes[name] = Outcome(errors, notes=[], metrics=[])
            rest = dict(list(cases.items())[index + 1 :])
            if rest and (left := int(deadline - time.monotonic())) > 0:
                return outcomes | launch(ranks, rest, folder / "rest", device, left)
    return outcomes


def _outcome(saved):
    errors, notes = ([rank[part] for rank in saved] for part in ("error", "notes"))
    outcome = Outcome(errors, notes, saved[0]["metrics"])
    for rank in saved:
        for name, shape, bounds, tensors in rank["shards"]:
            where = tuple(slice(*pair) for pair in bounds)
            for kind, shard in tensors.items():
                wholes = outcome.tensors.setdefault(kind, {})
                whole = wholes.setdefault(name, torch.full(shape, torch.nan))
                seen = ~whole[where].isnan()
                if not torch.equal(whole[where][seen], shard[seen]):
                    outcome.tensors.setdefault("unequal replicas", {})[name] = whole
                whole[where] = shard
    return outcome


def relative_error(value, reference):
    return ((value - reference).norm() / reference.norm()).item()


def assert_ran(outcome):
    assert not any(outcome.errors), next(filter(None, outcome.errors))
    assert "unequal replicas" not in outcome.tensors, list(outcome.tensors["unequal replicas"])


_COMPARED = ("loss", "val_loss", "aux_loss", "expert_load_max", "expert_load_min")


def assert_same_training(outcome, reference, tolerance=1e-5):
    """Loss, gradient norm before clipping, final weights, and the optimizer's state.

    Adam hides a gradient of the wrong scale from the loss and the weights, but not from the last.
    """
    assert not any(outcome.errors), next(filter(None, outcome.errors))
    assert_ran(reference)
    steps = [[line["step"] for line in each.metrics] for each in (outcome, reference)]
    assert steps[0] == steps[1] != []
    assert outcome.tensors["master"].keys() == reference.tensors["master"].keys()
    found = [f"unequal replicas of {name}" for name in outcome.tensors.get("unequal replicas", ())]
    found = found[:4]
    for ours, theirs in zip(outcome.metrics, reference.metrics, strict=True):
        compared = [key for key in _COMPARED if key in ours or key in theirs]
        assert compared, f"step {ours['step']} has neither a loss nor a validation loss"
        gaps = {key: ours.get(key, math.nan) - theirs.get(key, math.nan) for key in compared}
        if "loss" in compared:
            gaps["grad_norm"] = ours["grad_norm"] / theirs["grad_norm"] - 1
        found += [
            f"{key} of step {ours['step']} differs by {gap:.1e}"
            for key, gap in gaps.items()
            if not abs(gap) <= tolerance
        ]
    for kind, tensors in reference.tensors.items():
        gaps = {}
        for name, theirs in tensors.items():
            ours = outcome.tensors[kind][name]
            if kind == "master":
                gaps[name] = (ours - theirs).abs().max().item()
            elif not ours.equal(theirs):  # state that a fork leaves at zero has no relative error
                gaps[name] = relative_error(ours, theirs)
        limit, unit = (tolerance, "") if kind == "master" else (2 * tolerance, " of its size")
        worst = sorted((name for name in gaps if not gaps[name] <= limit), key=lambda x: -gaps[x])
        found += [f"{kind} of {name} differs by {gaps[name]:.1e}{unit}" for name in worst[:4]]
    assert not found, "\n".join([f"Beyond {tolerance:g}, the worst of each kind first:", *found])
