"""The sequences that are being decoded, in an order in which those that share a prefix are neighbours."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cmp_to_key

import numpy as np
import torch
from torch import Tensor

from fastragen.engines.native.cache import Node
from fastragen.engines.native.sampling import Running
from fastragen_kernels.decoding.runs import Batch
from fastragen_kernels.devices import upload
from fastragen_kernels.tree import Indices

SCRATCH_CELL = 0  # of the table, for padding
_FIRST_SHAPE = 16, 1024


@dataclass(eq=False, slots=True)
class Lane:
    """One path that is being lengthened. Sequences that have been equal so far can share it, and are computed once."""

    members: list[Running]  # none, once it is closed
    node: Node  # its path is in the cache's tree up to here, and the rest is its own
    length: int  # of its path, which lacks only the newest token
    longest: int  # the length at which its newest token is the last that its members may sample
    lag: int  # how far images hold back the rotary positions of its new tokens
    number: int  # of its row in the table
    overlap: int = 0  # how many slots it shares with the lane before it


class Lanes:
    """The open lanes, and a table of their paths. Any copy of the table on the device is changed in place."""

    def __init__(self, device: torch.device) -> None:
        self.open: list[Lane] = []
        self.changes = 0  # how often a lane has opened or closed
        self._device = device
        self._rows, self._width = _FIRST_SHAPE
        self.table = np.zeros(1 + self._rows * self._width, np.int32)
        self._on_device: Tensor | None = None
        self._free_rows = list(range(self._rows))

    def clear(self) -> None:
        for lane in list(self.open):
            self.close(lane)

    def on_device(self) -> Tensor:
        if self._on_device is None:
            self._on_device = upload(self.table.copy(), self._device)
        return self._on_device

    def leave_device(self) -> None:
        self._on_device = None

    def reserve(self, lanes: int, length: int) -> None:
        """Make the table large enough for so many lanes, of this length. That moves their paths."""
        rows = max(self._rows, 1 << (lanes - 1).bit_length())
        width = max(self._width, 1 << (length - 1).bit_length())
        if (rows, width) == (self._rows, self._width):
            return
        paths = [self.path(lane) for lane in self.open]
        self._free_rows += range(self._rows, rows)
        self._rows, self._width = rows, width
        self.table = np.zeros(1 + rows * width, np.int32)
        for lane, path in zip(self.open, paths, strict=True):
            self.path(lane)[:] = path
        self.leave_device()

    def add(self, members: list[Running], node: Node, path: Indices, lag: int) -> Lane:
        request = members[0].request
        lane = Lane(members, node, len(path), len(request.prompt) + request.max_tokens - 1, lag, self._free_rows.pop())
        self.path(lane)[:] = path
        if self._on_device is not None:
            start = self._start(lane.number)
            self._on_device[start : start + len(path)].copy_(torch.from_numpy(self.path(lane)), non_blocking=True)
        order = cmp_to_key(self._compare)
        at = bisect_right(self.open, order(lane), key=order)
        self.open.insert(at, lane)
        for index in range(max(at, 1), min(at + 2, len(self.open))):
            self.open[index].overlap = self._overlap(self.open[index - 1], self.open[index])
        self.changes += 1
        return lane

    def close(self, lane: Lane) -> None:
        at = self.open.index(lane)
        del self.open[at]
        if at < len(self.open):
            self.open[at].overlap = min(self.open[at].overlap, lane.overlap)
        self._free_rows.append(lane.number)
        lane.members = []
        self.changes += 1

    def path(self, lane: Lane) -> np.ndarray:
        """Return a view of its row of the table."""
        start = self._start(lane.number)
        return self.table[start : start + lane.length]

    def lengthen(self, counts: list[int]) -> tuple[Batch, Indices]:
        """Make each lane's path longer by its count. Return the step's batch, and the lanes' lags.

        The caller fills the table's new cells.
        """
        columns: list[int] = []
        for lane, count in zip(self.open, counts, strict=True):
            lane.length += count
            columns += lane.number, lane.length, lane.overlap, count, lane.lag
        numbers, lengths, overlaps, queries, lags = np.fromiter(columns, np.int64, len(columns)).reshape(-1, 5).T
        return Batch(1 + numbers * self._width, lengths, overlaps, queries), lags

    def _start(self, number: int) -> int:
        return 1 + number * self._width

    def _overlap(self, first: Lane, second: Lane) -> int:
        """Paths that have parted never meet again, so a bisection finds where they do."""
        one, other = self.path(first), self.path(second)
        return bisect_left(range(min(first.node.depth, second.node.depth)), True, key=lambda at: one[at] != other[at])

    def _compare(self, first: Lane, second: Lane) -> int:
        """Order lanes by the slots of what they have in the tree, as a dictionary orders words."""
        at = self._overlap(first, second)
        if at == min(first.node.depth, second.node.depth):
            return first.node.depth - second.node.depth
        return int(self.path(first)[at]) - int(self.path(second)[at])
