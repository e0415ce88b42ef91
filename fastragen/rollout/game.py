"""An environment, held to its interface and played a turn at a time."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from fastragen.envs import Env
from fastragen.episode import Turn
from fastragen.rollout.protocol import NO_ANSWER


class Game:
    def __init__(self, make_env: Callable[[], Env], seed: int, split: str) -> None:
        self.env = make_env()
        self.over = self.success = False
        try:
            result = self.env.reset(seed=seed, options={"split": split})
            self.state, info = _checked("reset", result, "observation", "info")
        except Exception:
            self.close()
            raise
        self.observation = self.state  # what the model is shown next
        self.instruction = str(info.get("instruction") or "")

    def take(self, turn: Turn, penalty: float) -> None:
        """Carry out the turn's actions until the episode ends, and write their rewards into it."""
        turn.invalid = not turn.actions
        for action in turn.actions:
            result = _checked("step", self.env.step(action), "observation", "reward", "terminated", "truncated", "info")
            self.state, reward, terminated, truncated, info = result
            if isinstance(reward, str) or not math.isfinite(reward):
                raise ValueError(f"step must return a finite number as the reward, not {reward!r}")
            turn.rewards.append(float(reward))
            turn.invalid |= bool(info.get("invalid"))
            self.success = bool(info.get("success", self.success))
            self.over = bool(terminated or truncated)
            if self.over:
                break
        if turn.invalid:
            turn.rewards.append(-penalty)
        self.observation = self.state if turn.actions else f"{NO_ANSWER}\n{self.state}"

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _checked(method: str, result: Any, *names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise TypeError(f"{method} must return ({', '.join(names)}), not {result!r:.80}")
    if not isinstance(result[0], str) or not isinstance(result[-1], Mapping):
        raise TypeError(f"{method} must return text as the observation and a dict as the info, not {result!r:.80}")
    return result
