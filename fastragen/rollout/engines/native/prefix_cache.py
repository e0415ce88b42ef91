"""Keys and values of every token prefix seen so far, each stored once."""

from collections.abc import Hashable, Iterable

import numpy as np
from torch import Tensor

from fastragen.model.forest import Indices
from fastragen.rollout.engines.native.state_cache import StateCache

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
