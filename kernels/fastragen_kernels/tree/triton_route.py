"""Attention in Triton. The kernels are told which tiles hold a visible pair, and visit no others."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastragen_kernels.devices import upload
from fastragen_kernels.tree.flash import Flash, Rectangle, split_off_rectangles, suits_flash
from fastragen_kernels.tree.launchers import (
    Keys,
    add_attention,
    add_key_gradients,
    add_query_gradients,
    attention_tiles,
    merge_attention,
)
from fastragen_kernels.tree.sources import Attended, Options, Source, Visibility, tile_bounds

_NO_KEYS = -1e30  # the normalizer of a query that has seen none. It is finite, so that subtracting it gives no NaN.


class TritonRoute:
    nats = math.log(2)

    def __init__(self, flash: Flash | None = None) -> None:
        self.flash = flash

    def forward(self, query: Tensor, sources: Sequence[Source], options: Options) -> Attended:
        tile = attention_tiles(query).forward
        output = torch.empty_like(query)
        normalizers = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        parts = [self._split(query, source, options) for source in sources]
        is_first = options.sinks is None and not any(part.rectangles for part in parts)
        if not is_first:  # the kernels go on from these as from an earlier source
            output.zero_()
            normalizers[:] = _NO_KEYS if options.sinks is None else options.sinks[:, None].float() / self.nats
        for key, value, rectangles, rest in parts:
            for queries, keys, is_causal in rectangles:
                assert self.flash is not None
                inputs = query[None, queries], key[None, keys], value[None, keys]
                part, part_normalizers = self.flash.forward(*inputs, options.scale, is_causal)
                merge_attention(output, normalizers, part[0], part_normalizers[0], queries.start)
            if rest is not None:
                visits = rest.planned(_keys_for_queries, tile.queries, tile.keys, options.window)
                own = Keys(key, value, rest.planned(_mask))
                add_attention(query, own, visits, *options[:3], output, normalizers, is_first)
                is_first = False
        return Attended(output, normalizers)

    def backward(
        self,
        query: Tensor,
        sources: Sequence[Source],
        options: Options,
        attended: Attended,
        upstream: Tensor,
        gradients: Sequence[Tensor],
    ) -> Tensor:
        _, by_query, by_key = attention_tiles(query)
        output, normalizers = attended
        parts = [self._split(query, source, options) for source in sources]
        is_first = not any(part.rectangles for part in parts)
        d_query = torch.empty_like(query) if is_first else torch.zeros_like(query)
        means = torch.empty_like(normalizers)
        for (key, value, rectangles, rest), gradient in zip(parts, gradients, strict=True):
            for queries, keys, is_causal in rectangles:
                assert self.flash is not None
                inputs = [query[None, queries], key[None, keys], value[None, keys]]
                merged = output[None, queries], (normalizers[None, :, queries] * self.nats).contiguous()
                found = self.flash.backward(inputs, *merged, upstream[None, queries], options.scale, is_causal)
                for total, part in zip((d_query[queries], *gradient[:, keys]), found, strict=True):
                    total += part[0]
            if rest is not None:
                own = Keys(key, value, rest.planned(_mask))
                visits = rest.planned(_keys_for_queries, by_query.queries, by_query.keys, options.window)
                add_query_gradients(
                    query, own, visits, *options[:3], output, normalizers, upstream, means, d_query, is_first
                )
                visits = rest.planned(_queries_for_keys, by_key.queries, by_key.keys, options.window)
                add_key_gradients(query, own, visits, *options[:3], normalizers, upstream, means, gradient)
                is_first = False
        return d_query

    def _split(self, query: Tensor, source: Source, options: Options) -> "_Parts":
        key, value, visibility = source
        if visibility.key_rows is not None:  # an engine's cache: each distinct key is gathered once, for one layer
            rows = visibility.planned(_rows)
            key = key.index_select(0, rows)
            value = value.index_select(0, rows)
        if self.flash is None or not suits_flash(query.dtype, query.shape[2], options.softcap):
            return _Parts(key, value, [], visibility)
        return _Parts(key, value, *visibility.planned(split_off_rectangles, options.window, self.flash.shortest_side))


class _Parts(NamedTuple):
    """A source's pairs, divided between FlashAttention and our kernels."""

    key: Tensor
    value: Tensor
    rectangles: list[Rectangle]
    rest: Visibility | None


def _rows(visibility: Visibility) -> Tensor:
    assert visibility.key_rows is not None
    return upload(visibility.key_rows, visibility.device)


def _mask(visibility: Visibility) -> Tensor:
    columns = visibility.first, visibility.stop, visibility.key_depths, visibility.query_depths
    return upload(np.concatenate(columns, dtype=np.int32), visibility.device)


def _keys_for_queries(visibility: Visibility, queries: int, keys: int, window: int | None) -> Tensor:
    some, whole = _coverage(visibility, queries, keys, window)
    return upload(_visits(some, whole), visibility.device)


def _queries_for_keys(visibility: Visibility, queries: int, keys: int, window: int | None) -> Tensor:
    some, whole = _coverage(visibility, queries, keys, window)
    return upload(_visits(some.T, whole.T), visibility.device)


def _coverage(
    visibility: Visibility, queries: int, keys: int, window: int | None
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    query_count = len(visibility.query_depths)
    key_count = len(visibility.key_depths)
    some, whole = visibility.coverage(tile_bounds(0, query_count, queries), tile_bounds(0, key_count, keys), window)
    # The padding of a short last tile has to be masked.
    whole[query_count // queries :] = False
    whole[:, key_count // keys :] = False
    return some, whole


def _visits(some: NDArray[np.bool_], whole: NDArray[np.bool_]) -> NDArray[np.int32]:
    """List the columns to visit for each row, in the form that the kernels take."""
    lists = np.stack([whole, some & ~whole], 1).reshape(-1, some.shape[1])
    bounds = len(lists) + 1 + np.concatenate([[0], lists.sum(1).cumsum()])
    return np.concatenate([bounds, lists.nonzero()[1]], dtype=np.int32)
