"""Attention for one new token a sequence, which reads keys and values where they lie in the cache.

All lengths are read from the device, so a CUDA graph that holds this launch serves any of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastragen_kernels._triton import on_device_of
from fastragen_kernels._triton.attention_kernels import dot


# These two are rows of one small tensor, so how they are aligned changes with the batch.
@triton.jit(do_not_specialize_on_alignment=["starts", "positions"])
def decode_attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A program takes one sequence and one key head, with the query heads that share it as the rows of a tile."""
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    members = tl.arange(0, BLOCK_GROUP)[:, None]
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    own = ((sequence * KEY_HEADS + head) * GROUP + members) * SIZE + dims
    is_own = (members < GROUP) & (dims < SIZE)
    q = tl.load(query + own, is_own, 0.0)
    slots += tl.load(starts + sequence)
    end = tl.load(positions + sequence).to(tl.int32) + 1
    peak = tl.full([BLOCK_GROUP], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_GROUP], tl.float32)
    if sinks is not None:
        rows_of_tile = tl.arange(0, BLOCK_GROUP)
        peak = tl.load(sinks + head * GROUP + rows_of_tile, rows_of_tile < GROUP, 0.0).to(tl.float32)
        total += 1.0
    result = tl.zeros([BLOCK_GROUP, BLOCK_SIZE], tl.float32)
    for first in range(tl.maximum(end - WINDOW, 0), end, BLOCK_KEYS):
        steps = first + tl.arange(0, BLOCK_KEYS)
        rows = tl.load(slots + steps, steps < end, 0).to(tl.int64)[:, None]
        cells = (rows * KEY_HEADS + head) * SIZE + dims
        is_cell = (steps < end)[:, None] & (dims < SIZE)
        scores = dot(q, tl.trans(tl.load(key + cells, is_cell, 0.0)), None, "ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        scores = tl.where((steps < end)[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        v = tl.load(value + cells, is_cell, 0.0)
        result = result * decay[:, None] + dot(weights, v, None, "ieee")
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
    tl.store(out + own, (result / total[:, None]).to(out.dtype.element_ty), is_own)


@torch.library.custom_op("fastragen::decode_attention", mutates_args=())
def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`query` is [B, heads, size], and the cache [slots, key heads, size].

    Sequence b's keys are in the rows `slots[starts[b] : starts[b] + positions[b] + 1]`. `sinks` has a score for each
    head, of a further key whose value is 0.
    """
    query = query.contiguous()
    (_, key_heads, size) = key.shape
    group = query.shape[1] // key_heads
    out = torch.empty_like(query)
    block_group, block_size = (max(16, triton.next_power_of_2(count)) for count in (group, size))
    block_keys = min(64, max(16, 2**14 // (block_size * query.element_size())))  # a tile of 16 KiB at most
    with on_device_of(query):
        decode_attention_kernel[len(query), key_heads](
            *(query, key.contiguous(), value.contiguous(), slots, starts, positions, sinks, out, scale),
            *(window or 2**30, softcap, key_heads, group, size, block_group, block_size, block_keys),
            num_warps=4,
            num_stages=2,
            enable_fp_fusion=True,
        )
    return out
