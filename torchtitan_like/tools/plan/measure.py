"""Times layouts on this machine's GPU, each as one rank with emulated links."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from torchtitan_like.config import Config, load_config, to_toml
from torchtitan_like.config.load import as_flags
from torchtitan_like.emulation.preset_files import as_toml
from torchtitan_like.errors import UserError, writing
from torchtitan_like.log import log
from torchtitan_like.tools.ablate.launch import Outcome, run_variant
from torchtitan_like.tools.ablate.study import EMULATED_FLAGS, Options, Variant
from torchtitan_like.tools.plan.search import Layout, Measured, Search
from torchtitan_like.tools.plan.show import overrides

_STEPS = 6  # two that warm up, three that are timed, and one that is profiled


def local_gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise UserError("--measure times layouts on a GPU, and this machine has none. Drop it.")
    return torch.cuda.get_device_name()


def measure(layouts: list[Layout], search: Search, given: list[str], folder: Path) -> list[Layout]:
    """Return the layouts with their measurements. `given` are the job's flags."""
    with writing(folder):
        common = _emulating(search, folder)
    measured = []
    outcomes: dict[str, Outcome] = {}  # the config's own layout may be among the best
    for number, layout in enumerate(layouts, start=1):
        log.info(f"measuring layout {number} of {len(layouts)}")
        file = search.job.job.config_file
        flags = [f"--job.config_file={file or ''}", *overrides(layout, given), *common]
        config = load_config(flags, search.gpus, resume=False)
        variant = Variant(str(number), search.gpus, layout.changes, tuple(flags), config)
        if (job_text := to_toml(config)) not in outcomes:
            outcomes[job_text] = run_variant(variant, Options(), folder / str(number))
        outcome = outcomes[job_text]
        if job := outcome.facts.get("emulated"):
            result = Measured(job["step_seconds"], job["peak_memory_gib"], job["seconds_by_part"])
            measured.append(replace(layout, measured=result))
        else:
            measured.append(replace(layout, failure=outcome.reason))
    return measured


def ranked_again(layouts: list[Layout]) -> list[Layout]:
    """Put the fastest measured one first, and those that did not run last."""
    ran = [(layout.measured.step_seconds, layout) for layout in layouts if layout.measured]
    ran.sort(key=lambda pair: pair[0])
    return [layout for _, layout in ran] + [layout for layout in layouts if not layout.measured]


def _emulating(search: Search, folder: Path) -> list[str]:
    links = folder / "links.toml"
    links.write_text(as_toml(search.cluster.links, "The links of a plan."), encoding="utf-8")
    settings = {
        "comm.links": str(links),
        "training.steps": _STEPS,
        "training.epochs": None,
        "training.skip_steps": [],
        "metrics.log_freq": 1,
        "metrics.enable_tensorboard": False,
        "metrics.enable_wandb": False,
        "profiling.enable_profiling": False,
    }
    return [*EMULATED_FLAGS, *as_flags(settings | _stand_in_data(search.job, folder))]


def _stand_in_data(job: Config, folder: Path) -> dict[str, object]:
    """Give a job without data random tokens, in samples of one document as the estimate has."""
    training = job.training
    if training.dataset_path or job.data.mixture or training.dataset:
        return {}
    count = 2 * training.global_batch_size * training.seq_len
    ids = np.random.default_rng(0).integers(
        min(job.model.vocab_size, 2**16), size=count, dtype="u2"
    )
    np.save(folder / "tokens.npy", ids)
    return {"training.dataset_path": str(folder / "tokens.npy"), "training.document_mask": False}
