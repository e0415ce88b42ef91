"""Recurrent layers for a piece of a forest, which starts from states on the trunk that leads to it."""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastragen.model.attention.sources import summing_dtype
from fastragen.model.pieces import Piece
from fastragen.model.recurrence.tree import TreeRecurrence


class TrunkStates:
    """Each layer's states on the current path, and the gradients that they have received so far.

    They are filed by how many tokens they have seen. Only those from which a piece goes on are kept.
    """

    def __init__(self) -> None:
        self.values: dict[Hashable, dict[int, Tensor]] = defaultdict(dict)
        self.gradients: dict[Hashable, dict[int, Tensor]] = defaultdict(dict)


def recurrence_of(piece: Piece, trunk: TrunkStates, device: torch.device, backend: str) -> TreeRecurrence:
    parents = piece.parents
    from_trunk = parents < 0
    starts, numbers = np.unique(piece.depths[from_trunk], return_inverse=True)
    parents[from_trunk] = -1 - numbers
    states = _PieceStates(trunk, starts.tolist(), (piece.depths[piece.departures] + 1).tolist())
    return TreeRecurrence(parents, piece.departures, states, device, backend)


class _PieceStates:
    """A pass writes the states that it hands on into the trunk, or in a backward pass takes their gradients from it."""

    def __init__(self, trunk: TrunkStates, starts: list[int], kept: list[int]) -> None:
        self._trunk = trunk
        self._starts = starts
        self._kept = kept

    def read(self, name: Hashable, like: Tensor, needs_gradient: bool) -> Tensor:
        values = self._trunk.values[name]
        states = torch.stack([values[seen] if seen else like.new_zeros(like.shape[1:]) for seen in self._starts])
        if needs_gradient and torch.is_grad_enabled() and any(self._starts):
            states.requires_grad_().register_post_accumulate_grad_hook(partial(self._add_gradients, name))
        return states

    def write(self, name: Hashable, states: Tensor, output: Tensor) -> Tensor:
        if not self._kept:
            return output
        if torch.is_grad_enabled():
            return _HandOn.apply(self._trunk.gradients[name], self._kept, states, output)
        still_on_path = {seen: state for seen, state in self._trunk.values[name].items() if seen < self._kept[0]}
        self._trunk.values[name] = still_on_path | dict(zip(self._kept, map(torch.clone, states), strict=True))
        return output

    def _add_gradients(self, name: Hashable, states: Tensor) -> None:
        assert states.grad is not None
        gradients = self._trunk.gradients[name]
        for seen, gradient in zip(self._starts, states.grad.to(summing_dtype(states.dtype)), strict=True):
            gradients[seen] = gradient + gradients.get(seen, 0)
        states.grad = None


class _HandOn(torch.autograd.Function):
    """Passes a layer's output through. On the way back, it gives the states what later pieces left for them."""

    @staticmethod
    def forward(context: Any, received: dict[int, Tensor], kept: list[int], states: Tensor, output: Tensor) -> Tensor:
        context.call = received, kept, states.dtype
        return output.view_as(output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        received, kept, dtype = context.call
        if not context.needs_input_grad[2]:
            return None, None, None, upstream
        return None, None, torch.stack([received.pop(seen) for seen in kept]).to(dtype), upstream
