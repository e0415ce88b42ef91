"""An environment, played a turn at a time."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from fastragen.data.images import joined
from fastragen.data.messages import Observation, as_text
from fastragen.envs import Task
from fastragen.envs.common.awaiting import awaited
from fastragen.envs.common.results import as_number, checked_reset, checked_step
from fastragen.envs.common.tools import by_name, offered_tools

_NO_ANSWER = "Your reply held no answer."


class Outcome(NamedTuple):
    rewards: list[float]  # one for each action taken, then any penalty
    invalid: bool


class Game:
    def __init__(self, task: Task, seed: int, split: str, timeout: float) -> None:
        self.env = task.make()
        self.timeout = timeout
        self.over = False
        self.success: bool | None = None  # until the task says
        self.answer: str | None = None  # the last action
        self.metrics: dict[str, float] = {}
        self.notices: dict[str, str] = {}  # by their kind
        try:
            result = awaited(self.env.reset(seed=seed, options={"split": split}), timeout)
            self.opening, info = checked_reset(result)
            own_tools = offered_tools(info)
            self.tools = by_name([*task.tools, *(own_tools or ())])
        except Exception:
            with suppress(Exception):  # what failed to start often fails to close, and the first error is the cause
                self.close()
            raise
        if own_tools is None:
            self.notices["tools"] = 'info["tools"] is not a list of functions, so the model is not shown it.'
        self.state: Observation = self.opening
        self.observation = self.state  # what the model is shown next
        self.instruction = str(info.get("instruction") or "")
        self._take_metrics(info.get("metrics"))

    def take(self, actions: list[str], penalty: float) -> Outcome:
        """Carry out a turn's actions, until the episode ends."""
        rewards = []
        invalid = not actions
        for action in actions:
            self.state, reward, terminated, truncated, info = checked_step(awaited(self.env.step(action), self.timeout))
            self.answer = action
            rewards.append(float(reward))
            invalid |= bool(info.get("invalid"))
            if "success" in info:
                self.success = bool(info["success"])
            self._take_metrics(info.get("metrics"))
            self.over = bool(terminated or truncated)
            if self.over:
                break
        if invalid:
            rewards.append(-penalty)
        self.observation = self.state if actions else joined([_NO_ANSWER, as_text(self.state)], "\n")
        return Outcome(rewards, invalid)

    def _take_metrics(self, metrics: Any) -> None:
        """Keep the latest value of each. Anything else is no error, as a task may use that key for its own ends."""
        unusable = None if metrics is None or isinstance(metrics, Mapping) else f"{metrics!r:.60}"
        for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
            if (number := as_number(value)) is not None:
                self.metrics[str(name)] = number
            elif value is not None:
                unusable = f"{name!r}: {value!r:.60}"
        if unusable is not None:
            self.notices["metrics"] = (
                f'Only finite numbers in a dict are logged of info["metrics"], and not {unusable}.'
            )

    def close(self) -> None:
        if hasattr(self.env, "close"):
            awaited(self.env.close(), self.timeout)
