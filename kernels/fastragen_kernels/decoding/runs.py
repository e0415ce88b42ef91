"""Divide the keys of a decoding step into runs, each of which is read once for all the sequences below it.

A sequence's *path* lists the cache's slots of its tokens. All paths lie in one flat table. The sequences come depth
first, so those that share a run are neighbours, and so are their queries.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastragen_kernels.tree.forest import Indices


class Batch(NamedTuple):
    """For each sequence of a step."""

    starts: Indices  # where its path begins in the table
    lengths: Indices  # of its path, with this step's tokens
    overlaps: Indices  # how many slots its path shares with that of the sequence before it
    queries: Indices  # how many of its last tokens are this step's. It can be 0, or more than 1 with drafts.


class Runs(NamedTuple):
    """For each run. Those that are shared come first, parents before children, and then each sequence's own tail."""

    first: Indices  # the first query that attends to it
    stop: Indices  # and the one after the last
    starts: Indices  # of a path through it, in the table
    low: Indices  # the depth of its first key
    high: Indices  # and that after its last
    shared: int  # how many are not tails


def runs_of(batch: Batch, shortest: int) -> Runs:
    """Return the runs that cover each query's keys once. A shared one under `shortest` is left to its children."""
    count = len(batch.lengths)
    covered = np.zeros(count, np.int64)
    shared = []
    for first, stop, depth in sorted(_subtrees(batch.overlaps.tolist()), key=lambda subtree: subtree[2]):
        if depth - (low := int(covered[first])) >= shortest:
            shared.append((first, stop, low, depth))
            covered[first:stop] = depth
    sequences = np.arange(count)
    tails = np.array([sequences, sequences + 1, covered, batch.lengths])
    firsts, stops, lows, highs = np.concatenate([np.array(shared, np.int64).reshape(-1, 4).T, tails], 1)
    bounds = np.concatenate([[0], batch.queries.cumsum()])
    return Runs(bounds[firsts], bounds[stops], batch.starts[firsts], lows, highs, len(shared))


def _subtrees(overlaps: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yield each largest range of sequences that share more than they do with their neighbours, and how much."""
    unfinished = [(0, 0)]
    depth = 0
    for index, overlap in enumerate([*overlaps[1:], 0], 1):
        if overlap == depth:
            continue
        first = index - 1
        while overlap < unfinished[-1][1]:
            first, depth = unfinished.pop()
            yield first, index, depth
        if overlap > unfinished[-1][1]:
            unfinished.append((first, overlap))
        depth = overlap


def number_parts(runs: Runs, parts: Indices) -> tuple[Indices, Indices]:
    """Given how many `parts` each run is read in, return the number of its first among its queries' parts.

    Also return how many parts each query has in all.
    """
    counts = np.zeros(runs.stop[-1] + 1, np.int64)
    numbers = np.empty_like(parts)
    for run in range(runs.shared):
        numbers[run] = counts[runs.first[run]]
        counts[runs.first[run] : runs.stop[run]] += parts[run]
    tails = slice(runs.shared, None)
    numbers[tails] = counts[runs.first[tails]]
    return numbers, counts[:-1] + parts[tails].repeat((runs.stop - runs.first)[tails])


def spread(counts: Indices) -> tuple[Indices, Indices]:
    """List each index as often as its count says, and beside it the numbers from 0 up to that count."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
