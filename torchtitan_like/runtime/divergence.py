"""Ends a run whose steps are not finite, and says which checkpoint to go back to."""

from torchtitan_like.checkpoint import Saver
from torchtitan_like.checkpoint.folder import last_good_step, step_folder
from torchtitan_like.errors import UserError


def diverged(saver: Saver, step: int, skipped: int) -> UserError:
    """Make the error for `skipped` non-finite steps in a row, up to `step`. All ranks call this."""
    saver.wait()
    healthy = saver.history.healthy_step
    good = saver.world.gather(last_good_step(saver.folder, healthy) if saver.enabled else None)[0]
    is_limit = skipped >= saver.config.training.max_skipped_steps
    way_back = (
        f"{step_folder(saver.folder, good)} is the last checkpoint from before that: start again "
        f"with --checkpoint.load_step {good}"
        if good
        else "No checkpoint is from before that: start over in a new job.dump_folder"
    )
    return UserError(
        f"The loss or gradient was not finite in {skipped} step(s) in a row, up to step {step} "
        f"({'training.max_skipped_steps' if is_limit else 'the last'}). None was applied. The "
        f"trouble began at step {healthy + 1}. {way_back}, and lower optimizer.lr, warm up for "
        "longer, or pass over bad batches with training.skip_steps. show_samples prints a batch."
    )
