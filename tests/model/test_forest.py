"""Merging sequences, cutting the forest and dealing it out to ranks, all without a model."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastragen.model.ranks import Prices, share_of
from fastragen_kernels.tree.forest import Target, crossed_forest, forest_of
from fastragen_kernels.tree.pieces import backward_rounds, cut, forward_rounds, in_step
from tests.support.forests import distinct_tokens, scored_throughout, sequences

BY_TOKENS = Prices(token=1)


def contexts_in(piece, trunk=()):
    """Each row's tokens up to itself, from the trunk's and from the rows that it attends to."""
    return [
        (*trunk[: piece.depths[: row + 1].min()], *piece.tokens[: row + 1][piece.ends[: row + 1] > row].tolist())
        for row in range(len(piece))
    ]


def scored_in(piece, contexts):
    scores = piece.scores
    return [
        (slot, (*contexts[row], label))
        for row, label, slot in zip(scores.rows, scores.labels, scores.slots, strict=True)
    ]


def wanted_by(token_sequences):
    return list(enumerate(tuple(tokens[: end + 1]) for tokens in token_sequences for end in range(1, len(tokens))))


@settings(max_examples=200)
@given(sequences(most=20), st.integers(1, 40), st.booleans())
def test_each_token_runs_once_in_its_own_context_and_in_one_fill_at_most(token_sequences, budget, backward):
    targets = scored_throughout(token_sequences)
    pieces = cut(forest_of(targets), budget)
    trunk, found, ran, filled = {}, [], [], Counter()

    def run(piece, hands_on):
        assert len(piece) <= budget
        contexts = contexts_in(piece, [trunk[depth] for depth in range(piece.trunk)])
        assert [len(context) - 1 for context in contexts] == piece.depths.tolist()
        if hands_on:
            trunk.update({piece.depths[row]: piece.tokens[row] for row in piece.handed_on})
        return contexts

    for fills, piece in backward_rounds(pieces, budget) if backward else forward_rounds(pieces):
        for fill in fills:
            filled.update(run(fill, hands_on=True))
        ran += (contexts := run(piece, hands_on=not backward))
        found += scored_in(piece, contexts)
    assert sorted(found) == wanted_by(token_sequences)
    assert len(ran) == distinct_tokens(targets)
    assert set(filled) <= set(ran)
    assert set(filled.values()) <= {1}


def test_groups_that_fit_are_not_cut_and_need_no_fill():
    groups = [[group] * 30 + [member] * 5 for group in (10, 11, 12) for member in range(4)]
    rounds = backward_rounds(cut(forest_of([Target(tokens, [34]) for tokens in groups]), 85), 85)
    assert [(fills, len(piece)) for fills, piece in rounds] == [([], 30 + 4 * 4)] * 3


def test_the_matrix_behind_a_long_prefix_takes_memory_for_its_distinct_tokens():
    prompts = [np.r_[np.full(16000, 7), 10 + column, 5] for column in range(64)]
    reasonings = [np.full(20, 100 + row) for row in range(64)]
    tracemalloc.start()
    forest = crossed_forest(prompts, reasonings)
    pieces = cut(forest, 1024)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(map(len, pieces)) == len(forest) == 16000 + 64 * (2 + 64 * 19)
    assert peak < 250 * len(forest)  # the cells' sequences would take 8 bytes for each of 65 million tokens


def shares(token_sequences, ranks, prices=BY_TOKENS):
    forest = forest_of(scored_throughout(token_sequences))
    return [share_of(forest, prices, rank, ranks) for rank in range(ranks)]


@given(sequences(most=20), st.integers(1, 9))
def test_every_score_goes_to_one_rank_and_none_is_overloaded(token_sequences, ranks):
    parts = shares(token_sequences, ranks)
    assert sorted(score for part in parts for score in scored_in(part, contexts_in(part))) == wanted_by(token_sequences)
    (alone,) = shares(token_sequences, 1)
    assert max(map(len, parts)) <= len(alone) / ranks + 2 * max(map(len, token_sequences))


def test_groups_stay_whole_where_they_can_and_are_split_where_they_must():
    groups = [[group] * 100 + [10 + episode] * 21 for episode in range(16) for group in range(3)]
    assert list(map(len, shares(groups, 3))) == [100 + 16 * 20] * 3
    assert max(map(len, shares(groups, 8))) == 100 + 8 * 20


@pytest.mark.parametrize(
    ("prices", "tokens"),
    [
        (BY_TOKENS, [2500, 2500]),
        (Prices(token=100, key=1), [2000, 3000]),
        (Prices(token=100, windowed_key=1, window=10), [2500, 2500]),
    ],
    ids=["by tokens", "with attention", "under a window"],
)
def test_a_rank_with_deep_tokens_gets_fewer(prices, tokens):
    one_long_and_many_short = [[0] * 2001] + [[1 + number] * 101 for number in range(30)]
    assert list(map(len, shares(one_long_and_many_short, 2, prices))) == tokens


@given(st.lists(sequences(), min_size=2, max_size=4), st.integers(1, 20))
def test_ranks_with_unequal_trees_make_the_same_kinds_of_pass(forests, budget):
    plans = [backward_rounds(cut(forest_of(scored_throughout(own)), budget), budget) for own in forests] + [[]]
    counts = [[len(fills) for fills, _ in plan] for plan in plans]
    padded = [in_step(plan, counts) for plan in plans]
    assert len({tuple(len(fills) for fills, _ in plan) for plan in padded}) == 1
    for plan, with_idle in zip(plans, padded, strict=True):
        for (fills, piece), (padded_fills, padded_piece) in zip(plan, with_idle, strict=False):
            assert piece is padded_piece
            assert all(fill is other for fill, other in zip(fills, padded_fills, strict=False))
