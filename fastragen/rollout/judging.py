"""Give an episode that has ended its rewards, and decide whether it succeeded. Nothing else decides that."""

import math
import time
from functools import partial

from fastragen.data.messages import Message, Messages, opening_messages
from fastragen.data.patches import plain_ids
from fastragen.envs import Task
from fastragen.envs.common.rewards import Reward, Score, TrainerState, Transcript, row_of
from fastragen.episode import DECIMALS, Episode, Turn, by_group
from fastragen.rollout.failures import Failure
from fastragen.rollout.formats import ReplyFormat
from fastragen.rollout.game import Game
from fastragen.rollout.scheduler import Coroutine, Job

_PAUSES = (0.5, 1.0, 2.0)  # seconds before a reward function whose server is busy is called again


class Case:
    """One episode, and the scores that it has been given so far."""

    def __init__(self, episode: Episode, game: Game, task: Task, reply_format: ReplyFormat) -> None:
        self.episode = episode
        self.game = game
        self.task = task
        self.scores: dict[str, Score] = {}
        if task.rewards:  # now, since closing the task may change what it holds
            self.transcript = _transcript(episode, game, task, reply_format)

    @property
    def is_scored(self) -> bool:
        return all(reward.name in self.scores for reward in self.task.rewards)

    @property
    def expected_return(self) -> float:
        """What the episode's return would be, if it were settled with these scores."""
        return round(self.episode.total_reward + self._weighted_total(), DECIMALS)

    @property
    def verdict(self) -> bool | None:
        """Whether the episode succeeded, or None if neither its task nor a function that decides this has said."""
        task = self.task
        if self.game.success is not None and not task.is_judged_by_rewards:
            return self.game.success
        verdicts = [
            reaches(score.value, task.success_reward) if score.success is None else score.success
            for name, score in self.scores.items()
            if name in task.deciders and score.value is not None
        ]
        return all(verdicts) if verdicts else None

    @property
    def lacks_an_answer(self) -> bool:
        """Whether the episode's judge needed an answer and got none. Its return then says nothing of the task."""
        game = self.game
        task = self.task
        if task.is_agent:
            has_answered = bool(game.answer) or game.success is not None  # the latter if it gave its own reward
        else:
            has_answered = any(action for turn in self.episode.turns for action in turn.actions)
        acts_by_tools = any(tool.is_a_step for tool in game.tools.values())
        if has_answered or acts_by_tools or task.has_fixed_rewards or self.verdict:
            return False
        deciders = [reward for reward in task.rewards if reward.name in task.deciders]
        if not (task.needs_a_reward or task.is_agent) or any(reward.takes_the_answer for reward in deciders):
            return True
        # These functions have read the whole reply, or else the environment that its calls have changed.
        return bool(self.episode.turns[-1].calls) and not task.lends_instances

    def settle(self) -> None:
        """Record the scores and the verdict, and put the weighted total in the last turn."""
        episode = self.episode
        for reward in self.task.rewards:
            score = self.scores[reward.name]
            episode.metrics |= score.metrics
            episode.notes |= score.notes
            if score.value is not None:
                episode.rewards[reward.name] = score.value
        if any(score.value is not None for score in self.scores.values()):
            _add_reward(episode.turns[-1], self._weighted_total())
        elif self.task.needs_a_reward or (self.task.is_agent and self.game.success is None):
            episode.error = "Every function in env.reward returned None, so the episode has no reward."
            return
        episode.success = bool(self.verdict)
        episode.unjudged = self.verdict is None and bool(self.task.deciders)
        episode.forfeit = "no_answer" if self.lacks_an_answer else None

    def _weighted_total(self) -> float:
        return math.fsum(reward.weight * (self.scores[reward.name].value or 0.0) for reward in self.task.rewards)


def reaches(reward: float, success_reward: float) -> bool:
    return round(reward, DECIMALS) >= round(success_reward, DECIMALS)


def with_forfeits_last(returns: list[float], forfeits: list[bool]) -> list[float]:
    """Lower a group's forfeited episodes to its lowest return, and to 0 at most, so that giving up never pays."""
    lowest = min([0.0, *returns])
    return [lowest if is_forfeit else own for own, is_forfeit in zip(returns, forfeits, strict=True)]


def penalize_forfeits(episodes: list[Episode]) -> None:
    """Apply `with_forfeits_last` to whole groups, in each episode's last turn."""
    for group in by_group([episode for episode in episodes if episode.usable]).values():
        returns = [episode.total_reward for episode in group]
        lowered = with_forfeits_last(returns, [episode.forfeit is not None for episode in group])
        for episode, before, after in zip(group, returns, lowered, strict=True):
            if after < before:
                unrounded = math.fsum(reward for turn in episode.turns for reward in turn.rewards)
                _add_reward(episode.turns[-1], after - unrounded)


def score(cases: list[Case], rewards: list[Reward], state: TrainerState, timeout: float) -> Coroutine:
    """Give the cases the scores of these functions. Several cases must be one group."""
    is_blocking = bool(cases) and cases[0].task.rewards_block
    pauses = list(_PAUSES)
    while rewards:
        transcripts = [case.transcript for case in cases]
        results = yield [
            Job(partial(reward.score, transcripts, state, timeout), is_blocking or reward.is_async)
            for reward in rewards
        ]
        refused = []
        for reward, scores in zip(rewards, results, strict=True):
            if not isinstance(scores, Failure):
                for case, own in zip(cases, scores, strict=True):
                    case.scores[reward.name] = own
            elif scores.was_refused and pauses:
                refused.append(reward)
            else:
                return scores.during(f"In the reward {reward.name}")
        if rewards := refused:
            yield [Job(partial(time.sleep, pauses.pop(0)), is_blocking=True)]
    return None


def _transcript(episode: Episode, game: Game, task: Task, reply_format: ReplyFormat) -> Transcript:
    tokens = episode.tokens[episode.turns[0].start :]
    if episode.turns[-1].context:  # later prompts would repeat the task
        tokens = [token for turn in episode.turns for token in episode.tokens[turn.start : turn.end]]
    tokens = plain_ids(tokens)
    return Transcript(
        row=row_of(game.env),
        answer=game.answer,
        text=_text(tokens, reply_format),
        tokens=tokens,
        prompt=episode.messages or opening_messages(game.instruction, game.opening),
        completion=_completion(episode, reply_format),
        environment=game.env.environment if task.lends_instances else game.env,  # type: ignore[attr-defined]
    )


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
