"""Ranks that cut their shares together wait little for one another, and compute what one rank would."""

import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastragen.model import ranks as lockstep
from fastragen.model.hf.probe import decoder_for
from fastragen.model.ranks import Prices, prices_of
from fastragen.model.scoring import Scorer
from fastragen_kernels.tree.forest import Target, forest_of
from fastragen_kernels.tree.pieces import fill_counts, in_step
from tests.model.test_forest import contexts_in, scored_in, wanted_by
from tests.support.families import make_model
from tests.support.forests import scored_throughout, sequences
from tests.support.helpers import assert_same_gradients, take_gradients
from tests.support.lockstep import QWEN3_8B, agents_mini_batch, count, planned_apart, planned_together
from tests.support.reference import sequence_logprobs


@pytest.mark.parametrize(("budget", "with_gradients"), [(4096, True), (8192, True), (16384, True), (8192, False)])
def test_an_agents_mini_batch_costs_little_more_than_its_busiest_ranks_own_work(budget, with_gradients):
    forest = agents_mini_batch(seed=1)
    apart, together = (
        count(plan(forest, QWEN3_8B, budget, with_gradients, 8), QWEN3_8B, with_gradients)
        for plan in (planned_apart, planned_together)
    )
    assert apart.ratio > 1.2
    assert together.ratio <= 1.1
    assert together.busiest <= 1.0001 * apart.busiest  # an idle pass has one token
    assert together.total <= 1.001 * apart.total  # episodes no longer share their first few words


def test_shares_that_fit_in_a_pass_take_one():
    plans = planned_together(agents_mini_batch(0, calls=(2, 3), shared=300), QWEN3_8B, 16384, True, 8)
    assert [fill_counts(plan) for plan in plans] == [[0]] * 8


@pytest.fixture(scope="class")
def at_a_small_scale():
    """Let the planner treat a few tokens as it would thousands: ranks then wait mid-sweep, and forks are merged."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lockstep, "_LEAST_TOKENS", 0)
        patch.setattr(lockstep, "_EXTRA_TOKENS", 0)
        patch.setattr(lockstep, "_CUTS_IN_A_PASS", 4)
        patch.setattr(lockstep, "_SHORT_STEM", 0.3)
        yield


@pytest.mark.usefixtures("at_a_small_scale")
class TestAtASmallScale:
    @settings(max_examples=60)
    @given(sequences(most=20), st.integers(1, 40), st.integers(2, 5), st.booleans())
    def test_each_score_is_made_once_and_in_its_own_context(self, token_sequences, budget, ranks, with_gradients):
        forest = forest_of(scored_throughout(token_sequences))
        plans = planned_together(forest, Prices(token=10, score=3, key=1), budget, with_gradients, ranks)
        assert len(set(map(len, plans))) == 1
        found = []
        for plan in plans:
            trunk = {}
            for fills, piece in in_step(plan, list(map(fill_counts, plans))):
                for own in (*fills, piece):
                    assert len(own) <= budget
                    found += scored_in(own, contexts_in(own, [trunk[depth] for depth in range(own.trunk)]))
                    if own is not piece or not with_gradients:
                        trunk |= {own.depths[row]: own.tokens[row] for row in own.handed_on}
        assert sorted(found) == wanted_by(token_sequences)

    @pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5_text"])
    def test_the_ranks_scores_and_gradients_add_up_to_those_of_one_sequence_at_a_time(self, model_type):
        model, rng = make_model(model_type), random.Random(3)
        prompt = rng.choices(range(384), k=20)
        made = [prompt + rng.choices(range(2), k=2) + rng.choices(range(384), k=rng.randint(4, 24)) for _ in range(8)]
        targets = [Target(tokens, range(18, len(tokens), 2)) for tokens in made]
        expected = torch.cat([sequence_logprobs(model, own.tokens, own.scored)[0] for own in targets])
        weights = torch.rand_like(expected)
        (expected @ weights).backward()
        expected_gradients = take_gradients(model)

        scorer, waits = Scorer(decoder_for(model), 14), Counter()
        for with_gradients in (False, True):
            actual = torch.zeros_like(expected)
            for plan in planned_together(forest_of(targets), prices_of(scorer.decoder), 14, with_gradients, 3):
                waits[with_gradients] += any(own is None and any(plan[index:]) for index, own in enumerate(plan))
                scorer._rounds = lambda *_, plan=plan: plan
                with torch.set_grad_enabled(with_gradients):
                    for slots, (logprobs, _) in scorer.sweep(targets, lambda head: head.logprobs_and_entropy()):
                        actual[slots] += logprobs.detach()
                        if with_gradients:
                            (logprobs @ weights[slots]).backward()
            torch.testing.assert_close(actual, expected.detach(), rtol=1e-4, atol=1e-4)
        assert_same_gradients(take_gradients(model), expected_gradients, 1e-4)
        assert waits[True]  # with more to do afterwards
