"""Apply the filter to a batch of episodes, and say if it is unlikely to help."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

import torch

from fastragen.algo.filter import select_groups
from fastragen.config.schema import Config, FilterConfig
from fastragen.episode import Episode, by_group, varied_groups
from fastragen.errors import UserError, suggest
from fastragen_kernels import group_stats

Entropies = Callable[[list[Episode]], list[float]]

# The paper saw the filter help at 1.16 and 1.29, and hurt at 0.33.
LOW_SPREAD = 0.5
HIGH_SPREAD = 1.0
# The spread of a few groups is low by chance, and that of two can never pass 1.
FEWEST_GROUPS_IN_A_STEP = 4
_FEWEST_STEPS = 5


@dataclass(frozen=True)
class Selection:
    episodes: list[Episode]
    weights: list[float]  # what each episode's advantages are multiplied by
    loss_scale: float
    metrics: dict[str, float]


def select(
    episodes: list[Episode],
    config: Config,
    step: int,
    device: torch.device,
    entropies: Entropies,
    fair_sample: list[Episode] | None = None,
) -> Selection:
    """Choose the episodes to train on. `entropies` runs the model, and is called only if the filter ranks by them.

    Under screening, the mean variance is that of `fair_sample`: early stopping watches it, and among completed groups
    it would not fall.
    """
    options = config.filter
    variances = reward_variances(episodes, device, config.train.kernels, options.reward)
    watched = variances
    if fair_sample is not None:
        paired = [episode for group in by_group(fair_sample).values() if len(group) > 1 for episode in group]
        watched = reward_variances(paired, device, config.train.kernels)
    if not episodes:  # screening has found no group to complete, or none has a reward
        return Selection([], [], 0.0, _metrics({}, [], watched))
    if config.is_pure_distillation:
        return Selection([], [], 0.0, _metrics(variances, [], watched))
    members = by_group(episodes)
    scores = variances if options.metric == "reward_variance" else _scores(episodes, options, entropies)
    resamples = config.algorithm.traits.resamples
    candidates = varied_groups(episodes, options.reward)[: config.rollout.prompts] if resamples else list(members)
    kept_groups = _choose_groups(candidates, scores, config, step)
    kept = [episode for group in kept_groups for episode in _extremes(members[group], options)]

    weights = [1.0] * len(kept)
    if options.soft_weights:
        largest = max(variances.values()) or 1
        weights = [(variances[episode.group] / largest) ** 0.5 for episode in kept]
    share = len(kept) / (config.rollout.prompts * config.rollout.group_size)
    loss_scale = {"none": 1.0, "linear": share, "sqrt": share**0.5}[options.loss_scale]
    return Selection(kept, weights, loss_scale, _metrics(variances, kept_groups, watched))


def reward_variances(
    episodes: list[Episode], device: torch.device, backend: str, reward: str | None = None
) -> dict[int, float]:
    """The sample variance of each group's returns, or of its values of one `reward`."""
    if not episodes:
        return {}
    return _group_statistics(episodes, [episode.reward_from(reward) for episode in episodes], device, backend)[
        "variance"
    ]


def check_that_the_reward_is_given(episodes: list[Episode], options: FilterConfig) -> None:
    """An agent names its rewards only by returning them, so a misspelt `filter.reward` shows in the first batch."""
    given = dict.fromkeys(name for episode in episodes for name in episode.rewards)
    if options.reward is not None and given and options.reward not in given:
        raise UserError(
            f"filter.reward: no episode has the reward {options.reward!r}. {suggest(options.reward, given)}"
        )


class FilterHint:
    """Says that filtering may not help, once enough steps have shown that the groups' variances are alike."""

    def __init__(self, options: FilterConfig, history: Iterable[dict[str, Any]] = ()) -> None:
        self._is_wanted = options.strategy != "none" and options.metric == "reward_variance" and not options.screen
        self._steps = 0
        self._total_spread = 0.0
        for row in history:
            self.add(row)

    def add(self, row: dict[str, Any]) -> str | None:
        """Take in the next step's metrics, and return the hint if this is the time for it."""
        if not row.get("rollout/reward_variance") or row["rollout/groups_played"] < FEWEST_GROUPS_IN_A_STEP:
            return None
        self._steps += 1
        self._total_spread += row["rollout/variance_spread"]
        spread = self._total_spread / self._steps
        if not self._is_wanted or self._steps < _FEWEST_STEPS or spread >= LOW_SPREAD:
            return None
        self._is_wanted = False
        return (
            f"Rewards vary about equally in every group (rollout/variance_spread averages {spread:.2f} over "
            f"{self._steps} steps), so filtering is unlikely to help: the paper saw gains above 1, and a loss at 0.33. "
            "Compare with filter.strategy=none."
        )


def _choose_groups(candidates: list[int], scores: dict[int, float], config: Config, step: int) -> list[int]:
    options = config.filter
    chosen = select_groups(
        [scores[group] for group in candidates],
        options.strategy,
        options.value,
        options.mass,
        options.include_zero,
        config.convention,
        keep="largest" if options.keep == "random" else options.keep,
        skip=options.skip,
        are_variances=options.metric.endswith("variance"),
    )
    if options.keep == "random":  # a control: the ranking decides how many, and not which
        chosen = sorted(config.rng("filter", step).sample(range(len(candidates)), len(chosen)))
    return [candidates[index] for index in chosen]


def _metrics(variances: dict[int, float], kept_groups: list[int], watched: dict[int, float]) -> dict[str, float]:
    values = list(variances.values())
    kept = set(kept_groups)
    metrics = {
        "rollout/groups_kept": len(kept_groups),
        "rollout/filter_kept_ratio": len(kept_groups) / max(len(values), 1),
        "rollout/zero_variance_groups": values.count(0),
        "rollout/reward_variance": fmean(watched.values() or [0.0]),
        "rollout/reward_std": fmean(value**0.5 for value in watched.values() or [0.0]),
        "rollout/variance_spread": pstdev(values) / fmean(values) if any(values) else 0.0,
    }
    for group, variance in variances.items():
        metrics[f"rollout/group_variance/{group}"] = variance
        metrics[f"rollout/group_kept/{group}"] = int(group in kept)
    return metrics


def _scores(episodes: list[Episode], options: FilterConfig, entropies: Entropies) -> dict[int, float]:
    """Each group's score. A metric's name is a quantity of an episode, and then any statistic other than the mean."""
    quantity, _, statistic = options.metric.partition("_")
    if quantity == "entropy":
        values = entropies(episodes)
    elif quantity == "reward":
        values = [episode.reward_from(options.reward) for episode in episodes]
    else:
        values = [len(episode.sampled) for episode in episodes]
    return _group_statistics(episodes, values, torch.device("cpu"), "torch")[statistic or "mean"]


def _group_statistics(
    episodes: list[Episode], values: list[float], device: torch.device, backend: str
) -> dict[str, dict[int, float]]:
    """The mean, sum and variance of the episodes' `values`, for each group."""
    # Groups are numbered afresh, as one may have lost every episode to failures.
    groups, indices = torch.tensor([episode.group for episode in episodes], device=device).unique(return_inverse=True)
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    mean, variance, count = group_stats(tensor, indices, len(groups), backend)
    # Rounded, so that returns which cancel score exactly 0.
    statistics = {"mean": mean.round(decimals=12), "sum": (mean * count).round(decimals=12), "variance": variance}
    return {name: dict(zip(groups.tolist(), column.tolist(), strict=True)) for name, column in statistics.items()}


def _extremes(group: list[Episode], options: FilterConfig) -> list[Episode]:
    """The group's best and worst `filter.extremes` episodes, or all of them if that is not set."""
    if options.extremes is None:
        return group
    ranked = sorted(range(len(group)), key=lambda index: group[index].total_reward)
    return [group[index] for index in sorted({*ranked[: options.extremes], *ranked[-options.extremes :]})]
