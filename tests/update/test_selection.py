"""The filter's options that only a config reaches."""

from itertools import combinations
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

from fastragen.config.schema import FilterConfig
from fastragen.episode import Episode, Turn
from fastragen.update.selection import FilterHint, select
from tests.support.helpers import read_lines
from tests.support.reference import sequence_logprobs
from tests.support.training import train

# Variances 0, 1, 4, 9; means 5, −2, 3, 4.
RETURNS = [[5, 5, 5], [-3, -2, -1], [1, 3, 5], [7, 1, 4]]
LENGTHS = [[1, 1, 1], [9, 9, 9], [2, 2, 2], [1, 2, 9]]
ENTROPIES = [[0.1, 0.1, 2.8], [1.0, 1.1, 1.2], [3.0, 3.0, 3.0], [0.5, 0.6, 0.4]]
ONE = {"strategy": "top_k_abs", "value": 1}


@pytest.fixture
def choose(make_config):
    def choose(convention="paper", step=1, **options):
        episodes = [
            Episode(group, 0, sampled=[0] * length, turns=[Turn(0, 0, 0, "", "", rewards=[reward])])
            for group in range(4)
            for reward, length in zip(RETURNS[group], LENGTHS[group], strict=True)
        ]
        config = make_config(rollout={"prompts": 4, "group_size": 3}, filter=options, convention=convention)
        entropies = (lambda _: sum(ENTROPIES, [])) if "entropy" in config.filter.metric else None  # noqa: RUF017
        return select(episodes, config, step, torch.device("cpu"), entropies)

    return choose


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        (ONE, [3]),
        (ONE | {"keep": "smallest"}, [1]),
        (ONE | {"keep": "smallest", "include_zero": True}, [0]),
        ({"value": 0.3, "keep": "smallest"}, [1, 2]),
        ({"value": 0.9, "keep": "smallest", "mass": "softmax"}, [1]),
        (ONE | {"metric": "reward"}, [0]),
        (ONE | {"metric": "reward", "keep": "smallest"}, [1]),
        ({"metric": "reward", "mass": "softmax", "value": 0.9}, [0, 3]),
        ({"metric": "reward_sum", "mass": "softmax", "value": 0.9}, [0]),
        (ONE | {"metric": "length"}, [1]),
        ({"metric": "length", "value": 0.55}, [1]),
        ({"metric": "length", "value": 0.55, "convention": "ragen"}, [1]),
        (ONE | {"metric": "entropy"}, [2]),
        (ONE | {"metric": "entropy_variance"}, [0]),
        (ONE | {"skip": 1}, [2]),
        *(({"strategy": "top_k", "value": 0.25, "skip": q / 4, "include_zero": True}, [3 - q]) for q in range(4)),
        ({"strategy": "top_k", "value": 0.25, "skip": 0.75}, []),
    ],
)
def test_which_groups_are_kept(choose, options, groups):
    assert [episode.group for episode in choose(**options).episodes] == [group for group in groups for _ in range(3)]


def test_the_random_control_keeps_as_many_groups_but_any_of_them(choose):
    def kept(step):
        return tuple(episode.group for episode in choose(keep="random", step=step).episodes[::3])

    draws = [kept(step) for step in range(60)]
    assert set(draws) == set(combinations(range(4), 2))  # top-p keeps 2, and never group 0
    assert draws == [kept(step) for step in range(60)]


def test_extremes_soft_weights_and_loss_scale(choose):
    assert [e.total_reward for e in choose(strategy="top_k_abs", value=2, extremes=1).episodes] == [1, 5, 7, 1]
    assert choose(strategy="none", soft_weights=True).weights[::3] == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert [choose(**ONE, loss_scale=scale).loss_scale for scale in ("none", "linear", "sqrt")] == [1, 0.25, 0.5]


def test_what_is_logged(choose):
    assert choose().metrics == pytest.approx(
        {
            "rollout/groups_kept": 2,
            "rollout/filter_kept_ratio": 0.5,
            "rollout/zero_variance_groups": 1,
            "rollout/reward_variance": 3.5,
            "rollout/reward_std": 1.5,
            "rollout/variance_spread": 1.0,
        }
        | {f"rollout/group_variance/{group}": group**2 for group in range(4)}
        | {f"rollout/group_kept/{group}": int(group >= 2) for group in range(4)}
    )


def test_the_entropy_metric_is_the_policys_own(make_config, tiny_model, tmp_path):
    train(make_config(filter=ONE | {"metric": "entropy"}, rollout={"prompts": 8}, train={"steps": 1}))
    episodes, model = (
        read_lines(tmp_path / "run/rollouts/train_000001.jsonl"),
        AutoModelForCausalLM.from_pretrained(tiny_model),
    )
    entropies = [sequence_logprobs(model, e["tokens"], e["sampled"])[1].mean().item() for e in episodes]
    best = max(range(8), key=lambda group: fmean(entropies[4 * group : 4 * group + 4]))
    assert [e["group"] for e in episodes if e["kept"]] == [best] * 4


def test_the_hint_comes_once_and_only_after_enough_evidence():
    def steps_with_a_hint(spreads, groups=8, **options):
        rows = [
            {"rollout/reward_variance": float(bool(s)), "rollout/variance_spread": s, "rollout/groups_played": groups}
            for s in spreads
        ]
        return [n + 1 for n in range(len(rows)) if FilterHint(FilterConfig(**options), rows[:n]).add(rows[n])]

    assert steps_with_a_hint([0.8, 0.3, 0, 0.2, 0, 0.1, 0.1, 3, 0.1, 0.1, 0.1, 0.1, 0.1]) == [7]
    assert steps_with_a_hint([0.1, 1.2, 0.4, 1.3, 1, 1]) == steps_with_a_hint([0.1] * 9, strategy="none") == []
    assert steps_with_a_hint([0.1] * 9, groups=2) == []


@pytest.mark.slow
def test_a_run_gives_the_hint(make_config, caplog):
    train(make_config(rollout={"prompts": 4, "group_size": 16, "max_turns": 1}, train={"steps": 6}))
    assert caplog.text.count("unlikely to help") == 1


@pytest.mark.parametrize("completed", [[], [0, 9]])
def test_the_mean_variance_is_the_fair_samples_without_lone_pilots(make_config, completed):
    def group(number, returns):
        return [Episode(number, 0, turns=[Turn(0, 0, 0, "", "", rewards=[reward])]) for reward in returns]

    fair_sample = group(0, [0, 2, 4]) + group(1, [1, 1]) + group(2, [5])
    metrics = select(group(0, completed), make_config(), 1, torch.device("cpu"), None, fair_sample).metrics
    assert (metrics["rollout/reward_variance"], metrics["rollout/reward_std"]) == (2, 1)
