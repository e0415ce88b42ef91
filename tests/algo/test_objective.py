import pytest
import torch

from fastragen.algo.advantages import assign_credit, group_advantages
from fastragen.algo.losses import kl_estimate, policy_loss, token_weights, value_loss
from fastragen.config.algorithms import ALGORITHMS
from fastragen.config.schema import AlgorithmConfig
from fastragen.episode import Episode, Turn
from tests.support.helpers import vectors


def advantages(returns, groups, algorithm="grpo"):
    return group_advantages(
        ALGORITHMS[algorithm], torch.tensor(returns, dtype=torch.float64), torch.tensor(groups)
    ).tolist()


def episode(group, *turns):
    """Each turn is its count of sampled tokens and its reward. An observation comes before each."""
    made = Episode(group, 0)
    for count, reward in turns:
        made.tokens += [0, 0]
        made.append_sampled([0] * count, [0] * count)
        made.turns.append(Turn(len(made.tokens) - count, 0, len(made.tokens), "", "", rewards=[reward]))
    return made


@pytest.mark.parametrize("case", vectors("objectives"))
def test_known_answers(case):
    expected, mask = case["expected"], torch.tensor(case["mask"]).bool()
    flat = {
        key: torch.tensor(case[key], dtype=torch.float64)[mask] for key in case if key.endswith(("probs", "values"))
    }
    lengths = mask.sum(1)
    episodes = [
        episode(g, (n, r)) for g, n, r in zip(case["group"], lengths.tolist(), case["episode_return"], strict=True)
    ]
    for name in ("grpo", "dr_grpo", "rloo"):
        actual, _ = assign_credit(episodes, AlgorithmConfig(name=name), None, None)
        assert actual == pytest.approx(
            torch.tensor(expected[f"{name}_advantages"]).repeat_interleave(lengths), abs=2e-6
        )

    ppo = AlgorithmConfig(name="ppo", gamma=case["gamma"], lam=case["lam"])
    gae, returns = assign_credit(episodes, ppo, None, flat["old_values"])
    assert gae == pytest.approx(torch.tensor(expected["gae_advantages"])[mask], abs=2e-6)
    assert returns == pytest.approx(torch.tensor(expected["gae_returns"])[mask], abs=2e-6)
    losses, _ = policy_loss(flat["logprobs"], flat["old_logprobs"], gae, 0.2, 0.28, 3.0)
    for aggregation, value in expected["policy_loss"].items():
        assert (losses * token_weights(lengths, aggregation)).sum().item() == pytest.approx(value, abs=1e-6)
    critic = value_loss(flat["values"], flat["old_values"], returns, 0.5).mean().item()
    assert critic == pytest.approx(expected["value_loss"], rel=1e-6)
    for estimator, value in expected["kl"].items():
        assert kl_estimate(flat["logprobs"], flat["ref_logprobs"], estimator).mean().item() == pytest.approx(
            value, abs=1e-6
        )


def test_turn_credit_discounts_between_turns_and_a_turn_with_no_reward_is_still_one():
    episodes = [episode(0, (2, 1.0), (1, 0.0), (2, 8.0)), episode(0, (1, 2.0))]
    _, returns = assign_credit(
        episodes, AlgorithmConfig(name="ppo", credit="turn", turn_gamma=0.5), None, torch.zeros(6)
    )
    assert returns.tolist() == [3, 3, 4, 8, 8, 2]
    actual, _ = assign_credit(episodes, AlgorithmConfig(name="rloo", credit="turn", turn_gamma=0.5), None, None)
    assert actual.tolist() == [1, 1, 4, 8, 8, -1]


def test_kl_in_the_reward_comes_off_a_groups_returns():
    episodes, penalties = [episode(0, (2, 1.0)), episode(0, (1, 1.0))], torch.tensor([0.25, 0.5, 0.25])
    assert assign_credit(episodes, AlgorithmConfig(name="rloo"), penalties, None)[0].tolist() == [-0.5, -0.5, 0.5]


def test_one_token_whitens_to_0():
    assert assign_credit([episode(0, (1, 3.0))], AlgorithmConfig(name="ppo"), None, torch.ones(1))[0].tolist() == [0]


@pytest.mark.parametrize("algorithm", ["grpo", "dr_grpo", "rloo"])
def test_the_order_of_equal_rewards_is_not_variance(algorithm):
    orders = [[0.1, 0.2, -0.1, 10.9], [10.9, -0.1, 0.2, 0.1], [0.3, 10.8]]
    returns = [Episode(0, 0, turns=[Turn(0, 0, 0, "", "", rewards=order)]).total_reward for order in orders]
    assert advantages([*returns, 5.0], [0, 0, 0, 1], algorithm) == [0, 0, 0, 0]


def test_clipped_tokens_have_no_gradient_and_extreme_ones_stay_finite():
    logprobs = torch.tensor([0.0, 0.5, -0.5, 0.5, 1.5, 500, -500], requires_grad=True)
    losses, clipped = policy_loss(logprobs, torch.zeros(7), torch.tensor([1.0, 1, -1, -1, -1, -1, 1]), 0.2, 0.28, 3.0)
    assert clipped.tolist() == [False, True, True, False, True, True, False]
    (gradient,) = torch.autograd.grad(losses.sum(), logprobs)
    assert gradient.tolist() == pytest.approx([-1, 0, 0, 1.6487213, 0, 0, 0])
    kl = kl_estimate(logprobs, torch.zeros(7), "k3")
    assert kl.isfinite().all()
    assert torch.autograd.grad(kl.sum(), logprobs)[0].isfinite().all()
