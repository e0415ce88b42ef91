"""Attention in Triton. The kernels are told which tiles hold a visible pair, and visit no others."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastragen.model.attention.sources import Attended, Options, Source, Visibility, tile_bounds
from fastragen.model.transfer import upload
from fastragen_kernels.attention import Keys, add_attention, add_key_gradients, add_query_gradients, attention_tiles


class TritonRoute:
    nats = math.log(2)

    def forward(self, query: Tensor, sources: Sequence[Source], options: Options) -> Attended:
        tile = attention_tiles(query).forward
        output = torch.empty_like(query)
        normalizers = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        if options.sinks is not None:  # the kernel goes on from them as from an earlier source
            output.zero_()
            normalizers.copy_(options.sinks[:, None].float() / self.nats)
        for index, source in enumerate(sources):
            visits = source.visibility.planned(_keys_for_queries, tile.queries, tile.keys, options.window)
            is_first = index == 0 and options.sinks is None
            add_attention(query, _keys(source), visits, *options[:3], output, normalizers, is_first)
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
        d_query = torch.empty_like(query)
        means = torch.empty_like(normalizers)
        for index, (source, gradient) in enumerate(zip(sources, gradients, strict=True)):
            keys = _keys(source)
            visits = source.visibility.planned(_keys_for_queries, by_query.queries, by_query.keys, options.window)
            add_query_gradients(
                query, keys, visits, *options[:3], output, normalizers, upstream, means, d_query, is_first=index == 0
            )
            visits = source.visibility.planned(_queries_for_keys, by_key.queries, by_key.keys, options.window)
            add_key_gradients(query, keys, visits, *options[:3], normalizers, upstream, means, gradient)
        return d_query


def _keys(source: Source) -> Keys:
    key, value, visibility = source
    if visibility.key_rows is not None:  # an engine's cache: each distinct key is gathered once, for one layer
        rows = visibility.planned(_rows)
        key = key.index_select(0, rows)
        value = value.index_select(0, rows)
    return Keys(key, value, visibility.planned(_mask))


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
