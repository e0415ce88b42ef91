"""Count what a sweep costs on ranks in lock-step, in multiply-adds and without a model. These are not times."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from fastragen.model.ranks import Prices, rounds_in_lockstep, share_of
from fastragen_kernels.tree.forest import Target, forest_of
from fastragen_kernels.tree.pieces import backward_rounds, cut, fill_counts, forward_rounds, in_step

# 36 layers of width 4,096, with 32 query heads and 8 key heads of 128, an MLP of 12,288, and 151,936 words.
QWEN3_8B = Prices(token=36 * 4096 * (2 * 40 * 128 + 3 * 12288), score=151936 * 4096, key=36 * 2 * 32 * 128)


def agents_mini_batch(seed, episodes=32, groups=2, calls=(20, 20), shared=16000, task=500):
    """Episodes behind a shared prompt and their group's task. Replies have about 30 tokens, and tools' results 370."""
    rng = np.random.default_rng(seed)

    def words(count, vocabulary=150000):
        return rng.integers(vocabulary, size=count).tolist()

    prompt, tasks, targets = words(shared), [words(task) for _ in range(groups)], []
    for number in range(episodes):
        tokens = prompt + tasks[number * groups // episodes] + words(12, vocabulary=2)  # many begin alike
        scored = []
        for call in range(rng.integers(*calls, endpoint=True)):
            tokens += words(rng.integers(20, 721) if call else 0)
            reply = words(np.clip(round(rng.lognormal(2.9, 1)), 1, 400))
            scored += range(len(tokens), len(tokens) + len(reply))
            tokens += reply
        targets.append(Target(np.array(tokens), scored))
    return forest_of(targets)


def planned_together(forest, prices, budget, with_gradients, ranks):
    """Each rank's rounds, as the scorer plans them. The ranks are threads."""
    barrier, values = threading.Barrier(ranks, timeout=120), [None] * ranks

    def plan(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            return values

        world = SimpleNamespace(rank=rank, size=ranks, gather=gather)
        return rounds_in_lockstep(forest, prices, budget, with_gradients, world)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(plan, range(ranks)))


def planned_apart(forest, prices, budget, with_gradients, ranks):
    """The baseline: each rank cuts its range of the rows as a lone process would."""
    pieces = [cut(share_of(forest, prices, rank, ranks), budget) for rank in range(ranks)]
    return [backward_rounds(own, budget) if with_gradients else forward_rounds(own) for own in pieces]


class Count(NamedTuple):
    lockstep: int  # each pass costs what its slowest rank's does
    busiest: int  # one rank's own work, without waiting
    total: int
    passes: int
    with_floor: int  # in lock-step, if no pass costs less than the weights do for 2,048 tokens

    @property
    def ratio(self):
        return self.lockstep / self.busiest


def count(plans, prices, with_gradients):
    """A pass with gradients costs three without."""

    def work(piece):
        return int(prices.of_tokens_at(piece.depths).sum()) + prices.score * len(piece.scores.rows)

    counts = [fill_counts(plan) for plan in plans]
    padded = [in_step(plan, counts) for plan in plans]
    works = np.array([[work(one) for fills, piece in plan for one in (*fills, piece)] for plan in padded])
    factors = np.array([factor for fills, _ in padded[0] for factor in [1] * len(fills) + [3 if with_gradients else 1]])
    own = works @ factors
    slowest = works.max(0)
    return Count(slowest @ factors, own.max(), own.sum(), len(factors), slowest.clip(2048 * prices.token) @ factors)
