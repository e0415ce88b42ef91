"""A linear head, what a back end must supply for it, and the two matmuls of its backward pass."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastragen_kernels.arguments import check_floats, check_integers, check_positive, check_ranges, check_tensors
from fastragen_kernels.devices import has_matrix_units
from fastragen_kernels.masks import WORD, checked_masks, words_for


class Head(NamedTuple):
    """logits = softcap × tanh((hidden @ weight.T + bias) / softcap) / temperature"""

    weight: Tensor  # [V, H]
    bias: Tensor | None  # [V]
    temperature: float
    softcap: float | None
    allowed: Tensor | None = None  # [N, words]: for each row, the tokens whose logits are not −inf

    def columns(self, span: slice) -> "Head":
        """Return a slice of the vocabulary, which must start at a word of the masks."""
        allowed = None if self.allowed is None else self.allowed[:, span.start // WORD : words_for(span.stop)]
        bias = None if self.bias is None else self.bias[span]
        return self._replace(weight=self.weight[span], bias=bias, allowed=allowed)

    def rows(self, span: slice) -> "Head":
        return self if self.allowed is None else self._replace(allowed=self.allowed[span])


# Given the row terms, yields slices of the vocabulary with the gradient at `hidden @ weight.T + bias`.
KeptLogits = Callable[[Tensor], Iterator[tuple[slice, Tensor]]]


class Backend(Protocol):
    """Summaries and row terms are defined in `softmax.py`."""

    def summarize(self, hidden: Tensor, labels: Tensor, head: Head, with_entropy: bool) -> Tensor: ...

    def backward_tile(self, hidden: Tensor) -> tuple[int, int]:
        """The most rows and columns to give `logit_grads` at once."""

    def logit_grads(self, hidden: Tensor, labels: Tensor, head: Head, terms: Tensor) -> Tensor:
        """Recompute a tile of logits, and return the gradient at `hidden @ weight.T + bias`."""

    def rows_to_keep(self, hidden: Tensor, vocab: int) -> int:
        """The most rows to give `summarize_and_keep` at once."""

    def summarize_and_keep(self, hidden: Tensor, labels: Tensor, head: Head) -> tuple[Tensor, KeptLogits]: ...


def load_backend(triton: bool) -> Backend:
    if triton:
        from fastragen_kernels.head.triton_backend import linear as triton_head

        return triton_head
    from fastragen_kernels.head import torch_backend

    return torch_backend


def checked_inputs(hidden: Tensor, labels: Tensor, head: Head) -> tuple[Tensor, Tensor, Head]:
    """Hidden states as [N, H], labels as [N], and a head of the same dtype, by autocast's rule if that is on."""
    weight = head.weight
    bias = head.bias
    floats = (
        {"hidden": hidden, "weight": weight} if bias is None else {"hidden": hidden, "weight": weight, "bias": bias}
    )
    check_tensors(labels=labels, **floats)
    check_integers("labels", labels)
    check_floats(**floats)
    if weight.ndim != 2 or not weight.numel():
        raise ValueError(f"weight must be [vocabulary, hidden size], not {tuple(weight.shape)}")
    if hidden.shape != (*labels.shape, weight.shape[1]):
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)}, but labels {tuple(labels.shape)} and weight "
            f"{tuple(weight.shape)} need {(*labels.shape, weight.shape[1])}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but weight has {len(weight)} rows")
    check_positive("temperature", head.temperature)
    if head.softcap is not None:
        check_positive("softcap", head.softcap)

    if torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden = hidden.to(dtype)
        weight = weight.to(dtype)
    if hidden.dtype != weight.dtype:
        raise TypeError(f"hidden is {hidden.dtype} and weight is {weight.dtype}; cast one of them, or use autocast")
    allowed = None if head.allowed is None else checked_masks(head.allowed, labels, len(weight))
    head = Head(weight, bias, float(head.temperature), None if head.softcap is None else float(head.softcap), allowed)
    return hidden.reshape(labels.numel(), weight.shape[1]), labels.reshape(-1).long(), head


def lift_for_fp16(terms: Tensor, dtype: torch.dtype, vocab: int, divergences: Tensor | None = None) -> Tensor | None:
    """Scale the terms by a power of two, so that the gradients of small probabilities survive fp16. Returns it."""
    if dtype != torch.float16:
        return None
    bound = terms[2:].abs().amax() * (2 + math.log(vocab))
    if divergences is not None and len(divergences):  # a reverse KL's gradient can be about as large as itself
        bound = bound + (terms[5:].abs() * divergences.nan_to_num(posinf=0)).sum(0).amax()
    scale = torch.exp2((14 - bound.log2()).floor().clamp(max=60))
    terms[2:] *= scale
    return scale


class Gradients(NamedTuple):
    """fp32 sums for a block of rows and a slice of the vocabulary; None for what is not wanted."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    def part(self, rows: slice, columns: slice) -> "Gradients":
        indices = rows, columns, columns
        return Gradients(*(None if total is None else total[span] for total, span in zip(self, indices, strict=True)))

    def add(self, d_logits: Tensor, hidden: Tensor, weight: Tensor, scale: Tensor | None, first_rows: bool) -> None:
        """With `first_rows`, `self.weight` holds nothing yet, which saves filling it with zeros and reading them."""
        if self.hidden is not None:
            _add_product(self.hidden, d_logits, weight, scale, overwrite=False)
        if self.weight is not None:
            _add_product(self.weight, d_logits.T, hidden, scale, overwrite=first_rows)
        if self.bias is not None:
            column_sums = d_logits.sum(0, dtype=self.bias.dtype)
            self.bias.add_(column_sums if scale is None else column_sums / scale)


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: Tensor | None, overwrite: bool) -> None:
    """total += left @ right / scale, without rounding the product to a 16-bit type."""
    if scale is not None and not overwrite:
        total *= scale  # exact, as it is a power of two
    if has_matrix_units(total.device) and left.dtype == right.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not overwrite), out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=int(not overwrite))
    if scale is not None:
        total /= scale


class Scored:
    """The rows whose labels are not ignored.

    In eager mode ignored rows are dropped. Compiled code cannot have a shape depend on data, so it masks them.
    """

    def __init__(self, labels: Tensor, vocab: int, ignore_index: int, **ranges: tuple[Tensor, int]) -> None:
        self.mask = labels != ignore_index
        count = check_ranges(self.mask, labels=(labels, vocab), **ranges)
        self.masking = count is None
        self.index = (
            None if count is None or count == len(labels) else torch.nonzero_static(self.mask, size=count)[:, 0]
        )

    def take(self, rows: Tensor) -> Tensor:
        if self.masking:
            return rows.where(self.mask.view(-1, *[1] * (rows.ndim - 1)), 0)
        return rows if self.index is None else rows.index_select(0, self.index)

    def take_masks(self, head: Head) -> Head:
        """A row that is only masked allows every token, since a softmax over none is NaN."""
        if head.allowed is None:
            return head
        return head._replace(allowed=~self.take(~head.allowed) if self.masking else self.take(head.allowed))

    def put(self, values: Tensor, shape: torch.Size) -> Tensor:
        """Put the rows' values back in their places.

        A new fp32 tensor, not a view, so that the caller may change it in place.
        """
        if self.masking:
            values = values.where(self.mask, 0)
        elif self.index is not None:
            values = values.new_zeros(len(self.mask)).index_copy(0, self.index, values)
        return values.reshape(shape).to(torch.float32, copy=True)
