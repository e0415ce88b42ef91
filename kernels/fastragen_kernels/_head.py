"""The fused head's mathematics, common to both back ends.

A back end supplies two things: softmax statistics for slices of the vocabulary, and the gradient of a tile of logits.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# Finite stand-ins for −inf, so that neither −inf − −inf nor 0 × −inf makes a NaN.
FLOOR = -1e30  # the least maximum of a slice of logits
LOG_UNDERFLOW = -1e3  # the least log-prob; its exp() is exactly 0


class Head(NamedTuple):
    """logits = softcap × tanh((hidden @ weight.T + bias) / softcap) / temperature"""

    weight: Tensor  # [V, H]
    bias: Tensor | None  # [V]
    temperature: float
    softcap: float | None

    def columns(self, span: slice) -> "Head":
        return self._replace(weight=self.weight[span], bias=None if self.bias is None else self.bias[span])


class Backend(Protocol):
    def summarize(self, hidden: Tensor, labels: Tensor, head: Head, with_entropy: bool) -> Tensor:
        """[3, N]: log-prob, entropy (meaningless unless asked for) and logsumexp."""

    def backward_tile(self, hidden: Tensor) -> tuple[int, int]:
        """The most rows and columns to give `logit_grads` at once."""

    def logit_grads(self, hidden: Tensor, labels: Tensor, head: Head, terms: Tensor) -> Tensor:
        """[rows, columns]: the gradient at `hidden @ weight.T + bias`. `terms` is [4, rows]; see `_row_terms`."""


def merge_slices(partials: Tensor) -> Tensor:
    """Merge [4, slices, N] statistics into [3, N] log-prob, entropy and logsumexp.

    The statistics of a slice are m = max z, Σ exp(z − m), Σ exp(z − m)(z − m), and the label's z if it is there.
    """
    peaks, sums, moments, label_logits = partials
    peak = peaks.amax(0)
    shifts = peaks - peak
    rescale = shifts.exp()
    total = (rescale * sums).sum(0)
    moment = (rescale * (moments + shifts * sums)).sum(0)
    log_total = total.log()
    return torch.stack([label_logits.sum(0) - peak - log_total, log_total - moment / total, peak + log_total])


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


class FusedHead(torch.autograd.Function):
    """hidden [N, H] and valid labels [N] -> log-probs and entropy, both [N]."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        temperature: float,
        softcap: float | None,
        with_entropy: bool,
        backend: Backend,
    ) -> tuple[Tensor, Tensor]:
        if len(hidden):
            with torch.autocast(hidden.device.type, enabled=False):
                summary = backend.summarize(hidden, labels, Head(weight, bias, temperature, softcap), with_entropy)
        else:
            summary = hidden.new_zeros(3, 0, dtype=wide_dtype(hidden.dtype))
        ctx.save_for_backward(hidden, weight, bias, labels, summary)
        ctx.options = temperature, softcap, backend
        return summary[0].to(torch.float32, copy=True), summary[1].to(torch.float32, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, summary = ctx.saved_tensors
        temperature, softcap, backend = ctx.options
        terms = _row_terms(summary, d_logprobs / temperature, d_entropy / temperature)
        head = Head(weight, bias, temperature, softcap)
        with torch.autocast(hidden.device.type, enabled=False):
            grads = _input_grads(hidden, labels, head, terms, backend, ctx.needs_input_grad[:3])
        return *grads, None, None, None, None, None


def _row_terms(summary: Tensor, d_logprobs: Tensor, d_entropy: Tensor) -> Tensor:
    """[4, N]: logsumexp, a, b and c, such that d logit = a × onehot − p × (b + c × log p)."""
    _, entropy, logsumexp = summary
    return torch.stack([logsumexp, d_logprobs, d_logprobs + d_entropy * entropy, d_entropy])


def _input_grads(
    hidden: Tensor, labels: Tensor, head: Head, terms: Tensor, backend: Backend, needed: tuple[bool, ...]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Recompute the logits a tile at a time. Sums are kept in fp32, and each slice of d_weight is written once."""
    vocab, width = head.weight.shape
    wide = wide_dtype(hidden.dtype)
    d_hidden = torch.zeros_like(hidden, dtype=wide) if needed[0] else None
    d_weight = head.weight.new_empty(vocab, width) if needed[1] else None
    d_bias = hidden.new_zeros(vocab, dtype=wide) if needed[2] else None
    scale = _fp16_scale(terms, vocab) if hidden.dtype == torch.float16 and len(hidden) else None
    if scale is not None:
        terms[1:] *= scale

    def unscaled(total: Tensor) -> Tensor:
        return total if scale is None else total.div_(scale)

    tile_rows, tile_columns = backend.backward_tile(hidden)
    for columns in spans(vocab, tile_columns):
        part = head.columns(columns)
        d_part = None if d_weight is None else torch.zeros_like(part.weight, dtype=wide)
        for rows in spans(len(hidden), tile_rows):
            d_logits = backend.logit_grads(hidden[rows], labels[rows] - columns.start, part, terms[:, rows])
            if d_hidden is not None:
                add_product(d_hidden[rows], d_logits, part.weight)
            if d_part is not None:
                add_product(d_part, d_logits.T, hidden[rows])
            if d_bias is not None:
                d_bias[columns] += d_logits.sum(0, dtype=wide)
        if d_weight is not None and d_part is not None:
            d_weight[columns] = unscaled(d_part)
    # Autograd casts these to their inputs' dtypes.
    return None if d_hidden is None else unscaled(d_hidden), d_weight, None if d_bias is None else unscaled(d_bias)


def _fp16_scale(terms: Tensor, vocab: int) -> Tensor:
    """A power of two that lifts logit gradients to the top of fp16's range, where small probabilities survive."""
    bound = terms[1:].abs().amax() * (2 + math.log(vocab))
    return torch.exp2((14 - bound.log2()).floor().clamp(max=60))


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, without rounding the product to a 16-bit type."""
    if total.is_cuda and left.dtype == right.dtype != total.dtype:
        total += torch.mm(left, right, out_dtype=total.dtype)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
