"""The engine's passes: cut uncached tokens to a budget, and have attention and recurrent layers use the cache."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastragen.engines.native.cache import BLANK_ROW, PrefixCache, StateCache
from fastragen.model.attention.flash import Flash
from fastragen.model.attention.routes import choose_route
from fastragen.model.attention.sources import Options, Source, Visibility
from fastragen.model.devices import upload
from fastragen.model.forest import ForestBuilder, Indices, sorted_overlaps
from fastragen.model.recurrence.protocol import Recurrence, Steps
from fastragen.model.recurrence.tree import TreeRecurrence


class Segment(NamedTuple):
    """What a step has to compute of one sequence."""

    tokens: list[int]  # the end of a sequence, which has to run
    path: Indices  # the slots of the whole sequence
    known: int  # how many of its first tokens have keys. A recurrent layer may need some of them to run again.
    all_lags: Indices  # of the whole sequence: see `Running.lags`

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
        keys, values = self.cache.write(layer, self.slots, key, value)
        route = choose_route(self.backend, query.device, query.dtype, self.flash)
        return route.forward(query.contiguous(), [Source(keys, values, self.chunk.visibility)], options).output


@dataclass
class DecodeLayout:
    """One token for each sequence, described by tensors alone, so that a CUDA graph can be replayed with others."""

    cache: PrefixCache
    paths: Tensor  # the sequences' slots, end to end
    starts: Tensor  # of each sequence among those
    depths: Tensor
    sources: Tensor  # the rows of the recurrent states that they read
    targets: Tensor  # and write

    def __post_init__(self) -> None:
        self._slots = self.paths[self.starts + self.depths].long()
        self.recurrence = _DecodeRecurrence(self.cache.states, self.sources, self.targets)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        from fastragen_kernels.decoding import decode_attention

        keys, values = self.cache.write(layer, self._slots, key, value)
        return decode_attention(query.contiguous(), keys, values, self.paths, self.starts, self.depths, *options)


def decoding_inputs(segments: Sequence[Segment], state_rows: Sequence[tuple[int, int]]) -> tuple[np.ndarray, Indices]:
    """Return a `DecodeLayout`'s paths, and as the rows of one array the `Inputs` and its other fields."""
    paths = [segment.path for segment in segments]
    lengths = np.array([len(path) for path in paths])
    tokens = [segment.tokens[0] for segment in segments]
    positions = lengths - 1 - [segment.all_lags[-1] for segment in segments]
    rows = np.array([tokens, positions, lengths.cumsum() - lengths, lengths - 1, *zip(*state_rows, strict=True)])
    return np.concatenate(paths, dtype=np.int32), rows


@dataclass(frozen=True)
class _DecodeRecurrence:
    """One token for each sequence, which takes it from the row in `sources` to that in `targets`."""

    cache: StateCache
    sources: Tensor
    targets: Tensor

    def convolve(self, layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pool = self.cache.pool((layer, "convolution"), inputs.new_empty(0, weight.shape[1] - 1, len(weight)))
        windows = torch.cat([pool.index_select(0, self.sources), inputs[:, None]], 1)
        pool.index_copy_(0, self.targets, windows[:, 1:])
        output = (windows.float() * weight.T).sum(1)
        return (output if bias is None else output + bias).to(weight.dtype)

    def scan(self, layer: nn.Module, steps: Steps) -> Tensor:
        from fastragen_kernels.decoding import decode_recurrence

        pool = self.cache.pool((layer, "scan"), steps.value.new_empty(0, *steps.state_shape, dtype=torch.float32))
        return decode_recurrence(*steps, pool, self.sources, self.targets)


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
