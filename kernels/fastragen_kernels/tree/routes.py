"""What a pass's layout must provide, and the choice of the route that computes its attention.

A pass's layout knows where its keys are: among its own tokens, in a trunk or in an engine's cache. It describes each
such source by which queries see each key, and hands the sources to a route, which merges them by their log-sum-exp:

    triton  kernels of our own, on GPUs from Ampere on, which can hand large rectangles to FlashAttention
    torch   blocks of PyTorch's attention, on any device
"""

from typing import Protocol

import torch
from torch import Tensor, nn

from fastragen_kernels.devices import uses_triton
from fastragen_kernels.tree.flash import Flash
from fastragen_kernels.tree.recurrence.protocol import Recurrence
from fastragen_kernels.tree.sources import Options, Route
from fastragen_kernels.tree.torch_route import TorchRoute


class Layout(Protocol):
    """Where the tokens of one forward pass find their keys. Built once, and read by every layer."""

    @property
    def recurrence(self) -> Recurrence:
        """Its counterpart for the layers that carry a state."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """All tensors are [tokens, heads, size], and hold this pass's own tokens. They need not be contiguous."""


def choose_route(backend: str, device: torch.device, dtype: torch.dtype, flash: Flash | None = None) -> Route:
    if uses_triton(backend, device, dtype):
        from fastragen_kernels.tree.triton_route import TritonRoute

        return TritonRoute(flash)
    return TorchRoute()
