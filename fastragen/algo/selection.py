"""From a batch of episodes to the ones worth training on. No model runs here."""

from dataclasses import dataclass
from statistics import fmean, pstdev

import torch

from fastragen.algo.filter import select_groups
from fastragen.algo.objective import grpo_advantages
from fastragen.config import Config
from fastragen.episode import Episode
from fastragen_kernels import group_stats


@dataclass(frozen=True)
class Selection:
    groups: list[int]
    episodes: list[Episode]
    advantages: list[float]
    metrics: dict[str, float]


def select(episodes: list[Episode], config: Config, device: torch.device) -> Selection:
    returns = torch.tensor([episode.total_reward for episode in episodes], dtype=torch.float64, device=device)
    # A group may have lost every episode to failures.
    names, groups = torch.tensor([episode.group for episode in episodes], device=device).unique(return_inverse=True)
    mean, variance, _ = group_stats(returns, groups, len(names), config.train.kernels)
    advantages = grpo_advantages(returns, mean[groups], variance[groups]).tolist()

    variances = variance.tolist()
    kept = names[select_groups(variances, **config.filter.model_dump(), convention=config.convention)].tolist()
    indices = [index for index, episode in enumerate(episodes) if episode.group in kept]
    metrics = {
        "rollout/groups_kept": len(kept),
        "rollout/filter_kept_ratio": len(kept) / len(names),
        "rollout/reward_variance": fmean(variances),
        "rollout/reward_std": fmean(value**0.5 for value in variances),
        "rollout/variance_spread": pstdev(variances) / fmean(variances) if any(variances) else 0.0,
    }
    return Selection(kept, [episodes[i] for i in indices], [advantages[i] for i in indices], metrics)
