"""What a route is given: keys and values, and which queries see each of them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastragen_kernels.devices import wide_dtype
from fastragen_kernels.tree.forest import Indices

Plan = TypeVar("Plan")


class Options(NamedTuple):
    scale: float
    window: int | None  # a query sees this many tokens of its sequence, itself among them
    softcap: float | None
    sinks: Tensor | None = None  # [heads]: the score of a key that every query sees, and whose value is 0


@dataclass(frozen=True)
class Visibility:
    """Key k is seen by the queries from `first[k]` up to `stop[k]`, or under a window by the near ones of them.

    In a forest's order, those that see a key are always a range.
    """

    first: Indices
    stop: Indices
    key_depths: Indices
    query_depths: Indices
    device: torch.device
    key_rows: Indices | None = None  # where the keys lie in a cache, which has no backward pass
    _plans: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def planned(self, plan: Callable[..., Plan], *arguments: Hashable) -> Plan:
        """Return `plan(self, *arguments)`, which is worked out for the first layer and kept for the others."""
        if (plan, arguments) not in self._plans:
            self._plans[plan, arguments] = plan(self, *arguments)
        return self._plans[plan, arguments]

    def seen(self, queries: slice, keys: slice, window: int | None) -> NDArray[np.bool_]:
        """[queries, keys]: whether the one sees the other."""
        rows = np.arange(queries.start, queries.stop)[:, None]
        seen = (self.first[keys] <= rows) & (rows < self.stop[keys])
        if window is not None:
            seen &= self.query_depths[queries, None] - window < self.key_depths[keys]
        return seen

    def coverage(
        self, query_bounds: Indices, key_bounds: Indices, window: int | None
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For each tile of the grid between these bounds: may any of its pairs be visible, and are all of them?"""
        starts = query_bounds[:-1, None]
        stops = query_bounds[1:, None]
        earliest_first, latest_first = _extremes(self.first, key_bounds)
        earliest_stop, latest_stop = _extremes(self.stop, key_bounds)
        some = (earliest_first < stops) & (starts < latest_stop)
        whole = (latest_first <= starts) & (stops <= earliest_stop)
        if window is not None:
            shallowest_key, deepest_key = _extremes(self.key_depths, key_bounds)
            shallowest_query, deepest_query = _extremes(self.query_depths, query_bounds)
            some &= shallowest_query[:, None] - deepest_key < window
            whole &= deepest_query[:, None] - shallowest_key < window
        return some, whole


def _extremes(values: Indices, bounds: Indices) -> tuple[Indices, Indices]:
    """The least and the greatest value between each two bounds."""
    values = values[: bounds[-1]]
    return np.minimum.reduceat(values, bounds[:-1]), np.maximum.reduceat(values, bounds[:-1])


def tile_bounds(start: int, stop: int, size: int) -> Indices:
    return np.append(np.arange(start, stop, size), stop)


class Source(NamedTuple):
    key: Tensor  # [rows, key heads, size]
    value: Tensor
    visibility: Visibility


class Attended(NamedTuple):
    output: Tensor  # [queries, heads, size]
    normalizers: Tensor  # each query's log-sum-exp over all sources, in a form that is the route's own


class Route(Protocol):
    nats: float  # in one unit of its normalizers

    def forward(self, query: Tensor, sources: Sequence[Source], options: Options) -> Attended:
        """Attend to all the sources in one softmax. Every query must see some key."""

    def backward(
        self,
        query: Tensor,
        sources: Sequence[Source],
        options: Options,
        attended: Attended,
        upstream: Tensor,
        gradients: Sequence[Tensor],
    ) -> Tensor:
        """Return the query's gradient, and add those of each source's keys and values to its [2, keys, heads, size]."""


def blank_gradients(rows: int, key: Tensor) -> Tensor:
    """Return the zeros to which a route adds the gradients of so many keys and values."""
    return key.new_zeros(2, rows, *key.shape[1:], dtype=wide_dtype(key.dtype))


def sink_gradients(route: Route, sinks: Tensor, attended: Attended, upstream: Tensor) -> Tensor:
    """A sink takes a share of each softmax, and so shrinks the output by that much."""
    dtype = attended.normalizers.dtype
    shares = (sinks[:, None] - attended.normalizers * route.nats).exp()
    return -(shares * (upstream.to(dtype) * attended.output).sum(2).T).sum(1).to(sinks.dtype)
