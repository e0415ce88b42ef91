"""The fused head's Triton back end. In the forward pass, logits never leave the registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastragen_kernels._head import FLOOR, LOG_UNDERFLOW, Head, merge_slices
from fastragen_kernels._triton import INTERPRETED, on_device_of

_FLOOR = tl.constexpr(FLOOR)
_LOG_UNDERFLOW = tl.constexpr(LOG_UNDERFLOW)
_INTERPRETED = tl.constexpr(INTERPRETED)

# Fixed, not autotuned: a run gives the same bits every time, and never stops to tune.
_TILE_16_BIT = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
_TILE_FP32 = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 32, "num_warps": 8, "num_stages": 2}
# The vocabulary is split until there are about this many programs: several waves on any GPU.
_PROGRAMS = 8 if INTERPRETED else 2048


@triton.jit
def _logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """One fp32 tile. Callers clamp `rows` and `columns` into range, so that the loads need no mask for them."""
    depth = tl.arange(0, DEPTH)
    left = hidden + rows.to(tl.int64)[:, None] * WIDTH + depth[None, :]
    right = weight + columns.to(tl.int64)[None, :] * WIDTH + depth[:, None]
    logits = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            x, w = tl.load(left + start), tl.load(right + start)
        else:
            inside = start + depth < WIDTH
            x, w = tl.load(left + start, inside[None, :], 0.0), tl.load(right + start, inside[:, None], 0.0)
        if _INTERPRETED:  # its bf16 dot is silently wrong
            x, w = x.to(tl.float32), w.to(tl.float32)
        logits = tl.dot(x, w, logits, input_precision="ieee")
    if bias is not None:
        logits += tl.load(bias + columns).to(tl.float32)[None, :]
    if softcap is not None:
        decay = tl.exp(tl.abs(logits) * (-2.0 / softcap))
        logits = tl.where(logits < 0, -softcap, softcap) * (1.0 - decay) / (1.0 + decay)
    return logits * inverse_temperature


@triton.jit
def _without_infinity(logprobs: tl.tensor) -> tl.tensor:
    # Not tl.maximum, which would also hide a NaN.
    return tl.where(logprobs < _LOG_UNDERFLOW, _LOG_UNDERFLOW, logprobs)


@triton.jit(do_not_specialize=["tokens", "slice_tiles"])
def summarize_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    partials: tl.tensor,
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
) -> None:
    """An online softmax of one block of rows over one slice of the vocabulary. See `merge_slices` for the output."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    safe_rows = tl.minimum(rows, tokens - 1)
    label = tl.load(labels + safe_rows).to(tl.int32)
    peak = tl.full([ROWS], _FLOOR, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    moment = tl.zeros([ROWS], tl.float32)
    label_logit = tl.zeros([ROWS], tl.float32)

    first_tile = tl.program_id(1) * slice_tiles
    for tile in range(first_tile, tl.minimum(first_tile + slice_tiles, tl.cdiv(vocab, COLUMNS))):
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)
        safe_columns = tl.minimum(columns, vocab - 1)
        logits = _logits(hidden, weight, bias, safe_rows, safe_columns, inverse_temperature, softcap, WIDTH, DEPTH)
        logits = tl.where(columns[None, :] < vocab, logits, float("-inf"))
        label_logit += tl.sum(tl.where(columns[None, :] == label[:, None], logits, 0.0), 1)

        new_peak = tl.maximum(peak, tl.max(logits, 1))
        rescale = tl.exp(peak - new_peak)
        shifted = _without_infinity(logits - new_peak[:, None])
        weights = tl.exp(shifted)
        if WITH_ENTROPY:
            moment = rescale * (moment + (peak - new_peak) * total) + tl.sum(weights * shifted, 1)
        total = rescale * total + tl.sum(weights, 1)
        peak = new_peak

    plane = tl.num_programs(1).to(tl.int64) * tokens
    out = partials + tl.program_id(1).to(tl.int64) * tokens + rows
    tl.store(out, peak, rows < tokens)
    tl.store(out + plane, total, rows < tokens)
    tl.store(out + 2 * plane, moment, rows < tokens)
    tl.store(out + 3 * plane, label_logit, rows < tokens)


@triton.jit(do_not_specialize=["tokens", "terms_stride"])
def logit_grads_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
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
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    safe_rows, safe_columns = tl.minimum(rows, tokens - 1), tl.minimum(columns, vocab - 1)
    logits = _logits(hidden, weight, bias, safe_rows, safe_columns, inverse_temperature, softcap, WIDTH, DEPTH)

    label = tl.load(labels + safe_rows).to(tl.int32)[:, None]
    logsumexp = tl.load(terms + safe_rows)[:, None]
    a = tl.load(terms + terms_stride + safe_rows)[:, None]
    b = tl.load(terms + 2 * terms_stride + safe_rows)[:, None]
    c = tl.load(terms + 3 * terms_stride + safe_rows)[:, None]
    logprobs = _without_infinity(logits - logsumexp)
    grad = tl.where(columns[None, :] == label, a, 0.0) - tl.exp(logprobs) * (b + c * logprobs)
    if softcap is not None:
        tanh = logits * (1.0 / (softcap * inverse_temperature))
        grad *= 1.0 - tanh * tanh
    out = grads + rows.to(tl.int64)[:, None] * vocab + columns[None, :]
    tl.store(out, grad.to(grads.dtype.element_ty), (rows[:, None] < tokens) & (columns[None, :] < vocab))


def _options(head: Head) -> dict[str, Any]:
    tile = _TILE_FP32 if head.weight.dtype == torch.float32 else _TILE_16_BIT
    return {
        "inverse_temperature": 1 / head.temperature,
        "softcap": head.softcap,
        "WIDTH": head.weight.shape[1],
        # A fused multiply-add would round the same logit differently in the maximum and in the sum.
        "enable_fp_fusion": False,
        **tile,
    }


def summarize(hidden: Tensor, labels: Tensor, head: Head, with_entropy: bool) -> Tensor:
    options = _options(head)
    tokens, vocab = len(hidden), len(head.weight)
    blocks, tiles = triton.cdiv(tokens, options["ROWS"]), triton.cdiv(vocab, options["COLUMNS"])
    slice_tiles = triton.cdiv(tiles, triton.cdiv(_PROGRAMS, blocks))
    slices = triton.cdiv(tiles, slice_tiles)
    partials = hidden.new_empty(4, slices, tokens, dtype=torch.float32)
    with on_device_of(hidden):
        summarize_kernel[blocks, slices](
            hidden, head.weight, head.bias, labels, partials, tokens, vocab, slice_tiles,
            WITH_ENTROPY=with_entropy, **options,
        )  # fmt: skip
    return merge_slices(partials)


def backward_tile(hidden: Tensor) -> tuple[int, int]:
    return 32768 // hidden.element_size(), 4096  # 128 MiB


def logit_grads(hidden: Tensor, labels: Tensor, head: Head, terms: Tensor) -> Tensor:
    options = _options(head)
    tokens, vocab = len(hidden), len(head.weight)
    grads = hidden.new_empty(tokens, vocab)
    with on_device_of(hidden):
        logit_grads_kernel[triton.cdiv(tokens, options["ROWS"]), triton.cdiv(vocab, options["COLUMNS"])](
            hidden, head.weight, head.bias, labels, terms, grads, tokens, vocab, terms.stride(0), **options
        )
    return grads
