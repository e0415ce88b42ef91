"""Attention over a forest, which reads keys and values where they lie.

A pass's layout knows where its keys are: among its own tokens, in a trunk or in an engine's cache. It describes each
such source by which queries see each key, and hands the sources to a route, which merges them by their log-sum-exp:

    triton  kernels of our own, on GPUs from Ampere on, which can hand large rectangles to FlashAttention
    torch   blocks of PyTorch's attention, on any device
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastragen.model.attention.flash import Flash
from fastragen.model.attention.sources import Options, Route
from fastragen.model.attention.torch_route import TorchRoute
from fastragen.model.recurrence.protocol import Recurrence
from fastragen_kernels.devices import uses_triton


class Layout(Protocol):
    """Where the tokens of one forward pass find their keys. Built once, and read by every layer."""

    @property
    def recurrence(self) -> Recurrence:
        """Its counterpart for the layers that carry a state."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """All tensors are [tokens, heads, size], and hold this pass's own tokens."""


def forest_attention(
    layout: Layout,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """After `layout`, transformers' attention interface: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    if attention_mask is not None:
        raise NotImplementedError("its attention has a mask of its own")
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype).contiguous() for x in (query, key, value))
    options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux)
    if (missing := key.shape[2] - value.shape[2]) > 0:  # latent attention's values are narrower than its keys
        padded = nn.functional.pad(value, (0, missing))
        return layout.attend(module, query, key, padded, options)[None, ..., :-missing], None
    return layout.attend(module, query, key, value, options)[None], None


def choose_route(backend: str, device: torch.device, dtype: torch.dtype, flash: Flash | None = None) -> Route:
    if uses_triton(backend, device, dtype):
        from fastragen.model.attention.triton_route import TritonRoute

        return TritonRoute(flash)
    return TorchRoute()
