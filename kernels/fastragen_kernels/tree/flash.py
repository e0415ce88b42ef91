"""FlashAttention for the large rectangles of a forest, in which no pair needs a mask but a causal one.

These are a piece against its trunk, and a long run without a fork against itself and its descendants.
"""

from dataclasses import replace
from importlib.metadata import distributions
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastragen_kernels.tree.blocks import pattern_of, runs_of
from fastragen_kernels.tree.sources import Visibility

_aten = torch.ops.aten


class Flash(Protocol):
    """Tensors are [1, tokens, heads, size], and log-sum-exps [1, heads, queries], in nats."""

    name: str
    is_default: bool  # whether `train.flash_attention: auto` takes it
    shortest_side: int  # of a rectangle that repays a call

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool) -> tuple[Tensor, ...]:
        """Return the output and the log-sum-exps."""

    def backward(
        self, inputs: list[Tensor], output: Tensor, normalizers: Tensor, upstream: Tensor, scale: float, is_causal: bool
    ) -> tuple[Tensor, ...]:
        """Return the gradients of the query, key and value. The output and log-sum-exps may cover further keys."""


class PackageFlash:
    """The `flash` extra. Its public function is no use here, as its backward pass cannot take a merged output."""

    name = "FlashAttention 4"
    is_default = True
    shortest_side = 1024

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool) -> tuple[Tensor, ...]:
        from flash_attn.cute.interface import _flash_attn_fwd

        return _flash_attn_fwd(query, key, value, softmax_scale=scale, causal=is_causal, return_lse=True)[:2]

    def backward(
        self, inputs: list[Tensor], output: Tensor, normalizers: Tensor, upstream: Tensor, scale: float, is_causal: bool
    ) -> tuple[Tensor, ...]:
        from flash_attn.cute.interface import _flash_attn_bwd

        return _flash_attn_bwd(*inputs, output, upstream, normalizers, softmax_scale=scale, causal=is_causal)


class TorchFlash:
    """PyTorch's own copy of FlashAttention 2. Its public function returns no log-sum-exp."""

    name = "PyTorch's FlashAttention"
    is_default = False  # it has none of Hopper's matrix instructions, which our kernels use
    shortest_side = 1024

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool) -> tuple[Tensor, ...]:
        by_head = (tensor.transpose(1, 2) for tensor in (query, key, value))
        output, normalizers, *_ = _aten._scaled_dot_product_flash_attention(*by_head, 0.0, is_causal, scale=scale)
        return output.transpose(1, 2), normalizers

    def backward(
        self, inputs: list[Tensor], output: Tensor, normalizers: Tensor, upstream: Tensor, scale: float, is_causal: bool
    ) -> tuple[Tensor, ...]:
        by_head = (tensor.transpose(1, 2) for tensor in (upstream, *inputs, output))
        lengths = None, None, inputs[0].shape[1], inputs[1].shape[1]
        no_seed = output.new_empty(2, dtype=torch.uint64)  # only dropout reads it
        gradients = _aten._scaled_dot_product_flash_attention_backward(
            *by_head, normalizers, *lengths, 0.0, is_causal, no_seed, no_seed, scale=scale
        )
        return tuple(gradient.transpose(1, 2) for gradient in gradients)


def flashes_on(device: torch.device) -> list[Flash]:
    """List the implementations that can run on a GPU from Ampere on, the fastest first."""
    if device.type != "cuda" or torch.version.hip:
        return []
    has_package = torch.cuda.get_device_capability(device)[0] in (9, 10) and any(distributions(name="flash-attn-4"))
    return [PackageFlash(), TorchFlash()] if has_package else [TorchFlash()]


def suits_flash(dtype: torch.dtype, head_size: int, softcap: float | None) -> bool:
    return dtype.itemsize == 2 and head_size in (64, 128, 256) and softcap is None


class Rectangle(NamedTuple):
    queries: slice
    keys: slice
    is_causal: bool = False  # then it is a square, as libraries disagree on where any other has its diagonal


def split_off_rectangles(
    visibility: Visibility, window: int | None, shortest_side: int
) -> tuple[list[Rectangle], Visibility | None]:
    """Return the large rectangles, and the pairs that they leave, if any."""
    rectangles = []
    first = visibility.first.copy()
    stop = visibility.stop.copy()
    for queries, keys in runs_of(visibility):
        length = keys.stop - keys.start
        if min(length, queries.stop - queries.start) < shortest_side:
            continue
        pattern = pattern_of(visibility, queries, keys, window)
        if pattern == "masked":
            continue
        start = queries.start
        if pattern == "causal":
            rectangles.append(Rectangle(slice(start, start + length), keys, is_causal=True))
            start += length
        if queries.stop - start >= shortest_side:
            rectangles.append(Rectangle(slice(start, queries.stop), keys))
            start = queries.stop
        # A key that no query is left to see gets a range that widens no tile's.
        first[keys], stop[keys] = (start, queries.stop) if start < queries.stop else (len(visibility.query_depths), 0)
    if not rectangles:
        return [], visibility
    return rectangles, replace(visibility, first=first, stop=stop) if (first < stop).any() else None
