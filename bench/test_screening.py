"""What screening buys on synthetic tasks, in counts: `pytest bench/test_screening.py`."""

import pytest

from bench.study.stats import mean
from tests.support.screening import Run


@pytest.mark.parametrize(("count", "after"), [(None, 0), (128, 16), (128, 48)])
def test_reward_variance_for_each_episode(count, after, note):
    """Each reply takes one decoding step, so an unscreened rollout takes one too."""
    ratios, rounds = [], []
    for seed in range(6):
        screened, plain = (Run({"count": count}, seed=seed, screen=screen) for screen in (True, False))
        ratios.append(screened.variance_for_each_episode(48, after) / plain.variance_for_each_episode(48, after))
        rounds.append(screened.driver.costs.take()["decoding_steps"] / screened.steps)
    tasks = f"{count} tasks, after {after} steps" if count else "tasks that never recur"
    note(f"screening, {tasks}: {mean(ratios)}× the variance, in {mean(rounds, '.1f')}× the decoding steps")
    assert min(ratios) > 1
