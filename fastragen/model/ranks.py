"""Divide a forest among ranks, and plan their passes so that none waits long for another.

The ranks cut their shares together, a round at a time, from the last row to the first as a sweep with gradients runs.
A round has a cost, and each rank takes as many rows as it can for that. In a round without fills, a rank that would
need one stops short or waits, so that the ranks' fills come to fall in the same rounds.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastragen.distributed.world import World
from fastragen.model.decoder import Decoder
from fastragen.model.hf.anatomy import decoder_layers, first_set, weights_used
from fastragen.model.hf.layer_sizes import attention_sizes
from fastragen_kernels.tree import (
    Forest,
    ForestBuilder,
    Indices,
    Round,
    backward_rounds,
    between,
    forward_rounds,
    outside_fitting_subtrees,
)

_SHORT_BRANCH = 1 / 8  # of the token budget; such branches fill a pass evenly in any order
_SHORT_STEM = 1 / 200  # of a typical branch; so few tokens may be computed twice for the sake of a better order

_BACKWARD = 3  # a pass with gradients costs this many without
# However short a pass is, it gathers all weights. On H100s that is estimated to take as long as this many tokens.
_LEAST_TOKENS = 2048
_EXTRA_TOKENS = 64  # what one more pass must save to be worth its launches
_CUTS_IN_A_PASS = 128  # within a run of tokens, so that ranks have little to send one another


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


def rounds_in_lockstep(
    forest: Forest, prices: Prices, token_budget: int, with_gradients: bool, world: World
) -> list[Round | None]:
    """Return one rank's rounds, with None for those in which it waits. All ranks must call this."""
    # Without gradients a cut costs nothing anywhere, so the branches' lengths do not matter.
    share = share_of(forest, prices, world.rank, world.size, token_budget if with_gradients else None)
    cuts = world.gather(_cuts_of(share, prices, token_budget, with_gradients))
    planner = _Planner(cuts, prices, token_budget, with_gradients)
    _, stops = min(map(planner.plan, (None, *_STRATEGIES)), key=lambda plan: plan[0])
    bounds = cuts[world.rank].rows[[own[world.rank] for own in stops]]
    pieces = between(share, np.unique(bounds).tolist())
    rounds = iter(backward_rounds(pieces, token_budget) if with_gradients else forward_rounds(pieces))
    return [next(rounds) if length else None for length in np.diff(bounds if with_gradients else bounds[::-1])]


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


class _Deal(NamedTuple):
    forest: Forest
    bounds: list[int]  # the rows at which the busy ranks start, and then the forest's end
    busiest: int  # that rank's cost
    total: int


def _deal(forest: Forest, prices: Prices, ranks: int) -> _Deal:
    # Within a branch a cut gains nothing, as the later rank would compute the earlier part too.
    places = _branch_bounds(forest)
    starts = places[:-1]
    spent = _running_sum(prices.of_rows(forest))[places]
    prefixes = _running_sum(prices.of_tokens_at(np.arange(forest.depths.max())))[forest.depths[starts]]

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
    """Reorder the leaves behind each fork, so that the ranks which they span get about as many tokens each.

    They are dealt like cards into one *hand* for each of those ranks, and each hand runs from long to short.
    """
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


class _Strategy(NamedTuple):
    """How a round is chosen: by its cost, plus the work that it leaves.

    The two weights of that work add up to more than 1, so that putting it off does not pay.
    """

    of_the_most: float  # that any rank has left
    of_the_mean: float
    tries_shortest: bool  # whether the shortest round in which no rank waits is among the choices


# Each looks only one round ahead, and none is always best. So each gives a plan, and the cheapest is taken.
_STRATEGIES = _Strategy(1, 0.1, True), _Strategy(1, 0.1, False), _Strategy(0.5, 0.7, False)


@dataclass(frozen=True)
class _Cuts:
    """The rows at which one rank's share may be cut, with its start and its end, and what a piece costs."""

    rows: Indices
    spent: Indices  # the cost of the pieces before each
    trunk: Indices  # the cost of filling each one's trunk; 0 without gradients
    left: Indices  # the cost of the pieces and the fills that remain, once all later rows are done

    def reach(self, stop: int, token_budget: int, may_fill: bool) -> "_Reach":
        """Return the pieces that can end at the cut `stop`, from the empty one to the longest."""
        starts = np.arange(stop, self.rows.searchsorted(self.rows[stop] - token_budget) - 1, -1)
        fills = self.trunk[starts] - np.minimum.accumulate(self.trunk[starts])
        if not may_fill:
            starts, fills = starts[fills == 0], fills[fills == 0]
        return _Reach(starts, self.spent[stop] - self.spent[starts], fills, self.left[starts])


class _Reach(NamedTuple):
    starts: Indices
    costs: Indices
    fills: Indices
    left: Indices


def _cuts_of(share: Forest, prices: Prices, token_budget: int, with_gradients: bool) -> _Cuts:
    descendants = share.ends - np.arange(len(share))
    is_wanted = (np.diff(share.ends, prepend=0) != 0) | (descendants % max(1, token_budget // _CUTS_IN_A_PASS) == 0)
    if not with_gradients:
        rows = np.append(np.flatnonzero(is_wanted), len(share))
        spent = _running_sum(prices.of_rows(share))[rows]
        return _Cuts(rows, spent, np.zeros_like(rows), spent)
    # Cutting a subtree that fits in a piece would add to the fills.
    is_filled = descendants > token_budget
    rows = outside_fitting_subtrees(share, token_budget)
    rows = rows[np.append(is_wanted | ~is_filled, True)[rows]]
    spent = _BACKWARD * _running_sum(prices.of_rows(share))[rows]
    depths = np.append(share.depths, 0)[rows]
    trunk = _running_sum(prices.of_tokens_at(np.arange(depths.max())))[depths]
    return _Cuts(rows, spent, trunk, spent + _running_sum(prices.of_tokens_at(share.depths) * is_filled)[rows] - trunk)


class _Planner:
    def __init__(self, cuts: list[_Cuts], prices: Prices, token_budget: int, with_gradients: bool) -> None:
        self._cuts = cuts
        self._token_budget = token_budget
        self._with_gradients = with_gradients
        self._token = prices.token

    def plan(self, strategy: _Strategy | None) -> tuple[float, list[Indices]]:
        """Return a plan's cost, and the cut that each rank is at before each round and at the end.

        Without a strategy, each rank takes all that it can in each round.
        """
        stops = [np.array([len(own.rows) - 1 for own in self._cuts])]
        total = 0.0
        while stops[-1].any():
            costs, starts, left = self._possible_rounds(stops[-1], strategy is not None and strategy.tries_shortest)
            best = -1
            if strategy is not None:
                best = (costs + strategy.of_the_most * left.max(0) + strategy.of_the_mean * left.mean(0)).argmin()
            total += costs[best]
            stops.append(starts[:, best])
        return total, stops

    def _possible_rounds(self, stops: Indices, tries_shortest: bool) -> tuple[Indices, Indices, Indices]:
        """Return their costs; and as [ranks, rounds], where each piece starts and what is left. The longest is last."""
        rounds = []
        for may_fill in (False, True) if self._with_gradients else (True,):
            reaches = [
                own.reach(stop, self._token_budget, may_fill) for own, stop in zip(self._cuts, stops, strict=True)
            ]
            shortest = max(own.costs[:2][-1] for own in reaches) if tries_shortest else 0
            limits = np.unique([shortest, *(own.costs[-1] for own in reaches)])
            limits = limits[limits > 0]
            taken = [np.stack(reach)[:, reach.costs.searchsorted(limits, "right") - 1] for reach in reaches]
            starts, _, fills, left = np.stack(taken, 1)
            costs = self._of_pass(limits, _BACKWARD if self._with_gradients else 1)
            rounds.append((costs + self._of_pass(fills.max(0), 1) * fills.any(0), starts, left))
        costs, starts, left = (np.concatenate(column, -1) for column in zip(*rounds, strict=True))
        return costs, starts, left

    def _of_pass(self, work: Indices, factor: int) -> Indices:
        return np.maximum(work, factor * _LEAST_TOKENS * self._token) + factor * _EXTRA_TOKENS * self._token


def _running_sum(values: Indices) -> Indices:
    """The sum of the values before each index, and then that of all."""
    return np.concatenate([[0], values.cumsum()])
