"""The kernels of `head/divergence.py`. They are bound by bandwidth, and read each fp32 logit three times in all.

A comparison has six numbers for each row: the student's m and log Σ exp(s) over the teacher's tokens, the teacher's
own two, the divergence, and the mean that its gradient is centred on.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastragen_kernels.head.divergence import KINDS, MOST_TEACHERS, Held, WriteGradients
from fastragen_kernels.head.softmax import merge_slices
from fastragen_kernels.head.triton_backend.logits import statistics
from fastragen_kernels.head.triton_backend.softmax import gradient, to_logprobs
from fastragen_kernels.triton_runtime import on_device_of

_OPTIONS = {"BLOCK": 2048, "num_warps": 8, "enable_fp_fusion": True}
_REVERSE, _FORWARD = (tl.constexpr(KINDS.index(kind)) for kind in ("reverse", "forward"))
_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _weighted(weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    """With 0 × ∞ as 0."""
    return tl.where(weights == 0, 0.0, weights * values)


@triton.jit
def _half_log_over_mixture(gap: tl.tensor) -> tl.tensor:
    return 0.5 * (_LN_2 + tl.where(gap > 0, 0.0, gap) - tl.log(1 + tl.exp(-tl.abs(gap))))


@triton.jit
def _distributions(
    tile: tl.tensor,
    teacher: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    comparison: tl.tensor,
    inverse_temperature: tl.tensor,
    teacher_inverse_temperature: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """p, q and the gap at some columns of this program's row. Past the teacher's tokens, p and q are 0."""
    rows = tl.num_programs(0)
    theirs = tl.load(teacher + tl.program_id(0).to(tl.int64) * width + columns, columns < width, float("-inf"))
    ours = to_logprobs(tl.where(columns < width, tile, float("-inf")), comparison, rows, inverse_temperature)
    theirs = to_logprobs(theirs, comparison + 2 * rows, rows, teacher_inverse_temperature)
    return tl.exp(ours), tl.exp(theirs), ours - theirs


@triton.jit
def divergence_kernel(
    logits: tl.tensor,
    vocab: tl.tensor,
    inverse_temperature: tl.tensor,
    teacher: tl.tensor,
    width: tl.tensor,
    teacher_inverse_temperature: tl.tensor,
    comparison: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a row, and fills in the last two numbers of its comparison."""
    logits += tl.program_id(0).to(tl.int64) * vocab
    comparison += tl.program_id(0) + tl.arange(0, 1)
    under_ours = tl.zeros([1, BLOCK], tl.float32)
    under_theirs = tl.zeros([1, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        tile = tl.load(logits + columns, columns < width, 0.0)
        p, q, gap = _distributions(
            tile, teacher, width, columns, comparison, inverse_temperature, teacher_inverse_temperature
        )
        if KIND == _REVERSE:
            under_ours += _weighted(p, gap)
        elif KIND == _FORWARD:
            under_theirs += _weighted(q, -gap)
        else:
            under_ours += _weighted(p, _half_log_over_mixture(gap))
            under_theirs += _weighted(q, _half_log_over_mixture(-gap))
    mean = tl.sum(under_ours, 1)
    tl.store(comparison + 4 * tl.num_programs(0), mean + tl.sum(under_theirs, 1))
    tl.store(comparison + 5 * tl.num_programs(0), mean)


@triton.jit
def _pull(
    tile: tl.tensor,
    columns: tl.tensor,
    inverse_temperature: tl.tensor,
    upstream: tl.tensor,
    teacher: tl.tensor,
    width: tl.tensor,
    teacher_inverse_temperature: tl.tensor,
    comparison: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """One teacher's part of the gradient."""
    comparison += tl.program_id(0) + tl.arange(0, 1)
    p, q, gap = _distributions(
        tile, teacher, width, columns, comparison, inverse_temperature, teacher_inverse_temperature
    )
    mean = tl.load(comparison + 5 * tl.num_programs(0))[:, None]
    if KIND == _REVERSE:
        slopes = _weighted(p, gap - mean)
    elif KIND == _FORWARD:
        slopes = p - q
    else:
        slopes = _weighted(p, _half_log_over_mixture(gap) - mean)
    return _weighted(tl.load(upstream)[:, None], slopes)


@triton.jit
def divergence_gradients_kernel(
    logits: tl.tensor,
    vocab: tl.tensor,
    inverse_temperature: tl.tensor,
    softcap: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    first_width: tl.tensor,
    first_inverse_temperature: tl.tensor,
    first_comparison: tl.tensor,
    FIRST_KIND: tl.constexpr,
    second: tl.tensor,
    second_width: tl.tensor,
    second_inverse_temperature: tl.tensor,
    second_comparison: tl.tensor,
    SECOND_KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes some columns of a row. `labels` and the `second` teacher may be None."""
    rows = tl.num_programs(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    index = tl.program_id(0).to(tl.int64) * vocab + columns
    terms += tl.program_id(0) + tl.arange(0, 1)
    tile = tl.load(logits + index, columns < vocab, 0.0)
    result = _pull(
        tile, columns, inverse_temperature, terms + 5 * rows,
        first, first_width, first_inverse_temperature, first_comparison, FIRST_KIND,
    )  # fmt: skip
    if second is not None:
        result += _pull(
            tile, columns, inverse_temperature, terms + 6 * rows,
            second, second_width, second_inverse_temperature, second_comparison, SECOND_KIND,
        )  # fmt: skip
    if labels is not None:
        is_label = columns == tl.load(labels + tl.program_id(0))
        result += gradient(to_logprobs(tile, terms, rows, inverse_temperature), is_label, terms, rows)
    if softcap is not None:
        result *= tl.maximum(1.0 - (tile / softcap) * (tile / softcap), 0.0)
    tl.store(out + index, result.to(out.dtype.element_ty), columns < vocab)


def compare(student: Held, teachers: list[Held], labels: Tensor | None) -> tuple[Tensor, WriteGradients]:
    logits, head = student.logits, student.head
    count, vocab = logits.shape
    chosen = logits.new_zeros(count, dtype=torch.long) if labels is None else labels.contiguous()
    ours = logits, vocab, 1 / head.temperature
    parts = [whole := _summary(logits, chosen, head.temperature)]
    arguments: list[object] = []
    for teacher in teachers:
        width = teacher.logits.shape[1]
        inside = chosen.clamp(max=width - 1)
        over_theirs = whole if width == vocab else _summary(logits[:, :width], inside, head.temperature)
        theirs = _summary(teacher.logits, inside, teacher.head.temperature)
        comparison = torch.stack([over_theirs[3], over_theirs[2], theirs[3], theirs[2], *logits.new_empty(2, count)])
        own = teacher.logits, width, 1 / teacher.head.temperature, comparison, KINDS.index(teacher.kind)
        with on_device_of(logits):
            divergence_kernel[(count,)](*ours, *own, **_OPTIONS)
        parts.append(torch.stack([comparison[4], theirs[0].where(chosen < width, -math.inf)]))
        arguments += own
    arguments += [None] * 5 * (MOST_TEACHERS - len(teachers))

    def write_gradients(terms: Tensor, out: Tensor) -> None:
        with on_device_of(logits):
            divergence_gradients_kernel[count, triton.cdiv(vocab, _OPTIONS["BLOCK"])](
                *ours, head.softcap, None if labels is None else chosen, terms, out, *arguments, **_OPTIONS
            )

    return torch.cat(parts), write_gradients


def _summary(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    partials = logits.new_empty(4, 1, len(logits))
    statistics(logits[:, None], labels, temperature, partials)
    return merge_slices(partials, temperature)
