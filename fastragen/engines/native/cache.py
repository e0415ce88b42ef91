"""The keys and values of the token prefixes seen so far, each stored once."""

import heapq
import itertools
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fastragen.engines.native.states import StateCache
from fastragen.engines.protocol import Conversation
from fastragen_kernels.tree import NOTHING, Indices, common_prefix

GROWTH = 1.5  # a full pool grows to this multiple of what is worth keeping
_FIRST_CAPACITY = 1024
_FULL = 0.85


@dataclass(eq=False)
class Node:
    """A run of tokens in the tree. It always ends at the same token, but a new parent may take over its start."""

    parent: "Node | None"
    tokens: Indices
    slots: Indices  # where their keys and values lie in the pools
    depth: int  # how many tokens there are from the root to its end
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first token
    holders: set[Conversation] = field(default_factory=set)  # those that may go on from its end
    last_used: int = 0


class PrefixCache:
    """A radix tree of tokens, over pools of slots. A *path* is the list of a sequence's slots.

    What a conversation holds stays until it is over, unless the pools have reached their `limit` of tokens.
    """

    def __init__(self, limit: int = sys.maxsize) -> None:
        self.limit = limit
        self.has_hit_the_limit = False  # whether it has ever had to evict what was held, or to refuse
        self.allocated = 0  # slots in each pool. Eviction goes by `capacity`, which no earlier rollout affects.
        self.states = StateCache()
        self._pools: dict[Hashable, Tensor] = {}
        self.clear()

    def clear(self) -> None:
        """Forget every token. The pools stay where they are, so graphs that read them stay valid."""
        self.root = Node(None, NOTHING, NOTHING, 0)
        self.capacity = 0
        self._free = NOTHING  # a stack, of which the first `_free_count` are free
        self._free_count = 0
        self._clock = itertools.count(1)
        self._grow(min(self.limit, _FIRST_CAPACITY))
        self.states.clear()

    def free_pools(self) -> None:
        """Give up the memory. The next pools are as large at once, and so are not copied as they fill."""
        self._pools.clear()
        self.states.free_pools()

    def match(self, node: Node, tokens: Indices) -> Node:
        """Follow `tokens` down from a node for as long as the tree has them. Return a node that ends there."""
        while len(tokens) and (child := node.children.get(int(tokens[0]))):
            length = common_prefix(child.tokens, tokens)
            node = child if length == len(child.tokens) else _split(child, length)
            tokens = tokens[length:]
        node.last_used = next(self._clock)
        return node

    def add(self, node: Node, tokens: Indices, slots: Indices) -> Node:
        """Put `tokens` below a node, and return the node that ends with them. Slots that it does not need are freed."""
        end = self.match(node, tokens)
        if known := end.depth - node.depth:
            self.states.move(int(slots[known - 1]), int(end.slots[-1]))
            self.free(slots[:known])
        if known == len(tokens):
            return end
        child = Node(end, tokens[known:], slots[known:], node.depth + len(tokens), last_used=next(self._clock))
        end.children[int(tokens[known])] = child
        return child

    def path(self, node: Node) -> Indices:
        return np.concatenate([each.slots for each in reversed(_lineage(node))])

    def take(self, count: int) -> Indices:
        """Return free slots, which in a new pool are consecutive. There must be room."""
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def free(self, slots: Indices) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)
        self.states.forget(slots)

    def make_room(self, count: int, in_use: Iterable[Node], at_any_cost: bool = False) -> bool:
        """Have `count` slots free, and return whether the limit allows it. What leads to a node `in_use` stays."""
        if self._free_count >= count:
            return True
        nodes = [self.root]
        for node in nodes:
            node.holders = {holder for holder in node.holders if not holder.is_over}
            nodes += node.children.values()
        pinned = _with_ancestors([self.root, *in_use])
        held = pinned | _with_ancestors(node for node in nodes if node.holders)
        taken = self.capacity - self._free_count + count
        least, wanted = (taken - sum(len(node.slots) for node in nodes if node not in kept) for kept in (pinned, held))
        if least > max(self.limit, self.capacity):
            if not at_any_cost:
                self.has_hit_the_limit = True
                return False
            self._grow(int(least / _FULL))
        elif wanted > _FULL * self.capacity:
            self._grow(min(self.limit, int(GROWTH * wanted)))
        # A little more than is needed goes, or every step would be back here.
        self._evict([node for node in nodes if node not in held], count + self.capacity // 8)
        if self._free_count < count:
            self.has_hit_the_limit = True
            self._evict([node for node in nodes if node in held and node not in pinned], count + self.capacity // 64)
        return True

    def grow_pools(self) -> None:
        """Have the pools reach their size now, and not when a layer next asks for them."""
        for name in list(self._pools):
            self._pool(name, self._pools[name])
        self.states.grow_pools()

    def pools(self, layer: Hashable, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values, each [slots, key heads, size]."""
        return self._pool((layer, "keys"), like), self._pool((layer, "values"), like)

    def _pool(self, name: Hashable, like: Tensor) -> Tensor:
        pool = self._pools.get(name)
        if pool is None or pool.shape[0] < self.allocated:
            grown = like.new_empty(self.allocated, *like.shape[1:])
            if pool is not None:
                grown[: len(pool)] = pool
            pool = self._pools[name] = grown
        return pool

    def _grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._free = np.concatenate([np.arange(self.capacity, capacity)[::-1], self._free])
            self._free_count += capacity - self.capacity
            self.capacity = capacity
            self.allocated = max(self.allocated, capacity)

    def _evict(self, nodes: list[Node], free_count: int) -> None:
        """Remove these nodes, from the leaves up and the least recently used first, until enough slots are free."""
        candidates = set(nodes)
        leaves = [(node.last_used, int(node.slots[0]), node) for node in nodes if not node.children]
        heapq.heapify(leaves)
        while leaves and self._free_count < free_count:
            *_, node = heapq.heappop(leaves)
            parent = node.parent
            assert parent is not None
            del parent.children[int(node.tokens[0])]
            self.free(node.slots)
            parent.holders |= node.holders
            parent.last_used = max(parent.last_used, node.last_used)
            if not parent.children and parent in candidates:
                heapq.heappush(leaves, (parent.last_used, int(parent.slots[0]), parent))


def _split(node: Node, length: int) -> Node:
    """Give a node's first `length` tokens to a new parent, and return that."""
    assert node.parent is not None
    start = Node(node.parent, node.tokens[:length], node.slots[:length], node.parent.depth + length)
    start.children[int(node.tokens[length])] = node
    node.parent.children[int(node.tokens[0])] = start
    node.parent, node.tokens, node.slots = start, node.tokens[length:], node.slots[length:]
    return start


def _lineage(node: Node) -> list[Node]:
    nodes = [node]
    while (parent := nodes[-1].parent) is not None:
        nodes.append(parent)
    return nodes


def _with_ancestors(nodes: Iterable[Node | None]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        while node is not None and node not in found:
            found.add(node)
            node = node.parent
    return found
