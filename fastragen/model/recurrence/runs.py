"""Cut the rows of a pass into runs, which have no branching inside, and put the runs in an order.

A row's parent is an earlier row, or else a state that the pass starts from: -1 stands for the first of those, -2 for
the second, and so on. `kept` lists the rows whose states are wanted afterwards.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastragen.model.forest import Indices
from fastragen.model.transfer import upload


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
