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
from torch.nn.functional import embedding_bag

from fastragen_kernels.decoding.runs import Batch, Indices, number_parts, runs_of, spread

# These two count the keys' numbers. A gathered stack should still be in the processor's cache when it is read.
_STACK_SIZE = {"cpu": 1_500_000, "gpu": 64_000_000}
_CALL_COST = {"cpu": 200_000, "gpu": 20_000_000}  # what the calls for a stack take by themselves
_QUERY_COST = 1 / 16  # scoring a key against one more query head, as a share of reading it
_MOST_SCORES = 2**22
_SHORTEST_RUN = 16
_HIDDEN = -1e30  # finite, so that a query that sees none of a run's keys gets a part that loses to any other


class Stack(NamedTuple):
    queries: Tensor  # [runs, queries]; padding repeats a run's last
    parts: Tensor  # flat: where each of those puts its part, in [all queries, parts]
    keys: Tensor | slice  # rows of a pool that is seen as [slots × key heads, size], or consecutive slots
    bags: Tensor | None  # on a CPU, if each run has one query: the same rows again for each of its heads
    mask: Tensor  # to add to the scores, which are [runs × key heads, queries × the heads that share one, keys]


class Stacks(NamedTuple):
    stacks: list[Stack]
    parts: int  # the most that a query has
    is_plain: bool  # whether one stack has each query once, in order


def plan_stacks(batch: Batch, paths: NDArray, query: Tensor, key_heads: int, window: int | None) -> Stacks:
    """Plan for all layers that have this window, and a `query` of this shape. `paths` is the table, on the host."""
    _, heads, size = query.shape
    dtype = torch.promote_types(query.dtype, torch.float32)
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
        bags = None
        if len(own) == 1 and (np.diff(slots) == 1).all():
            keys: Tensor | slice = slice(int(slots[0, 0]), int(slots[0, -1]) + 1)
        else:
            rows = slots[:, None] * key_heads + np.arange(key_heads)[:, None]
            keys = send(rows.ravel())
            if kind == "cpu" and query.dtype == dtype and queries.shape[1] == 1:
                bags = send(rows.repeat(heads // key_heads, 1).reshape(-1, rows.shape[2]))
        is_hidden = steps[:, None] > np.minimum(depths[queries], high[own, None] - 1)[..., None]
        if window is not None:
            is_hidden |= steps[:, None] <= depths[queries][..., None] - window
        mask = query.new_zeros((), dtype=dtype)
        if is_hidden.any():
            mask = send(is_hidden.repeat(heads // key_heads, 1).repeat(key_heads, 0)).to(dtype).mul_(_HIDDEN)
        places = queries * parts + (first_parts[owners] + numbers)[own, None]
        return Stack(send(queries), send(places.ravel()), keys, bags, mask)

    alike = _alike((stop - first) * (heads // key_heads), high - low, call_cost, stack_keys, _MOST_SCORES // key_heads)
    stacks = [stack_of(np.sort(own)) for own in alike]
    return Stacks(stacks, parts, len(stacks) == parts == 1 and stacks[0].queries.numel() == len(depths))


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
    wide = query.to(plan.stacks[0].mask.dtype)
    if plan.is_plain and sinks is None:
        return _attend(wide, keys, values, plan.stacks[0], scale, softcap, False)[0].to(query.dtype)

    is_merged = plan.parts > 1 or sinks is not None
    results = [wide.new_zeros(count * plan.parts, heads, size)]
    results += [wide.new_full((count * plan.parts, heads, 1), _HIDDEN)] if is_merged else []
    for stack in plan.stacks:
        own = _attend(wide.index_select(0, stack.queries.view(-1)), keys, values, stack, scale, softcap, is_merged)
        for whole, part in zip(results, own, strict=True):
            whole.index_copy_(0, stack.parts, part)
    if not is_merged:
        return results[0].to(query.dtype)
    parts, normalizers = (result.view(count, plan.parts, heads, -1) for result in results)
    if sinks is not None:
        normalizers = torch.cat([normalizers, sinks.to(wide.dtype)[:, None].expand(count, 1, heads, 1)], 1)
    return parts.mul_(normalizers.softmax(1)[:, : plan.parts]).sum(1).to(query.dtype)


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    stack: Stack,
    scale: float,
    softcap: float | None,
    with_normalizers: bool,
) -> list[Tensor]:
    """Return the outputs of the stack's queries, and perhaps their log-sum-exps, each as [queries, heads, its size]."""
    runs, queries = stack.queries.shape
    _, key_heads, size = keys.shape

    def read(pool: Tensor) -> Tensor:
        if isinstance(stack.keys, slice):
            return pool[stack.keys].transpose(0, 1).to(query.dtype)
        return pool.view(-1, size).index_select(0, stack.keys).view(runs * key_heads, -1, size).to(query.dtype)

    if queries > 1:
        query = query.reshape(runs, queries, key_heads, -1).transpose(1, 2)
    rows = query.reshape(runs * key_heads, -1, size)
    if softcap is None:
        scores = torch.baddbmm(stack.mask, rows, read(keys).mT, alpha=scale)
    else:
        scores = torch.bmm(rows, read(keys).mT).mul_(scale / softcap).tanh_().mul_(softcap).add_(stack.mask)
    weights = scores.softmax(2)
    if stack.bags is None:
        results = [torch.bmm(weights, read(values))]
    else:  # this sums the values where they lie, which is twice as fast as gathering them
        shares = weights.flatten(0, 1)
        results = [embedding_bag(stack.bags, values.view(-1, size), mode="sum", per_sample_weights=shares)]
    if with_normalizers:  # from the likeliest key, which spares a second pass of exponentials
        results.append(scores.amax(2, keepdim=True) - weights.amax(2, keepdim=True).log_())
    sizes = [result.shape[-1] for result in results]
    if queries > 1:
        results = [result.view(runs, key_heads, queries, -1).transpose(1, 2) for result in results]
    return [result.reshape(runs * queries, -1, size) for result, size in zip(results, sizes, strict=True)]
