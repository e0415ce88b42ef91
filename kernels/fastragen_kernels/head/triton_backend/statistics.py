"""Reductions over sorted segments and over the rows of the MI matrix, in float64 and in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastragen_kernels.triton_runtime import on_device_of

_BLOCK = 128


def cell_sums(values: Tensor, offsets: Tensor) -> Tensor:
    sums = values.new_empty(len(offsets) - 1)
    with on_device_of(values):
        cell_sums_kernel[(len(sums),)](values, offsets, sums, BLOCK=_BLOCK, num_warps=1, enable_fp_fusion=False)
    return sums


def group_moments(values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    means = values.new_empty(len(offsets) - 1)
    variances = torch.empty_like(means)
    with on_device_of(values):
        group_moments_kernel[(len(means),)](
            values, offsets, means, variances, BLOCK=_BLOCK, num_warps=1, enable_fp_fusion=False
        )
    return means, variances


def row_stats(scores: Tensor, source: Tensor, prompt_ids: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = scores.shape
    values = scores.new_empty(2, rows, dtype=torch.float64)
    counts = source.new_empty(3, rows)
    with on_device_of(scores):
        row_stats_kernel[(rows,)](
            scores, source, prompt_ids, values, counts, rows, width, BLOCK=128, num_warps=1, enable_fp_fusion=False
        )
    return values, counts


@triton.jit
def cell_sums_kernel(values: tl.tensor, offsets: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    cell = tl.program_id(0)
    total = _sum_about(values, tl.load(offsets + cell), tl.load(offsets + cell + 1), 0.0, False, BLOCK)
    tl.store(sums + cell, total.to(tl.float32))


@triton.jit
def group_moments_kernel(
    values: tl.tensor, offsets: tl.tensor, means: tl.tensor, variances: tl.tensor, BLOCK: tl.constexpr
) -> None:
    group = tl.program_id(0)
    start = tl.load(offsets + group)
    stop = tl.load(offsets + group + 1)
    count = (stop - start).to(tl.float64)
    # Measuring from a member of the group makes equal rewards cancel exactly.
    origin = tl.load(values + start, stop > start, 0.0)
    mean = origin + _sum_about(values, start, stop, origin, False, BLOCK) / tl.maximum(count, 1.0)
    tl.store(means + group, mean)
    tl.store(variances + group, _sum_about(values, start, stop, mean, True, BLOCK) / tl.maximum(count - 1.0, 1.0))


@triton.jit(do_not_specialize=["rows", "width"])
def row_stats_kernel(
    scores: tl.tensor,
    source: tl.tensor,
    prompt_ids: tl.tensor,
    values: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    scores += row.to(tl.int64) * width
    column = tl.load(source + row)
    own_id = tl.load(prompt_ids + column)

    peaks = tl.full([BLOCK], float("-inf"), tl.float64)
    bests = tl.full([BLOCK], float("-inf"), tl.float64)
    for start in range(0, width, BLOCK):
        index = start + tl.arange(0, BLOCK)
        score = tl.load(scores + index, index < width, float("-inf")).to(tl.float64)
        peaks = tl.maximum(peaks, score)
        bests = tl.where(tl.load(prompt_ids + index, index < width, 0) == own_id, tl.maximum(bests, score), bests)
    peak = tl.max(peaks, 0)
    best = tl.max(bests, 0)
    peak = tl.where(peak == float("-inf"), 0.0, peak)

    total = tl.zeros([BLOCK], tl.float64)
    rank = tl.zeros([BLOCK], tl.int64)
    ties = tl.zeros([BLOCK], tl.int64)
    own_ties = tl.zeros([BLOCK], tl.int64)
    for start in range(0, width, BLOCK):
        index = start + tl.arange(0, BLOCK)
        score = tl.load(scores + index, index < width, float("-inf")).to(tl.float64)
        tied = (score == best) & (index < width)
        total += tl.exp(score - peak)
        rank += score > best
        ties += tied
        own_ties += tied & (tl.load(prompt_ids + index, index < width, 0) == own_id)

    tl.store(values + row, tl.load(scores + column).to(tl.float64))
    tl.store(values + rows + row, peak + tl.log(tl.sum(total, 0) / width.to(tl.float64)))
    tl.store(counts + row, tl.sum(rank, 0))
    tl.store(counts + rows + row, tl.sum(ties, 0))
    tl.store(counts + 2 * rows + row, tl.sum(own_ties, 0))


@triton.jit
def _sum_about(
    values: tl.tensor, start: tl.tensor, stop: tl.tensor, origin: tl.tensor, SQUARE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([BLOCK], tl.float64)
    for first in range(start, stop, BLOCK):
        index = first + tl.arange(0, BLOCK)
        inside = index < stop
        term = tl.where(inside, tl.load(values + index, inside, 0.0).to(tl.float64) - origin, 0.0)
        if SQUARE:
            term = term * term
        total += term
    return tl.sum(total, 0)
