"""Draw the tasks that may take the place of a step's unpromising ones."""

import math
import random
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fastragen.envs import Task
from fastragen.envs.mixture import Mixture
from fastragen.rollout.screening.memory import LEAST_CHANCE, Memory

_SEEDS = range(3 * 2**29, 2**31)  # past those of a run's usual draws


class Candidate(NamedTuple):
    label: str
    seed: int
    passed_over: tuple[tuple[str, int], ...] = ()  # the tasks that their history ruled out on the way to this one


def further_candidates(
    usual: list[Candidate], count: int, mixture: Mixture, tasks: Mapping[str, Task], memory: Memory, rng: random.Random
) -> Iterator[Candidate]:
    """Yield up to `count` other tasks, in the mixture's proportions.

    They are drawn at random, so a run's usual walk through its tasks is the same with and without screening.
    """
    enough = math.ceil(2 * count / LEAST_CHANCE)
    draws = {
        label: _seeds(task.counts.get("train"), [own.seed for own in usual if own.label == label], enough, rng)
        for label, task in tasks.items()
    }
    offset = rng.getrandbits(32)
    skipped: list[tuple[str, int]] = []
    reported = 0
    missing = 0
    for number in range(offset, offset + count):
        label, _ = mixture.draw(number)
        for seed in draws[label]:
            if rng.random() < memory.chance(label, seed):
                yield Candidate(label, seed, tuple(skipped[reported:]))
                reported = len(skipped)
                break
            skipped.append((label, seed))
        else:
            missing += 1
    # A small data set has run out. If the batch is still short, the best of the skipped tasks are better than none.
    for label, seed in sorted(skipped, key=lambda task: -memory.relative_variance(*task))[:missing]:
        yield Candidate(label, seed, tuple(skipped[reported:]))


def count_skipped(played: list[Candidate]) -> int:
    return len({task for own in played for task in own.passed_over} - {(own.label, own.seed) for own in played})


def _seeds(count: int | None, taken: list[int], enough: int, rng: random.Random) -> Iterator[int]:
    """Yield the seeds of distinct tasks. `count` is how many there are, if that is known."""
    if count is None or count >= len(_SEEDS):
        return (rng.choice(_SEEDS) for _ in range(enough))
    first = rng.choice(_SEEDS[:-count])
    in_use = {seed % count for seed in taken}
    return (seed for seed in rng.sample(range(first, first + count), min(count, enough)) if seed % count not in in_use)
