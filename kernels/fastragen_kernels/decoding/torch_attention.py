"""A decoding step's attention in PyTorch, reading each shared run of keys once.

A call for each run would cost more than its arithmetic, so runs of like shape are padded and stacked. Each gives its
queries a *part*, and a query's parts are merged by their log-sum-exp.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastragen_kernels.decoding.runs import Batch, Indices, number_parts, runs_of, spread

# These three count numbers of the cache. A stack's keys should still be in the processor's cache when they are read.
_STACK_SIZE = {"cpu": 600_000, "gpu": 64_000_000}
_CALL_COST = {"cpu": 100_000, "gpu": 20_000_000}  # what the calls for a stack take by themselves
_QUERY_COST = 1 / 16  # scoring a key against one more query head, as a share of reading it
_MOST_SCORES = 2**22
_SHORTEST_RUN = 16
_HIDDEN = -1e30  # finite, so that a query that sees none of a run's keys gets a part that loses to any other


class Stack(NamedTuple):
    queries: Tensor  # [runs, queries]; padding repeats a run's last
    parts: Tensor  # flat: where each of those puts its part, in [all queries, parts]
    keys: Tensor | slice  # rows of a pool that is seen as [slots × key heads, size], or consecutive slots
    mask: Tensor | None  # [runs, 1, queries, 1, keys], to add to the scores


class Stacks(NamedTuple):
    stacks: list[Stack]
    parts: int  # the most that a query has


def plan_stacks(batch: Batch, paths: NDArray, query: Tensor, key_heads: int, window: int | None) -> Stacks:
    """Plan for all layers that have this window, and a `query` of this shape. `paths` is the table, on the host."""
    _, heads, size = query.shape
    kind = "cpu" if query.is_cpu else "gpu"
    call_cost, stack_keys = (limit[kind] // (key_heads * size) for limit in (_CALL_COST, _STACK_SIZE))
    owners, numbers = spread(batch.queries)
    depths = (batch.lengths - batch.queries)[owners] + numbers
    runs = runs_of(batch, _SHORTEST_RUN)
    if batch.lengths.sum() - (runs.high - runs.low).sum() < 2 * call_cost:  # a further stack, and the merging
        runs = runs_of(batch, int(batch.lengths.max()))
    low = runs.low
    if window is not None:
        shallowest = np.array([depths[first:stop].min() for first, stop in zip(runs.first, runs.stop, strict=True)])
        low = np.maximum(low, shallowest - window + 1)

    spans = np.clip(_MOST_SCORES // (heads * (runs.stop - runs.first)), 1, max(1, stack_keys))
    counts = np.maximum(-((low - runs.high) // spans), 0)
    first_parts, part_counts = number_parts(runs, counts)
    owners, numbers = spread(counts)
    low = low[owners] + numbers * spans[owners]
    high = np.minimum(low + spans[owners], runs.high[owners])
    first, stop, starts = runs.first[owners], runs.stop[owners], runs.starts[owners]
    parts = int(part_counts.max())

    def send(array: NDArray) -> Tensor:
        return torch.from_numpy(array).to(query.device, non_blocking=True)

    def stack_of(own: Indices) -> Stack:
        queries = np.minimum(first[own, None] + np.arange((stop - first)[own].max()), stop[own, None] - 1)
        steps = low[own, None] + np.arange((high - low)[own].max())
        # Padding repeats the last key, since other slots may hold NaN, which no mask would hide.
        slots = paths[starts[own, None] + np.minimum(steps, high[own, None] - 1)].astype(np.int64)
        if len(own) == 1 and (np.diff(slots) == 1).all():
            keys: Tensor | slice = slice(int(slots[0, 0]), int(slots[0, -1]) + 1)
        else:
            keys = send((slots[:, None] * key_heads + np.arange(key_heads)[:, None]).ravel())
        is_hidden = steps[:, None] > np.minimum(depths[queries], high[own, None] - 1)[..., None]
        if window is not None:
            is_hidden |= steps[:, None] <= depths[queries][..., None] - window
        mask = send(is_hidden[:, None, :, None] * np.float32(_HIDDEN)) if is_hidden.any() else None
        places = queries * parts + (first_parts[owners] + numbers)[own, None]
        return Stack(send(queries), send(places.ravel()), keys, mask)

    alike = _alike((stop - first) * (heads // key_heads), high - low, call_cost, stack_keys, _MOST_SCORES // key_heads)
    return Stacks([stack_of(own) for own in alike], parts)


def _alike(rows: Indices, keys: Indices, call_cost: int, most_keys: int, most_scores: int) -> Iterator[Indices]:
    """Yield the indices of the runs in each stack. A stack ends where its padding would cost more than another."""
    order = np.lexsort((-keys, -np.log2(rows).astype(int)))
    while len(order):
        counts = np.arange(1, len(order) + 1)
        tallest, longest = np.maximum.accumulate(rows[order]), np.maximum.accumulate(keys[order])
        needed = (keys[order] * (1 + _QUERY_COST * rows[order])).cumsum()
        padding = counts * longest * (1 + _QUERY_COST * tallest) - needed
        fits = (padding <= call_cost) & (counts * longest <= most_keys) & (counts * longest * tallest <= most_scores)
        own, order = np.split(order, [max(1, fits.sum())])
        yield own


def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: Stacks,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`query` is [queries, heads, size], and the cache's pools are [slots, key heads, size]."""
    count, heads, size = query.shape
    scaled = query.to(torch.promote_types(query.dtype, torch.float32)) * scale
    if plan.parts == 1 and sinks is None:
        output = torch.empty_like(scaled, memory_format=torch.contiguous_format)
        for stack in plan.stacks:
            output.index_copy_(0, stack.parts, _attend(scaled, keys, values, stack, softcap, False)[0])
        return output.to(query.dtype)

    parts = scaled.new_zeros(count * plan.parts, heads, size)
    normalizers = scaled.new_full((count * plan.parts, heads, 1), _HIDDEN)
    for stack in plan.stacks:
        for whole, own in zip((parts, normalizers), _attend(scaled, keys, values, stack, softcap, True), strict=True):
            whole.index_copy_(0, stack.parts, own)
    normalizers = normalizers.view(count, plan.parts, heads, 1)
    if sinks is not None:
        normalizers = torch.cat([normalizers, sinks.to(scaled.dtype)[:, None].expand(count, 1, heads, 1)], 1)
    shares = normalizers.softmax(1)[:, : plan.parts]
    return parts.view(count, plan.parts, heads, size).mul_(shares).sum(1).to(query.dtype)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, stack: Stack, softcap: float | None, with_normalizers: bool
) -> list[Tensor]:
    """Return the stack's outputs, and perhaps their log-sum-exps, each as [runs × queries, heads, its size]."""
    runs, queries = stack.queries.shape
    _, key_heads, size = keys.shape

    def read(pool: Tensor) -> Tensor:
        if isinstance(stack.keys, slice):
            return pool[stack.keys].transpose(0, 1).to(query.dtype)
        return pool.view(-1, size).index_select(0, stack.keys).view(runs * key_heads, -1, size).to(query.dtype)

    rows = query.index_select(0, stack.queries.view(-1)).view(runs, queries, key_heads, -1).transpose(1, 2)
    scores = torch.bmm(rows.reshape(runs * key_heads, -1, size), read(keys).mT)
    if softcap is not None:
        scores.div_(softcap).tanh_().mul_(softcap)
    if stack.mask is not None:
        scores.view(runs, key_heads, queries, -1, scores.shape[2]).add_(stack.mask)
    weights = scores.softmax(2)
    results = [torch.bmm(weights, read(values))]
    if with_normalizers:  # from the likeliest key, which spares a second pass of exponentials
        results.append(scores.amax(2, keepdim=True) - weights.amax(2, keepdim=True).log_())
    return [
        result.view(runs, key_heads, queries, -1).transpose(1, 2).reshape(runs * queries, -1, result.shape[2])
        for result in results
    ]
