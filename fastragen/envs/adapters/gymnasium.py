"""A registered gymnasium environment, if it has or can render text."""

import re
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.spaces import Discrete, Text

from fastragen.config.schema import Count, Name
from fastragen.envs.task.imports import make_importable
from fastragen.errors import UserError


class Gymnasium:
    def __init__(
        self,
        id: Name,
        options: dict[str, Any] | None = None,
        instruction: str = "",
        actions: list[Name] | None = None,
        max_actions: Count = 1,
        blocking: bool = False,
    ) -> None:
        make_importable(Path.cwd())  # an id may start with the module that registers it
        arguments: dict[str, Any] = {"disable_env_checker": True, **(options or {})}
        self.env: Any = gymnasium.make(id, **arguments)
        self.renders = not isinstance(self.env.observation_space, Text) and "ansi" in self.env.metadata.get(
            "render_modes", ()
        )
        if self.renders:
            self.env.close()
            arguments["render_mode"] = "ansi"
            self.env = gymnasium.make(id, **arguments)
        elif not isinstance(self.env.observation_space, Text):
            raise UserError(f"env.id: {id} has no Text observations, and no ansi render mode to stand in for them.")
        self.choices = _choices(id, self.env.action_space, actions)
        self.instruction = instruction
        self.max_actions = max_actions
        self.blocking = blocking

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        instruction = self.instruction or info.get("instruction", "")
        if self.choices:
            instruction += f" The actions are: {', '.join(self.choices)}."
        return self._observe(observation), {"instruction": instruction.strip()}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self.choices and action.lower() not in self.choices:
            return f"That is not an action.\n{self.text}", 0.0, False, False, {"invalid": True}
        observation, reward, terminated, truncated, info = self.env.step(self.choices.get(action.lower(), action))
        success = info.get("success", info.get("is_success", terminated and float(reward) > 0))
        return self._observe(observation), float(reward), terminated, truncated, {**info, "success": success}

    def close(self) -> None:
        self.env.close()

    def _observe(self, observation: Any) -> str:
        self.text: str = _plain(self.env.render()) if self.renders else observation
        return self.text


def _plain(rendering: str) -> str:
    """Turn an ANSI rendering into plain text.

    gymnasium's own games mark the player by colour alone, so coloured text is put in brackets.
    """
    return re.sub(r"(?:\x1b\[[\d;]+m)+(.*?)(?:\x1b\[0m)+", r"[\1]", rendering).strip("\n")


def _choices(id: str, space: gymnasium.Space, names: list[str] | None) -> dict[str, int]:
    """What the model writes for each discrete action."""
    if isinstance(space, Text) and names is None:
        return {}
    if not isinstance(space, Discrete):
        raise UserError(
            f"env.id: {id} must take Text actions, or Discrete ones that env.actions may name, not {space}."
        )
    numbers = range(space.start, space.start + space.n)
    labels = [name.lower() for name in names] if names else list(map(str, numbers))
    if not len(labels) == len(set(labels)) == len(numbers):
        raise UserError(f"env.actions must be {len(numbers)} different names, one for each action of {id}.")
    return dict(zip(labels, numbers, strict=True))
