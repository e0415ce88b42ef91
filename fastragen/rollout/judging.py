"""Score an episode that has ended with its task's reward functions."""

import math
from functools import partial

from fastragen.data.messages import Message, Messages, opening_messages
from fastragen.data.patches import plain_ids
from fastragen.envs import Task
from fastragen.envs.common.rewards import Reward, Score, TrainerState, Transcript, row_of
from fastragen.episode import DECIMALS, Episode, Turn
from fastragen.rollout.env_calls import Failure
from fastragen.rollout.formats import ReplyFormat
from fastragen.rollout.game import Game
from fastragen.rollout.scheduler import Coroutine, Job


class Case:
    """One episode, and the scores that it has been given so far."""

    def __init__(self, episode: Episode, game: Game, task: Task, reply_format: ReplyFormat) -> None:
        self.episode = episode
        self.game = game
        self.task = task
        self.scores: dict[str, Score] = {}
        tokens = episode.tokens[episode.turns[0].start :]
        if episode.turns[-1].context:  # later prompts would repeat the task
            tokens = [token for turn in episode.turns for token in episode.tokens[turn.start : turn.end]]
        tokens = plain_ids(tokens)
        self.transcript = Transcript(
            row=row_of(game.env),
            answer=game.answer,
            text=_text(tokens, reply_format),
            tokens=tokens,
            prompt=episode.messages or opening_messages(game.instruction, game.opening),
            completion=_completion(episode, reply_format),
            environment=game.env.environment if task.lends_instances else game.env,  # type: ignore[attr-defined]
        )

    @property
    def is_scored(self) -> bool:
        return all(reward.name in self.scores for reward in self.task.rewards)

    @property
    def expected_return(self) -> float:
        """What the episode's return would be, if it were settled with these scores."""
        return round(self.episode.total_reward + self._weighted_total(), DECIMALS)

    def settle(self) -> None:
        """Put the weighted total in the last turn, and decide on success, unless the task has done so itself."""
        episode = self.episode
        given = [(reward, self.scores[reward.name]) for reward in self.task.rewards]
        for reward, score in given:
            episode.metrics |= score.metrics
            episode.notes |= score.notes
            if score.value is not None:
                episode.rewards[reward.name] = score.value
        valued = [(score, score.value) for _, score in given if score.value is not None]
        if not valued:
            if self.task.needs_a_reward or (self.task.is_agent and self.game.success is None):
                episode.error = "Every function in env.reward returned None, so the episode has no reward."
            return
        first, value = valued[0]
        if self.game.success is None:
            episode.success = value >= self.task.success_reward if first.success is None else first.success
        _add_reward(episode.turns[-1], self._weighted_total())

    def _weighted_total(self) -> float:
        return math.fsum(reward.weight * (self.scores[reward.name].value or 0.0) for reward in self.task.rewards)


def score(cases: list[Case], rewards: list[Reward], state: TrainerState, timeout: float) -> Coroutine:
    """Give the cases the scores of these functions. Several cases must be one group."""
    if not rewards:
        return None
    transcripts = [case.transcript for case in cases]
    is_blocking = cases[0].task.rewards_block
    results = yield [
        Job(partial(reward.score, transcripts, state, timeout), is_blocking or reward.is_async) for reward in rewards
    ]
    for reward, scores in zip(rewards, results, strict=True):
        if isinstance(scores, Failure):
            return scores.during(f"In the reward {reward.name}")
        for case, own in zip(cases, scores, strict=True):
            case.scores[reward.name] = own
    return None


def _add_reward(turn: Turn, reward: float) -> None:
    """Add to the last action's reward, which comes before any penalty."""
    earned = len(turn.rewards) - turn.invalid
    if earned:
        turn.rewards[earned - 1] += reward
    elif reward or not turn.rewards:
        turn.rewards.insert(0, reward)


def _text(tokens: list[int], reply_format: ReplyFormat) -> str:
    return reply_format.supplied_start + reply_format.template.decode(tokens, with_special=False)


def _completion(episode: Episode, reply_format: ReplyFormat) -> Messages:
    """Return the replies and what came between them, as TRL's messages."""
    messages: Messages = []
    for turn in episode.turns:
        if messages and messages[-1]["role"] == "assistant":
            messages.append({"role": "user", "content": turn.observation})
        if episode.tools or reply_format.keeps_reasoning_apart:
            messages.append(_taken_apart(turn))
        else:
            messages.append(
                {"role": "assistant", "content": _text(episode.tokens[turn.start : turn.end], reply_format)}
            )
        if turn is not episode.turns[-1]:  # or else a tool's result could pass for the model's answer
            messages += [call.as_result() for call in turn.calls]
    return messages


def _taken_apart(turn: Turn) -> Message:
    message: Message = {"role": "assistant", "content": turn.content}
    if turn.thought is not None:
        message["reasoning_content"] = turn.thought
    functions = [{"name": call.name, "arguments": call.arguments} for call in turn.calls if call.name]
    if functions:
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message
