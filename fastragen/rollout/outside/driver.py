"""The driver of an outside model, and the settings that such a model cannot follow."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from fastragen.config.schema import Config
from fastragen.engines.protocol import Begun, Completion, Request, Sampling
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode
from fastragen.errors import UserError
from fastragen.rollout.driver import Driver
from fastragen.rollout.formats.choice import format_name
from fastragen.rollout.instance import TaskInstance
from fastragen.rollout.outside.asking import Asker
from fastragen.rollout.outside.client import ChatClient
from fastragen.rollout.outside.episodes import TextEpisode
from fastragen.rollout.outside.formats import TextFormat, TextTags


class OutsideDriver(Driver):
    episode_class = TextEpisode

    def __init__(self, client: ChatClient, tasks: dict[str, LoadedTask], config: Config) -> None:
        """Refuse the tasks that cannot be played or scored without token ids."""
        super().__init__(_NoEngine(), None, tasks, config.rollout, sys.maxsize)
        self.client = client
        for task in tasks.values():
            format_name(config.rollout, task.gives_tools, task.gives_messages)
            for reward in task.rewards:
                if "completion_ids" in inspect.signature(reward.function).parameters:
                    raise UserError(
                        f"The reward {reward.name} takes completion_ids, but an outside model's replies have no token "
                        "ids. Remove that parameter, or that reward."
                    )

    def sampler_for(self, episode: Episode, instance: TaskInstance, sampling: Sampling, seed: int) -> Asker:
        name = format_name(self.config, bool(instance.tools), not isinstance(instance.opening, str))
        reply_format = TextTags(self.config) if name == "tags" else TextFormat()
        return Asker(self.client, reply_format, self.config, sampling, seed, self.notices)


def not_followed(config: Config) -> dict[str, str]:
    """Return each setting that would change a local model's episodes but cannot change these, with what happens."""
    rollout = config.rollout
    cases = {
        "rollout.think_budget": (
            rollout.think_budget is not None,
            "a chat API cannot end the reasoning for a model, so only rollout.max_tokens limits it",
        ),
        "rollout.think": (
            not rollout.think and "enable_thinking" not in rollout.template,
            "the server decides whether the model reasons. vLLM takes rollout.template.enable_thinking=false",
        ),
        "rollout.tool_syntax": (rollout.tool_syntax != "auto", "the server parses tool calls"),
        "model.chat_template": (config.model.chat_template is not None, "the server applies its own"),
        "vision.processor": (bool(config.vision.processor), "images are sent at their full size"),
    }
    return {key: instead for key, (is_set, instead) in cases.items() if is_set}


class _NoEngine:
    """The scheduler wakes an engine, though an `Asker` gives it no requests."""

    loaded = awake = staticmethod(nullcontext)
    tokens_computed = 0

    def recall(self, replies: Sequence[list[int]]) -> None:
        pass

    def submit(self, key: int, request: Request) -> None:
        raise AssertionError("an outside model takes no token ids")

    def step(self) -> list[tuple[int, Completion]]:
        return []

    def unfinished(self) -> dict[int, Begun]:
        return {}
