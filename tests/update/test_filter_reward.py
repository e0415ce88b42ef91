"""Ranking groups by one reward, and each reward's share of the variance that is kept."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from fastragen.episode import Episode, Turn
from fastragen.errors import UserError
from fastragen.update.dominance import dominance, with_squared_norms
from fastragen.update.selection import select
from fastragen.update.variance_shares import PREFIX, variance_shares
from tests.support.training import make_trainer, train

TASKS = {"": SimpleNamespace(rewards=[SimpleNamespace(name="format", weight=3.0)])}


def group(number, correct, formatted, invalid=(0, 0, 0, 0)):
    return [
        Episode(
            number,
            0,
            turns=[Turn(0, 0, 0, "", "", rewards=[right + 3 * neat - 0.5 * bad], invalid=bool(bad))],
            success=bool(right),
            rewards={"correct": right, "format": neat},
        )
        for right, neat, bad in zip(correct, formatted, invalid, strict=True)
    ]


EPISODES = group(0, (0, 0, 0, 0), (0, 1, 0, 1), (1, 0, 0, 0)) + group(1, (1, 0, 0, 1), (1, 1, 1, 0))


@pytest.mark.parametrize("algorithm", ["grpo", "dapo"])
def test_groups_are_ranked_by_that_reward_alone(make_config, algorithm):
    for reward, expected in ((None, {0, 1}), ("correct", {1})):
        config = make_config(filter={"reward": reward}, algorithm={"name": algorithm})
        selection = select(EPISODES, config, 1, torch.device("cpu"), None)
        assert {episode.group for episode in selection.episodes} == expected
    assert selection.metrics["rollout/group_variance/1"] == pytest.approx(1 / 3)
    assert [episode.total_reward for episode in selection.episodes] == [4, 3, 3, 1]


def test_the_shares():
    returns = np.array([episode.total_reward for episode in EPISODES]).reshape(2, 4)
    returns -= returns.mean(1, keepdims=True)
    total = (returns**2).sum()
    parts = {"rewards/correct": [0, 0, 0, 0, 1, 0, 0, 1], "rewards/format": [0, 3, 0, 3, 3, 3, 3, 0]}
    expected = {name: returns.ravel() @ part / total for name, part in parts.items()}
    expected |= {"penalties": -0.5 * returns[0, 0] / total, "other": 0, "success": 4 * 0.25**2 / total}
    assert variance_shares(EPISODES, TASKS, 0.5) == pytest.approx(
        {PREFIX + k: v for k, v in expected.items()}, abs=1e-8
    )


def correct(answer):
    return 0.0


def neat(answer):
    return len(answer or "") % 2


@pytest.fixture
def questions(make_config, tmp_path):
    (data := tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "{n}?", "answer": "1"}}\n' for n in range(40)))
    env = {"name": "dataset", "data": str(data), "reward": {"correct": correct, "neat": neat}}
    return lambda **changes: make_config(env=env, train={"steps": 5}, **changes)


def test_a_notice_when_only_a_format_reward_varies(questions, caplog, tmp_path):
    rows = train(questions())
    assert all(row[f"{PREFIX}success"] == row[f"{PREFIX}rewards/correct"] == 0 for row in rows)
    (notice,) = [message for message in caplog.messages if "has not varied in any kept group" in message]
    assert "from the reward neat" in notice and "filter.reward=correct" in notice
    rows = train(questions(filter={"reward": "correct"}, output_dir=str(tmp_path / "ranked")))
    assert not any(row["rollout/groups_kept"] for row in rows) and "the reward correct did not vary" in caplog.text


def test_a_reward_that_cannot_rank_is_refused(questions):
    with pytest.raises(UserError, match=r"env\.reward has no 'corect'. Did you mean 'correct'"):
        make_trainer(questions(filter={"reward": "corect"}))
    for options in ({"strategy": "none"}, {"metric": "length"}, {"screen": True, "pilots": 2}):
        with pytest.raises(ValidationError, match=r"filter\.reward"):
            questions(filter={"reward": "correct"} | options)


def test_dominance_is_that_of_the_gradients_at_the_logits():
    torch.manual_seed(0)
    logits = (2 * torch.randn(40_000, 12)).requires_grad_()
    distribution = torch.distributions.Categorical(logits=logits)
    logprobs, entropy = distribution.log_prob(distribution.sample()), distribution.entropy()
    advantages, weights = torch.randn(40_000), torch.rand(40_000)

    def terms_of(logprobs, entropy):
        return {"policy_loss": -advantages * logprobs, "loss": -advantages * logprobs - 0.7 * entropy}

    task, regularizer = (
        torch.autograd.grad(part @ weights, logits, retain_graph=True)[0].norm().item()
        for part in (advantages * logprobs, 0.7 * entropy)
    )
    estimate = dominance(*with_squared_norms(terms_of, logprobs, entropy, weights)[1].tolist())
    assert math.isclose(estimate, regularizer / (task + regularizer), rel_tol=0.02)
    assert (dominance(0, 1), dominance(0, 0)) == (1, 0)
