"""A task that runs behind HTTP. docs/guides/own-tasks.md has the protocol."""

import os
import uuid
from typing import Any

from fastragen.config.schema import Count, Name, Positive
from fastragen.envs.task.http_client import Retries, Service, Url
from fastragen.errors import UserError


class Remote:
    blocking = True

    def __init__(
        self,
        url: Url,
        timeout: Positive = 10.0,
        retries: Retries = 3,
        token_variable: Name | None = None,
        max_actions: Count = 1,
    ) -> None:
        token = os.environ.get(token_variable, "").strip() if token_variable else None
        if token == "":
            raise UserError(f"env.token_variable names the environment variable {token_variable}, which is not set.")
        self.service = Service(url, timeout, retries, token)
        self.max_actions = max_actions
        self.episode = ""

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.close()
        episode = uuid.uuid4().hex
        reply = self._ask("reset", {"episode": episode, "seed": seed, "options": options or {}}, "observation")
        self.episode = episode
        return reply["observation"], reply.get("info") or {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        reply = self._ask("step", {"episode": self.episode, "action": action}, "observation", "reward", "terminated")
        truncated = reply.get("truncated", False)
        info = reply.get("info") or {}
        return reply["observation"], reply["reward"], reply["terminated"], truncated, info

    def close(self) -> None:
        if self.episode:
            episode = self.episode
            self.episode = ""
            self.service.notify("close", {"episode": episode})

    def _ask(self, path: str, message: dict[str, Any], *keys: str) -> dict[str, Any]:
        reply = self.service.post(path, message, repeatable=path != "step")
        if not isinstance(reply, dict) or not reply.keys() >= set(keys):
            raise ValueError(f"The answer to /{path} must be an object with {', '.join(keys)}, not {reply!r:.200}")
        return reply
