"""What a run has seen of its tasks' rewards, and what it expects of them."""

from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import Any

from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode, by_group

_DECAY = 0.8  # of a task's history, each time that it is played again
_PROMISING = 0.65  # of the typical variance of a completed group
_RECENT_GROUPS = 32  # which say what is typical
_STEEPNESS = 6  # 90% of the typical variance has about half the chance
LEAST_CHANCE = 0.05


class Memory:
    """Variances are judged against those of recent groups of the same kind of task, so rewards can have any scale."""

    def __init__(self, tasks: Mapping[str, LoadedTask], state: dict[str, Any]) -> None:
        """`state` is kept up to date in place, in a form that JSON can hold. It starts out empty."""
        self._tasks = tasks
        self._state = state
        state.setdefault("pilots", {"promising": 1.0, "all": 1.0})
        known = state.setdefault("tasks", {})
        for label, task in tasks.items():
            identity = [task.data_digest, task.counts.get("train")]
            if label not in known or known[label]["data"] != identity:  # in new data, a row's number means another row
                known[label] = {"data": identity, "recent": [], "history": {}}

    @property
    def promising_share(self) -> float:
        """Of the candidates in recent steps."""
        return self._state["pilots"]["promising"] / self._state["pilots"]["all"]

    def relative_variance(self, label: str, seed: int) -> float:
        """Return a task's variance so far, as a share of the typical one. It is 1 if nothing is known."""
        squares, freedom = self._history(label, seed)
        typical = self._typical(label)
        return squares / freedom / typical if freedom and typical else 1.0

    def chance(self, label: str, seed: int) -> float:
        """Return the probability with which a task that is drawn as a further candidate gets pilots."""
        return max(LEAST_CHANCE, min(1.0, self.relative_variance(label, seed)) ** _STEEPNESS)

    def needs_few_pilots(self, label: str, seed: int) -> bool:
        """Whether a task is known to be unpromising. After a short batch none is, as there may be no better ones."""
        return self.relative_variance(label, seed) < _PROMISING and not self._state.get("was_short")

    def is_promising(self, label: str, seed: int, returns: Sequence[float]) -> bool:
        """Whether a group is worth completing, by its pilots' `returns` and its task's history."""
        squares, freedom = self._with(label, seed, returns)
        return len(returns) > 1 and squares > 0 and squares / freedom >= _PROMISING * self._typical(label)

    def learn(self, episodes: list[Episode], prompts: int) -> None:
        """Take in all that a step has played. `prompts` is how many groups it was to complete."""
        self._state["was_short"] = len({episode.group for episode in episodes if not episode.pilot}) < prompts
        groups = list(by_group([episode for episode in episodes if episode.usable]).values())
        verdicts = [
            self.is_promising(group[0].task, group[0].seed, [e.total_reward for e in group if e.pilot])
            for group in groups
        ]
        pilots = self._state["pilots"]
        pilots["promising"] = _DECAY * pilots["promising"] + sum(verdicts)
        pilots["all"] = _DECAY * pilots["all"] + len(verdicts)
        for group in groups:
            label = group[0].task
            own = self._state["tasks"][label]
            returns = [episode.total_reward for episode in group]
            if (key := self._key(label, group[0].seed)) is not None:
                own["history"][key] = list(self._with(label, group[0].seed, returns))
            if not all(episode.pilot for episode in group) and len(set(returns)) > 1:
                own["recent"] = [*own["recent"], variance(returns)][-_RECENT_GROUPS:]

    def _with(self, label: str, seed: int, returns: Sequence[float]) -> tuple[float, float]:
        """Return the history with one more visit. Each visit has its own mean, so that progress is not variance."""
        squares, freedom = self._history(label, seed)
        if len(returns) < 2:
            return squares, freedom
        return _DECAY * squares + variance(returns) * (len(returns) - 1), _DECAY * freedom + len(returns) - 1

    def _history(self, label: str, seed: int) -> tuple[float, float]:
        """Return a task's decayed sum of squared deviations, and their degrees of freedom."""
        squares, freedom = self._state["tasks"][label]["history"].get(self._key(label, seed), (0.0, 0.0))
        return squares, freedom

    def _key(self, label: str, seed: int) -> str | None:
        count = self._tasks[label].counts.get("train")
        return None if count is None else str(seed % count)

    def _typical(self, label: str) -> float:
        return fmean(self._state["tasks"][label]["recent"] or [0.0])
