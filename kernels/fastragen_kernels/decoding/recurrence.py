"""One token of a linear recurrence for each sequence, from state to state in a pool. Importing this needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastragen_kernels.triton_runtime import on_device_of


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
    """Sequence b goes from `states[sources[b]]` to `states[targets[b]]`. No target may be another's source.

    A sequence whose target is its source is padding: its output is 0, and no state is touched.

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
    source = tl.load(sources + sequence)
    target = tl.load(targets + sequence)
    if source == target:
        tl.store(out + own * VALUE_SIZE + columns, 0.0, columns < VALUE_SIZE)
        return
    q = tl.load(query + own * KEY_SIZE + rows, rows < KEY_SIZE, 0.0).to(tl.float32)
    k = tl.load(key + own * KEY_SIZE + rows, rows < KEY_SIZE, 0.0).to(tl.float32)
    added = tl.load(value + own * VALUE_SIZE + columns, columns < VALUE_SIZE, 0.0).to(tl.float32)
    cells = (head * KEY_SIZE + rows[:, None]) * VALUE_SIZE + columns[None, :]
    is_cell = (rows < KEY_SIZE)[:, None] & (columns < VALUE_SIZE)[None, :]
    state = tl.load(states + source * (HEADS * KEY_SIZE * VALUE_SIZE) + cells, is_cell, 0.0)
    state *= tl.exp(tl.load(log_decay + own).to(tl.float32))
    if rate is not None:
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        added = (added - tl.sum(state * k[:, None], 0)) * tl.load(rate + own).to(tl.float32)
    state += k[:, None] * added[None, :]
    tl.store(states + target * (HEADS * KEY_SIZE * VALUE_SIZE) + cells, state, is_cell)
    result = tl.sum(state * q[:, None], 0)
    tl.store(out + own * VALUE_SIZE + columns, result.to(out.dtype.element_ty), columns < VALUE_SIZE)
