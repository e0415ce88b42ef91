"""Kernels over logits that are already in memory. They are bound by bandwidth, so each reads them once."""

import triton
import triton.language as tl
from torch import Tensor

from fastragen_kernels.head.triton_backend.softmax import (
    LEAST_PEAK,
    absorb,
    gradient,
    shift,
    store_statistics,
    to_logprobs,
)
from fastragen_kernels.triton_runtime import on_device_of

_OPTIONS = {"BLOCK": 4096, "num_warps": 8, "enable_fp_fusion": True}


@triton.jit
def _row_start(tensor: tl.tensor, length: tl.tensor, batch_stride: tl.tensor, row_stride: tl.tensor) -> tl.tensor:
    row = tl.program_id(0).to(tl.int64)
    return tensor + row // length * batch_stride + row % length * row_stride


@triton.jit(do_not_specialize=["length"])
def logits_statistics_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    partials: tl.tensor,
    length: tl.tensor,
    vocab: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    inverse_temperature: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    label = tl.load(labels + tl.program_id(0))
    logits = _row_start(logits, length, batch_stride, row_stride)
    peak = tl.full([1], LEAST_PEAK, tl.float32)
    total = tl.zeros([1], tl.float32)
    moment = tl.zeros([1], tl.float32)
    for start in range(0, tl.where(label < 0, 0, vocab), BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        tile = tl.load(logits + columns.to(tl.int64) * stride, columns < vocab, float("-inf")).to(tl.float32)
        peak, drop, shifted = shift(tile, peak, inverse_temperature)
        total, moment = absorb(drop, shifted, total, moment, True)
    label_logit = tl.load(logits + label * stride, label >= 0, 0.0).to(tl.float32)
    row = tl.program_id(0) + tl.arange(0, 1)
    rows = tl.num_programs(0).to(tl.int64)
    store_statistics(partials + row, rows, row < rows, peak, total, moment, label_logit)


@triton.jit(do_not_specialize=["length"])
def logits_gradients_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    vocab: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    out_batch_stride: tl.tensor,
    out_row_stride: tl.tensor,
    out_stride: tl.tensor,
    inverse_temperature: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    label = tl.load(labels + tl.program_id(0))
    terms += tl.program_id(0) + tl.arange(0, 1)
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]).to(tl.int64)
    source = _row_start(logits, length, batch_stride, row_stride) + columns * stride
    tile = tl.load(source, columns < tl.where(label < 0, 0, vocab), 0.0).to(tl.float32)
    rows = tl.num_programs(0).to(tl.int64)
    logprobs = to_logprobs(tile, terms, rows, inverse_temperature)
    result = tl.where(label < 0, 0.0, gradient(logprobs, columns == label, terms, rows))
    target = _row_start(out, length, out_batch_stride, out_row_stride) + columns * out_stride
    tl.store(target, result.to(out.dtype.element_ty), columns < vocab)


def statistics(logits: Tensor, labels: Tensor, temperature: float, partials: Tensor) -> None:
    with on_device_of(logits):
        logits_statistics_kernel[(len(labels),)](
            logits, labels, partials, *logits.shape[1:], *logits.stride(), 1 / temperature, **_OPTIONS
        )


def gradients(logits: Tensor, labels: Tensor, terms: Tensor, temperature: float, out: Tensor) -> None:
    with on_device_of(logits):
        logits_gradients_kernel[len(labels), triton.cdiv(logits.shape[2], _OPTIONS["BLOCK"])](
            logits, labels, terms, out, *logits.shape[1:], *logits.stride(), *out.stride(), 1 / temperature, **_OPTIONS
        )
