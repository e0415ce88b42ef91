"""Play episodes to their end, and score them."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from fastragen.config import RolloutConfig
from fastragen.data.messages import as_messages, as_text
from fastragen.distributed.signals import StopRequest
from fastragen.envs import Task
from fastragen.envs.common.rewards import TrainerState
from fastragen.episode import Episode, Turn
from fastragen.errors import ImageError
from fastragen.model.costs import Costs
from fastragen.rollout.agents import Agents
from fastragen.rollout.engines import Engine, Sampling
from fastragen.rollout.failures import Failure
from fastragen.rollout.formats import ReplyFormat
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.game import Game
from fastragen.rollout.judging import Case, score
from fastragen.rollout.outages import PAUSE, Outage
from fastragen.rollout.prompts import brief_for, format_for, next_prompt, note_opening
from fastragen.rollout.replies import Sampler
from fastragen.rollout.scheduler import Coroutine, Scheduler, result_of
from fastragen.rollout.screening.pilots import Pilots
from fastragen.rollout.screening.waves import Waves
from fastragen.rollout.summary import warning_signs
from fastragen.rollout.tool_calls import run_calls

logger = logging.getLogger(__name__)

_KEPT_OF_AN_OVERSIZED_RESULT = 2000  # characters, in the episode's record


class Driver:
    def __init__(
        self, engine: Engine, formats: Formats, tasks: dict[str, Task], config: RolloutConfig, context: int
    ) -> None:
        self.engine = engine
        self.formats = formats
        self.tasks = tasks
        self.config = config
        self.context = context
        self.costs = Costs()
        self.on_progress: Callable[[int, int], None] = lambda ended, total: None  # of the episodes being played
        self.trainer_state = TrainerState()
        self._reached_tasks: set[str] = set()
        self._said: set[str] = set()
        self._notices: dict[str, str] = {}  # the first of each kind in this batch
        self._cases: dict[int, Case] = {}  # the batch's episodes that reward functions are to score

    @property
    def needs_whole_groups(self) -> bool:
        return any(reward.takes_a_group for task in self.tasks.values() for reward in task.rewards)

    def play(
        self,
        episodes: list[Episode],
        split: str,
        sampling: Sampling,
        seeds: list[int],
        stop: StopRequest | None = None,
        waves: Waves | None = None,
    ) -> list[Episode]:
        """Play `episodes`, or those of them that `waves` choose, and return these. A `stop` leaves them unfinished.

        Each has a seed in `seeds`, so what it samples depends neither on the others nor on how often it is played.
        """
        config = self.config
        scheduler = Scheduler(self.engine, self.costs, config.env_timeout, config.max_active, stop or StopRequest())
        self._notices = {}
        self._cases = {}
        agents = Agents(config, self._say_once)
        started: dict[int, Episode] = {}

        def begin(key: int) -> Coroutine:
            started[key] = episodes[key]
            episodes[key].clear()
            return self._play_episode(key, episodes[key], split, sampling, seeds[key], agents)

        def play_these(keys: list[int]) -> dict[int, Failure]:
            return scheduler.run({key: begin(key) for key in keys}, self.on_progress)

        new_outage = partial(Outage, started, config.outage_wait, self._reached_tasks)
        with ExitStack() as awake, closing(agents):
            with self.costs.timing("sync"):
                awake.enter_context(self.engine.awake())
            computed_before = self.engine.tokens_computed
            if waves is None:
                self._through_outage(play_these, list(range(len(episodes))), new_outage(), scheduler.stop)
            else:
                pilots = Pilots(waves, episodes, self._cases, self._score_group)
                self._play_in_waves(waves, pilots, begin, scheduler, new_outage)
            self.costs.count(computed=self.engine.tokens_computed - computed_before)
        self._through_outage(partial(self._score_groups, scheduler), sorted(self._cases), new_outage(), scheduler.stop)
        cases, self._cases = self._cases, {}
        for case in cases.values():
            if case.episode.error is None and scheduler.stop.signal is None:
                case.settle()
            if case.task.lends_instances:
                case.game.close()
        played = [started[key] for key in sorted(started)]
        for kind, notice in warning_signs(played).items():
            self._say_once(notice, kind)
        for notice in self._notices.values():
            logger.warning("%s", notice)
        return played

    def _play_in_waves(
        self,
        waves: Waves,
        pilots: Pilots,
        begin: Callable[[int], Coroutine],
        scheduler: Scheduler,
        new_outage: Callable[..., Outage],
    ) -> None:
        """Start episodes as the waves choose them. The loop goes round again only after pilots have been lost."""

        def followed(keys: list[int]) -> dict[int, Coroutine]:
            return {key: pilots.following(key, begin(key)) for key in keys}

        def play_these(keys: list[int]) -> dict[int, Failure]:
            return scheduler.run(followed(keys), self.on_progress, more=lambda: followed(waves.take()))

        while (keys := waves.take()) and scheduler.stop.signal is None:
            outage = new_outage(seems_down=pilots.seem_cut_off)
            self._through_outage(play_these, keys, outage, scheduler.stop)
            if outage.has_run_out:
                return
            scheduler.run(pilots.giving_up())

    def _through_outage(
        self, attempt: Callable[[list[int]], dict[int, Failure]], keys: list[int], outage: Outage, stop: StopRequest
    ) -> None:
        """Attempt something for these episodes, and again for those that a server's restart has failed."""
        while keys and stop.signal is None:
            failures = attempt(keys)
            for key in {*keys, *failures}:
                outage.episodes[key].error = failures[key].cause if key in failures else None
            if keys := [] if stop.signal else outage.to_play_again(failures):
                with self.costs.timing("environment"):
                    time.sleep(PAUSE)

    def _score_groups(self, scheduler: Scheduler, keys: list[int]) -> dict[int, Failure]:
        """Call the functions that take a whole group. One that fails does so for all of the group's episodes."""
        groups = defaultdict(list)
        for key in keys:
            groups[self._cases[key].episode.group].append(key)
        scorings = {group: self._score_group(members) for group, members in groups.items()}
        return {key: failure for group, failure in scheduler.run(scorings).items() for key in groups[group]}

    def _score_group(self, keys: list[int]) -> Coroutine:
        """Pilots are scored again with the rest of their group, as a function may compare them."""
        cases = [self._cases[key] for key in keys]
        if all(case.is_scored for case in cases):
            return None
        rewards = [reward for reward in cases[0].task.rewards if reward.takes_a_group]
        return (yield from score(cases, rewards, self.trainer_state, self.config.env_timeout))

    def _play_episode(
        self, key: int, episode: Episode, split: str, sampling: Sampling, seed: int, agents: Agents
    ) -> Coroutine:
        task = self.tasks[episode.task]
        game = yield from result_of(partial(Game, task, episode.seed, split, self.config.env_timeout), task.blocking)
        if isinstance(game, Failure):
            return game
        self._reached_tasks.add(episode.task)
        reply_format = format_for(game, self.formats)
        sampler = Sampler(reply_format, sampling, seed, self.context, self.costs)
        if task.is_agent:
            failure = yield from agents.play(episode, game, task, self.formats.chat, sampler)
        else:
            failure = yield from self._play_turns(episode, game, sampler)
        episode.metrics = game.metrics
        for kind, notice in game.notices.items():
            self._say_once(notice, kind)
        if episode.turns and failure is None and episode.forfeit is None:
            case = Case(episode, game, task, reply_format)
            rewards = [reward for reward in task.rewards if not reward.takes_a_group]
            failure = yield from score([case], rewards, self.trainer_state, self.config.env_timeout)
            if not task.rewards:
                case.settle()
            elif failure is None:
                self._cases[key] = case
                if task.lends_instances:  # a function that takes the group has yet to read this one
                    return None
        closing_failure = yield from result_of(game.close, task.blocking)
        if closing_failure and not failure:  # the rewards are in, so the episode is sound
            cause = closing_failure.cause.splitlines()[-1]
            self._notices.setdefault("close", f"A task failed to close. Its episode still counts. {cause}")
        return failure

    def _play_turns(self, episode: Episode, game: Game, sampler: Sampler) -> Coroutine:
        reply_format = sampler.reply_format
        task = self.tasks[episode.task]
        brief = brief_for(game, task, self.config)
        for turns_left in reversed(range(self.config.max_turns)):
            texts = [game.instruction, *(message["content"] for message in as_messages(game.observation))]
            if any(self._is_oversized(text, reply_format) for text in texts):
                for call in episode.turns[-1].calls if episode.turns else ():
                    call.result = call.result[:_KEPT_OF_AN_OVERSIZED_RESULT]
                episode.out_of_context = True
                break
            if not episode.turns:
                note_opening(episode, reply_format, brief, game.observation)
            try:
                context_start, prompt = next_prompt(
                    episode, reply_format, brief, game.observation, self.config.context_turns
                )
            except ImageError as error:
                return Failure(f"In turn {len(episode.turns) + 1} of the task with seed {episode.seed}, {error}")
            if len(episode.tokens) - context_start + len(prompt) >= self.context:
                episode.out_of_context = True
                break
            episode.tokens += prompt
            start = len(episode.tokens)
            sampled = yield from sampler.reply(episode.tokens[context_start:])
            sampled.append_to(episode)
            reply = reply_format.parse(episode.prompt_end(start), episode.tokens[start:], brief)
            episode.turns.append(reply.as_turn(context_start, start, len(episode.tokens), as_text(game.observation)))
            if failure := (yield from self._act(game, episode.turns[-1], task.blocking, is_last=not turns_left)):
                return failure
            if game.over:
                break
        return None

    def _act(self, game: Game, turn: Turn, is_blocking: bool, is_last: bool) -> Coroutine:
        """Give a turn's calls to the tools, or else its actions to the task."""
        if turn.calls:
            return (yield from run_calls(game, turn, is_blocking, is_last))
        outcome = yield from result_of(partial(game.take, turn.actions, self.config.invalid_penalty), is_blocking)
        if isinstance(outcome, Failure):
            return outcome
        turn.rewards = outcome.rewards
        turn.invalid = outcome.invalid
        return None

    def _say_once(self, notice: str, kind: str) -> None:
        """Give a notice once in the whole run."""
        if kind not in self._said:
            self._said.add(kind)
            logger.warning("%s", notice)

    def _is_oversized(self, text: str, reply_format: ReplyFormat) -> bool:
        """Whether a task's text is far longer than the context. Encoding all of it could take gigabytes."""
        if not reply_format.template.is_longer_than(text, self.context):
            return False
        self._notices.setdefault(
            "oversized",
            f"A task gave a text of {len(text):,} characters, which is more than the whole context of "
            f"{self.context:,} tokens. Its episode ends there, and is counted in out_of_context. Shorten the text.",
        )
        return True
