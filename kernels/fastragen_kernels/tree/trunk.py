"""Attention for a piece of a forest: to its own tokens, and to the trunk that leads to it."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastragen_kernels.devices import upload
from fastragen_kernels.tree.flash import Flash
from fastragen_kernels.tree.pieces import Piece
from fastragen_kernels.tree.recurrence.protocol import Recurrence
from fastragen_kernels.tree.recurrence.tree import TrunkStates, recurrence_of
from fastragen_kernels.tree.routes import choose_route
from fastragen_kernels.tree.sources import Attended, Options, Source, Visibility, blank_gradients, sink_gradients


class Trunk:
    """Each layer's keys and values on the current path, by depth, and the gradients that they have received so far.

    With the `recurrent` states, this is all that one pass leaves for the next.
    The tensors are [2, capacity, key heads, size].
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.recurrent = TrunkStates()
        self._states: dict[nn.Module, Tensor] = {}
        self._gradients: dict[nn.Module, Tensor] = {}

    def states(self, layer: nn.Module, key: Tensor) -> Tensor:
        if layer not in self._states:
            self._states[layer] = key.new_empty(2, self.capacity, *key.shape[1:])
        return self._states[layer]

    def gradients(self, layer: nn.Module, key: Tensor) -> Tensor:
        """These are 0 past the current path."""
        if layer not in self._gradients:
            self._gradients[layer] = blank_gradients(self.capacity, key)
        return self._gradients[layer]


class PieceLayout:
    """A pass writes the rows that it hands on into the trunk, or in a backward pass takes their gradients from it."""

    def __init__(
        self, piece: Piece, trunk: Trunk, device: torch.device, backend: str, flash: Flash | None = None
    ) -> None:
        self._device = device
        self.trunk = trunk
        self.backend = backend
        self.flash = flash
        self._piece = piece
        self._trunk_length = piece.trunk
        self._own = Visibility(
            np.arange(len(piece)), piece.ends.clip(max=len(piece)), piece.depths, piece.depths, device
        )
        self._of_trunk = _trunk_visibility(piece, device)
        rows = piece.handed_on
        self._handed_rows = upload(rows, device)
        first_depth = int(piece.depths[rows[0]]) if len(rows) else 0
        self._handed_depths = slice(first_depth, first_depth + len(rows))

    @cached_property
    def recurrence(self) -> Recurrence:
        return recurrence_of(self._piece, self.trunk.recurrent, self._device, self.backend)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if not len(query) == len(key) == len(self._piece):
            raise ValueError(f"a layer has {len(query)} queries and {len(key)} keys for {len(self._piece)} tokens")
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        if torch.is_grad_enabled():
            return _Attention.apply(self, layer, options._replace(sinks=None), query, key, value, options.sinks)
        output = self.forward(layer, options, query, key, value).output
        if len(self._handed_rows):  # only now, as they may replace a part of this pass's own trunk
            for states, own in zip(self.trunk.states(layer, key), (key, value), strict=True):
                torch.index_select(own, 0, self._handed_rows, out=states[self._handed_depths])
        return output

    def forward(self, layer: nn.Module, options: Options, query: Tensor, key: Tensor, value: Tensor) -> Attended:
        route = choose_route(self.backend, query.device, query.dtype, self.flash)
        return route.forward(query, self._sources(layer, key, value), options)

    def backward(
        self, layer: nn.Module, options: Options, inputs: list[Tensor], attended: Attended, upstream: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of the query, key, value and sinks, and add to the trunk's."""
        query, key, value = inputs
        own = blank_gradients(len(key), key)
        if len(self._handed_rows):
            received = self.trunk.gradients(layer, key)[:, self._handed_depths]
            own.index_copy_(1, self._handed_rows, received)
            received.zero_()
        gradients = [own]
        if self._trunk_length:
            gradients.append(self.trunk.gradients(layer, key)[:, : self._trunk_length])
        route = choose_route(self.backend, query.device, query.dtype, self.flash)
        d_query = route.backward(query, self._sources(layer, key, value), options, attended, upstream, gradients)
        d_sinks = None if options.sinks is None else sink_gradients(route, options.sinks, attended, upstream)
        return d_query, *own.to(key.dtype), d_sinks

    def _sources(self, layer: nn.Module, key: Tensor, value: Tensor) -> list[Source]:
        sources = [Source(key, value, self._own)]
        if self._trunk_length:
            trunk_key, trunk_value = self.trunk.states(layer, key)[:, : self._trunk_length]
            sources.append(Source(trunk_key, trunk_value, self._of_trunk))
        return sources


def _trunk_visibility(piece: Piece, device: torch.device) -> Visibility:
    """A token of the trunk is seen until the first row that is no deeper than itself, which starts another branch."""
    depths = np.arange(piece.trunk)
    shallowest_so_far = np.minimum.accumulate(piece.depths)
    stop = np.searchsorted(-shallowest_so_far, -depths)
    return Visibility(np.zeros_like(depths), stop, depths, piece.depths, device)


class _Attention(torch.autograd.Function):
    """The trunk is no input: its gradients outlive this graph, and autograd would make a new copy of them each time."""

    @staticmethod
    def forward(context: Any, layout: PieceLayout, layer: nn.Module, options: Options, *inputs: Tensor) -> Tensor:
        attended = layout.forward(layer, options._replace(sinks=inputs[3]), *inputs[:3])
        context.call = layout, layer, options
        context.save_for_backward(*inputs, *attended)
        return attended.output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        layout, layer, options = context.call
        *inputs, sinks, output, normalizers = context.saved_tensors
        options = options._replace(sinks=sinks)
        gradients = layout.backward(layer, options, inputs, Attended(output, normalizers), upstream.contiguous())
        return None, None, None, *gradients
