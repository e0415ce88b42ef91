"""Cover the visible pairs of queries and keys by rectangles, for the PyTorch route. Each pair is in just one.

Between two branchings, all keys are seen by the same queries, but for a causal triangle. Such a run of keys needs no
mask. Short runs are not worth a call each, so neighbours are joined under a mask.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastragen_kernels.devices import upload
from fastragen_kernels.tree.sources import Visibility, tile_bounds

_KEY_COST = 24  # reading a key takes about as long as scoring it against this many queries
_MASK_COST = 1.25  # a pair under a mask, in pairs without one
# Finite, so that a query that sees none of a block's keys gets a log-sum-exp that loses to any other, and no NaN.
_HIDDEN = -1e30


class Block(NamedTuple):
    queries: slice
    keys: slice | Tensor  # rows of the source
    is_causal: bool = False  # the i-th query sees the keys up to the i-th
    mask: Tensor | None = None  # [queries, keys], to add to the scores


class Limits(NamedTuple):
    """How blocks are best cut for one way of computing them."""

    call_cost: int  # what a call costs by itself, in pairs of a query and a key
    side: int  # a block that holds a mask or its scores has no more pairs than the square of this
    holds_scores: bool


def plan_blocks(visibility: Visibility, window: int | None, limits: Limits, dtype: torch.dtype) -> list[Block]:
    blocks: list[Block] = []
    if not len(visibility.first):
        return blocks
    for queries, keys in _joined_runs(visibility, limits.call_cost):
        pattern = pattern_of(visibility, queries, keys, window)
        if pattern == "masked" or limits.holds_scores:
            blocks += _tiles(visibility, queries, keys, window, limits.side, dtype)
        else:
            blocks.append(Block(queries, _rows_of(visibility, keys), is_causal=pattern == "causal"))
    return blocks


def runs_of(visibility: Visibility) -> list[tuple[slice, slice]]:
    """Return each run of keys, after the range of the queries that see any of them.

    A run ends at a branching, and where keys that are cached give way to keys that are this pass's own queries.
    """
    branches = np.diff(visibility.stop) != 0
    steps = np.diff(visibility.first)
    is_cut = branches.copy()
    is_cut[1:] |= (steps[1:] != steps[:-1]) & ~branches[:-1]
    starts = np.concatenate([[0], 1 + np.flatnonzero(is_cut)])
    queries = map(slice, visibility.first[starts].tolist(), visibility.stop[starts].tolist())
    keys = (slice(*bounds) for bounds in pairwise([*starts.tolist(), len(visibility.first)]))
    return list(zip(queries, keys, strict=True))


def pattern_of(
    visibility: Visibility, queries: slice, keys: slice, window: int | None
) -> Literal["whole", "causal", "masked"]:
    if (visibility.stop[keys] != queries.stop).any():
        return "masked"
    if window is not None and visibility.query_depths[queries].max() - visibility.key_depths[keys].min() >= window:
        return "masked"
    too_early = visibility.first[keys] - queries.start
    if not too_early.any():
        return "whole"
    return "causal" if np.array_equal(too_early, np.arange(len(too_early))) else "masked"


def _joined_runs(visibility: Visibility, call_cost: int) -> Iterator[tuple[slice, slice]]:
    """Yield ranges of keys in order, each after the range of the queries that see any of them."""

    def cost(queries: slice, keys: slice) -> int:
        return (queries.stop - queries.start + _KEY_COST) * (keys.stop - keys.start)

    (queries, keys), *others = runs_of(visibility)
    spent: float = cost(queries, keys)
    for next_queries, next_keys in others:
        joint_queries = slice(min(queries.start, next_queries.start), max(queries.stop, next_queries.stop))
        joint_keys = slice(keys.start, next_keys.stop)
        joint_cost = _MASK_COST * cost(joint_queries, joint_keys)
        if joint_cost < spent + call_cost + cost(next_queries, next_keys):
            queries = joint_queries
            keys = joint_keys
            spent = joint_cost
        else:
            yield queries, keys
            queries = next_queries
            keys = next_keys
            spent = cost(queries, keys)
    yield queries, keys


def _tiles(
    visibility: Visibility, queries: slice, keys: slice, window: int | None, side: int, dtype: torch.dtype
) -> Iterator[Block]:
    """Cut a rectangle into tiles, and leave out those in which nothing is visible."""
    height = min(side, queries.stop - queries.start)
    query_bounds = tile_bounds(queries.start, queries.stop, height)
    key_bounds = tile_bounds(keys.start, keys.stop, side * side // height)
    some, whole = visibility.coverage(query_bounds, key_bounds, window)
    for row, column in zip(*some.nonzero(), strict=True):
        own_queries = slice(*query_bounds[row : row + 2].tolist())
        own_keys = slice(*key_bounds[column : column + 2].tolist())
        mask = None
        if not whole[row, column]:
            mask = _additive_mask(upload(visibility.seen(own_queries, own_keys, window), visibility.device), dtype)
        yield Block(own_queries, _rows_of(visibility, own_keys), mask=mask)


def _additive_mask(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(seen, _HIDDEN, dtype=dtype).masked_fill_(seen, 0)


def _rows_of(visibility: Visibility, keys: slice) -> slice | Tensor:
    """Where some keys lie. A cache gives a prompt consecutive rows, so it can be read in place."""
    if visibility.key_rows is None:
        return keys
    rows = visibility.key_rows[keys]
    if (np.diff(rows) == 1).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)
    return upload(rows, visibility.device)
