"""95% intervals, written as the manual shows them. A seed is the unit that is sampled."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from bench.study.records import POOLED


def mean(values: ArrayLike, form: str = ".2f") -> str:
    centre, half = np.mean(values), half_width(values)
    return _written(centre, centre - half, centre + half, form)


def half_width(values: ArrayLike) -> np.ndarray:
    """Student's, along the first axis."""
    return stats.t.ppf(0.975, len(np.asarray(values)) - 1) * stats.sem(values)


def share(flags: Sequence[bool]) -> str:
    """Wilson's."""
    if not flags:
        return "no runs"
    low, high = stats.binomtest(sum(flags), len(flags)).proportion_ci(method="wilson")
    return f"{sum(flags)} of {len(flags)} [{low:.0%}, {high:.0%}]"


def rank_correlation(first: np.ndarray, second: np.ndarray, within_arms: bool = False) -> str:
    """Spearman's, over [seeds, arms]. Whole seeds are resampled, as their runs share their tasks."""

    def over(seeds: np.ndarray) -> float:
        drawn = first[seeds], second[seeds]
        # An arm's mean is an estimate too, so each draw has its own.
        return stats.spearmanr(*(np.ravel(grid - grid.mean(0) if within_arms else grid) for grid in drawn)).statistic

    return bootstrap(over, len(first), "+.2f")


def bootstrap(over: Callable[[np.ndarray], float], count: int, form: str = ".2f") -> str:
    """A figure and its percentile interval. `over` works it out from some of `count` seeds, by their indices."""
    draws = np.random.default_rng(0).integers(count, size=(2000, count))
    low, high = np.quantile([over(seeds) for seeds in draws], [0.025, 0.975])
    return _written(over(np.arange(count)), low, high, form)


def relative(values: Sequence[float]) -> np.ndarray:
    """A moving mean, as a share of its first value. It ends where `values` ends."""
    moving = np.convolve(values, np.ones(POOLED), "valid")
    return moving / moving[0]


def first_fall(steps: Sequence[int], values: Sequence[float], loss: float) -> float:
    """The step at which the moving mean has lost that share. Infinite if it never has."""
    return next(
        (step for step, left in zip(steps[POOLED - 1 :], relative(values), strict=True) if left < 1 - loss), np.inf
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _written(centre: float, low: float, high: float, form: str) -> str:
    return f"{centre:{form}} [{low:{form}}, {high:{form}}]".replace("-", "−")
