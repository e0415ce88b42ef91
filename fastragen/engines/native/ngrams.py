"""Guess how texts go on, from what followed their last few tokens before. Each guess comes with its chance.

All of it is arithmetic on arrays, over one hash table of a fixed size, so no call takes longer as more is learned.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastragen_kernels.tree import Indices

_LENGTHS = np.array([8, 5, 3, 2, 1])  # of the contexts that are looked up, in the order of preference
CONTEXT = int(_LENGTHS.max())
_KINDS = 2 * len(_LENGTHS)  # each context is filed under its group, and again for all groups
_PLACE_BITS = 20
_BLOCK = 2**14  # tokens that are learned at once

# An entry holds the high bits of its context's hash, the token that leads the vote, and its lead.
_LEAD_BITS = 2
_TOKEN_BITS = 22
_LEAD = (1 << _LEAD_BITS) - 1
_TOKEN = (1 << _TOKEN_BITS) - 1
_CHECK_SHIFT = _LEAD_BITS + _TOKEN_BITS

_ODD = np.random.RandomState(0).randint(2**61, 2**62, CONTEXT + 2) | 1
# Column k hashes the last tokens of a context, and for every second column its group, which is the last row.
_TOKEN_WEIGHTS = _ODD[:CONTEXT, None] * (np.arange(CONTEXT, 0, -1)[:, None] <= _LENGTHS.repeat(2))
_WEIGHTS = np.vstack([_TOKEN_WEIGHTS, _ODD[CONTEXT] * np.resize([1, 0], _KINDS)])
_MEMORY = 0.5 ** (1 / 2000)  # how much of the record of right guesses is left after each further token


class Text(NamedTuple):
    group: int
    tokens: list[int]  # the first `CONTEXT` of them are only what comes before


def text_from(group: int, tokens: list[int], start: int = 0) -> Text:
    """Return a sequence's tokens from `start` on, behind their context."""
    return Text(group, tokens[start - CONTEXT :] if start >= CONTEXT else [-1] * (CONTEXT - start) + tokens)


class Ngrams:
    def __init__(self) -> None:
        self._table = np.zeros(1 << _PLACE_BITS, np.int64)
        # For each kind of context and lead: how often its guess was right, and how often it was the one preferred.
        self._right = np.zeros(_KINDS * (_LEAD + 1))
        self._tried = np.zeros_like(self._right)

    def learn(self, texts: Sequence[Text], were_sampled: bool = False) -> None:
        """Learn what follows each context. Tokens that `were_sampled` also show how often guesses are right."""
        if not texts:
            return
        lengths = np.array([len(text.tokens) for text in texts])
        tokens = np.fromiter(chain.from_iterable(text.tokens for text in texts), np.int64)
        is_new = np.arange(len(tokens)) - (lengths.cumsum() - lengths).repeat(lengths) >= CONTEXT
        positions = np.flatnonzero(is_new & (tokens >= 0))  # an image's patches cannot be sampled
        groups = np.array([text.group for text in texts]).repeat(lengths)
        for start in range(0, len(positions), _BLOCK):
            own = positions[start : start + _BLOCK]
            checks = _hashed(tokens[own[:, None] + np.arange(-CONTEXT, 0)], groups[own])
            if were_sampled:
                guesses, classes = self._look_up(checks)
                kept = _MEMORY ** len(own)
                self._right = kept * self._right + np.bincount(classes, guesses == tokens[own], len(self._right))
                self._tried = kept * self._tried + np.bincount(classes, minlength=len(self._tried))
            self._vote(checks | tokens[own, None] << _LEAD_BITS)

    def guess(
        self, contexts: Indices, groups: Indices, count: int, least_chance: float = 0.0
    ) -> tuple[Indices, NDArray[np.float64]]:
        """Return `count` tokens for each row of `contexts`, and the chance that each is right with all before it.

        A guess whose chance is not over `least_chance` gets a chance of 0.
        """
        rates = (self._right + 1) / (self._tried + 2)
        rates[:: _LEAD + 1] = 0  # no context was found
        tokens = np.hstack([contexts, np.zeros((len(contexts), count), np.int64)])
        chances = np.zeros((len(tokens), count))
        chance = np.ones(len(tokens))
        for at in range(count):
            tokens[:, CONTEXT + at], classes = self._look_up(_hashed(tokens[:, at : CONTEXT + at], groups))
            chance *= rates[classes]
            chances[:, at] = chance * (chance > least_chance)
            if not chances[:, at].any():
                break
        return tokens[:, CONTEXT:], chances

    def _look_up(self, checks: Indices) -> tuple[Indices, Indices]:
        """Return the token of each row's most preferred context that is in the table, and the class of that guess."""
        entries = self._table[_places(checks)]
        entries *= (entries ^ checks) >> _CHECK_SHIFT == 0
        kinds = (entries != 0).argmax(1)
        chosen = entries[np.arange(len(entries)), kinds]
        return chosen >> _LEAD_BITS & _TOKEN, kinds * (_LEAD + 1) + (chosen & _LEAD)

    def _vote(self, entries: Indices) -> None:
        """Count each entry for its token. A rival takes votes from the leader, and replaces it once those run out."""
        entries, votes = np.unique(entries, return_counts=True)
        votes = votes.clip(max=127).astype(np.int8)
        order = votes.argsort(kind="stable")  # of rivals for a place, the last one written stays
        entries, votes = entries[order], votes[order]
        held = self._table[places := _places(entries)]
        lead = (held & _LEAD) * ((held ^ entries) >> _CHECK_SHIFT == 0)
        lead = np.where((held ^ entries) >> _LEAD_BITS == 0, lead + votes, votes - lead)
        self._table[places] = np.where(lead >= 0, entries | lead.clip(1, _LEAD), held & ~_LEAD | -lead)


def _hashed(contexts: Indices, groups: Indices) -> Indices:
    """Return, for each context and kind, the bits that its entry starts with."""
    hashes = (np.column_stack([contexts, groups]) + 2) @ _WEIGHTS
    return (hashes ^ hashes >> 32) * _ODD[-1] >> _CHECK_SHIFT << _CHECK_SHIFT


def _places(entries: Indices) -> Indices:
    return entries >> (64 - _PLACE_BITS)  # a negative one counts from the table's end
