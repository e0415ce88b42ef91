"""Attention for the engine's passes, which write their keys and values into the cache and read them all from there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor, nn

from fastragen.model.attention import choose_route
from fastragen.model.attention.flash import Flash
from fastragen.model.attention.sources import Options, Source
from fastragen.model.forest import Indices
from fastragen.model.recurrence import Recurrence
from fastragen.model.transfer import upload
from fastragen.rollout.engines.native.prefill import Chunk, Segment
from fastragen.rollout.engines.native.prefix_cache import PrefixCache
from fastragen.rollout.engines.native.recurrences import DecodeRecurrence, prefill_recurrence


class PrefillLayout:
    """Any tokens of any sequences. Recurrent layers keep their states at the slots that are `unwritten`."""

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
        return prefill_recurrence(self.cache.states, self.chunk, self.unwritten, self.backend)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        keys, values = self.cache.write(layer, self.slots, key, value)
        route = choose_route(self.backend, query.device, query.dtype, self.flash)
        return route.forward(query, [Source(keys, values, self.chunk.visibility)], options).output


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
        self.recurrence = DecodeRecurrence(self.cache.states, self.sources, self.targets)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        from fastragen_kernels.decoding import decode_attention

        keys, values = self.cache.write(layer, self._slots, key, value)
        return decode_attention(query, keys, values, self.paths, self.starts, self.depths, *options)


def decoding_inputs(segments: Sequence[Segment], state_rows: Sequence[tuple[int, int]]) -> tuple[np.ndarray, Indices]:
    """Return a `DecodeLayout`'s paths, and as the rows of one array the `Inputs` and its other fields."""
    paths = [segment.path for segment in segments]
    lengths = np.array([len(path) for path in paths])
    tokens = [segment.tokens[0] for segment in segments]
    positions = lengths - 1 - [segment.lag for segment in segments]
    rows = np.array([tokens, positions, lengths.cumsum() - lengths, lengths - 1, *zip(*state_rows, strict=True)])
    return np.concatenate(paths, dtype=np.int32), rows
