"""Divide a forest among ranks, so that the busiest has as little to compute as can be."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastragen.model.anatomy import decoder_layers, first_set, weights_used
from fastragen.model.decoder import Decoder
from fastragen.model.forest import Forest, ForestBuilder, Indices
from fastragen.model.mixers import attention_sizes

_SHORT_BRANCH = 1 / 8  # of the token budget; such branches fill a pass evenly in any order
_SHORT_STEM = 1 / 200  # of a typical branch; so few tokens may be computed twice for the sake of a better order


@dataclass(frozen=True)
class Prices:
    """Multiply-adds in a forward pass."""

    token: int  # the layers' weights
    score: int = 0  # the head
    key: int = 0  # attending to one key, in all the layers without a window
    windowed_key: int = 0  # and in those with one
    window: int = 0

    def of_tokens_at(self, depths: Indices) -> Indices:
        return self.token + self.key * depths + self.windowed_key * np.minimum(depths, self.window)

    def of_rows(self, forest: Forest) -> Indices:
        return self.of_tokens_at(forest.depths) + self.score * np.bincount(forest.scores.rows, minlength=len(forest))


class _Deal(NamedTuple):
    forest: Forest
    bounds: list[int]  # the rows at which the busy ranks start, and then the forest's end
    busiest: int  # that rank's cost
    total: int


def prices_of(decoder: Decoder) -> Prices:
    config = decoder.model.config.get_text_config()
    weights = sum(weights_used(layer, config) for layer in decoder_layers(decoder.model))
    if not decoder.shares_prefixes:  # nothing is known of its attention
        return Prices(max(weights, 1), decoder.head.weight.numel())
    layers = attention_sizes(decoder.model)
    key, windowed_key = (
        sum(2 * layer.heads * layer.head_size for layer in layers if layer.is_windowed == is_windowed)
        for is_windowed in (False, True)
    )
    return Prices(weights, decoder.head.weight.numel(), key, windowed_key, first_set(config, "sliding_window") or 0)


def share_of(forest: Forest, prices: Prices, rank: int, ranks: int, token_budget: int | None = None) -> Forest:
    """Return one rank's range of the rows, with its own copy of the prefix that leads there.

    Gradients add up, so each rank takes its own part of that prefix's gradient back through its copy.
    Given a `token_budget`, branches that are long beside it are first reordered, so that the ranks' shares are alike.
    """
    if not len(forest):
        return forest
    deal = _deal(forest, prices, ranks)
    if token_budget is None or np.median(np.diff(_branch_bounds(forest))) < _SHORT_BRANCH * token_budget:
        return _range_of(deal, rank)
    other = _deal(_in_hands(forest, ranks), prices, ranks)
    is_better = other.busiest < deal.busiest and other.total <= (1 + _SHORT_STEM) * deal.total
    share = _range_of(other if is_better else deal, rank)
    return _in_hands(share, 1) if len(share) else share


def _range_of(deal: _Deal, rank: int) -> Forest:
    forest, bounds = deal.forest, deal.bounds
    start = bounds[min(rank, len(bounds) - 1)]
    stop = bounds[min(rank + 1, len(bounds) - 1)]
    rows = forest.with_ancestors(start, stop)
    scores = forest.scores.between(start, stop, first_row=len(rows) - (stop - start))
    return Forest(forest.tokens[rows], forest.depths[rows], rows.searchsorted(forest.ends[rows]), scores)


def _branch_bounds(forest: Forest) -> Indices:
    """Return the rows at which branches start, and then the forest's end. A branch runs down to a leaf."""
    return np.append(np.flatnonzero(np.diff(forest.depths, prepend=0) != 1), len(forest))


def _in_hands(forest: Forest, ranks: int) -> Forest:
    """Reorder the leaves behind each fork into a hand for each rank that they will span, each from long to short."""
    bounds = _branch_bounds(forest)
    forks = _merged(forest.depths[bounds[:-1]], _SHORT_STEM * np.median(np.diff(bounds)))
    lengths = forest.depths[bounds[1:] - 1] + 1
    order = np.arange(len(forks))
    for depth, leaves in _siblings(forks):
        sizes = lengths[leaves] - depth
        hands: list[list[int]] = [[] for _ in range(max(1, round(ranks * sizes.sum() / (lengths - forks).sum())))]
        loads = np.zeros(len(hands), np.int64)
        for index in np.argsort(-sizes, kind="stable"):
            hands[lightest := int(loads.argmin())].append(leaves[index])
            loads[lightest] += sizes[index]
        order[leaves] = [leaf for hand in hands for leaf in hand]
    return _reordered(forest, bounds, order, forks)


def _merged(forks: Indices, stem: float) -> Indices:
    """Move each fork up to any that is at most `stem` tokens above it.

    A group's episodes mostly begin with the same few words, which would tie them together in order and in passes.
    """
    merged = {}
    first = 0
    for depth in np.unique(forks).tolist():
        merged[depth] = first = depth if depth - first > stem else first
    return np.array([merged[depth] for depth in forks.tolist()])


def _siblings(forks: Indices) -> list[tuple[int, list[int]]]:
    """Given the depth at which each leaf parts from the one before, return each fork's depth and its own leaves."""
    leaves = defaultdict(list)
    path: list[tuple[int, int]] = []  # the forks above a leaf, each as its depth and a leaf that tells it from others
    for leaf, following in enumerate([*forks[1:].tolist(), 0]):
        if not path or path[-1][0] < following:
            path.append((following, leaf))
        leaves[path[-1]].append(leaf)
        while path and path[-1][0] > following:
            path.pop()
        if not path or path[-1][0] < following:
            path.append((following, leaf))
    return [(depth, own) for (depth, _), own in leaves.items()]


def _reordered(forest: Forest, bounds: Indices, order: Indices, forks: Indices) -> Forest:
    """Return the forest with its leaves in this order, each parting from the one before at its depth in `forks`."""
    sequences = [forest.tokens[: bounds[1]]]
    for start, stop in pairwise(bounds[1:]):
        sequences.append(np.concatenate([sequences[-1][: forest.depths[start]], forest.tokens[start:stop]]))
    builder = ForestBuilder(max(map(len, sequences)))
    for leaf, fork in zip(order, forks, strict=True):
        builder.add(fork, sequences[leaf][fork:])
        scores = forest.scores.between(bounds[leaf], bounds[leaf + 1], first_row=forest.depths[bounds[leaf]])
        builder.score(scores.rows + 1, scores.labels, scores.slots)
    return builder.build()


def _deal(forest: Forest, prices: Prices, ranks: int) -> _Deal:
    # Within a branch a cut gains nothing, as the later rank would compute the earlier part too.
    places = _branch_bounds(forest)
    starts = places[:-1]
    spent = running_sum(prices.of_rows(forest))[places]
    prefixes = running_sum(prices.of_tokens_at(np.arange(forest.depths.max())))[forest.depths[starts]]

    def fill_up_to(limit: int) -> list[int]:
        """Give each rank in turn as much as `limit` allows. Return indices into `places`."""
        found = [0]
        while len(found) <= ranks and (last := found[-1]) < len(starts):
            farthest = int(spent.searchsorted(spent[last] - prefixes[last] + limit, "right")) - 1
            found.append(max(last, farthest))
        return found

    least = bisect_left(range(int(spent[-1]) + 1), True, key=lambda limit: fill_up_to(limit)[-1] == len(starts))
    found = fill_up_to(least)
    return _Deal(forest, places[found].tolist(), least, spent[-1] + prefixes[found[:-1]].sum())


def running_sum(values: Indices) -> Indices:
    """The sum of the values before each index, and then that of all."""
    return np.concatenate([[0], values.cumsum()])
