"""Advice that is given once in a run. It reads the metrics alone, so a resumed run does not repeat it."""

from collections.abc import Iterable
from typing import Any

from fastragen.config import FilterConfig

# The paper saw the filter help at 1.16 and 1.29, and hurt at 0.33.
LOW_SPREAD = 0.5
HIGH_SPREAD = 1.0
# The spread of a few groups is low by chance, and that of two can never pass 1.
FEWEST_GROUPS_IN_A_STEP = 4
_FEWEST_STEPS = 5


class FilterHint:
    """Says that filtering may not help, once enough steps have shown that the groups' variances are alike."""

    def __init__(self, options: FilterConfig, history: Iterable[dict[str, Any]] = ()) -> None:
        self._is_wanted = options.strategy != "none" and options.metric == "reward_variance" and not options.screen
        self._steps = 0
        self._total_spread = 0.0
        for row in history:
            self.add(row)

    def add(self, row: dict[str, Any]) -> str | None:
        """Take in the next step's metrics, and return the hint if this is the time for it."""
        if not row.get("rollout/reward_variance") or row["rollout/groups_played"] < FEWEST_GROUPS_IN_A_STEP:
            return None
        self._steps += 1
        self._total_spread += row["rollout/variance_spread"]
        spread = self._total_spread / self._steps
        if not self._is_wanted or self._steps < _FEWEST_STEPS or spread >= LOW_SPREAD:
            return None
        self._is_wanted = False
        return (
            f"Rewards vary about equally in every group (rollout/variance_spread averages {spread:.2f} over "
            f"{self._steps} steps), so filtering is unlikely to help: the paper saw gains above 1, and a loss at 0.33. "
            "Compare with filter.strategy=none."
        )
