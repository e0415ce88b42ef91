"""The fused head's Triton back end: buffers, grids and launches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from fastragen_kernels.head.linear import Head, KeptLogits
from fastragen_kernels.head.softmax import merge_slices
from fastragen_kernels.head.triton_backend import tiles
from fastragen_kernels.head.triton_backend.linear_kernels import kept_grads_kernel, logit_grads_kernel, summarize_kernel
from fastragen_kernels.triton_runtime import INTERPRETED, on_device_of

# The vocabulary is split until there are about this many programs, so that even a few tokens fill a GPU.
_PROGRAMS = 8 if INTERPRETED else 2048
# With fewer slices, the programs that run together would share too few rows to keep them in L2.
_LEAST_SLICES = 1 if INTERPRETED else 16
_KEPT_BYTES = 1280 << 20  # 4,096 rows of Qwen's vocabulary, in 16 bits
_KEPT_GRADS_ROWS = 16


def summarize(hidden: Tensor, labels: Tensor, head: Head, with_entropy: bool) -> Tensor:
    return merge_slices(_partials(hidden, labels, head, with_entropy, kept=None), head.temperature)


def backward_tile(hidden: Tensor) -> tuple[int, int]:
    return 32768 // hidden.element_size(), 8192  # 256 MiB


def logit_grads(hidden: Tensor, labels: Tensor, head: Head, terms: Tensor) -> Tensor:
    tile = tiles.tile_for(head)
    tokens = len(hidden)
    vocab = len(head.weight)
    grads = hidden.new_empty(tokens, cdiv(vocab, tile.columns) * tile.columns)
    with on_device_of(hidden):
        logit_grads_kernel[(cdiv(tokens, tile.rows) * cdiv(vocab, tile.columns),)](
            terms=terms, terms_stride=terms.stride(0), grads=_output(grads, tile), **_shared(hidden, labels, head, tile)
        )
    return grads[:, :vocab]


def rows_to_keep(hidden: Tensor, vocab: int) -> int:
    return min(max(1, _KEPT_BYTES // (vocab * hidden.element_size()) // 128) * 128, 32768)


def summarize_and_keep(hidden: Tensor, labels: Tensor, head: Head) -> tuple[Tensor, KeptLogits]:
    columns = tiles.tile_for(head).columns
    tokens = len(hidden)
    vocab = len(head.weight)
    grads = hidden.new_empty(tokens, cdiv(vocab, columns) * columns)
    kept = grads.view(torch.float16) if hidden.element_size() == 2 else grads
    partials = _partials(hidden, labels, head, with_entropy=True, kept=kept)
    peaks = partials[0]

    def gradients(terms: Tensor) -> Iterator[tuple[slice, Tensor]]:
        with on_device_of(hidden):
            kept_grads_kernel[len(peaks), cdiv(tokens, _KEPT_GRADS_ROWS)](
                kept, peaks, labels.contiguous(), terms, grads, tokens, 1 / head.temperature, head.softcap,
                ROWS=_KEPT_GRADS_ROWS, COLUMNS=columns, num_warps=4, enable_fp_fusion=True,
            )  # fmt: skip
        yield slice(0, vocab), grads[:, :vocab]

    return merge_slices(partials, head.temperature), gradients


def _partials(hidden: Tensor, labels: Tensor, head: Head, with_entropy: bool, kept: Tensor | None) -> Tensor:
    tile = tiles.tile_for(head)
    blocks = cdiv(len(hidden), tile.rows)
    vocab_tiles = cdiv(len(head.weight), tile.columns)
    slice_tiles = cdiv(vocab_tiles, max(cdiv(_PROGRAMS, blocks), _LEAST_SLICES)) if kept is None else 1
    slices = cdiv(vocab_tiles, slice_tiles)
    partials = hidden.new_empty(4, slices, len(hidden), dtype=torch.float32)
    with on_device_of(hidden):
        summarize_kernel[(blocks * slices,)](
            partials=partials,
            kept=None if kept is None else _output(kept, tile),
            slice_tiles=slice_tiles,
            WITH_ENTROPY=with_entropy,
            **_shared(hidden, labels, head, tile),
        )
    return partials


def _shared(hidden: Tensor, labels: Tensor, head: Head, tile: tiles.Tile) -> dict[str, Any]:
    """The arguments of both kernels that compute logits."""
    left = _aligned(hidden)
    right = _aligned(head.weight)
    return {
        "hidden": TensorDescriptor.from_tensor(left, [tile.rows, tile.depth]) if tile.descriptors else left,
        "weight": TensorDescriptor.from_tensor(right, [tile.columns, tile.depth]) if tile.descriptors else right,
        "bias": None if head.bias is None else head.bias.contiguous(),
        "allowed": head.allowed,
        "allowed_stride": 0 if head.allowed is None else head.allowed.stride(0),
        "labels": labels.contiguous(),
        "tokens": len(hidden),
        "vocab": len(head.weight),
        "inverse_temperature": 1 / head.temperature,
        "softcap": head.softcap,
        "WIDTH": left.shape[1],
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "DESCRIPTORS": tile.descriptors,
        "PRECISION": tile.precision if hidden.dtype == torch.float32 else "ieee",
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,
    }


def _output(matrix: Tensor, tile: tiles.Tile) -> Any:
    return TensorDescriptor.from_tensor(matrix, [tile.rows, tile.columns]) if tile.descriptors else matrix


def _aligned(matrix: Tensor) -> Tensor:
    """Dense rows that start on 16 bytes, as descriptors and asynchronous copies need. Real models' are already."""
    rows, width = matrix.shape
    if width % 8 == 0 and matrix.stride() == (width, 1) and matrix.data_ptr() % 16 == 0:
        return matrix
    padded = matrix.new_zeros(rows, cdiv(width, 8) * 8)
    padded[:, :width] = matrix
    return padded
