import itertools
import math
import random
from statistics import fmean

import pytest
import torch

from fastragen import collapse_metrics
from fastragen.collapse.alarm import FIRST_TURN, TRAJECTORY
from fastragen.collapse.meter import Meter
from fastragen.episode import Episode, Turn
from tests.support.helpers import vectors


@pytest.mark.parametrize("convention", ["paper", "ragen"])
@pytest.mark.parametrize("case", vectors("collapse"))
def test_known_answers(case, convention):
    metrics = collapse_metrics(case["scores"], case["source"], case["lengths"], convention=convention)
    assert metrics == pytest.approx(case[convention], abs=1e-6)
    assert {type(value) for value in metrics.values()} == {float}


@pytest.mark.parametrize("prompt_ids", [None, ["a", "b", "a", "c", "a"]])
def test_a_model_that_ignores_its_input_scores_exactly_chance(prompt_ids):
    metrics = collapse_metrics([[-3.3] * 5, [-700.1] * 5], [0, 3], [2, 90], prompt_ids)
    assert [value for key, value in metrics.items() if "above_chance" in key or key.endswith("_estimate")] == [0] * 6


def test_retrieval_with_ties_and_copies_is_the_average_over_all_tie_breaks():
    torch.manual_seed(0)
    labels, source = torch.tensor([0, 1, 0, 2, 3, 1]), [0, 1, 2, 3, 4, 5, 3, 4]
    scores = -torch.randint(3, (8, 4)).double()[:, labels]
    metrics = collapse_metrics(scores, source, [1] * 8, labels)
    orders, names = list(itertools.permutations(range(6))), labels.tolist()
    for k, suffix in ((1, ""), (2, "@2"), (4, "@4")):

        def hit_rate(matrix, k=k):
            return fmean(
                names[column] in [names[j] for j in sorted(order, key=lambda j: -row[j])[:k]]
                for row, column in zip(matrix.tolist(), source, strict=True)
                for order in orders
            )

        assert metrics[f"retrieval_accuracy{suffix}"] == pytest.approx(hit_rate(scores))
        assert metrics[f"retrieval_chance_level{suffix}"] == pytest.approx(hit_rate(scores * 0))
    ragen = collapse_metrics(scores, source, [1] * 8, labels, "ragen")
    assert ragen["retrieval_chance_level@4"] == pytest.approx((4 * 1 + 4 * 4 / 6) / 8)


def test_copies_keep_their_weight_in_the_mixture():
    metrics = collapse_metrics([[0, 0, -math.inf]], [0], [1], [7, 7, 8])
    assert metrics["mi_seq_estimate"] == pytest.approx(math.log(3 / 2))


@pytest.mark.parametrize(
    "change",
    [
        {"scores": [0.0]},
        {"scores": [[math.nan, 0]]},
        {"source": [2]},
        {"lengths": [0]},
        {"lengths": [1, 1]},
        {"prompt_ids": [1]},
    ],
)
def test_bad_arguments(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        collapse_metrics(**{"scores": [[0.0, 0.0]], "source": [0], "lengths": [1]} | change)


def make_episode(group, reasonings):
    episode = Episode(group, group)
    for reasoning in reasonings:
        episode.tokens += [100 + group, 99]
        start = len(episode.tokens)
        episode.tokens += [*reasoning, 98]
        episode.turns.append(Turn(start, start + len(reasoning), len(episode.tokens), "", ""))
    return episode


class Recorder:
    def __init__(self):
        self.calls = []

    def __call__(self, prompts, reasonings):
        self.calls.append(([x.tolist() for x in prompts], [z.tolist() for z in reasonings]))
        return -torch.rand(len(reasonings), len(prompts)) * len(self.calls)


def measure(meter, episodes, seed=0):
    return meter.measure(episodes, meter.draw(episodes, random.Random(seed)))


def test_the_two_scopes():
    episodes = [make_episode(0, [[1, 2]]), make_episode(0, [[], [3]]), make_episode(1, [[4], [5], [6], [7]])]
    meter = Meter(recorder := Recorder(), samples=300, convention="paper", context=1000)
    metrics, matrices = measure(meter, episodes)
    first, (prompts, reasonings) = recorder.calls
    assert first == ([[100, 99], [101, 99]], [[1, 2], [4]])
    assert matrices[FIRST_TURN]["source"] == [0, 1]
    assert metrics[f"{FIRST_TURN}/empty_reasoning"] == metrics[f"{TRAJECTORY}/empty_reasoning"] == 1
    assert prompts[reasonings.index([3])] == [100, 99, 98, 100, 99]
    # Episodes are equally likely, however many turns they have.
    assert 75 < reasonings.count([1, 2]) < 125
    assert len(set(matrices[TRAJECTORY]["prompt_ids"])) == 6


def test_each_scope_has_its_own_moving_average():
    episodes = [make_episode(group, [[group + 1] * (group + 1)]) for group in range(4)]
    meter = Meter(Recorder(), 4, "paper", 1000)
    first, second = (measure(meter, episodes, step)[0] for step in range(2))
    for scope, suffix in itertools.product((FIRST_TURN, TRAJECTORY), ("", "_seq")):
        spread, smoothed = f"{scope}/marginal_std{suffix}", f"{scope}/marginal_std_ema{suffix}"
        assert first[smoothed] == pytest.approx(first[spread])
        assert second[smoothed] == pytest.approx(0.9 * first[spread] + 0.1 * second[spread])
        information = second[f"{scope}/mi{suffix}_estimate"]
        assert second[f"{scope}/mi_zscore_ema{suffix}"] == pytest.approx(information / (second[smoothed] + 1e-3))


def test_no_reasoning_at_all_is_counted_and_not_scored():
    metrics, matrices = measure(Meter(None, 4, "paper", 1000), [make_episode(0, [[], []])])
    assert (metrics, matrices) == ({f"{FIRST_TURN}/empty_reasoning": 1, f"{TRAJECTORY}/empty_reasoning": 2}, {})


def test_no_cell_outgrows_the_context():
    episodes = [make_episode(0, [[1] * 9]), make_episode(1, [[2] * 5, [3]])]
    metrics, _ = measure(Meter(recorder := Recorder(), 32, "paper", 12), episodes)
    assert all(max(map(len, prompts)) + max(map(len, reasonings)) <= 12 for prompts, reasonings in recorder.calls)
    assert metrics[f"{TRAJECTORY}/clipped_reasoning"] > 0
