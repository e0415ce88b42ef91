import pytest
import torch

from fastragen.algo.objective import grpo_advantages, kl_estimate, policy_loss, token_weights
from fastragen.episode import Episode, Turn
from fastragen_kernels import group_stats
from tests.helpers import vectors


def advantages(returns, groups):
    returns, groups = torch.tensor(returns, dtype=torch.float64), torch.tensor(groups)
    mean, variance, _ = group_stats(returns, groups)
    return grpo_advantages(returns, mean[groups], variance[groups]).tolist()


@pytest.mark.parametrize("case", vectors("objectives"))
def test_known_answers(case):
    expected, mask = case["expected"], torch.tensor(case["mask"]).bool()
    assert advantages(case["episode_return"], case["group"]) == pytest.approx(expected["grpo_advantages"], abs=1e-6)
    new, old, reference = (torch.tensor(case[key])[mask] for key in ("logprobs", "old_logprobs", "ref_logprobs"))
    losses, _ = policy_loss(new, old, torch.tensor(expected["gae_advantages"])[mask], 0.2, 0.28, 3.0)
    loss = (losses * token_weights(mask.sum(1), len(mask))).sum()
    assert loss.item() == pytest.approx(expected["policy_loss"]["seq-mean-token-mean"], abs=1e-6)
    for estimator, value in expected["kl"].items():
        assert kl_estimate(new, reference, estimator).mean().item() == pytest.approx(value, abs=1e-6)


def test_the_order_of_equal_rewards_is_not_variance():
    orders = [[0.1, 0.2, -0.1, 10.9], [10.9, -0.1, 0.2, 0.1], [0.3, 10.8]]
    returns = [Episode(0, 0, turns=[Turn(0, 0, 0, "", "", rewards=order)]).total_reward for order in orders]
    assert advantages([*returns, 5.0], [0, 0, 0, 1]) == [0, 0, 0, 0]


def test_clipped_tokens_have_no_gradient_and_extreme_ones_stay_finite():
    logprobs = torch.tensor([0.0, 0.5, -0.5, 0.5, 1.5, 500, -500], requires_grad=True)
    losses, clipped = policy_loss(logprobs, torch.zeros(7), torch.tensor([1.0, 1, -1, -1, -1, -1, 1]), 0.2, 0.28, 3.0)
    assert clipped.tolist() == [False, True, True, False, True, True, False]
    (gradient,) = torch.autograd.grad(losses.sum(), logprobs)
    assert gradient.tolist() == pytest.approx([-1, 0, 0, 1.6487213, 0, 0, 0])
    kl = kl_estimate(logprobs, torch.zeros(7), "k3")
    assert kl.isfinite().all()
    assert torch.autograd.grad(kl.sum(), logprobs)[0].isfinite().all()
