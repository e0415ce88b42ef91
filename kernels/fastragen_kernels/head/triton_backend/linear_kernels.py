"""The fused head's kernels. `hidden` and `weight` are tensor descriptors or pointers, as the tile says."""

import triton
import triton.language as tl

from fastragen_kernels.head.triton_backend.softmax import (
    LEAST_PEAK,
    LOG2_E,
    absorb,
    gradient,
    shift,
    store_statistics,
    to_logprobs,
)
from fastragen_kernels.triton_runtime import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
_BAND = tl.constexpr(16)
_LEAST_FP16 = tl.constexpr(-60000.0)


@triton.jit
def _place(tokens: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and its slice. Programs sweep a band of rows at a time, which then stays in L2."""
    blocks = tl.cdiv(tokens, ROWS)
    per_band = _BAND * (tl.num_programs(0) // blocks)
    first_block = tl.program_id(0) // per_band * _BAND
    within = tl.program_id(0) % per_band
    height = tl.minimum(blocks - first_block, _BAND)
    return (first_block + within % height) * ROWS, within // height


@triton.jit
def _penalties(
    masks: tl.tensor, first_column: tl.tensor, vocab: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """0 for a tile's allowed tokens, and −inf for the others. A row's word is loaded once, for all its 32 columns."""
    offsets = tl.arange(0, COLUMNS)[None, :]
    words = tl.zeros([ROWS, COLUMNS], tl.int32)
    for number in tl.static_range(COLUMNS // 32):
        word = tl.load(masks + tl.minimum(first_column // 32 + number, (vocab - 1) // 32))
        words = tl.where(offsets // 32 == number, word[:, None], words)
    return tl.where((words >> (offsets % 32)) & 1 != 0, 0.0, float("-inf"))


@triton.jit
def _logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    allowed: tl.tensor,
    allowed_stride: tl.tensor,
    softcap: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """One fp32 tile, before temperature. Rows and columns past the end hold something meaningless."""
    columns = tl.minimum(first_column + tl.arange(0, COLUMNS), vocab - 1)
    if not DESCRIPTORS:
        depth = tl.arange(0, DEPTH)
        rows = tl.minimum(first_row + tl.arange(0, ROWS), tokens - 1)
        left = hidden + rows.to(tl.int64)[:, None] * WIDTH + depth[None, :]
        right = weight + columns.to(tl.int64)[None, :] * WIDTH + depth[:, None]
    logits = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if DESCRIPTORS:
            x = hidden.load([first_row, start])
            w = weight.load([first_column, start]).T
        elif WIDTH % DEPTH == 0:
            x = tl.load(left + start)
            w = tl.load(right + start)
        else:
            inside = start + depth < WIDTH
            x = tl.load(left + start, inside[None, :], 0.0)
            w = tl.load(right + start, inside[:, None], 0.0)
        if _INTERPRETED:  # its bf16 dot is silently wrong
            x = x.to(tl.float32)
            w = w.to(tl.float32)
        logits = tl.dot(x, w, logits, input_precision=PRECISION)
    if bias is not None:
        logits += tl.load(bias + columns).to(tl.float32)[None, :]
    if softcap is not None:
        decay = tl.exp(tl.abs(logits) * (-2.0 / softcap))
        logits = tl.where(logits < 0, -softcap, softcap) * tl.fdiv(1.0 - decay, 1.0 + decay)
    if allowed is not None:
        masks = allowed + tl.minimum(first_row + tl.arange(0, ROWS), tokens - 1).to(tl.int64) * allowed_stride
        logits += _penalties(masks, first_column, vocab, ROWS, COLUMNS)
    return logits


@triton.jit
def _head_gradient(
    logprobs: tl.tensor,
    is_label: tl.tensor,
    terms: tl.tensor,
    stride: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
) -> tl.tensor:
    result = gradient(logprobs, is_label, terms, stride)
    if softcap is not None:
        offset = tl.load(terms) * inverse_temperature + tl.load(terms + stride)
        tanh = (logprobs + offset[:, None]) * (1.0 / (softcap * inverse_temperature))
        result *= tl.maximum(1.0 - tanh * tanh, 0.0)  # a banned token's would be −inf
    return result


@triton.jit(do_not_specialize=["tokens", "slice_tiles"])
def summarize_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    allowed: tl.tensor,
    allowed_stride: tl.tensor,
    labels: tl.tensor,
    partials: tl.tensor,
    kept: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.tensor,
    slice_tiles: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    WITH_ENTROPY: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """An online softmax of a block of rows over a slice of the vocabulary.

    With `kept`, a slice is one tile, and each logit's distance below the tile's maximum is stored too. That is small
    wherever the probability is not, so fp16 holds it well, where it would round the logit itself coarsely.
    """
    first_row, part = _place(tokens, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    label = tl.load(labels + rows, rows < tokens, -1).to(tl.int32)
    peak = tl.full([ROWS], LEAST_PEAK, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    moment = tl.zeros([ROWS], tl.float32)
    label_logit = tl.zeros([ROWS], tl.float32)
    offsets = tl.arange(0, COLUMNS)[None, :]
    tiles = tl.cdiv(vocab, COLUMNS)

    # A count that is known when compiling removes the loop, and with it the spills that keeping would cause.
    for step in range(1 if kept is not None else tl.minimum(slice_tiles, tiles - part * slice_tiles)):
        first = (part * slice_tiles + step) * COLUMNS
        logits = _logits(
            hidden, weight, bias, allowed, allowed_stride, softcap, first_row, first, tokens, vocab,
            WIDTH, ROWS, COLUMNS, DEPTH, DESCRIPTORS, PRECISION,
        )  # fmt: skip
        label_logit += tl.sum(tl.where(offsets == (label - first)[:, None], logits, 0.0), 1)
        if first + COLUMNS > vocab:
            logits = tl.where(offsets < vocab - first, logits, float("-inf"))
        peak, drop, shifted = shift(logits, peak, inverse_temperature)
        if kept is not None:
            if DESCRIPTORS:
                kept.store([first_row, first], shifted.to(kept.dtype))
            else:
                target = kept + rows.to(tl.int64)[:, None] * (tiles * COLUMNS) + first + offsets
                tl.store(target, shifted.to(kept.dtype.element_ty), rows[:, None] < tokens)
        total, moment = absorb(drop, shifted, total, moment, WITH_ENTROPY)

    plane = tl.cdiv(tiles, slice_tiles).to(tl.int64) * tokens
    out = partials + part.to(tl.int64) * tokens + rows
    store_statistics(out, plane, rows < tokens, peak, total, moment, label_logit)


@triton.jit(do_not_specialize=["tokens", "terms_stride"])
def logit_grads_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    allowed: tl.tensor,
    allowed_stride: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    grads: tl.tensor,
    tokens: tl.tensor,
    vocab: tl.tensor,
    terms_stride: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Recompute one tile of logits and store its gradient. The rows of `grads` are padded to whole tiles."""
    first_row, tile = _place(tokens, ROWS)
    first = tile * COLUMNS
    logits = _logits(
        hidden, weight, bias, allowed, allowed_stride, softcap, first_row, first, tokens, vocab,
        WIDTH, ROWS, COLUMNS, DEPTH, DESCRIPTORS, PRECISION,
    )  # fmt: skip
    rows = first_row + tl.arange(0, ROWS)
    offsets = tl.arange(0, COLUMNS)[None, :]
    safe_rows = tl.minimum(rows, tokens - 1)
    is_label = offsets == (tl.load(labels + safe_rows).to(tl.int32) - first)[:, None]
    logprobs = to_logprobs(logits, terms + safe_rows, terms_stride, inverse_temperature)
    result = _head_gradient(logprobs, is_label, terms + safe_rows, terms_stride, inverse_temperature, softcap)
    if DESCRIPTORS:
        grads.store([first_row, first], result.to(grads.dtype))
    else:
        target = grads + rows.to(tl.int64)[:, None] * (tl.cdiv(vocab, COLUMNS) * COLUMNS) + first + offsets
        tl.store(target, result.to(grads.dtype.element_ty), rows[:, None] < tokens)


@triton.jit(do_not_specialize=["tokens"])
def kept_grads_kernel(
    kept: tl.tensor,
    kept_peaks: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    grads: tl.tensor,
    tokens: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Turn what `summarize_kernel` kept into gradients. `grads` is the same memory, as the inputs' dtype."""
    tile = tl.program_id(0)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    safe_rows = tl.minimum(rows, tokens - 1)
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    index = rows.to(tl.int64)[:, None] * (tl.num_programs(0) * COLUMNS) + columns
    peak = tl.load(kept_peaks + tile * tokens + safe_rows)
    offset = to_logprobs(peak[:, None], terms + safe_rows, tokens, inverse_temperature)
    shifted = tl.load(kept + index, rows[:, None] < tokens, 0.0).to(tl.float32)
    shifted = tl.maximum(shifted, _LEAST_FP16, propagate_nan=tl.PropagateNan.ALL)
    logprobs = shifted * (1.0 / LOG2_E) + offset
    is_label = columns == tl.load(labels + safe_rows).to(tl.int32)[:, None]
    result = _head_gradient(logprobs, is_label, terms + safe_rows, tokens, inverse_temperature, softcap)
    tl.store(grads + index, result.to(grads.dtype.element_ty), rows[:, None] < tokens)
