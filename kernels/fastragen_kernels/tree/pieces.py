"""Cut a forest into pieces of at most a token budget, and put the passes over them in order.

A piece is a range of the forest's rows. All that it needs of earlier rows is its trunk: the keys and values of its
first token's ancestors, and for recurrent layers their states.
Without gradients the pieces run first to last, and each hands on a part of the next's trunk.

With gradients they run last to first, so that a token's turn comes when all its descendants have added to the gradients
of its keys and values. A trunk is then needed before the pieces that hold it have run, so it is filled by passes
without gradients. A token stays in the trunk until its own piece runs, and so is in one such pass at most.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from fastragen_kernels.tree.forest import NO_SCORES, NOTHING, Forest, Indices, Scores


class Load(NamedTuple):
    """The sizes that a pass's memory grows with."""

    tokens: int
    trunk: int  # the tokens of the longest trunk that is held meanwhile


@dataclass(frozen=True)
class Piece(Forest):
    """What one pass covers. Its depths may start past 0, and a token's descendants may end past its last row."""

    before: Indices  # the tokens of its trunk

    @property
    def trunk(self) -> int:
        """How many tokens come before its first."""
        return int(self.depths[0])

    @property
    def handed_on(self) -> Indices:
        """The rows that later pieces attend to. They are the end of the next piece's trunk."""
        return np.flatnonzero(self.ends > len(self))

    @property
    def departures(self) -> Indices:
        """The rows that have a child in a later piece. A recurrent layer hands on its states there."""
        rows = self.handed_on
        return rows[np.diff(self.ends[rows], append=0) < 0]

    @property
    def computed(self) -> int:
        """How many tokens go through the model."""
        return len(self)


@dataclass(frozen=True)
class Fill(Piece):
    """Lengthens the trunk by all of its tokens."""

    forks: Indices  # the departures of the pieces that its tokens come from

    @property
    def departures(self) -> Indices:
        return np.union1d(self.forks, [len(self) - 1])


class PaddedBatch(Piece):
    """Whole sequences that share nothing. They run side by side, padded to the longest."""

    @property
    def computed(self) -> int:
        return int((self.depths == 0).sum() * (self.depths.max() + 1))


class Round(NamedTuple):
    """A pass whose results are wanted, after the passes without gradients that fill its trunk."""

    fills: list[Piece]
    piece: Piece


def idle_piece() -> Piece:
    """One token, with nothing scored: what a rank runs while others still have work."""
    return Piece(np.zeros(1, np.int64), np.zeros(1, np.int64), np.ones(1, np.int64), NO_SCORES, NOTHING)


def cut(forest: Forest, token_budget: int) -> list[Piece]:
    """Cut into pieces of at most `token_budget` tokens.

    A subtree that fits in a piece is never cut. So only the tokens with more descendants than that are in any trunk.
    """
    allowed = outside_fitting_subtrees(forest, token_budget)
    bounds = [0]
    while bounds[-1] < len(forest):
        bounds.append(int(allowed[allowed.searchsorted(bounds[-1] + token_budget, "right") - 1]))
    return between(forest, bounds)


def outside_fitting_subtrees(forest: Forest, token_budget: int) -> Indices:
    """Return the rows before which a cut divides no subtree that fits in a piece, from 0 to the forest's end."""
    rows = np.arange(len(forest))
    whole_until = np.maximum.accumulate(np.where(forest.ends - rows <= token_budget, forest.ends, 0))
    return np.append(0, 1 + np.flatnonzero(whole_until <= rows + 1))


def padded_batches(forest: Forest, token_budget: int, kind_of: Callable[[int], Hashable]) -> list[Piece]:
    """Batch the sequences of a forest that shares nothing. One that is over the budget runs by itself.

    Those in a batch have lengths of one kind, and at least half that of the longest.
    """
    sequences = sorted(between(forest, [*np.flatnonzero(forest.depths == 0).tolist(), len(forest)]), key=len)
    batches: list[Piece] = []
    for _, alike in groupby(sequences, lambda sequence: kind_of(len(sequence))):
        left = list(alike)
        while left:
            members = [left.pop()]
            longest = len(members[0])
            while left and (len(members) + 1) * longest <= token_budget and 2 * len(left[-1]) >= longest:
                members.append(left.pop())
            batches.append(_side_by_side(members))
    return batches


def _side_by_side(sequences: list[Piece]) -> PaddedBatch:
    starts = np.cumsum([0, *map(len, sequences[:-1])])
    columns = (
        (own.tokens, own.depths, own.ends + start, own.scores.rows + start, own.scores.labels, own.scores.slots)
        for own, start in zip(sequences, starts, strict=True)
    )
    tokens, depths, ends, *scores = map(np.concatenate, zip(*columns, strict=True))
    return PaddedBatch(tokens, depths, ends, Scores(*scores), NOTHING)


def between(forest: Forest, bounds: list[int]) -> list[Piece]:
    pieces = []
    for a, b in pairwise(bounds):
        before = forest.tokens[forest.with_ancestors(a, a)] if forest.depths[a] else NOTHING
        scores = forest.scores.between(a, b)
        pieces.append(Piece(forest.tokens[a:b], forest.depths[a:b], forest.ends[a:b] - a, scores, before))
    return pieces


def longest_trunk(pieces: Sequence[Piece]) -> int:
    return max((piece.trunk for piece in pieces), default=0)


def forward_rounds(pieces: Sequence[Piece]) -> list[Round]:
    return [Round([], piece) for piece in pieces]


def backward_rounds(pieces: Sequence[Piece], token_budget: int) -> list[Round]:
    """Order the passes of a sweep with gradients.

    What leaves the trunk after a piece on the way forward is what has to be filled before it on the way back.
    """
    is_fork = np.empty(longest_trunk(pieces), bool)
    rounds = []
    for index, piece in enumerate(pieces):
        next_length = pieces[index + 1].trunk if index + 1 < len(pieces) else 0
        kept = next_length - len(piece.handed_on)
        bounds = pairwise([*range(kept, piece.trunk, token_budget), piece.trunk])
        fills = [_fill(piece.before[:stop], start, np.flatnonzero(is_fork[start:stop])) for start, stop in bounds]
        rounds.append(Round(fills, piece))
        is_fork[kept:next_length] = np.isin(piece.handed_on, piece.departures)
    return rounds[::-1]


def _fill(path: Indices, depth: int, forks: Indices) -> Piece:
    """Return the pass over the end of a path, from `depth` on."""
    ends = np.full(len(path) - depth, len(path) - depth + 1)
    return Fill(path[depth:], np.arange(depth, len(path)), ends, NO_SCORES, path[:depth], forks)


def fill_counts(rounds: Sequence[Round | None]) -> list[int]:
    return [0 if own is None else len(own.fills) for own in rounds]


def in_step(rounds: Sequence[Round | None], fills_by_rank: list[list[int]]) -> list[Round]:
    """Pad one rank's rounds with idle passes, given how many fills each rank has in each of its rounds.

    Each pass gathers weights from every rank, and one with gradients also reduces them. So all ranks must make the same
    kinds of pass in the same order. A round that is None is one in which this rank waits.
    """
    idle = idle_piece()
    padded = []
    for index in range(max(map(len, fills_by_rank))):
        fills, piece = (rounds[index] if index < len(rounds) else None) or Round([], idle)
        most = max(counts[index] for counts in fills_by_rank if index < len(counts))
        padded.append(Round(fills + [idle] * (most - len(fills)), piece))
    return padded
