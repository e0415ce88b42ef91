"""Place episodes' rewards on their sampled tokens, and turn them into advantages."""

import torch
from torch import Tensor

from fastragen.algo.advantages import gae, group_advantages, whiten
from fastragen.config import AlgorithmConfig
from fastragen.episode import DECIMALS, Episode


def assign_credit(
    episodes: list[Episode], config: AlgorithmConfig, penalties: Tensor | None, values: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The advantage and the return of each sampled token. `penalties` come off each token's reward.

    A reward sits on the last token of its span, which is a turn or the whole episode.
    """
    spans = [
        episode.turn_spans() if config.credit == "turn" else [(len(episode.sampled), episode.total_reward)]
        for episode in episodes
    ]
    lengths = torch.tensor([length for own in spans for length, _ in own])
    counts, ends = torch.tensor([len(own) for own in spans]), lengths.cumsum(0) - 1
    rewards = torch.zeros(int(lengths.sum()), dtype=torch.float64)
    rewards[ends] = rewards.new_tensor([reward for own in spans for _, reward in own])
    if penalties is not None:
        rewards -= penalties.cpu()
    discounts = torch.full_like(rewards, config.gamma)
    discounts[ends] = config.turn_gamma
    discounts[ends[counts.cumsum(0) - 1]] = 0

    if values is not None:
        advantages = gae(rewards, values := values.cpu().double(), discounts, config.lam)
        return whiten(advantages), advantages + values

    # Span n is compared with the group's other nth spans. An episode that has already ended has nothing left to earn.
    returns = gae(rewards, torch.zeros_like(rewards), discounts, lam=1)
    present = torch.arange(int(counts.max())) < counts[:, None]
    table = rewards.new_zeros(present.shape).masked_scatter(
        present, returns[ends - lengths + 1].round(decimals=DECIMALS)
    )
    peers = torch.tensor([episode.group for episode in episodes])[:, None] * table.shape[1] + torch.arange(
        table.shape[1]
    )
    advantages = group_advantages(config.name, table.flatten(), peers.flatten())
    return advantages[present.flatten()].repeat_interleave(lengths), returns
