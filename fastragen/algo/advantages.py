"""Advantages: against a group's other returns, or against a critic's values. Everything is flat and in float64."""

import torch
from torch import Tensor

from fastragen_kernels import group_stats


def group_advantages(algorithm: str, returns: Tensor, groups: Tensor) -> Tensor:
    """One for each return. Exactly 0 in a group of one, or of equal returns."""
    mean, variance, count = (statistic[groups] for statistic in group_stats(returns, groups))
    advantages = returns - mean
    if algorithm == "rloo":  # the return less the mean of the others
        advantages = advantages * count / (count - 1)
    elif algorithm != "dr_grpo":
        advantages = advantages / (variance.sqrt() + 1e-6)
    return advantages.where(variance > 0, 0)


def gae(rewards: Tensor, values: Tensor, discounts: Tensor, lam: float) -> Tensor:
    """Over sampled tokens, laid end to end. `discounts[t]` applies from t to t + 1; it is 0 at an episode's end."""
    errors = rewards + discounts * values.roll(-1) - values
    advantages, following = [], 0.0
    for error, decay in zip(reversed(errors.tolist()), reversed((lam * discounts).tolist()), strict=True):
        advantages.append(following := error + decay * following)
    return torch.tensor(advantages[::-1], dtype=torch.float64)


def whiten(values: Tensor) -> Tensor:
    return (values - values.mean()) * (values.var(correction=int(len(values) > 1)) + 1e-8).rsqrt()
