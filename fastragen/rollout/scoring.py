"""Give an episode that has ended its rewards, and decide whether it succeeded. Nothing else decides that."""

import math
import time
from collections import defaultdict
from collections.abc import Generator
from functools import cached_property, partial

from fastragen.data.images.patches import plain_ids
from fastragen.data.messages import Message, Messages
from fastragen.envs.task.protocol import LoadedTask
from fastragen.envs.task.rewards import Reward, Score, TrainerState, Transcript
from fastragen.episode import DECIMALS, Episode, Turn, by_group, has_images
from fastragen.rollout.formats.protocol import ReplyFormat
from fastragen.rollout.outside.formats import TextFormat
from fastragen.rollout.play import EpisodeEnding
from fastragen.rollout.runtime.failures import Failure
from fastragen.rollout.runtime.waits import Coroutine, Gather, Job, Standing

_Format = ReplyFormat | TextFormat
_PAUSES = (0.5, 1.0, 2.0)  # seconds before a reward function whose server is busy is called again


class Judge:
    """Scores a batch's episodes, given by their indices. It keeps each one's scores until the batch ends."""

    def __init__(self, timeout: float, trainer_state: TrainerState) -> None:
        self.timeout = timeout
        self.trainer_state = trainer_state
        self._cards: dict[int, Scorecard] = {}

    @property
    def waiting(self) -> list[int]:
        return sorted(self._cards)

    def score_episode(
        self, key: int, episode: Episode, ending: EpisodeEnding, task: LoadedTask, reply_format: _Format
    ) -> Coroutine:
        """Call the functions that take one episode."""
        card = Scorecard(episode, ending, task, reply_format)
        if not task.rewards:
            card.settle()
            return None
        failure = yield from self._score([card], [reward for reward in task.rewards if not reward.takes_a_group])
        if failure is None:
            self._cards[key] = card
        return failure

    def score_group(self, keys: list[int]) -> Coroutine:
        """Call the functions that take a group. One that has grown is scored anew, as they may compare episodes."""
        cards = [self._cards[key] for key in keys if key in self._cards]
        if all(card.is_scored for card in cards):
            return None
        return (yield from self._score(cards, [reward for reward in cards[0].task.rewards if reward.takes_a_group]))

    def score_groups(
        self, keys: list[int], standing: Standing
    ) -> Generator[Gather, dict[int, Failure], dict[int, Failure]]:
        """Score the groups of these episodes. A function that fails does so for all of its group's."""
        groups = defaultdict(list)
        for key in keys:
            groups[self._cards[key].episode.group].append(key)
        scorings = {group: self.score_group(members) for group, members in groups.items()}
        failures = yield Gather(scorings, standing)
        return {key: failure for group, failure in failures.items() for key in groups[group]}

    def expected_returns(self, group: dict[int, Episode]) -> list[float]:
        """Return what these episodes of one group would earn, if the batch ended with the scores that they have."""
        pairs = [(episode, self._cards.get(key)) for key, episode in group.items()]
        returns = [episode.total_reward if card is None else card.expected_return for episode, card in pairs]
        forfeits = [episode.forfeit is not None if card is None else card.is_forfeit for episode, card in pairs]
        return _with_forfeits_last(returns, forfeits)

    def forget(self, key: int) -> None:
        """Drop any scores of an episode, and close its task if that was kept open for them."""
        if (card := self._cards.pop(key, None)) and card.ending.close_later is not None:
            card.ending.close_later()

    def end_batch(self, is_complete: bool) -> None:
        """Put the scores into the episodes, unless a stop has left the batch unfinished."""
        for key, card in list(self._cards.items()):
            if card.episode.error is None and is_complete:
                card.settle()
            self.forget(key)

    def _score(self, cards: list["Scorecard"], rewards: list[Reward]) -> Coroutine:
        """Give the cards the scores of these functions. Several cards must be one group."""
        transcripts = [card.transcript for card in cards]
        is_blocking = cards[0].task.rewards_block
        pauses = list(_PAUSES)
        while rewards:
            results = yield [
                Job(
                    partial(reward.score, transcripts, self.trainer_state, self.timeout),
                    is_blocking or reward.is_async,
                    f"the reward {reward.name}",
                )
                for reward in rewards
            ]
            refused = []
            for reward, scores in zip(rewards, results, strict=True):
                if not isinstance(scores, Failure):
                    for card, own in zip(cards, scores, strict=True):
                        card.scores[reward.name] = own
                elif scores.was_refused and pauses:
                    refused.append(reward)
                else:
                    return scores.during(f"In the reward {reward.name}")
            if rewards := refused:
                yield [Job(partial(time.sleep, pauses.pop(0)), is_blocking=True, cause="")]
        return None


class Scorecard:
    """One episode, and the scores that it has been given so far."""

    def __init__(self, episode: Episode, ending: EpisodeEnding, task: LoadedTask, reply_format: _Format) -> None:
        self.episode = episode
        self.ending = ending
        self.task = task
        self.reply_format = reply_format
        self.scores: dict[str, Score] = {}

    @cached_property
    def transcript(self) -> Transcript:
        episode = self.episode
        ending = self.ending
        tokens = episode.tokens[episode.turns[0].start :]
        if episode.turns[-1].context:  # later prompts would repeat the task
            tokens = [token for turn in episode.turns for token in episode.tokens[turn.start : turn.end]]
        if has_images(tokens):
            tokens = plain_ids(tokens)
        text = _text(tokens, episode.turns, self.reply_format)
        completion = _completion(episode, self.reply_format)
        return Transcript(ending.row, ending.answer, text, tokens, ending.prompt, completion, ending.environment)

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
        if self.ending.success is not None and not task.is_judged_by_rewards:
            return self.ending.success
        verdicts = [
            reaches(score.value, task.success_reward) if score.success is None else score.success
            for name, score in self.scores.items()
            if name in task.deciders and score.value is not None
        ]
        return all(verdicts) if verdicts else None

    @property
    def is_forfeit(self) -> bool:
        """Whether the episode lacks an answer that was needed, and has not succeeded without one."""
        return self.ending.is_unanswered and not self.verdict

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
        elif not self.ending.gave_rewards and not self.task.needs_a_reward:
            episode.unrewarded = True
        elif not self.ending.gave_rewards:
            episode.error = "Every function in env.reward returned None, so the episode has no reward."
            return
        episode.success = bool(self.verdict)
        episode.unjudged = self.verdict is None and bool(self.task.deciders)
        episode.forfeit = "no_answer" if self.is_forfeit else None

    def _weighted_total(self) -> float:
        return math.fsum(reward.weight * (self.scores[reward.name].value or 0.0) for reward in self.task.rewards)


def penalize_forfeits(episodes: list[Episode]) -> None:
    """Lower the returns of the forfeited episodes of whole groups, in their last turns."""
    for group in by_group([episode for episode in episodes if episode.usable]).values():
        finished = [episode for episode in group if episode.forfeit is None]
        if finished and all(episode.unrewarded for episode in finished):  # there is then no return to fall below
            for episode in group:
                episode.unrewarded = True
        returns = [episode.total_reward for episode in group]
        lowered = _with_forfeits_last(returns, [episode.forfeit is not None for episode in group])
        for episode, before, after in zip(group, returns, lowered, strict=True):
            if after < before:
                unrounded = math.fsum(reward for turn in episode.turns for reward in turn.rewards)
                _add_reward(episode.turns[-1], after - unrounded)


def reaches(reward: float, success_reward: float) -> bool:
    return round(reward, DECIMALS) >= round(success_reward, DECIMALS)


def _with_forfeits_last(returns: list[float], forfeits: list[bool]) -> list[float]:
    """Lower a group's forfeited episodes to its lowest return, and to 0 at most, so that giving up never pays."""
    lowest = min([0.0, *returns])
    return [lowest if is_forfeit else own for own, is_forfeit in zip(returns, forfeits, strict=True)]


def _add_reward(turn: Turn, reward: float) -> None:
    """Add to the last action's reward, which comes before any penalty."""
    earned = len(turn.rewards) - turn.invalid
    if earned:
        turn.rewards[earned - 1] += reward
    elif reward or not turn.rewards:
        turn.rewards.insert(0, reward)


def _text(tokens: list[int], turns: list[Turn], reply_format: _Format) -> str:
    if isinstance(reply_format, TextFormat):  # an outside model's turns have no tokens
        return reply_format.text_of(turns)
    return reply_format.supplied_start + reply_format.template.decode(tokens, with_special=False)


def _completion(episode: Episode, reply_format: _Format) -> Messages:
    """Return the replies and what came between them, as TRL's messages."""
    messages: Messages = []
    for turn in episode.turns:
        if messages and messages[-1]["role"] == "assistant":
            messages.append({"role": "user", "content": turn.observation})
        if episode.tools or reply_format.keeps_reasoning_apart:
            messages.append(_taken_apart(turn))
        else:
            messages.append(
                {"role": "assistant", "content": _text(episode.tokens[turn.start : turn.end], [turn], reply_format)}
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
