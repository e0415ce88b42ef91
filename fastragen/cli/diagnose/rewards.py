"""The reward half of a diagnosis: how much rewards vary within groups, and what the filter would do."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from fastragen.algo.filter import select_groups
from fastragen.update.selection import FEWEST_GROUPS_IN_A_STEP, HIGH_SPREAD, LOW_SPREAD

_FEWEST_GROUPS = 16


@dataclass(slots=True)
class Group:
    """One group's rewards as Welford's running sums, whose variance stays exactly 0 for equal rewards."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    advantage_squares: float = 0.0
    products: float = 0.0

    def add(self, reward: float, advantage: float | None) -> None:
        self.count += 1
        change = reward - self.mean
        self.mean += change / self.count
        self.squares += change * (reward - self.mean)
        self.advantage_squares += (advantage or 0) ** 2
        self.products += (advantage or 0) * reward

    @property
    def contradicts_advantages(self) -> bool:
        """Whether the logged advantages show that the rewards were added up wrongly.

        A group's advantages are its centred rewards, scaled. So they correlate fully with the right sum.
        """
        return (
            self.advantage_squares > 1e-6
            and self.products < 0.99 * (self.squares * self.advantage_squares) ** 0.5 + 1e-9
        )


def reward_picture(groups: dict[tuple[int, bytes], Group], top_p: float, convention: str) -> dict[str, Any]:
    """Summarize how rewards vary within groups, and what the filter would keep.

    The filter works on one step's batch at a time. A group of one has no variance to judge, and is left out.
    """
    total = sum(group.count for group in groups.values())
    picture: dict[str, Any] = {"reward_mean": sum(group.mean * group.count for group in groups.values()) / total}
    batches = defaultdict(list)
    for (step, _), group in groups.items():
        if group.count > 1:
            batches[step].append(group.squares / (group.count - 1))
    if not (variances := [value for batch in batches.values() for value in batch]):
        return picture
    kept = sum(len(select_groups(batch, "top_p", top_p, "linear", False, convention)) for batch in batches.values())
    picture |= {
        "groups": len(variances),
        "zero_variance_groups": variances.count(0),
        "reward_variance": fmean(variances),
        "reward_variance_quartiles": np.percentile(variances, [0, 25, 50, 75, 100]).tolist(),
        "top_p": top_p,
        "groups_kept": kept,
        "filter_kept_ratio": kept / len(variances),
    }
    if spreads := [pstdev(batch) / fmean(batch) for batch in batches.values() if len(batch) > 1 and any(batch)]:
        spread = picture["variance_spread"] = fmean(spreads)
        picture["filter_helps"] = _filter_helps(spread, len(variances), len(batches))
    return picture


def are_enough_groups(groups: int, steps: int) -> bool:
    """Whether there are enough groups to judge by. The variances of a few may be alike by chance."""
    return groups >= max(_FEWEST_GROUPS, FEWEST_GROUPS_IN_A_STEP * steps)


def _filter_helps(spread: float, groups: int, steps: int) -> str:
    if spread >= HIGH_SPREAD:
        return "likely"
    return "unlikely" if spread < LOW_SPREAD and are_enough_groups(groups, steps) else "unclear"
