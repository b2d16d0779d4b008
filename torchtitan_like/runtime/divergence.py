"""Ends a run whose steps are not finite, and says which checkpoint to go back to."""

from torchtitan_like.checkpoint.prune import last_good_step
from torchtitan_like.checkpoint.record import Progress, saved_steps, step_folder
from torchtitan_like.checkpoint.save import Saver
from torchtitan_like.errors import UserError


def check_divergence(saver: Saver, progress: Progress, *, has_ended: bool = False) -> None:
    """Raise after too many non-finite steps in a row, or if the run `has_ended` on one."""
    step, skipped = progress.step, progress.skipped
    is_limit = skipped >= saver.config.training.max_skipped_steps
    if not (is_limit or (skipped and has_ended)):
        return
    saver.wait()
    healthy = saver.history.healthy_step
    steps = saved_steps(saver.folder) if saver.enabled else []
    good = saver.world.gather(last_good_step(steps, healthy))[0]
    way_back = (
        f"{step_folder(saver.folder, good)} is the last checkpoint from before that: start again "
        f"with --checkpoint.load_step {good}"
        if good
        else "No checkpoint is from before that: start over in a new job.dump_folder"
    )
    raise UserError(
        f"The loss or gradient was not finite in {skipped} step(s) in a row, up to step {step} "
        f"({'training.max_skipped_steps' if is_limit else 'the last'}). None was applied. The "
        f"trouble began at step {healthy + 1}. {way_back}, and lower optimizer.lr, warm up for "
        "longer, or pass over bad batches with training.skip_steps. show_samples prints a batch."
    )
