"""Turn a step's runs into reads for the Triton kernel. The work grows with the sequences, and not with their lengths.

A *read* is one split of a run's keys, for one tile of its queries. Runs with many queries get wide tiles, and the rest
narrow ones; each width is one launch. The plan is an array of int32:

    where the wide reads begin, where the narrow ones begin, and where they end
    for each query, where its parts begin among all queries' parts; and where the last one's end
    for each read, the `READ_FIELDS`

The kernel trims each run to its queries' depths and window before it splits it. So a plan stays right while the same
sequences grow, and serves every layer.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastragen_kernels.decoding.runs import Batch, Indices, number_parts, runs_of, spread

HEADER = 3
READ_FIELDS = ("first query", "queries", "path", "low", "high", "split", "splits", "part")
NARROW_ROWS = 16  # of a tile, in query heads: the fewest that a matmul takes
WIDE_ROWS = 128
# An H100 has 132 SMs. Each holds three narrow programs at once, or one wide one, of which there are two rounds.
WIDE_PROGRAMS = 2 * 132
NARROW_PROGRAMS = 3 * 132

# Writing and merging a part costs about as much as reading a key for each row of its tile, and then some.
_SHORTEST_RUN = 32
_SHORTEST_SPLIT = 256
# Wide programs are bound by arithmetic, so a last round of a few whole long runs would leave most SMs idle for long.
_LONG_SPLIT = 2048
_LEAST_LONG_SPLITS = 4
_UNBOUNDED = 2**30


class Tiling(NamedTuple):
    """What the launches' sizes follow from. It does not change from step to step, so a CUDA graph can hold them."""

    queries: int  # with any padding
    group: int  # the query heads for each key head. A layer with other heads than these is only less well balanced.
    key_heads: int

    @property
    def wide(self) -> int:
        """The queries in a wide tile."""
        return max(1, WIDE_ROWS // self.group)

    @property
    def narrow(self) -> int:
        return max(1, NARROW_ROWS // self.group)

    @property
    def most_parts(self) -> int:
        return 8 * self.queries + (WIDE_PROGRAMS * self.wide + NARROW_PROGRAMS * self.narrow) // self.key_heads

    @property
    def longest_plan(self) -> int:
        reads = 4 * self.queries + (WIDE_PROGRAMS + NARROW_PROGRAMS) // self.key_heads
        return HEADER + self.queries + 1 + reads * len(READ_FIELDS)


def plan_reads(batch: Batch, tiling: Tiling) -> NDArray[np.int32]:
    """Return the plan. A tree that forks too often for the `tiling` shares only its longer runs."""
    shortest = _SHORTEST_RUN
    while True:
        plan, parts = _plan(batch, tiling, shortest)
        if len(plan) <= tiling.longest_plan and parts <= tiling.most_parts:
            return plan
        shortest *= 2


def _plan(batch: Batch, tiling: Tiling, shortest: int) -> tuple[NDArray[np.int32], int]:
    runs = runs_of(batch, shortest)
    queries = runs.stop - runs.first
    keys = runs.high - runs.low
    is_wide = queries > tiling.narrow
    width = np.where(is_wide, tiling.wide, tiling.narrow)
    tiles = -(-queries // width)
    # Rounded down, since a few reads more than there are programs would take a whole further round.
    narrow_keys, wide_keys = np.bincount(is_wide, tiles * keys * tiling.key_heads, 2)
    span = np.where(is_wide, wide_keys / WIDE_PROGRAMS, narrow_keys / NARROW_PROGRAMS)
    splits = np.maximum(keys // np.maximum(span, _SHORTEST_SPLIT), 1).astype(np.int64)
    splits = np.maximum(splits, is_wide * np.minimum(keys // _LONG_SPLIT, _LEAST_LONG_SPLITS))
    first_parts, part_counts = number_parts(runs, splits)
    high = runs.high.copy()
    high[runs.shared :] = _UNBOUNDED

    order = np.lexsort((-keys // splits, ~is_wide))  # the programs take reads in turn, so the longest go first
    counts = tiles * splits
    owners, numbers = spread(counts[order])
    columns = np.array([runs.first, runs.stop, runs.starts, runs.low, high, width, splits, first_parts])
    reads = columns[:, order[owners]]
    # Tiles of the same keys run together, and share the L2 cache.
    split, tile = np.divmod(numbers, tiles[order[owners]])
    reads[0] += tile * reads[5]
    reads[1] = np.minimum(reads[1] - reads[0], reads[5])
    reads[5] = split
    reads[7] += split

    part_bounds = _bounds(part_counts, tiling.queries)
    header = HEADER + len(part_bounds) + len(READ_FIELDS) * np.array([0, counts @ is_wide, len(owners)])
    return np.concatenate([header, part_bounds, reads.T.ravel()], dtype=np.int32), int(part_bounds[-1])


def _bounds(counts: Indices, padded: int) -> Indices:
    bounds = np.zeros(padded + 1, np.int64)
    bounds[1 : len(counts) + 1] = counts
    return bounds.cumsum()
