"""From a batch of episodes to the ones worth training on."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, pstdev

import torch

from fastragen.algo.filter import select_groups
from fastragen.config import Config, FilterConfig
from fastragen.episode import Episode
from fastragen_kernels import group_stats

Entropies = Callable[[list[Episode]], list[float]]


@dataclass(frozen=True)
class Selection:
    episodes: list[Episode]
    weights: list[float]  # of each one's advantages
    loss_scale: float
    metrics: dict[str, float]


def select(episodes: list[Episode], config: Config, step: int, device: torch.device, entropies: Entropies) -> Selection:
    """Marks the episodes that it keeps. No model runs, unless the filter's metric is an entropy."""
    options, members = config.filter, by_group(episodes)
    variances = reward_variances(episodes, device, config.train.kernels)
    pool = varied_groups(episodes)[: config.rollout.prompts] if config.algorithm.name == "dapo" else list(members)
    scores = variances if options.metric == "reward_variance" else _scores(episodes, options.metric, entropies)
    chosen = select_groups(
        [scores[group] for group in pool],
        **options.model_dump(include={"strategy", "value", "mass", "include_zero", "skip"}),
        keep="largest" if options.keep == "random" else options.keep,
        convention=config.convention,
        are_variances=options.metric.endswith("variance"),
    )
    if options.keep == "random":  # a control: the ranking decides how many, and not which
        chosen = sorted(config.rng("filter", step).sample(range(len(pool)), len(chosen)))
    kept = [episode for index in chosen for episode in _extremes(members[pool[index]], options)]
    for episode in kept:
        episode.kept = True

    largest = max(variances.values())
    weights = [(variances[e.group] / (largest or 1)) ** 0.5 if options.soft_weights else 1.0 for e in kept]
    share = len(kept) / (config.rollout.prompts * config.rollout.group_size)
    metrics = {
        "rollout/groups_kept": len(chosen),
        "rollout/filter_kept_ratio": len(chosen) / len(members),
        "rollout/zero_variance_groups": sum(value == 0 for value in variances.values()),
        "rollout/reward_variance": fmean(variances.values()),
        "rollout/reward_std": fmean(value**0.5 for value in variances.values()),
        "rollout/variance_spread": pstdev(variances.values()) / fmean(variances.values()) if largest else 0.0,
    }
    for group, variance in variances.items():
        metrics[f"rollout/group_variance/{group}"] = variance
        metrics[f"rollout/group_kept/{group}"] = int(any(episode.kept for episode in members[group]))
    return Selection(kept, weights, {"none": 1.0, "linear": share, "sqrt": share**0.5}[options.loss_scale], metrics)


def by_group(episodes: list[Episode]) -> dict[int, list[Episode]]:
    members = defaultdict(list)
    for episode in episodes:
        members[episode.group].append(episode)
    return members


def varied_groups(episodes: list[Episode]) -> list[int]:
    return [group for group, members in by_group(episodes).items() if len({e.total_reward for e in members}) > 1]


def reward_variances(episodes: list[Episode], device: torch.device, backend: str) -> dict[int, float]:
    return _moments(episodes, [episode.total_reward for episode in episodes], device, backend)["variance"]


def _scores(episodes: list[Episode], metric: str, entropies: Entropies) -> dict[int, float]:
    figure, _, statistic = metric.partition("_")
    if figure == "entropy":
        figures = entropies(episodes)
    else:
        figures = [episode.total_reward if figure == "reward" else len(episode.sampled) for episode in episodes]
    return _moments(episodes, figures, torch.device("cpu"), "torch")[statistic or "mean"]


def _moments(
    episodes: list[Episode], figures: list[float], device: torch.device, backend: str
) -> dict[str, dict[int, float]]:
    # A group may have lost every episode to failures.
    names, groups = torch.tensor([episode.group for episode in episodes], device=device).unique(return_inverse=True)
    values = torch.tensor(figures, dtype=torch.float64, device=device)
    mean, variance, count = group_stats(values, groups, len(names), backend)
    # Rounded, so that returns which cancel score exactly 0.
    moments = {"mean": mean.round(decimals=12), "sum": (mean * count).round(decimals=12), "variance": variance}
    return {name: dict(zip(names.tolist(), moment.tolist(), strict=True)) for name, moment in moments.items()}


def _extremes(group: list[Episode], options: FilterConfig) -> list[Episode]:
    if options.extremes is None:
        return group
    ranked = sorted(range(len(group)), key=lambda index: group[index].total_reward)
    return [group[index] for index in sorted({*ranked[: options.extremes], *ranked[-options.extremes :]})]
