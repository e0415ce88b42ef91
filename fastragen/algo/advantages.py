"""Place episodes' rewards on their sampled tokens, and turn them into advantages. All tensors are flat."""

import torch
from torch import Tensor

from fastragen.config.algorithms import Algorithm
from fastragen.config.schema import AlgorithmConfig
from fastragen.episode import DECIMALS, Episode
from fastragen_kernels import group_stats


def group_advantages(algorithm: Algorithm, returns: Tensor, groups: Tensor) -> Tensor:
    """Compare each return with those of its group. The result is exactly 0 in a group of one, or of equal returns."""
    mean, variance, count = (statistic[groups] for statistic in group_stats(returns, groups))
    advantages = returns - mean
    if algorithm.baseline == "leave_one_out":  # this equals the return less the mean of the others
        advantages = advantages * count / (count - 1)
    if algorithm.divides_by_std:
        advantages = advantages / (variance.sqrt() + 1e-6)
    return advantages.where(variance > 0, 0)


def gae(rewards: Tensor, values: Tensor, discounts: Tensor, lam: float) -> Tensor:
    """Generalized advantage estimation, over episodes' sampled tokens laid end to end.

    `discounts[t]` applies from token t to t + 1, and is 0 at an episode's end.
    """
    errors = (rewards + discounts * values.roll(-1) - values).tolist()
    decays = (lam * discounts).tolist()
    advantages = []
    advantage = 0.0
    for error, decay in zip(reversed(errors), reversed(decays), strict=True):
        advantage = error + decay * advantage
        advantages.append(advantage)
    return torch.tensor(advantages[::-1], dtype=torch.float64)


def whiten(values: Tensor) -> Tensor:
    """Shift and scale to a mean of 0 and a variance of 1."""
    variance = values.var(correction=1 if len(values) > 1 else 0)
    return (values - values.mean()) * (variance + 1e-8).rsqrt()


def assign_credit(
    episodes: list[Episode], config: AlgorithmConfig, penalties: Tensor | None, values: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the advantage and the return of each sampled token. `penalties` are taken off each token's reward.

    A span is a turn or a whole episode, by `config.credit`. Its reward sits on its last token.
    """
    spans_by_episode = [_spans(episode, config) for episode in episodes]
    spans = [span for own in spans_by_episode for span in own]
    span_counts = torch.tensor([len(own) for own in spans_by_episode])
    span_lengths = torch.tensor([length for length, _ in spans])
    span_ends = span_lengths.cumsum(0) - 1
    episode_ends = span_ends[span_counts.cumsum(0) - 1]

    rewards = torch.zeros(int(span_lengths.sum()), dtype=torch.float64)
    rewards[span_ends] = rewards.new_tensor([reward for _, reward in spans])
    if penalties is not None:
        rewards -= penalties.cpu()
    discounts = torch.full_like(rewards, config.gamma)
    discounts[span_ends] = config.turn_gamma
    discounts[episode_ends] = 0

    if values is not None:
        values = values.cpu().double()
        advantages = gae(rewards, values, discounts, config.lam)
        return whiten(advantages), advantages + values

    returns = gae(rewards, torch.zeros_like(rewards), discounts, lam=1)
    span_returns = returns[span_ends - span_lengths + 1].round(decimals=DECIMALS)
    groups = torch.tensor([episode.group for episode in episodes])
    advantages = _compare_spans(config, span_returns, span_counts, groups)
    return advantages.repeat_interleave(span_lengths), returns


def _spans(episode: Episode, config: AlgorithmConfig) -> list[tuple[int, float]]:
    """Each span's count of sampled tokens, and its reward."""
    if config.credit == "turn":
        return episode.turn_spans()
    return [(len(episode.sampled), episode.total_reward)]


def _compare_spans(config: AlgorithmConfig, span_returns: Tensor, span_counts: Tensor, groups: Tensor) -> Tensor:
    """Compare each episode's nth span with the nth spans of the rest of its group.

    An episode that has already ended has nothing left to earn, so it counts with a return of 0.
    """
    most_spans = int(span_counts.max())
    exists = torch.arange(most_spans) < span_counts[:, None]  # [episodes, most_spans]
    returns = span_returns.new_zeros(exists.shape).masked_scatter(exists, span_returns)
    peers = groups[:, None] * most_spans + torch.arange(most_spans)
    return group_advantages(config.traits, returns.flatten(), peers.flatten())[exists.flatten()]
