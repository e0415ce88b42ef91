"""Recurrent layers over a forest: runs of tokens without a fork, each scanned from the state that its parent ended in.

A row's parent is an earlier row, or else a state that the pass starts from: -1 stands for the first of those, -2 for
the second, and so on. `kept` lists the rows whose states are wanted afterwards.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fastragen_kernels.devices import upload, wide_dtype
from fastragen_kernels.tree.forest import Indices
from fastragen_kernels.tree.pieces import Piece
from fastragen_kernels.tree.recurrence.protocol import Steps
from fastragen_kernels.tree.recurrence.scans import choose_scan


class States(Protocol):
    """Where a pass finds the states that it starts from, and leaves those that are kept."""

    def read(self, name: Hashable, like: Tensor, needs_gradient: bool) -> Tensor:
        """Return the starting states, stacked. `like` is a stack of none."""

    def write(self, name: Hashable, states: Tensor, output: Tensor) -> Tensor:
        """Keep the `states`, and return the layer's `output`, through whose backward pass their gradients come."""


class TreeRecurrence:
    """Mixes the tokens of one pass. The module's docstring explains `parents` and `kept`."""

    def __init__(self, parents: Indices, kept: Indices, states: States, device: torch.device, backend: str) -> None:
        self._parents = parents
        self._kept = kept
        self._states = states
        self._device = device
        self._backend = backend
        self._windows = cache(partial(plan_windows, parents, kept, device=device))

    def convolve(self, layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        name = layer, "convolution"
        channels, width = weight.shape
        starts = self._states.read(name, inputs.new_empty(0, width - 1, channels), inputs.requires_grad)
        windows = self._windows(len(starts), width - 1)
        table = torch.cat([starts.flatten(0, 1), inputs])
        laid_out = windows.inputs(table).to(weight.dtype).T[None]
        output = windows.outputs(nn.functional.conv1d(laid_out, weight[:, None], bias, groups=channels).squeeze(0).T)
        return self._states.write(name, windows.kept(table).view(len(self._kept), width - 1, channels), output)

    def scan(self, layer: nn.Module, steps: Steps) -> Tensor:
        name = layer, "scan"
        schedule = self._schedule
        scan = choose_scan(self._backend, self._device, steps.value.dtype, steps.rate is not None)
        like = steps.value.new_empty(0, *steps.state_shape, dtype=wide_dtype(steps.value.dtype))
        states = self._states.read(name, like, any(tensor is not None and tensor.requires_grad for tensor in steps))
        sizes = [sum(wave.lengths) for level in schedule.levels for wave in level.waves]
        columns = [schedule.rows(tensor).split(sizes) for tensor in steps if tensor is not None]
        inputs = (Steps(*row) for row in zip(*columns, strict=True))
        outputs = []
        kept = []
        for level in schedule.levels:
            results = [scan(next(inputs), wave.parents(states), wave.lengths) for wave in level.waves]
            outputs += [output for output, _ in results]
            states = _joined([final for _, final in results])
            kept.append(level.kept(states))
        return self._states.write(name, schedule.kept_back(_joined(kept)), schedule.rows_back(_joined(outputs)))

    @cached_property
    def _schedule(self) -> "Schedule":
        return plan_scan(self._parents, self._kept, self._device)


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
        for seen, gradient in zip(self._starts, states.grad.to(wide_dtype(states.dtype)), strict=True):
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


class Selection:
    """Takes rows of a tensor, without a copy if they are its first ones in order."""

    def __init__(self, rows: Indices, device: torch.device) -> None:
        self._count = len(rows)
        self._rows = None if np.array_equal(rows, np.arange(len(rows))) else upload(rows, device)

    def __call__(self, tensor: Tensor) -> Tensor:
        if self._rows is not None:
            return tensor.index_select(0, self._rows)
        return tensor if len(tensor) == self._count else tensor[: self._count]


class Windows(NamedTuple):
    """How a convolution goes through a table that has the rows of the starting states, and then the pass's own."""

    inputs: Selection  # the runs end to end, each behind the rows that lead to it
    outputs: Selection  # the windows of that which end in a row of a run
    kept: Selection  # the rows of the kept states, in the table


def plan_windows(parents: Indices, kept: Indices, starts: int, history: int, device: torch.device) -> Windows:
    """`history` is how many earlier tokens a window holds."""
    rows = np.arange(len(parents))
    offset = starts * history
    earlier = np.concatenate([np.arange(offset) - 1, np.where(parents < 0, -parents * history - 1, offset + parents)])

    def ending_in(last: Indices) -> Indices:
        columns = [last]
        while len(columns) < history:
            columns.append(earlier[columns[-1]])
        return np.stack(columns[::-1], 1).ravel()

    is_first = (parents != rows - 1) | (parents < 0)
    first_rows = np.flatnonzero(is_first)
    inputs = np.insert(offset + rows, first_rows.repeat(history), ending_in(earlier[offset + first_rows]))
    outputs = rows + history * (is_first.cumsum() - 1)
    return Windows(*(Selection(part, device) for part in (inputs, outputs, ending_in(offset + kept))))


class Wave(NamedTuple):
    """Runs that are scanned in one call, longest first."""

    lengths: tuple[int, ...]
    parents: Selection  # among the final states of the level before, or for the first level among the starting states


class Level(NamedTuple):
    """The runs that have the same number of runs before them."""

    waves: list[Wave]
    kept: Selection  # among its final states


class Schedule(NamedTuple):
    levels: list[Level]
    rows: Selection  # from the pass's order to that of the waves
    rows_back: Selection
    kept_back: Selection  # from the order of the levels to that in which they were asked for


def plan_scan(parents: Indices, kept: Indices, device: torch.device) -> Schedule:
    rows = np.arange(len(parents))
    is_first = (parents != rows - 1) | (parents < 0)
    # A scan gives only its last state, so a run also ends wherever one is needed.
    is_needed = np.isin(rows, np.concatenate([parents[is_first], kept]))
    is_first[1:] |= is_needed[:-1]
    run_of = is_first.cumsum() - 1
    first_rows = np.flatnonzero(is_first)
    lengths = np.diff(first_rows, append=len(rows))
    above = np.where(parents[first_rows] < 0, parents[first_rows], run_of[parents[first_rows].clip(0)])
    depths = np.zeros(len(lengths), np.int64)
    for run in np.flatnonzero(above >= 0):
        depths[run] = depths[above[run]] + 1

    order = np.lexsort([-lengths, depths])
    places = np.empty_like(order)  # of each run, within its level
    kept_runs = run_of[kept]
    levels = []
    for depth, runs in enumerate(np.split(order, 1 + np.flatnonzero(np.diff(depths[order])))):
        places[runs] = np.arange(len(runs))
        # Single tokens go apart, or an engine's many would each be padded to a chunk of a prompt.
        waves = [
            Wave(tuple(lengths[own].tolist()), Selection(places[above[own]] if depth else -1 - above[own], device))
            for own in (runs[lengths[runs] > 1], runs[lengths[runs] == 1])
            if len(own)
        ]
        levels.append(Level(waves, Selection(places[kept_runs[depths[kept_runs] == depth]], device)))
    in_waves = order.argsort()[run_of].argsort(kind="stable")
    kept_back = depths[kept_runs].argsort(kind="stable").argsort()
    return Schedule(levels, *(Selection(part, device) for part in (in_waves, in_waves.argsort(), kept_back)))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
