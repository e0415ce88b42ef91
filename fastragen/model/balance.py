"""Divide a forest among ranks, so that the busiest has as little to compute as can be."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from fastragen.model.anatomy import decoder_layers, first_set, weights_used
from fastragen.model.decoder import Decoder
from fastragen.model.forest import Forest, Indices
from fastragen.model.mixers import attention_sizes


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


def share_of(forest: Forest, prices: Prices, rank: int, ranks: int) -> Forest:
    """Return one rank's range of the rows, with its own copy of the prefix that leads there.

    Gradients add up, so each rank takes its own part of that prefix's gradient back through its copy.
    """
    if not len(forest):
        return forest
    bounds = _bounds(forest, prices, ranks)
    start = bounds[min(rank, len(bounds) - 1)]
    stop = bounds[min(rank + 1, len(bounds) - 1)]
    rows = forest.with_ancestors(start, stop)
    scores = forest.scores.between(start, stop, first_row=len(rows) - (stop - start))
    return Forest(forest.tokens[rows], forest.depths[rows], rows.searchsorted(forest.ends[rows]), scores)


def _bounds(forest: Forest, prices: Prices, ranks: int) -> list[int]:
    """Return the rows at which the busy ranks start, and then the forest's end."""
    costs = prices.of_tokens_at(forest.depths) + prices.score * np.bincount(forest.scores.rows, minlength=len(forest))
    # Within a branch a cut gains nothing, as the later rank would compute the earlier part too.
    starts = np.flatnonzero(np.diff(forest.depths, prepend=0) != 1)
    places = np.append(starts, len(forest))
    spent = _running_sum(costs)[places]
    prefixes = _running_sum(prices.of_tokens_at(np.arange(forest.depths.max())))[forest.depths[starts]]

    def fill_up_to(limit: int) -> list[int]:
        """Give each rank in turn as much as `limit` allows. Return indices into `places`."""
        found = [0]
        while len(found) <= ranks and (last := found[-1]) < len(starts):
            farthest = int(spent.searchsorted(spent[last] - prefixes[last] + limit, "right")) - 1
            found.append(max(last, farthest))
        return found

    least = bisect_left(range(int(spent[-1]) + 1), True, key=lambda limit: fill_up_to(limit)[-1] == len(starts))
    return places[fill_up_to(least)].tolist()


def _running_sum(values: Indices) -> Indices:
    """The sum of the values before each index, and then that of all."""
    return np.concatenate([[0], values.cumsum()])
