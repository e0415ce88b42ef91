"""The steps of `head/softmax.py` on one tile, for the kernels that share them."""

import math

import torch
import triton
import triton.language as tl

from fastragen_kernels.head import softmax

FLOOR = tl.constexpr(softmax.FLOOR)
LEAST_PEAK = tl.constexpr(torch.finfo(torch.float32).min)  # finite, since −inf − −inf is NaN
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def floored(logits: tl.tensor) -> tl.tensor:
    return tl.maximum(logits, FLOOR, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def shift(logits: tl.tensor, peak: tl.tensor, inverse_temperature: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new running maximum, then the distances below it of the old one and of the tile, scaled and in base 2.

    Subtracting before scaling makes the maximum's own term exactly 1, whatever the compiler fuses.
    """
    scale = inverse_temperature * LOG2_E
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    return new_peak, floored((peak - new_peak) * scale), floored((logits - new_peak[:, None]) * scale)


@triton.jit
def absorb(
    drop: tl.tensor, shifted: tl.tensor, total: tl.tensor, moment: tl.tensor, WITH_ENTROPY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Fold a shifted tile into the running sums."""
    rescale = tl.exp2(drop)
    weights = tl.exp2(shifted)
    if WITH_ENTROPY:
        moment = rescale * (moment + drop * total) + tl.sum(weights * shifted, 1)
    return rescale * total + tl.sum(weights, 1), moment


@triton.jit
def store_statistics(
    out: tl.tensor,
    plane: tl.tensor,
    inside: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    moment: tl.tensor,
    label_logit: tl.tensor,
) -> None:
    tl.store(out, peak, inside)
    tl.store(out + plane, total, inside)
    tl.store(out + 2 * plane, moment / LOG2_E, inside)
    tl.store(out + 3 * plane, label_logit, inside)


@triton.jit
def to_logprobs(logits: tl.tensor, terms: tl.tensor, stride: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """`terms` points at the first of each row's terms, which the others follow at `stride`."""
    return (logits - tl.load(terms)[:, None]) * inverse_temperature - tl.load(terms + stride)[:, None]


@triton.jit
def gradient(logprobs: tl.tensor, is_label: tl.tensor, terms: tl.tensor, stride: tl.tensor) -> tl.tensor:
    a = tl.load(terms + 2 * stride)[:, None]
    b = tl.load(terms + 3 * stride)[:, None]
    c = tl.load(terms + 4 * stride)[:, None]
    logprobs = floored(logprobs)
    result = tl.exp2(logprobs * LOG2_E) * (-b - c * logprobs)
    return tl.where(is_label, result + a, result)
