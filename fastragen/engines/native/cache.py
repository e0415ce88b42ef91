"""Keys, values and recurrent states of the token prefixes seen so far, each stored once.

Every token has its keys and values. A recurrent state is as large as those of hundreds of tokens, so a state is kept
only where a sequence is likely to go on from it.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fastragen.model.forest import Indices

BLANK_ROW = 0  # the state before the first token
SCRATCH_ROW = 1  # takes what is not wanted

GROWTH = 1.5  # a full pool grows to this multiple of what is live
_ROOT = -1


class PrefixCache:
    """A trie of tokens whose nodes are slots in a pool. A path is the list of a sequence's slots."""

    def __init__(self, capacity: int = 1024, reserve: int = 0) -> None:
        """Up to `reserve` slots, the pool grows without being copied. `reserve` does not affect eviction."""
        self.capacity = self._first_capacity = capacity
        self.reserve = reserve
        self._pools: dict[Hashable, Tensor] = {}
        self.states = StateCache()
        self.clear()

    def clear(self) -> None:
        """Forget every token. The pools stay where they are, so graphs that read them stay valid."""
        self.reserve = self.allocated
        self.capacity = self._first_capacity
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._free = list(reversed(range(self.capacity)))
        self.states.clear()

    @property
    def allocated(self) -> int:
        return max(self.capacity, self.reserve)

    def match(self, path: Indices, tokens: list[int]) -> Indices:
        """Lengthen `path` along `tokens` for as long as the cache has them."""
        slot = int(path[-1]) if len(path) else _ROOT
        slots = []
        for token in tokens[len(path) :]:
            if (slot, token) not in self._children:
                break
            slots.append(slot := self._children[slot, token])
        return np.concatenate([path, np.array(slots, np.int64)]) if slots else path

    def insert(self, path: Indices, tokens: list[int]) -> Indices:
        """Give slots to the tokens past a matched `path`. There must be room."""
        slot = int(path[-1]) if len(path) else _ROOT
        slots = []
        for token in tokens[len(path) :]:
            slots.append(self._free.pop())
            self._children[slot, token] = slots[-1]
            slot = slots[-1]
        return np.concatenate([path, np.array(slots, np.int64)])

    def has_room(self, tokens: int) -> bool:
        return len(self._free) >= tokens

    def make_room(self, tokens: int, live: Iterable[Indices]) -> None:
        """When the pool is full, forget what is on no `live` path; if that frees too little, grow."""
        if self.has_room(tokens):
            return
        used = np.zeros(self.capacity, bool)
        for path in live:
            used[path] = True
        self._children = {edge: slot for edge, slot in self._children.items() if used[slot]}
        self.states.keep_only(used)
        capacity = max(self.capacity, int(GROWTH * (len(self._children) + tokens)))
        self._free = [*reversed(range(self.capacity, capacity)), *np.flatnonzero(~used)[::-1].tolist()]
        self.capacity = capacity

    def write(self, layer: Hashable, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, and return its two pools."""
        keys = self._pool((layer, "keys"), key).index_copy_(0, slots, key)
        values = self._pool((layer, "values"), value).index_copy_(0, slots, value)
        return keys, values

    def _pool(self, name: Hashable, like: Tensor) -> Tensor:
        pool = self._pools.get(name, like[:0])
        if len(pool) < self.allocated:
            grown = like.new_empty(self.allocated, *like.shape[1:])
            grown[: len(pool)] = pool
            pool = self._pools[name] = grown
        return pool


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
        if (missing := len(new) - len(self._free)) > 0:
            self._drop([slot for slot in self._lasting if slot not in held][:missing])
            self._grow(self._capacity + len(new) - len(self._free))
        self._rows |= {slot: self._free.pop() for slot in new}
        return set(new)

    def keep_only(self, is_kept: NDArray[np.bool_]) -> None:
        self._drop([slot for slot in self._rows if not is_kept[slot]])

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
