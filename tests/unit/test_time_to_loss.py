"""The arithmetic of the benchmark of time to a loss, against hand counts."""

import math

import pytest

from tests.support import flags, keys, small_job
from torchtitan_like.errors import UserError
from torchtitan_like.tools.benchmark.time_to_loss import Race, Trained, training_seconds, verdict

FAILED = Trained("failed", 0, math.nan, math.inf)
PEERS = [FAILED, Trained("best loss", 100, 120, 2.0), Trained("fastest", 100, 90, 2.5)]


def test_the_steps_that_compile_count_at_the_median_speed():
    speeds = {1: 1, 10: 5, 20: 100, 30: 50, 35: 250}
    lines = [{"step": step, "tokens_per_second": speed} for step, speed in speeds.items()]
    assert training_seconds(lines, step_tokens=100) == pytest.approx(10 + 10 + 20 + 2)


@pytest.mark.parametrize(
    ("losses", "ending"),
    [
        ((1.8, 2.1), "1.9500 reaches 2.0000, 2.00 times sooner."),
        ((1.95, 2.1), "2.0250 does not reach 2.0000. Raise --share."),
        ((1.0, math.inf), "inf does not reach 2.0000. Raise --share."),
    ],
)
def test_the_mean_of_the_seeds_meets_the_peers_best_loss_and_best_time(losses, ending):
    ours = [Trained("", 50, seconds, loss) for seconds, loss in zip((40, 50), losses, strict=True)]
    assert verdict(PEERS, ours).endswith(ending)


def test_text_that_would_repeat_and_a_run_too_short_to_time_are_refused(tmp_path):
    job = flags(small_job(tmp_path, keys(data__holdout_fraction=0.1)))
    with pytest.raises(UserError, match="One pass over the text has"):
        Race(job, 1e9, tmp_path).check_text()
    race = Race(job, 1, tmp_path)
    race.check_text()
    with pytest.raises(UserError, match="would have only 1 steps"):
        race.recipe(0.5, seed=0)
