"""How long 8 sharded ranks wait for one another: `pytest bench/test_lockstep.py`. These are counts, not times."""

import numpy as np
import pytest

from tests.support.lockstep import QWEN3_8B, agents_mini_batch, count, planned_apart, planned_together

RANKS = 8
MINI_BATCHES = 10
WORKLOADS = {
    "32 agents of 20 calls": {},
    "32 agents of 8 to 20 calls": {"calls": (8, 20)},
    "24 agents in 3 groups": {"episodes": 24, "groups": 3},
    "3 groups with a long prompt each": {"groups": 3, "shared": 100, "task": 16000},
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_lockstep(workload, note):
    forests = [agents_mini_batch(seed, **WORKLOADS[workload]) for seed in range(MINI_BATCHES)]
    note(f"{workload}, Qwen3-8B on {RANKS} ranks: lock-step over the busiest rank's own work, mean (worst)")
    for budget, with_gradients in ((4096, True), (8192, True), (16384, True), (8192, False)):
        apart, together = (
            [plan(forest, QWEN3_8B, budget, with_gradients, RANKS) for forest in forests]
            for plan in (planned_apart, planned_together)
        )
        before, after = ([count(own, QWEN3_8B, with_gradients) for own in plans] for plans in (apart, together))
        lockstep, busiest, total, passes, with_floor = np.sum(after, 0, dtype=float) / np.sum(before, 0, dtype=float)
        ratios = [[own.ratio for own in counts] for counts in (before, after)]
        note(
            f"  {budget:>5} tokens a pass, {'with' if with_gradients else 'without':>7} gradients: "
            + " → ".join(f"{np.mean(own):.2f} ({max(own):.2f})" for own in ratios)
            + f"; of the baseline's, lock-step {lockstep:.2f}, or {with_floor:.2f} if no pass is "
            f"under 2,048 tokens; busiest {busiest:.3f}, total {total:.4f}, passes {passes:.2f}"
        )
        assert lockstep < 1
        assert max(busiest, total) < 1.001
        assert WORKLOADS[workload] or max(ratios[1]) <= 1.1
