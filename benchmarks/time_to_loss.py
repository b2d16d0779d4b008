"""Measures whether our recipe reaches a tuned torchtitan's validation loss sooner.

On each corpus, torchtitan's rate and decay are tuned, and its mean loss over the seeds is the
target. The recipe is not tuned. It trains on several shares of those tokens, because a loss counts
only after the schedule's decay. Our trainer also runs torchtitan's tuned job, which tells the
recipe's gain from any difference between the trainers.

Those runs share the GPU, so two short runs, each alone on it, measure the speeds. All read one
store through our loader, without a document mask, so their losses are of the same labels.
"""

import importlib.util
import json
import math
import statistics
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.launch import OURS, launch, peer_module, read_lines
from torchtitan_like.config import load_config
from torchtitan_like.config.load import as_flags
from torchtitan_like.config.schema import Optimizer
from torchtitan_like.data import open_corpus
from torchtitan_like.errors import UserError, writing
from torchtitan_like.log import log
from torchtitan_like.tools.tables import as_columns

OUR_WEIGHTS = "our-weights"  # the word that makes torchtitan_peer.py start from our initial weights
_RECIPE = "--job.config_file llama_600k.toml --training.no-document_mask --checkpoint.no-enable"
# torchtitan has its own initial weights, and one rate and one decay for every weight.
_PLAIN_ADAMW: dict[str, Any] = {
    "model.init": "torchtitan",
    "optimizer.name": "AdamW",
    **{f"optimizer.{kind}_lr_scale": 1 for kind in ("embedding", "output", "norm")},
    "optimizer.momentum": 0.95,
    "optimizer.newton_schulz": Optimizer.newton_schulz,
    "optimizer.base_dim": "",
    "optimizer.weight_decay_exempt": [],
}
_ADAMW_WARM_UP = 0.1  # of the steps. The recipe's own is short, which suits only Muon.
_LOG_FREQ, _TIMED_STEPS = 10, 200
_QUIET_SPREAD = 0.02  # seeds that differ by more hide the gains that the race is to show


@dataclass(frozen=True)
class Settings:
    tokens: float = 24e6  # torchtitan's, in one pass
    shares: Sequence[float] = (0.5, 0.67, 0.8)
    rates: Sequence[float] = (8e-3, 16e-3, 32e-3, 64e-3)
    decays: Sequence[float] = (0.1,)
    seeds: int = 5
    at_once: int = 14
    from_our_weights: bool = False


class Job(NamedTuple):
    group: str  # its name without the seed
    command: tuple[str, ...]  # the module, and any words before the flags
    share: float
    changes: dict[str, Any]
    warm_up: float | None = None  # as a share of the steps. None is the recipe's.
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.group} seed {self.seed}"


@dataclass(frozen=True)
class Group:
    """One job's runs, with each seed's loss on the held-out text after the last step."""

    name: str
    tokens: int
    losses: list[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.losses)

    @property
    def spread(self) -> float:
        return max(self.losses) - min(self.losses)

    @property
    def standard_error(self) -> float:
        count = len(self.losses)
        return statistics.stdev(self.losses) / math.sqrt(count) if count > 1 else math.nan


class Race:
    """The runs on one corpus."""

    def __init__(self, overrides: list[str], settings: Settings, folder: Path) -> None:
        self.flags, self.settings, self.folder = [*_RECIPE.split(), *overrides], settings, folder
        self.config = config = load_config(self.flags, 1, resume=False)
        self.step_tokens = config.training.global_batch_size * config.training.seq_len
        if not config.validation.enable:
            raise UserError("The race is to a validation loss. Leave validation.enable on.")
        if config.training.document_mask or config.model.tie_embeddings:
            raise UserError(
                "torchtitan runs the race with no training.document_mask and no "
                "model.tie_embeddings, so its loss would be of another job. Leave both off."
            )

    def check(self) -> None:
        """Refuse text that would repeat, and runs that are too short to be timed."""
        config, shares = self.config, [1, *self.settings.shares]
        corpus = open_corpus(
            config.model, config.training, config.data, seed=0, validation=config.validation
        )
        samples = sum(split.samples(config.training.seq_len) for split in corpus.training)
        needed = self._steps(max(shares)) * self.step_tokens
        if (available := samples * config.training.seq_len) < needed:
            raise UserError(
                f"One pass over {corpus.training[0].name} has {available:,} tokens, and the "
                f"benchmark takes {needed:,}. Give more text, or lower --tokens."
            )
        if (steps := self._steps(min(shares))) <= _LOG_FREQ:
            raise UserError(f"A run would have only {steps} steps. Raise --tokens or --share.")

    def speeds(self) -> tuple[float, float]:
        """Time torchtitan and the recipe, each alone. Return their tokens a second."""
        share = min(_TIMED_STEPS * self.step_tokens / self.settings.tokens, 1)
        peer = _peer(self.settings.rates[0], self.settings.decays[0])
        found = []
        for job in (peer, _recipe(1)):
            job = job._replace(group=f"speed of {job.group}", share=share)
            if not (lines := self._train(job)):
                raise UserError(f"{job.name} did not finish. The end of its log is above.")
            timed = (x["tokens_per_second"] for x in lines if x["step"] > _LOG_FREQ)
            found.append(statistics.median(timed))
        return found[0], found[1]

    def run(self, speeds: tuple[float, float], pool: Executor) -> str:
        """Train in the `pool` all that the folder does not have yet, and return the report."""
        settings = self.settings
        grid = list(product(settings.rates, settings.decays))
        recipes = [_recipe(share) for share in sorted(settings.shares)]
        # The recipe's runs need nothing of the tuning, so they keep the GPU busy beside it.
        first = self._losses([*(_peer(*point) for point in grid), *self._seeded(recipes)], pool)
        tried = [self._group([_peer(*point)], first) for point in grid]
        best = min(zip(grid, tried, strict=True), key=lambda pair: pair[1].mean)[0]
        if min(each.mean for each in tried) == math.inf:
            raise UserError("torchtitan finished at none of its rates. Each log's end is above.")

        peer = _peer(*best)
        compared = [peer, peer._replace(group=f"AdamW {best[0]:g} {best[1]:g}", command=(OURS,))]
        if settings.from_our_weights:
            command = (*peer.command, OUR_WEIGHTS)
            compared.append(peer._replace(group=f"{peer.group} from our weights", command=command))
        losses = first | self._losses(self._seeded(compared), pool)
        every = self._seeded([*compared, *recipes])
        if failed := [job.name for job in every if losses[job.name] == math.inf]:
            raise UserError(
                f"These did not finish: {', '.join(failed)}. The end of each one's log is above. "
                "With the same --output, only they run again."
            )
        target, adamw, *others = (self._group(self._seeded([job]), losses) for job in compared)
        ours = [self._group(self._seeded([job]), losses) for job in recipes]
        untuned = [each for each in tried if each.name != target.name]
        lines = [table([*untuned, target, adamw, *others, *ours]), gap(adamw, target)]
        lines += [*(gap(other, target) for other in others), verdict(target, ours, speeds)]
        if len(settings.rates) > 1 and best[0] in (min(settings.rates), max(settings.rates)):
            lines.append(f"torchtitan is not tuned yet: {best[0]:g} is at an end of --rates.")
        if (spread := max(each.spread for each in (target, adamw, *ours))) > _QUIET_SPREAD:
            lines.append(
                f"Seeds differ by up to {spread:.3f}, so this says little. Raise --tokens."
            )
        return "\n".join(lines)

    def _seeded(self, jobs: list[Job]) -> list[Job]:
        return [job._replace(seed=seed) for job in jobs for seed in range(self.settings.seeds)]

    def _group(self, jobs: list[Job], losses: dict[str, float]) -> Group:
        tokens = self._steps(jobs[0].share) * self.step_tokens
        return Group(jobs[0].group, tokens, [losses[job.name] for job in jobs])

    def _losses(self, jobs: list[Job], pool: Executor) -> dict[str, float]:
        """Train side by side. A run that fails, or whose loss is not finite, gets infinity."""
        jobs = list({job.name: job for job in jobs}.values())
        ends = [lines[-1]["val_loss"] if lines else None for lines in pool.map(self._train, jobs)]
        return {
            job.name: math.inf if loss is None or math.isnan(loss) else loss
            for job, loss in zip(jobs, ends, strict=True)
        }

    def _steps(self, share: float) -> int:
        return math.ceil(round(self.settings.tokens * share / self.step_tokens, 6))

    def _train(self, job: Job) -> list[dict[str, Any]]:
        """Return a run's lines of metrics. It runs unless the folder has it, with these flags."""
        config, steps = self.config, self._steps(job.share)
        warm_up = job.warm_up or config.lr_scheduler.warmup_steps / config.training.steps
        own = {"training.steps": steps, "lr_scheduler.warmup_steps": round(warm_up * steps)}
        own |= {"validation.freq": steps, "metrics.log_freq": _LOG_FREQ, "debug.seed": job.seed}
        (module, *words), folder = job.command, self.folder / job.name.replace(" ", "-")
        flags = [*words, *self.flags, *as_flags(own | job.changes)]
        # The resolved config is part of the record, since the recipe's file may have changed.
        record = json.dumps([flags, repr(load_config(flags[len(words) :], 1, resume=False))])
        done = folder / "finished.json"
        if not (done.exists() and done.read_text() == record):
            log.info(f"running {job.name} in {self.folder.name}")
            with writing(done):
                done.unlink(missing_ok=True)
                if not launch(module, flags, folder):
                    return []
                done.write_text(record)
        return read_lines(folder)


def _peer(rate: float, decay: float) -> Job:
    changes = _PLAIN_ADAMW | {"optimizer.lr": rate, "optimizer.weight_decay": decay}
    command = (peer_module("torchtitan"),)
    return Job(f"torchtitan {rate:g} {decay:g}", command, 1, changes, _ADAMW_WARM_UP)


def _recipe(share: float) -> Job:
    return Job(f"recipe {share:.3g}", (OURS,), share, {})


def time_to_loss(
    overrides: list[str], corpora: dict[str, str], settings: Settings, folder: Path
) -> None:
    """Race on each of the `corpora`, by name. With none, the flags give the data."""
    if not importlib.util.find_spec("torchtitan"):
        raise UserError("time-to-loss needs its peer: pip install torchtitan==0.2.2.")
    if settings.seeds < 2:
        raise UserError("--seeds is 1, which gives no standard error. Give 2 or more.")
    races = {} if corpora else {"the corpus": Race(overrides, settings, folder)}
    for name, path in corpora.items():
        flags = [*overrides, f"--training.dataset_path={path}"]
        races[name] = Race(flags, settings, folder / name.replace("/", "-"))
    for race in races.values():
        race.check()
    speeds = next(iter(races.values())).speeds()  # this also fills the compiler's cache for all
    print(f"Alone, torchtitan takes {speeds[0]:,.0f} tokens/s, and the recipe {speeds[1]:,.0f}.")
    # The host limits torchtitan's runs, so the corpora race together to keep the GPU busy.
    with ThreadPoolExecutor(settings.at_once) as runs, ThreadPoolExecutor(len(races)) as each:
        try:
            reports = {name: each.submit(race.run, speeds, runs) for name, race in races.items()}
            for name, report in reports.items():
                print(f"\nOn {name}:\n{report.result()}", flush=True)
        except KeyboardInterrupt:
            runs.shutdown(cancel_futures=True)
            raise


def table(groups: list[Group]) -> str:
    rows = [["run", "tokens", "seeds", "validation loss", "standard error", "spread"]]
    for each in groups:
        noise = [each.standard_error, each.spread] if len(each.losses) > 1 else []
        cells = [f"{figure:.4f}" for figure in (each.mean, *noise)]
        row = [each.name, f"{each.tokens:,}", str(len(each.losses)), *cells]
        rows.append(row + [""] * (len(rows[0]) - len(row)))
    return as_columns(rows, left=1)


def gap(one: Group, target: Group) -> str:
    difference = one.mean - target.mean
    error = math.hypot(one.standard_error, target.standard_error)
    return (
        f"{one.name} ends {difference:+.4f} from torchtitan, with a standard error of {error:.4f}: "
        f"{'worse' if difference > error else 'no worse'}."
    )


def verdict(target: Group, recipes: list[Group], speeds: tuple[float, float]) -> str:
    """Find the shortest of the `recipes` from which on all reach the target, on their mean."""
    reaching: Group | None = None
    for recipe in sorted(recipes, key=lambda each: -each.tokens):
        if recipe.mean > target.mean:
            break
        reaching = recipe
    if reaching is None:
        return f"The recipe does not reach {target.mean:.4f} on these shares. Raise --share."
    fewer, faster = target.tokens / reaching.tokens, speeds[1] / speeds[0]
    error = math.hypot(reaching.standard_error, target.standard_error)
    return (
        f"The recipe reaches {target.mean:.4f} on {fewer:.2f} times fewer tokens, with "
        f"{target.mean - reaching.mean:.4f} to spare and a standard error of {error:.4f}. At "
        f"{faster:.2f} times the speed, that is {fewer * faster:.2f} times sooner."
    )
