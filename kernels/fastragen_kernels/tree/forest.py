"""Token sequences as a forest, in which a shared prefix is there once.

The distinct tokens are listed depth first. So a token's descendants are the rows right after it, and one number for
each token says which tokens attend to it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
NOTHING: Indices = np.empty(0, np.int64)


@dataclass(frozen=True)
class Target:
    """Asks for log p(tokens[i] | tokens[:i]) at each of the ascending positions i ≥ 1 in `scored`."""

    tokens: Sequence[int] | Indices
    scored: Sequence[int] | Indices


@dataclass(frozen=True)
class Scores:
    """The labels to score, by the ascending rows of the tokens that they follow."""

    rows: Indices
    labels: Indices
    slots: Indices  # where the results go

    def between(self, start: int, stop: int, first_row: int = 0) -> "Scores":
        """Return the scores in a range of rows, which is numbered anew from `first_row`."""
        own = slice(*self.rows.searchsorted([start, stop]))
        return Scores(self.rows[own] - start + first_row, self.labels[own], self.slots[own])


NO_SCORES = Scores(NOTHING, NOTHING, NOTHING)


@dataclass(frozen=True)
class Forest:
    """One row for each distinct token. Row i attends to row j if j ≤ i < ends[j]."""

    tokens: Indices
    depths: Indices  # each token's position in its sequences
    ends: Indices  # the row after each token's last descendant
    scores: Scores

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def parents(self) -> Indices:
        """The row before each in its sequences, or -1 if that is not among these rows."""
        rows = np.arange(len(self))
        by_depth = np.sort(self.depths * len(self) + rows)
        last_above = by_depth[by_depth.searchsorted((self.depths - 1) * len(self) + rows) - 1] % len(self)
        return np.where(self.depths > np.minimum.accumulate(self.depths), last_above, -1)

    def with_ancestors(self, start: int, stop: int) -> Indices:
        """Return a range of rows, after the earlier rows that it attends to. Those are all ancestors of its first."""
        return np.concatenate([np.flatnonzero(self.ends[:start] > start), np.arange(start, stop)])


class ForestBuilder:
    """Builds a forest from sequences in sorted order, in which each shares the most with the one before it."""

    def __init__(self, longest: int) -> None:
        self._path = np.empty(longest, np.int64)  # the rows of the last sequence's tokens
        self._length = 0
        self._size = 0
        self._tokens = [NOTHING]
        self._depths = [NOTHING]
        self._ended: list[tuple[Indices, int]] = []
        self._scores = [NO_SCORES]

    def add(self, shared: int, tokens: NDArray) -> None:
        """Add the sequence that has the first `shared` tokens of the last one, and then `tokens`."""
        self._ended.append((self._path[shared : self._length].copy(), self._size))
        self._length = shared + len(tokens)
        self._path[shared : self._length] = np.arange(self._size, self._size + len(tokens))
        self._size += len(tokens)
        self._tokens.append(tokens)
        self._depths.append(np.arange(shared, self._length))

    def rows_at(self, positions: Indices) -> Indices:
        """Return the rows of some of the last sequence's tokens."""
        return self._path[positions]

    def score(self, positions: Indices, labels: NDArray, slots: Indices) -> None:
        """Ask for the log-probs of labels at these positions of the last sequence."""
        self._scores.append(Scores(self.rows_at(positions - 1), labels, slots))

    def build(self) -> Forest:
        ends = np.full(self._size, self._size)
        for rows, end in self._ended:
            ends[rows] = end
        rows = np.concatenate([part.rows for part in self._scores])
        labels = np.concatenate([part.labels for part in self._scores])
        slots = np.concatenate([part.slots for part in self._scores])
        order = rows.argsort(kind="stable")
        scores = Scores(rows[order], labels[order], slots[order])
        return Forest(np.concatenate(self._tokens), np.concatenate(self._depths), ends, scores)


def forest_of(targets: Sequence[Target], share: bool = True) -> Forest:
    """Merge targets. A score's slot is its index among those of all targets, laid end to end.

    Without `share`, each target is a tree of its own.
    """
    starts = np.cumsum([0, *(len(target.scored) for target in targets)])
    sequences = {i: np.asarray(t.tokens[: t.scored[-1] + 1], np.int64) for i, t in enumerate(targets) if len(t.scored)}
    builder = ForestBuilder(max(map(len, sequences.values()), default=0))
    # The last scored token is a label only: nothing attends to it.
    for index, shared in sorted_overlaps({index: sequence[:-1] for index, sequence in sequences.items()}):
        shared = shared if share else 0
        positions = np.asarray(targets[index].scored, np.int64)
        builder.add(shared, sequences[index][shared:-1])
        builder.score(positions, sequences[index][positions], np.arange(starts[index], starts[index + 1]))
    return builder.build()


def crossed_forest(prompts: Sequence[Indices], reasonings: Sequence[Indices], share: bool = True) -> Forest:
    """Put each reasoning behind each prompt. A score's slot is its cell in the flat matrix [reasonings, prompts]."""
    branches = list(sorted_overlaps({row: tokens[:-1] for row, tokens in enumerate(reasonings) if len(tokens)}))
    builder = ForestBuilder(max(map(len, prompts), default=0) + max(map(len, reasonings), default=0))
    for column, shared in sorted_overlaps(dict(enumerate(prompts))):
        prompt = prompts[column]
        if share and branches:
            builder.add(shared, prompt[shared:])
        for row, overlap in branches:
            reasoning = reasonings[row]
            if share:
                builder.add(len(prompt) + overlap, reasoning[overlap:-1])
            else:
                builder.add(0, np.concatenate([prompt, reasoning[:-1]]))
            cells = np.full(len(reasoning), row * len(prompts) + column)
            builder.score(len(prompt) + np.arange(len(reasoning)), reasoning, cells)
    return builder.build()


def sorted_overlaps(sequences: Mapping[int, NDArray]) -> Iterator[tuple[int, int]]:
    """Yield the sequences' keys in sorted order, each with the length of the prefix that it shares with the last."""
    previous: NDArray = NOTHING
    for key in sorted(sequences, key=lambda key: sequences[key].tobytes()):
        yield key, common_prefix(previous, sequences[key])
        previous = sequences[key]


def common_prefix(first: NDArray, second: NDArray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
