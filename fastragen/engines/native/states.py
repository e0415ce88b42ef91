"""The states of recurrent layers, by the slot of the token that each follows.

A state is as large as the keys and values of hundreds of tokens, so it is kept only where a sequence may well go on.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable

import numpy as np
from torch import Tensor

from fastragen.engines.protocol import Conversation
from fastragen_kernels.tree import Indices

BLANK_ROW = 0  # the state before the first token
SCRATCH_ROW = 1  # for padding


def state_capacity(sequences: int) -> int:
    """A sequence reads one state and writes another, and keeps one near the end of its prompt."""
    return 3 * 8 * -(-sequences // 8) + 8


class StateCache:
    """The state of a slot is that after its token. A step never writes a row that it reads, so it can be repeated."""

    def __init__(self) -> None:
        self.allocated = 2
        self._pools: dict[Hashable, Tensor] = {}
        self.clear()

    def clear(self) -> None:
        """Forget every state. The pools stay where they are, so graphs that read them stay valid."""
        self._capacity = 2
        self._rows: dict[int, int] = {}
        self._lasting: OrderedDict[int, None] = OrderedDict()  # slots, the least recently used first
        self._free: list[int] = []
        self.holds: dict[Conversation, list[int]] = {}  # remembered slots that stay while their conversation waits

    def free_pools(self) -> None:
        self._pools.clear()

    def row(self, slot: int) -> int:
        return self._rows[slot]

    def covered(self, path: Indices) -> int:
        """The length of the longest beginning of `path` that ends in a state."""
        if len(path) and path[-1] in self._rows:
            return len(path)
        return int(np.flatnonzero(np.isin(path, list(self._rows))).max(initial=-1)) + 1

    def remember(self, slots: Iterable[int]) -> None:
        """Keep these states, or those of them that exist, until their rows are needed."""
        for slot in slots:
            if slot in self._rows:
                self._lasting[slot] = None
                self._lasting.move_to_end(slot)

    def add(self, slots: Iterable[int], in_use: Collection[int], sequences: int) -> set[int]:
        """Give rows to the `slots` that have none, and return those. They are to be written before they are read.

        Other states that are neither `in_use` nor remembered are dropped.
        """
        wanted = dict.fromkeys(slots)
        new = [slot for slot in wanted if slot not in self._rows]
        held = wanted.keys() | in_use
        self._drop([slot for slot in self._rows if slot not in held and slot not in self._lasting])
        self.remember([slot for slot in in_use if slot in self._lasting])
        self._grow(state_capacity(sequences))
        if len(new) > len(self._free):
            self.holds = {conversation: own for conversation, own in self.holds.items() if not conversation.is_over}
            held = held.union(*self.holds.values())
            self._grow(state_capacity(sequences + len(self.holds)))
            self._drop([slot for slot in self._lasting if slot not in held][: max(0, len(new) - len(self._free))])
            self._grow(self._capacity + len(new) - len(self._free))
        self._rows |= {slot: self._free.pop() for slot in new}
        return set(new)

    def move(self, slot: int, equal_slot: int) -> None:
        """Give any state of `slot` to one of the same prefix, unless that has its own."""
        if slot in self._rows and equal_slot not in self._rows:
            self._lasting.pop(slot, None)
            self._rows[equal_slot] = self._rows.pop(slot)

    def forget(self, slots: Indices) -> None:
        if self._rows:
            self._drop([slot for slot in slots.tolist() if slot in self._rows])

    def grow_pools(self) -> None:
        for name in list(self._pools):
            self.pool(name, self._pools[name])

    def pool(self, name: Hashable, like: Tensor) -> Tensor:
        """One layer's states of one kind. `like` is a stack of such."""
        pool = self._pools.get(name, like[:0])
        if len(pool) < self.allocated:
            grown = like.new_zeros(self.allocated, *like.shape[1:])
            grown[: len(pool)] = pool
            pool = self._pools[name] = grown
        return pool

    def _drop(self, slots: list[int]) -> None:
        for slot in slots:
            self._free.append(self._rows.pop(slot))
            self._lasting.pop(slot, None)

    def _grow(self, capacity: int) -> None:
        self._free += range(self._capacity, capacity)
        self._capacity = max(self._capacity, capacity)
        self.allocated = max(self.allocated, capacity)
