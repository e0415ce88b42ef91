"""Say where the variance of the kept groups comes from, and give notice if none of it is success's."""

from collections.abc import Callable, Mapping, Sequence
from statistics import covariance, variance
from typing import Any

from fastragen.config.conflicts import conflicts
from fastragen.config.schema import Config
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode, by_group

PREFIX = "rollout/variance_share/"
_STEPS = 3
_NONE = 1e-6


def variance_shares(kept: list[Episode], tasks: Mapping[str, LoadedTask], penalty: float) -> dict[str, float]:
    """Return each part of the returns' covariance with the whole, as a share of their variance. These add up to 1.

    Beside them, `success` is the share that the difference between a group's successes and failures accounts for.
    """
    groups = [group for group in by_group(kept).values() if len(group) > 1]
    returns = [[episode.total_reward for episode in group] for group in groups]
    if not (total := sum(map(variance, returns))):
        return {}
    weights = {label: {reward.name: reward.weight for reward in task.rewards} for label, task in tasks.items()}

    def share(part: Callable[[Episode], float]) -> float:
        pairs = zip(groups, returns, strict=True)
        return sum(covariance(list(map(part, group)), own) for group, own in pairs) / total

    def weighted(name: str) -> Callable[[Episode], float]:
        return lambda episode: weights[episode.task].get(name, 1.0) * episode.rewards.get(name, 0.0)

    names = dict.fromkeys(name for episode in kept for name in episode.rewards)
    shares = {f"rewards/{name}": share(weighted(name)) for name in names}
    shares["penalties"] = share(lambda episode: -penalty * sum(turn.invalid for turn in episode.turns))
    shares["other"] = 1 - sum(shares.values())
    shares["success"] = 0.0
    for group, own in zip(groups, returns, strict=True):
        if spread := variance(successes := [float(episode.success) for episode in group]):
            shares["success"] += covariance(successes, own) ** 2 / spread / total
    return {PREFIX + name: round(value, 9) + 0.0 for name, value in shares.items()}


def explain_idle_success(
    rows: Sequence[Mapping[str, Any]], tasks: Mapping[str, LoadedTask], config: Config
) -> str | None:
    """If the latest steps that kept anything have learned nothing about success, say what they have learned from."""
    rows = [row for row in rows if f"{PREFIX}success" in row][-_STEPS:]
    deciders = list(dict.fromkeys(name for task in tasks.values() for name in task.deciders))
    # A graded reward can lead to success long before any episode reaches it.
    leading = ["success", *([f"rewards/{name}" for name in deciders] or ["other"])]
    if len(rows) < _STEPS or any(abs(row.get(PREFIX + key, 0)) > _NONE for row in rows for key in leading):
        return None
    if (success := rows[-1].get("train/success", 0)) > 0.5:
        return None
    shares = {key.removeprefix(PREFIX): value for key, value in rows[-1].items() if key.startswith(PREFIX)}
    largest = max(shares, key=shares.__getitem__)
    source = {"penalties": "rollout.invalid_penalty", "other": "the task's own rewards, or forfeits"}.get(
        largest, f"the reward {largest.removeprefix('rewards/')}"
    )
    can_choose = deciders and not any(conflicts(config.overridden({"filter.reward": deciders[0]})))
    choice = f" To keep only groups in which success varies, set filter.reward={deciders[0]}." if can_choose else ""
    return (
        f"Success is at {success:.0%}, and has not varied in any kept group for {_STEPS} steps. Most of their variance "
        f"is from {source}, so that is what the model is learning.{choice} If no episode succeeds, try easier tasks, a "
        "larger rollout.group_size or a warm start."
    )
