"""Prefill: cut prompts' uncached tokens into passes, and have attention and recurrent layers use the cache."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastragen.engines.native.cache import PrefixCache
from fastragen.engines.native.states import BLANK_ROW, StateCache
from fastragen_kernels.devices import upload
from fastragen_kernels.tree import (
    Flash,
    ForestBuilder,
    Indices,
    Options,
    Recurrence,
    Source,
    TreeRecurrence,
    Visibility,
    choose_route,
    sorted_overlaps,
)


class Segment(NamedTuple):
    """What a step has to compute of one sequence."""

    tokens: Indices  # the end of a sequence, which has to run
    path: Indices  # the slots of the whole sequence
    known: int  # how many of its first tokens have keys. A recurrent layer may need some of them to run again.
    all_lags: Indices  # how far images hold back each token's rotary position. The last holds for all later tokens.

    @property
    def start(self) -> int:
        return len(self.path) - len(self.tokens)

    @property
    def lags(self) -> Indices:
        """The lag of each of its own tokens."""
        return self.all_lags.take(np.arange(self.start, len(self.path)), mode="clip")


class Chunk(NamedTuple):
    """The tokens of one prefill pass, from any segments."""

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
    tokens = []
    lags = []
    rows = []
    for index, shared in sorted_overlaps({index: segment.path for index, segment in enumerate(segments)}):
        segment = segments[index]
        length = len(segment.path)
        builder.add(shared, segment.path[shared:])
        tokens.append(segment.tokens)
        lags.append(segment.lags)
        rows.append(builder.rows_at(np.arange(length - len(segment.tokens), length)))
    forest = builder.build()
    slots = forest.tokens
    parents = forest.parents
    running, places = np.unique(np.concatenate(rows), return_index=True)
    running_tokens = np.concatenate(tokens)[places]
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


class PrefillLayout:
    """The layout of a chunk. Recurrent layers store their states at those of its slots that are `unwritten`."""

    def __init__(
        self, cache: PrefixCache, chunk: Chunk, unwritten: set[int], backend: str, flash: Flash | None
    ) -> None:
        self.cache = cache
        self.chunk = chunk
        self.unwritten = unwritten
        self.backend = backend
        self.flash = flash
        self.slots = upload(chunk.slots, chunk.visibility.device)

    @cached_property
    def recurrence(self) -> Recurrence:
        return _prefill_recurrence(self.cache.states, self.chunk, self.unwritten, self.backend)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        keys, values = self.cache.pools(layer, key)
        keys.index_copy_(0, self.slots, key)
        values.index_copy_(0, self.slots, value)
        route = choose_route(self.backend, query.device, query.dtype, self.flash)
        return route.forward(query.contiguous(), [Source(keys, values, self.chunk.visibility)], options).output


def _prefill_recurrence(cache: StateCache, chunk: Chunk, unwritten: set[int], backend: str) -> TreeRecurrence:
    """Return a recurrence that writes the states of those of the chunk's slots that are `unwritten`."""
    device = chunk.visibility.device
    parents = chunk.parent_rows.copy()
    starts, numbers = np.unique(chunk.parent_slots[parents < 0], return_inverse=True)
    parents[parents < 0] = -1 - numbers
    kept = np.flatnonzero(np.isin(chunk.slots, list(unwritten)))
    sources, targets = (upload(_rows(cache, slots), device) for slots in (starts, chunk.slots[kept]))
    return TreeRecurrence(parents, kept, _CachedStates(cache, sources, targets), device, backend)


def _rows(cache: StateCache, slots: Indices) -> Indices:
    return np.array([BLANK_ROW if slot < 0 else cache.row(slot) for slot in slots.tolist()], np.int64)


@dataclass(frozen=True)
class _CachedStates:
    cache: StateCache
    sources: Tensor
    targets: Tensor

    def read(self, name: Hashable, like: Tensor, needs_gradient: bool) -> Tensor:
        return self.cache.pool(name, like).index_select(0, self.sources)

    def write(self, name: Hashable, states: Tensor, output: Tensor) -> Tensor:
        self.cache.pool(name, states).index_copy_(0, self.targets, states)
        return output
