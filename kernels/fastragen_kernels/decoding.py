"""One decoding step, of attention over a KV cache or of a linear recurrence. Importing this needs Triton.

All lengths are read from the device, so a CUDA graph that holds these launches serves any of them. Attention splits
a sequence's keys among several programs, so that a few sequences still fill a GPU, and a second kernel merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastragen_kernels.tree.attention_kernels import NO_PEAK, dot
from fastragen_kernels.triton_runtime import INTERPRETED, on_device_of

_PROGRAMS = 16 if INTERPRETED else 512
_MOST_SPLITS = 32
_TILE_BYTES = 2**14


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
    sequences, heads, size = query.shape
    key_heads = key.shape[1]
    group = heads // key_heads
    splits = min(_MOST_SPLITS, triton.cdiv(_PROGRAMS, sequences * key_heads))
    out = torch.empty_like(query)
    parts = query.new_empty(sequences, heads, splits, size, dtype=torch.float32)
    normalizers = parts.new_empty(sequences, heads, splits)
    block_group, block_size = (max(16, triton.next_power_of_2(count)) for count in (group, size))
    block_keys = min(128, max(16, _TILE_BYTES // (block_size * query.element_size())))
    with on_device_of(query):
        decode_attention_kernel[sequences, key_heads, splits](
            *(query, key.contiguous(), value.contiguous(), slots, starts, positions, parts, normalizers, scale),
            *(window or 2**30, softcap, key_heads, group, size, block_group, block_size, block_keys),
            num_warps=4,
            num_stages=3,
            enable_fp_fusion=True,
        )
        merge_splits_kernel[(sequences * heads,)](
            parts, normalizers, sinks, out, splits, heads, size, block_size, _MOST_SPLITS, enable_fp_fusion=True
        )
    return out


@torch.library.custom_op("fastragen::decode_recurrence", mutates_args=("states",))
def decode_recurrence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    rate: Tensor | None,
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> Tensor:
    """Sequence b goes from `states[sources[b]]` to `states[targets[b]]`. No target may be a source.

    `states` is fp32 [rows, heads, key size, value size], and the rows are int64. With a `rate`, this is the gated delta
    rule on normalized queries and keys. Without, it is Mamba2's recurrence.
    """
    _, heads, key_size, value_size = states.shape
    inputs = (None if tensor is None else tensor.contiguous() for tensor in (query, key, value, log_decay, rate))
    out = value.new_empty(value.shape)
    block_key = triton.next_power_of_2(key_size)
    block_value = min(triton.next_power_of_2(value_size), max(8, 4096 // block_key))
    with on_device_of(query):
        decode_recurrence_kernel[len(query), heads, triton.cdiv(value_size, block_value)](
            *inputs, states, sources, targets, out, heads, key_size, value_size, block_key, block_value, num_warps=4
        )
    return out


# These two are rows of one small tensor, so how they are aligned changes with the batch.
@triton.jit(do_not_specialize_on_alignment=["starts", "positions"])
def decode_attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    normalizers: tl.tensor,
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
    """A program takes a split of one sequence and one key head, with the query heads that share it as a tile's rows."""
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    split = tl.program_id(2)
    members = tl.arange(0, BLOCK_GROUP)
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    own = (sequence * KEY_HEADS + head) * GROUP + members
    is_own = (members < GROUP)[:, None] & (dims < SIZE)
    q = tl.load(query + own[:, None] * SIZE + dims, is_own, 0.0)
    slots += tl.load(starts + sequence)
    length = tl.load(positions + sequence).to(tl.int32) + 1
    seen = tl.minimum(length, WINDOW)
    span = tl.cdiv(seen, tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS
    start = length - seen + split * span
    end = tl.minimum(start + span, length)
    peak = tl.full([BLOCK_GROUP], NO_PEAK, tl.float32)
    total = tl.full([BLOCK_GROUP], 1, tl.float32)
    result = tl.zeros([BLOCK_GROUP, BLOCK_SIZE], tl.float32)
    for first in range(start, end, BLOCK_KEYS):
        steps = first + tl.arange(0, BLOCK_KEYS)
        rows = tl.load(slots + steps, steps < end, 0).to(tl.int64)[:, None]
        cells = (rows * KEY_HEADS + head) * SIZE + dims
        is_cell = (steps < end)[:, None] & (dims < SIZE)
        k = tl.load(key + cells, is_cell, 0.0)
        v = tl.load(value + cells, is_cell, 0.0)
        scores = dot(q, tl.trans(k), None, "ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        scores = tl.where((steps < end)[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        result = dot(weights, v, result * decay[:, None], "ieee")
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
    own = own * tl.num_programs(2) + split
    tl.store(parts + own[:, None] * SIZE + dims, result / total[:, None], is_own)
    tl.store(normalizers + own, peak + tl.log(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    parts: tl.tensor,
    normalizers: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """A program takes one query head of one sequence."""
    own = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, BLOCK_SPLITS)
    dims = tl.arange(0, BLOCK_SIZE)
    rows = own * splits + numbers
    scores = tl.load(normalizers + rows, numbers < splits, float("-inf"))
    results = tl.load(parts + rows[:, None] * SIZE + dims, (numbers < splits)[:, None] & (dims < SIZE), 0.0)
    peak = tl.max(scores)
    weights = tl.exp(scores - peak)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + own % HEADS).to(tl.float32) - peak)
    result = tl.sum(results * weights[:, None], 0) / total
    tl.store(out + own * SIZE + dims, result.to(out.dtype.element_ty), dims < SIZE)


# These two are rows of one small tensor, so how they are aligned changes with the batch.
@triton.jit(do_not_specialize_on_alignment=["sources", "targets"])
def decode_recurrence_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    rate: tl.tensor,
    states: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """A program takes some columns of one head's state, which do not depend on the other columns."""
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    own = sequence * HEADS + head
    rows = tl.arange(0, BLOCK_KEY)
    columns = tl.program_id(2) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    q = tl.load(query + own * KEY_SIZE + rows, rows < KEY_SIZE, 0.0).to(tl.float32)
    k = tl.load(key + own * KEY_SIZE + rows, rows < KEY_SIZE, 0.0).to(tl.float32)
    added = tl.load(value + own * VALUE_SIZE + columns, columns < VALUE_SIZE, 0.0).to(tl.float32)
    cells = (head * KEY_SIZE + rows[:, None]) * VALUE_SIZE + columns[None, :]
    is_cell = (rows < KEY_SIZE)[:, None] & (columns < VALUE_SIZE)[None, :]
    state = tl.load(states + tl.load(sources + sequence) * (HEADS * KEY_SIZE * VALUE_SIZE) + cells, is_cell, 0.0)
    state *= tl.exp(tl.load(log_decay + own).to(tl.float32))
    if rate is not None:
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        added = (added - tl.sum(state * k[:, None], 0)) * tl.load(rate + own).to(tl.float32)
    state += k[:, None] * added[None, :]
    tl.store(states + tl.load(targets + sequence) * (HEADS * KEY_SIZE * VALUE_SIZE) + cells, state, is_cell)
    result = tl.sum(state * q[:, None], 0)
    tl.store(out + own * VALUE_SIZE + columns, result.to(out.dtype.element_ty), columns < VALUE_SIZE)
