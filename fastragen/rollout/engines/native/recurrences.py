"""Recurrent layers for the engine's passes, which read their states from the cache and write them there."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fastragen.model.forest import Indices
from fastragen.model.recurrence import Steps
from fastragen.model.recurrence.tree import TreeRecurrence
from fastragen.model.transfer import upload
from fastragen.rollout.engines.native.prefill import Chunk
from fastragen.rollout.engines.native.state_cache import BLANK_ROW, StateCache


def prefill_recurrence(cache: StateCache, chunk: Chunk, unwritten: set[int], backend: str) -> TreeRecurrence:
    """The pass writes the states of those of its slots that are `unwritten`."""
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


@dataclass(frozen=True)
class DecodeRecurrence:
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
