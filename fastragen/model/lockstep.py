"""Plan a sweep for ranks that run their passes in lock-step, so that each pass takes as long as its slowest rank's.

The ranks cut their shares together, a round at a time, from the last row to the first as a sweep with gradients runs.
A round has a cost, and each rank takes as many rows as it can for that. In a round without fills, a rank that would
need one stops short or waits, so that the ranks' fills come to fall in the same rounds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastragen.distributed.world import World
from fastragen.model.balance import Prices, running_sum, share_of
from fastragen.model.forest import Forest, Indices
from fastragen.model.pieces import (
    Round,
    backward_rounds,
    between,
    forward_rounds,
    outside_fitting_subtrees,
)

_BACKWARD = 3  # a pass with gradients costs this many without
# However short a pass is, it gathers all weights. On H100s that is estimated to take as long as this many tokens.
_LEAST_TOKENS = 2048
_EXTRA_TOKENS = 64  # what one more pass must save to be worth its launches
_CUTS_IN_A_PASS = 128  # within a run of tokens, so that ranks have little to send one another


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


def _cuts_of(share: Forest, prices: Prices, token_budget: int, with_gradients: bool) -> _Cuts:
    descendants = share.ends - np.arange(len(share))
    is_wanted = (np.diff(share.ends, prepend=0) != 0) | (descendants % max(1, token_budget // _CUTS_IN_A_PASS) == 0)
    if not with_gradients:
        rows = np.append(np.flatnonzero(is_wanted), len(share))
        spent = running_sum(prices.of_rows(share))[rows]
        return _Cuts(rows, spent, np.zeros_like(rows), spent)
    # Cutting a subtree that fits in a piece would add to the fills.
    is_filled = descendants > token_budget
    rows = outside_fitting_subtrees(share, token_budget)
    rows = rows[np.append(is_wanted | ~is_filled, True)[rows]]
    spent = _BACKWARD * running_sum(prices.of_rows(share))[rows]
    depths = np.append(share.depths, 0)[rows]
    trunk = running_sum(prices.of_tokens_at(np.arange(depths.max())))[depths]
    return _Cuts(rows, spent, trunk, spent + running_sum(prices.of_tokens_at(share.depths) * is_filled)[rows] - trunk)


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
