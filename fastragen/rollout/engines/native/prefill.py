"""Cut the tokens that are not cached into passes of at most a token budget, however long any one prompt is."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fastragen.model.attention.sources import Visibility
from fastragen.model.forest import ForestBuilder, Indices, sorted_overlaps
from fastragen.model.vision.positions import added_lags


class Segment(NamedTuple):
    tokens: list[int]  # the end of a sequence, which has to run
    path: Indices  # the slots of the whole sequence
    known: int  # how many of its first tokens have keys. A recurrent layer may need some of them to run again.
    lag: int  # of the rotary positions after its end

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)

    @property
    def lags(self) -> Indices:
        """Of each of its tokens."""
        return self.lag - added_lags(np.array(self.tokens))[::-1].cumsum()[::-1]


class Chunk(NamedTuple):
    tokens: Indices
    lags: Indices
    slots: Indices
    visibility: Visibility
    last_rows: Indices  # those that end a segment
    parent_slots: Indices  # of the token before each, or -1 for a sequence's first
    parent_rows: Indices  # likewise, or -1 if that token is not in this chunk


def chunks_of(segments: Sequence[Segment], token_budget: int, device: torch.device) -> Iterator[Chunk]:
    """Merge the paths into a forest of slots, and go through it in order. So ancestors always run first."""
    builder = ForestBuilder(max(len(segment.path) for segment in segments))
    tokens: list[int] = []
    lags = []
    rows = []
    for index, shared in sorted_overlaps({index: segment.path for index, segment in enumerate(segments)}):
        segment = segments[index]
        length = len(segment.path)
        builder.add(shared, segment.path[shared:])
        tokens += segment.tokens
        lags.append(segment.lags)
        rows.append(builder.rows_at(np.arange(length - len(segment.tokens), length)))
    forest = builder.build()
    slots = forest.tokens
    parents = forest.parents
    running, places = np.unique(np.concatenate(rows), return_index=True)
    running_tokens = np.array(tokens)[places]
    running_lags = np.concatenate(lags)[places]
    is_last = np.zeros(len(forest), bool)
    is_last[[own[-1] for own in rows]] = True
    for start in range(0, len(running), token_budget):
        queries = running[start : start + token_budget]
        keys = forest.with_ancestors(queries[0], queries[-1] + 1)
        first = queries.searchsorted(keys)
        stop = queries.searchsorted(forest.ends[keys])
        visibility = Visibility(first, stop, forest.depths[keys], forest.depths[queries], device, slots[keys])
        own = slice(start, start + token_budget)
        before = parents[queries]
        parent_slots = np.where(before < 0, -1, slots[before])
        parent_rows = np.where(np.isin(before, queries), queries.searchsorted(before), -1)
        last_rows = np.flatnonzero(is_last[queries])
        yield Chunk(
            running_tokens[own], running_lags[own], slots[queries], visibility, last_rows, parent_slots, parent_rows
        )
