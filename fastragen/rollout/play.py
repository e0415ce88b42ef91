"""Players, which make an episode's calls of the model. Each kind of task has one; most have the turn loop."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastragen.config.schema import RolloutConfig
from fastragen.data.messages import Messages, as_messages, as_text, opening_messages
from fastragen.envs.task.protocol import LoadedTask
from fastragen.envs.task.rewards import row_of
from fastragen.episode import Episode, Turn
from fastragen.errors import ImageError, UserError
from fastragen.rollout.formats.protocol import Brief, ReplyFormat
from fastragen.rollout.instance import TaskInstance, run_calls
from fastragen.rollout.outside.asking import Asker
from fastragen.rollout.prompts import brief_for, next_prompt, note_opening
from fastragen.rollout.replies import Sampler
from fastragen.rollout.runtime.failures import Failure
from fastragen.rollout.runtime.waits import Coroutine, result_of
from fastragen.rollout.summary import Notices

_KEPT_OF_AN_OVERSIZED_RESULT = 2000  # characters, in the episode's record


@dataclass(frozen=True)
class EpisodeEnding:
    """How an episode ended, which is all that scoring needs to know of its task."""

    answer: str | None  # the last action
    success: bool | None  # if the task has said
    gave_rewards: bool  # if not, the reward functions have to
    is_unanswered: bool  # whatever judges the episode needs an answer, and got none
    prompt: Messages
    row: dict[str, Any]
    environment: Any  # for TRL's reward functions
    close_later: Callable[[], None] | None = None  # if the task has to stay open until the whole batch is scored


# A player's coroutine. It returns None if there is nothing to score: the episode has no turn, or its agent has failed.
Playing = Generator[Any, Any, EpisodeEnding | Failure | None]


class Player:
    """Plays one task's episodes in one batch."""

    def __init__(self, task: LoadedTask, config: RolloutConfig, notices: Notices) -> None:
        self.task = task
        self.config = config
        self.notices = notices

    @staticmethod
    def check(task: LoadedTask, name: str, config: RolloutConfig) -> None:
        """Refuse settings under which the task cannot be played."""

    def play(self, episode: Episode, instance: TaskInstance, sampler: Sampler | Asker) -> Playing:
        """Add the turns to `episode`."""
        raise NotImplementedError

    def close(self) -> None:
        """End whatever the batch has started."""


class TurnPlayer(Player):
    """Shows the model each observation, and gives its reply to the tools or the task."""

    @staticmethod
    def check(task: LoadedTask, name: str, config: RolloutConfig) -> None:
        if task.needs_history and config.forgets_turns:
            raise UserError(
                f"{name} states its task in the first turn only, which rollout.context_turns would hide. Set "
                "rollout.context_turns=null."
            )

    def play(self, episode: Episode, instance: TaskInstance, sampler: Sampler | Asker) -> Playing:
        brief = brief_for(instance, self.task, self.config)
        for turns_left in reversed(range(self.config.max_turns)):
            if isinstance(sampler, Sampler):
                has_room = yield from self._add_turn(episode, instance, brief, sampler)
            else:
                has_room = yield from sampler.add_turn(episode, brief, instance.observation)
            if isinstance(has_room, Failure):
                return has_room
            if not has_room:
                episode.out_of_context = True
                break
            if failure := (yield from self._act(instance, episode.turns[-1], is_last=not turns_left)):
                return failure
            if instance.over:
                break
        return self._ending(episode, instance) if episode.turns else None

    def _add_turn(
        self, episode: Episode, instance: TaskInstance, brief: Brief, sampler: Sampler
    ) -> Generator[Any, Any, Failure | bool]:
        """Add the reply to the latest observation as a turn. Return False if the context has no room for one."""
        reply_format = sampler.reply_format
        texts = [instance.instruction, *(message["content"] for message in as_messages(instance.observation))]
        if any(self._is_oversized(text, reply_format, sampler.context) for text in texts):
            for call in episode.turns[-1].calls if episode.turns else ():
                call.result = call.result[:_KEPT_OF_AN_OVERSIZED_RESULT]
            return False
        if not episode.turns:
            note_opening(episode, reply_format, brief, instance.observation)
        try:
            context_start, prompt = next_prompt(
                episode, reply_format, brief, instance.observation, self.config.context_turns
            )
        except ImageError as error:
            return Failure(f"In turn {len(episode.turns) + 1} of the task with seed {episode.seed}, {error}")
        if len(episode.tokens) - context_start + len(prompt) >= sampler.context:
            return False
        if context_start:  # earlier turns have left the context
            sampler.end_conversation()
        episode.tokens += prompt
        start = len(episode.tokens)
        sampled = yield from sampler.reply(episode.tokens[context_start:])
        sampled.append_to(episode)
        reply = reply_format.parse(episode.prompt_end(start), episode.tokens[start:], brief)
        episode.turns.append(reply.as_turn(context_start, start, len(episode.tokens), as_text(instance.observation)))
        episode.turns[-1].versions = sampled.first_and_last_versions
        return True

    def _act(self, instance: TaskInstance, turn: Turn, is_last: bool) -> Coroutine:
        """Give a turn's calls to the tools, or else its actions to the task."""
        is_blocking = self.task.blocking
        if turn.calls:
            return (yield from run_calls(instance, turn, is_blocking, is_last))
        outcome = yield from result_of(partial(instance.take, turn.actions, self.config.invalid_penalty), is_blocking)
        if isinstance(outcome, Failure):
            return outcome
        turn.rewards = outcome.rewards
        turn.invalid = outcome.invalid
        return None

    def _ending(self, episode: Episode, instance: TaskInstance) -> EpisodeEnding:
        has_answered = any(action for turn in episode.turns for action in turn.actions)
        acts_by_tools = any(tool.is_a_step for tool in instance.tools.values())
        return EpisodeEnding(
            instance.answer,
            instance.success,
            gave_rewards=True,
            is_unanswered=not (has_answered or acts_by_tools or self.task.has_fixed_rewards),
            prompt=episode.messages or opening_messages(instance.instruction, instance.opening),
            row=row_of(instance.env) if self.task.rewards else {},  # a property of that name might raise
            environment=instance.env,
        )

    def _is_oversized(self, text: str, reply_format: ReplyFormat, context: int) -> bool:
        """Whether a task's text is far longer than the context. Encoding all of it could take gigabytes."""
        if not reply_format.template.is_longer_than(text, context):
            return False
        self.notices.once_in_a_batch(
            f"A task gave a text of {len(text):,} characters, which is more than the whole context of "
            f"{context:,} tokens. Its episode ends there, and is counted in out_of_context. Shorten the text.",
            "oversized",
        )
        return True


class DatasetPlayer(TurnPlayer):
    """The turn loop for a data set, whose episodes only reward functions score."""

    def _ending(self, episode: Episode, instance: TaskInstance) -> EpisodeEnding:
        ending = super()._ending(episode, instance)
        is_unanswered = ending.is_unanswered and functions_need_an_answer(self.task, episode)
        return replace(ending, gave_rewards=False, is_unanswered=is_unanswered)


class TrlPlayer(TurnPlayer):
    """The turn loop for a class of TRL's. Reward functions read its instance, so that is not reused before they do."""

    def _ending(self, episode: Episode, instance: TaskInstance) -> EpisodeEnding:
        ending = super()._ending(episode, instance)
        deciders = [reward for reward in self.task.rewards if reward.name in self.task.deciders]
        return replace(
            ending,
            gave_rewards=False,
            is_unanswered=ending.is_unanswered and any(reward.takes_the_answer for reward in deciders),
            environment=ending.environment.environment,
            close_later=instance.close,
        )


def functions_need_an_answer(task: LoadedTask, episode: Episode) -> bool:
    """Whether the task's reward functions cannot judge this episode unless it has an answer.

    Those that read the whole reply can judge one without answer tags, but not one that only calls tools.
    """
    return any(reward.takes_the_answer for reward in task.rewards) or bool(episode.turns[-1].calls)
