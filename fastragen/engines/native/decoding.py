"""Decoding: the pass that gives each lane its newest token and any drafts, on the Triton kernels or in PyTorch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastragen.engines.native.cache import PrefixCache
from fastragen.engines.native.lanes import SCRATCH_CELL
from fastragen.engines.native.states import SCRATCH_ROW, StateCache
from fastragen_kernels.decoding import torch_attention
from fastragen_kernels.decoding.plan import Tiling
from fastragen_kernels.decoding.runs import Batch
from fastragen_kernels.devices import wide_dtype
from fastragen_kernels.tree import Indices, Layout, Options, Recurrence, Steps, scan_in_torch


class Rows(NamedTuple):
    """A decoding pass's rows. They travel to the device as one array, and a CUDA graph is replayed with others."""

    tokens: Tensor
    positions: Tensor
    depths: Tensor
    slots: Tensor  # for their keys and values
    cells: Tensor  # of the table of paths, in which those slots go
    sources: Tensor  # the recurrent states that they read
    targets: Tensor  # and write


PADDING = np.array([0, 0, 0, -1, SCRATCH_CELL, SCRATCH_ROW, SCRATCH_ROW])  # a row for which the kernels do nothing


class KernelLayout:
    """Tensors alone describe it, and making it writes the rows' slots into the table of `paths`."""

    def __init__(self, cache: PrefixCache, rows: Rows, paths: Tensor, plan: Tensor, tiling: Tiling) -> None:
        from fastragen_kernels.decoding.recurrence import decode_recurrence

        self._cache = cache
        self._rows = rows
        self._planned = paths.index_copy_(0, rows.cells, rows.slots.int()), rows.depths, plan, *tiling[1:]
        self.recurrence = _Recurrence(cache.states, rows, decode_recurrence)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        from fastragen_kernels.decoding.attention import decode_attention, store_keys

        pools = self._cache.pools(layer, key)
        store_keys(key, value, self._rows.slots, *pools)
        return decode_attention(query, *pools, *self._planned, *options)


class TorchLayout:
    def __init__(self, cache: PrefixCache, rows: Rows, paths: np.ndarray, batch: Batch) -> None:
        self._cache = cache
        self._slots = rows.slots
        self._paths = paths
        self._batch = batch
        self._plans: dict[Hashable, torch_attention.Stacks] = {}
        self.recurrence = _Recurrence(cache.states, rows, _step_in_torch)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        keys, values = self._cache.pools(layer, key)
        keys.index_copy_(0, self._slots, key)
        values.index_copy_(0, self._slots, value)
        scale, window, softcap, sinks = options
        if (kind := (query.shape, key.shape, window)) not in self._plans:
            self._plans[kind] = torch_attention.plan_stacks(self._batch, self._paths, query, key.shape[1], window)
        return torch_attention.decode_attention(query, keys, values, self._plans[kind], scale, softcap, sinks)


@dataclass(frozen=True)
class _Recurrence:
    """One token for each sequence, which takes it from the state in `sources` to that in `targets`."""

    cache: StateCache
    rows: Rows
    step: Callable[..., Tensor]  # as `decode_recurrence` is called

    def convolve(self, layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pool = self.cache.pool((layer, "convolution"), inputs.new_empty(0, weight.shape[1] - 1, len(weight)))
        windows = torch.cat([pool.index_select(0, self.rows.sources), inputs[:, None]], 1)
        pool.index_copy_(0, self.rows.targets, windows[:, 1:])
        output = (windows.to(wide_dtype(windows.dtype)) * weight.T).sum(1)
        return (output if bias is None else output + bias).to(weight.dtype)

    def scan(self, layer: nn.Module, steps: Steps) -> Tensor:
        like = steps.value.new_empty(0, *steps.state_shape, dtype=wide_dtype(steps.value.dtype))
        return self.step(*steps, self.cache.pool((layer, "scan"), like), self.rows.sources, self.rows.targets)


def _step_in_torch(*arguments: Tensor) -> Tensor:
    *steps, states, sources, targets = arguments
    output, final = scan_in_torch(Steps(*steps), states.index_select(0, sources), (1,) * len(sources))
    states.index_copy_(0, targets, final)
    return output


@dataclass(frozen=True)
class JoinedLayout:
    """Two layouts in one pass, so that the weights are read once. The `first` has the first `count` rows."""

    first: Layout
    second: Layout
    count: int

    @property
    def recurrence(self) -> Recurrence:
        return self

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return self._both(lambda layout, own: layout.attend(layer, query[own], key[own], value[own], options))

    def convolve(self, layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._both(lambda layout, own: layout.recurrence.convolve(layer, inputs[own], weight, bias))

    def scan(self, layer: nn.Module, steps: Steps) -> Tensor:
        def part(own: slice) -> Steps:
            return Steps._make(None if tensor is None else tensor[own] for tensor in steps)

        return self._both(lambda layout, own: layout.recurrence.scan(layer, part(own)))

    def _both(self, mix: Callable[[Layout, slice], Tensor]) -> Tensor:
        return torch.cat([mix(self.first, slice(self.count)), mix(self.second, slice(self.count, None))])


class Decoding(NamedTuple):
    """A decoding pass, on the host."""

    batch: Batch
    rows: Indices  # [the fields of `Rows`, rows]

    @property
    def slots(self) -> Indices:
        return self.rows[Rows._fields.index("slots")]

    @property
    def cells(self) -> Indices:
        return self.rows[Rows._fields.index("cells")]

    def set_states(self, sources: list[int], targets: list[int]) -> None:
        self.rows[-2:] = sources, targets
