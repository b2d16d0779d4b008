"""The learning rate, as a pure function of the step."""

import math

from torchtitan_like.config.schema import LRScheduler


def learning_rate(step: int, peak: float, schedule: LRScheduler, training_steps: int) -> float:
    """Return the rate for `step`, counted from 1. The decay stops a step short of its minimum."""
    total = schedule.total_steps or training_steps
    step, warmup = min(step, total), min(schedule.warmup_steps, total)
    if step <= warmup:
        return peak * step / warmup
    decay = total - warmup
    if schedule.decay_ratio is not None:
        decay = min(decay, round(total * schedule.decay_ratio))
    progress = max(step - 1 - (total - decay), 0) / max(decay, 1)
    left = {
        "linear": 1 - progress,
        "sqrt": 1 - math.sqrt(progress),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[schedule.decay_type]
    return peak * (schedule.min_lr_factor + (1 - schedule.min_lr_factor) * left)
