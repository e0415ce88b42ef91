"""The fused head's PyTorch back end: one tile of logits at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastragen_kernels.devices import has_matrix_units, wide_dtype
from fastragen_kernels.head.linear import Head, KeptLogits
from fastragen_kernels.head.softmax import (
    merge_slices,
    spans,
    tile_gradients,
    tile_logprobs,
    tile_statistics,
)
from fastragen_kernels.masks import ban_others

# A CPU tile stays in cache between its element-wise passes; a GPU tile is large enough to hide the launches.
_CPU_TILE = (1024, 1024)
_GPU_TILE = (4096, 4096)
_CPU_KEPT_BYTES = 224 << 20
_GPU_KEPT_BYTES = 1 << 30


def backward_tile(hidden: Tensor) -> tuple[int, int]:
    return _GPU_TILE if hidden.is_cuda else _CPU_TILE


def rows_to_keep(hidden: Tensor, vocab: int) -> int:
    rows = (_GPU_KEPT_BYTES if hidden.is_cuda else _CPU_KEPT_BYTES) // (vocab * wide_dtype(hidden.dtype).itemsize)
    return max(1, min(rows, backward_tile(hidden)[0]))


def summarize(hidden: Tensor, labels: Tensor, head: Head, with_entropy: bool) -> Tensor:
    blocks = spans(len(hidden), backward_tile(hidden)[0])
    partials = (_partials(hidden[rows], labels[rows], head.rows(rows), with_entropy) for rows in blocks)
    return torch.cat([merge_slices(block, head.temperature) for block in partials], 1)


def logit_grads(hidden: Tensor, labels: Tensor, head: Head, terms: Tensor) -> Tensor:
    return _gradients(tile_logprobs(_logits(hidden, head), terms, head.temperature), labels, head, terms)


def summarize_and_keep(hidden: Tensor, labels: Tensor, head: Head) -> tuple[Tensor, KeptLogits]:
    tiles: list[tuple[slice, Tensor]] = []
    partials = _partials(hidden, labels, head, with_entropy=True, keep=tiles)

    def gradients(terms: Tensor) -> Iterator[tuple[slice, Tensor]]:
        offsets = (partials[0] - terms[0]) / head.temperature - terms[1]
        for (columns, shifted), offset in zip(tiles, offsets, strict=True):
            yield columns, _gradients(shifted.add_(offset[:, None]), labels - columns.start, head, terms)

    return merge_slices(partials, head.temperature), gradients


def _partials(
    hidden: Tensor, labels: Tensor, head: Head, with_entropy: bool, keep: list[tuple[slice, Tensor]] | None = None
) -> Tensor:
    slices = spans(len(head.weight), backward_tile(hidden)[1])
    partials = hidden.new_empty(4, len(slices), len(hidden), dtype=wide_dtype(hidden.dtype))
    is_masked = head.allowed is not None
    for index, columns in enumerate(slices):
        logits = _logits(hidden, head.columns(columns))
        tile_statistics(logits, labels - columns.start, head.temperature, partials[:, index], with_entropy, is_masked)
        if keep is not None:
            keep.append((columns, logits))
    return partials


def _gradients(logprobs: Tensor, labels: Tensor, head: Head, terms: Tensor) -> Tensor:
    slope = None
    if head.softcap is not None:
        capped = (logprobs + terms[1, :, None]).mul_(head.temperature).add_(terms[0, :, None])
        slope = (1 - capped.div_(head.softcap).square_()).clamp_(min=0)  # a banned token's would be −inf
    gradients = tile_gradients(logprobs, labels, terms, head.allowed is not None)
    if slope is not None:
        gradients *= slope
    return gradients.to(head.weight.dtype) if has_matrix_units(gradients.device) else gradients


def _logits(hidden: Tensor, head: Head) -> Tensor:
    """Compute a tile of logits, before the temperature is applied."""
    wide = wide_dtype(hidden.dtype)
    if has_matrix_units(hidden.device) and hidden.dtype != wide:
        logits = torch.mm(hidden, head.weight.T, out_dtype=wide)
    else:
        logits = hidden.to(wide) @ head.weight.to(wide).T
    if head.bias is not None:
        logits += head.bias
    if head.softcap is not None:
        logits.div_(head.softcap).tanh_().mul_(head.softcap)
    return ban_others(logits, head.allowed)
