"""A decoding step's attention in Triton, reading each shared run of keys once. Importing this needs Triton.

A program stacks the queries below a run, with the heads that share a key head, as the rows of one matmul, as in
Hydragen (Juravsky et al. 2024). It writes a *part* for each: the output over its keys, and their log-sum-exp. A second
kernel merges each query's parts. All that varies between steps is read from the device, so one graph serves any plan.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastragen_kernels.decoding import plan as plans
from fastragen_kernels.head.triton_backend import tiles
from fastragen_kernels.tree.attention_kernels import NO_PEAK, dot
from fastragen_kernels.triton_runtime import INTERPRETED, on_device_of

_HEADER = tl.constexpr(plans.HEADER)
_FIELDS = tl.constexpr(len(plans.READ_FIELDS))
_KEY_TILE_BYTES = 2**14
_QUERY_TILE = 2**14  # numbers
_PARTS_AT_ONCE = 16


@torch.library.custom_op("fastragen::store_keys", mutates_args=("keys", "values"))
def store_keys(key: Tensor, value: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """Write [tokens, key heads, size] into those `slots` of the cache's two pools that are not negative."""
    key, value = _with_whole_rows(key), _with_whole_rows(value)
    width = key.shape[1] * key.shape[2]
    block = min(1024, triton.next_power_of_2(width))
    with on_device_of(key):
        store_keys_kernel[len(key), triton.cdiv(width, block)](
            key, value, slots, keys, values, key.stride(0), value.stride(0), width, block
        )


@torch.library.custom_op("fastragen::decode_attention", mutates_args=())
def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    paths: Tensor,
    depths: Tensor,
    plan: Tensor,
    planned_group: int,
    planned_key_heads: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`query` is [queries, heads, size], and the cache's pools are [slots, key heads, size].

    Query i sees its path's keys up to `depths[i]`. `plan` is from `plan_reads`, for a `Tiling` of the planned heads.
    Queries that it leaves out are padding, and get zeros. `sinks` has a score for each head, of a key whose value is 0.
    """
    query = _with_whole_rows(query)
    queries, heads, size = query.shape
    key_heads = keys.shape[1]
    group = heads // key_heads
    tiling = plans.Tiling(queries, planned_group, planned_key_heads)
    out = query.new_empty(query.shape)
    parts = query.new_empty(tiling.most_parts, heads, size, dtype=torch.float32)
    normalizers = parts.new_empty(tiling.most_parts, heads)
    block_size = max(16, triton.next_power_of_2(size))
    chip = tiles.chip_of(query.device)
    key_tile_bytes = _KEY_TILE_BYTES // (1 if chip in ("sm90", "sm100") else 2)
    block_keys = min(64, max(16, key_tile_bytes // (block_size * query.element_size())))
    # In fp32 the products run without the matrix units, and a wide tile would not fit the registers.
    wide_rows = plans.NARROW_ROWS if query.element_size() == 4 else min(plans.WIDE_ROWS, _QUERY_TILE // block_size)
    launches = (tiling.wide, wide_rows, plans.WIDE_PROGRAMS), (tiling.narrow, plans.NARROW_ROWS, plans.NARROW_PROGRAMS)
    with on_device_of(query):
        for kind, (tile_queries, rows, programs) in enumerate(launches):
            decode_attention_kernel[(1 if INTERPRETED else programs,)](
                *(query, keys, values, paths, depths, plan, parts, normalizers, query.stride(0), scale, kind),
                *(window or 2**30, softcap, key_heads, group, size, triton.cdiv(tile_queries * group, rows)),
                *(rows, block_size, block_keys),
                num_warps=8 if rows * block_size > 4096 else 4,
                # Two stages go to the slots, which have to arrive before their keys can be asked for.
                num_stages=1 if chip == "other" else 5,
                enable_fp_fusion=True,
            )
        merge_parts_kernel[queries, heads](
            parts, normalizers, plan, sinks, out, heads, size, block_size, _PARTS_AT_ONCE, enable_fp_fusion=True
        )
    return out


def _with_whole_rows(tensor: Tensor) -> Tensor:
    """Return [tokens, heads, size] with each token's numbers together. A slice of a wider matmul is so already."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()


@triton.jit(do_not_specialize_on_alignment=["slots"])
def store_keys_kernel(
    key: tl.tensor,
    value: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + token)
    if slot < 0:
        return
    is_stored = columns < WIDTH
    tl.store(keys + slot * WIDTH + columns, tl.load(key + token * key_stride + columns, is_stored), is_stored)
    tl.store(values + slot * WIDTH + columns, tl.load(value + token * value_stride + columns, is_stored), is_stored)


# `depths` is a row of one small tensor, so how it is aligned changes with the batch.
@triton.jit(do_not_specialize_on_alignment=["depths"])
def decode_attention_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    paths: tl.tensor,
    depths: tl.tensor,
    plan: tl.tensor,
    parts: tl.tensor,
    normalizers: tl.tensor,
    query_stride: tl.tensor,
    scale: tl.tensor,
    KIND: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """The programs take the reads of one `KIND` in turn, a key head at a time. A read's rows fill up to `TILES`."""
    reads = tl.load(plan + KIND)
    jobs = (tl.load(plan + KIND + 1) - reads) // _FIELDS * (KEY_HEADS * TILES)
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        read = plan + reads + job // (KEY_HEADS * TILES) * _FIELDS
        key_head = job // TILES % KEY_HEADS
        rows = job % TILES * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        is_row = rows < tl.load(read + 1) * GROUP
        queries = tl.load(read) + rows // GROUP
        heads = key_head * GROUP + rows % GROUP
        is_own = is_row[:, None] & (dims < SIZE)
        q = tl.load(query + (queries * query_stride + heads * SIZE)[:, None] + dims, is_own, 0.0)
        depth = tl.load(depths + queries, is_row, -1).to(tl.int32)

        path = paths + tl.load(read + 2)
        low = tl.maximum(tl.load(read + 3), tl.min(tl.where(is_row, depth, 2**30)) - WINDOW + 1)
        high = tl.minimum(tl.load(read + 4), tl.max(depth) + 1)
        span = tl.cdiv(tl.maximum(high - low, 0), tl.load(read + 6))
        start = low + tl.load(read + 5) * span
        end = tl.minimum(start + span, high)

        peak = tl.full([BLOCK_ROWS], NO_PEAK, tl.float32)
        total = tl.full([BLOCK_ROWS], 1, tl.float32)
        result = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32)
        last_seen = tl.minimum(depth, end - 1)
        for first in range(start, end, BLOCK_KEYS):
            steps = first + tl.arange(0, BLOCK_KEYS)
            slots = tl.load(path + steps, steps < end, 0).to(tl.int64)[:, None]
            cells = (slots * KEY_HEADS + key_head) * SIZE + dims
            is_cell = (steps < end)[:, None] & (dims < SIZE)
            k = tl.load(keys + cells, is_cell, 0.0)
            v = tl.load(values + cells, is_cell, 0.0)
            scores = dot(q, tl.trans(k), None, "ieee") * scale
            if SOFTCAP is not None:
                scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
            is_seen = steps[None, :] <= last_seen[:, None]
            if WINDOW < 2**30:
                is_seen &= steps[None, :] > (depth - WINDOW)[:, None]
            scores = tl.where(is_seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp(scores - new_peak[:, None])
            decay = tl.exp(peak - new_peak)
            result = dot(weights, v, result * decay[:, None], "ieee")
            peak = new_peak
            total = total * decay + tl.sum(weights, 1)

        part = tl.load(plan + _HEADER + queries, is_row, 0) + tl.load(read + 7)
        own = part.to(tl.int64) * (KEY_HEADS * GROUP) + heads
        tl.store(parts + own[:, None] * SIZE + dims, result / total[:, None], is_own)
        tl.store(normalizers + own, peak + tl.log(total), is_row)


@triton.jit
def merge_parts_kernel(
    parts: tl.tensor,
    normalizers: tl.tensor,
    plan: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> None:
    """A program takes one head of one query."""
    query = tl.program_id(0)
    head = tl.program_id(1)
    dims = tl.arange(0, BLOCK_SIZE)
    end = tl.load(plan + _HEADER + query + 1)
    peak = tl.full([], NO_PEAK, tl.float32) if sinks is None else tl.load(sinks + head).to(tl.float32)
    total = tl.full([], 1, tl.float32)
    result = tl.zeros([BLOCK_SIZE], tl.float32)
    for first in range(tl.load(plan + _HEADER + query), end, BLOCK_PARTS):
        numbers = first + tl.arange(0, BLOCK_PARTS)
        own = numbers.to(tl.int64) * HEADS + head
        scores = tl.load(normalizers + own, numbers < end, float("-inf"))
        outputs = tl.load(parts + own[:, None] * SIZE + dims, (numbers < end)[:, None] & (dims < SIZE), 0.0)
        new_peak = tl.maximum(peak, tl.max(scores))
        weights = tl.exp(scores - new_peak)
        decay = tl.exp(peak - new_peak)
        result = result * decay + tl.sum(outputs * weights[:, None], 0)
        total = total * decay + tl.sum(weights)
        peak = new_peak
    tl.store(out + (query * HEADS + head) * SIZE + dims, (result / total).to(out.dtype.element_ty), dims < SIZE)
