"""Demonstrations by a task's own `expert` method."""

import traceback
from contextlib import closing
from typing import Any

from fastragen.config.objects import name_of
from fastragen.config.schema import Config
from fastragen.envs.task.awaiting import awaited
from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode
from fastragen.errors import RunError, UserError
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.formats.protocol import Draft
from fastragen.rollout.instance import TaskInstance
from fastragen.rollout.prompts import brief_for, format_for
from fastragen.steps.imitate.transcriber import Conversation, Exchange, Transcriber


class Expert:
    def __init__(
        self, config: Config, mixture: Mixture, tasks: dict[str, LoadedTask], formats: Formats, transcriber: Transcriber
    ) -> None:
        for label, task in tasks.items():
            if not task.has_expert:
                raise UserError(
                    f"{label or name_of(config.env.name)} has no expert to imitate, as navigate, frozen_lake and "
                    "sokoban have. Set sft.data to chat messages or saved rollouts, or give the task an expert method."
                )
        self.config = config
        self.mixture = mixture
        self.tasks = tasks
        self.formats = formats
        self.transcriber = transcriber

    def for_step(self, step: int) -> list[Episode]:
        size = self.config.train.mini_batch
        # Not the seeds that RL starts from, so that it does not begin on the tasks that it has just been shown.
        first_seed = self.config.rng("expert").randrange(2**24, 2**30)
        episodes = []
        for group in range(size):
            label, earlier = self.mixture.draw((step - 1) * size + group)
            try:
                conversation = self._play(label, first_seed + earlier)
            except Exception as error:
                name = label or name_of(self.config.env.name)
                raise RunError(f"The expert of {name} failed:\n{traceback.format_exc().strip()}") from error
            if conversation.success or not self.config.sft.only_successes:
                episodes.append(self.transcriber.episode(conversation, group))
        return episodes

    def _play(self, label: str, seed: int) -> Conversation:
        rollout = self.config.rollout
        exchanges: list[Exchange] = []
        with closing(TaskInstance(self.tasks[label], seed, "train", rollout.env_timeout)) as instance:
            reply_format = format_for(instance, self.formats)
            brief = brief_for(instance, self.tasks[label], rollout)
            most_actions = brief.max_actions if reply_format.name == "tags" else 1
            while not instance.over and len(exchanges) < rollout.max_turns:
                env: Any = instance.env
                reasoning, actions = _checked(awaited(env.expert(), rollout.env_timeout))
                exchange = Exchange(instance.observation, Draft(reasoning, actions[:most_actions]))
                exchange.rewards = instance.take(actions[:most_actions], rollout.invalid_penalty).rewards
                exchanges.append(exchange)
        return Conversation(reply_format, brief, exchanges, label, seed, bool(instance.success))


def _checked(result: Any) -> tuple[str, list[str]]:
    match result:
        case (str(reasoning), [*actions]) if actions and all(isinstance(action, str) and action for action in actions):
            return reasoning, actions
    raise TypeError(f"expert must return (reasoning, a list of one or more actions), all text, not {result!r:.80}")
