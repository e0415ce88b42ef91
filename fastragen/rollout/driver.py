"""Play a batch of episodes on one engine, through any outage of a task's server, and have them scored."""

import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from fastragen.config.schema import RolloutConfig
from fastragen.distributed.signals import StopRequest
from fastragen.engines.protocol import Engine, Sampling
from fastragen.envs.adapters.trl import TrlEnvironment
from fastragen.envs.agent.task import Agent
from fastragen.envs.dataset import DatasetTask
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode
from fastragen.model.costs import Costs
from fastragen.rollout.endpoint.player import AgentPlayer
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.instance import TaskInstance
from fastragen.rollout.play import DatasetPlayer, Player, TrlPlayer, TurnPlayer
from fastragen.rollout.prompts import format_for
from fastragen.rollout.replies import Sampler
from fastragen.rollout.runtime.failures import PAUSE, Failure, Outage
from fastragen.rollout.runtime.scheduler import Coroutine, Scheduler, result_of
from fastragen.rollout.scoring import Judge
from fastragen.rollout.summary import Notices, warning_signs

_PLAYERS: dict[type, type[Player]] = {Agent: AgentPlayer, TrlEnvironment: TrlPlayer, DatasetTask: DatasetPlayer}


class Driver:
    """Plays batches of episodes on one engine, and keeps what lasts from one batch to the next."""

    def __init__(
        self, engine: Engine, formats: Formats, tasks: dict[str, LoadedTask], config: RolloutConfig, context: int
    ) -> None:
        self.engine = engine
        self.formats = formats
        self.tasks = tasks
        self.config = config
        self.context = context
        self.costs = Costs()
        self.judge = Judge(config.env_timeout)
        self.notices = Notices()
        self.on_progress: Callable[[int, int], None] = lambda ended, total: None  # of the episodes being played
        self.reached_tasks: set[str] = set()  # those that have begun an episode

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
        feed: "Feed | None" = None,
    ) -> list[Episode]:
        """Play `episodes`, or those of them that a `feed` chooses, and return these. A `stop` leaves them unfinished.

        Each has a seed in `seeds`, so what it samples depends neither on the others nor on how often it is played.
        """
        self.judge.begin_batch()
        rollout = _Rollout(self, episodes, split, sampling, seeds, stop or StopRequest())
        with ExitStack() as awake, closing(rollout):
            with self.costs.timing("sync"):
                awake.enter_context(self.engine.awake())
            computed_before = self.engine.tokens_computed
            rollout.play(feed or Feed(len(episodes)))
            self.costs.count(computed=self.engine.tokens_computed - computed_before)
        played = rollout.score()
        for kind, notice in warning_signs(played).items():
            self.notices.once_in_a_run(notice, kind)
        self.notices.end_batch()
        return played


class Feed:
    """Says which of a batch's episodes to start, by their indices. This one starts all of them at once."""

    def __init__(self, count: int) -> None:
        self._waiting = list(range(count))

    def take(self) -> list[int]:
        """Return the episodes that can start now, each once. It is asked again whenever an episode ends."""
        taken, self._waiting = self._waiting, []
        return taken

    def following(self, key: int, play: Coroutine) -> Coroutine:
        """Return `play`, followed by whatever the feed does when that episode ends."""
        return play

    def seems_cut_off(self) -> bool:
        """Whether the feed has seen a sign that a server is down, beyond most of the batch failing."""
        return False

    def giving_up(self) -> dict[int, Coroutine]:
        """Return any work that lets the feed go on without the episodes that have been lost."""
        return {}


def player_of(task: LoadedTask) -> type[Player]:
    return next((player for kind, player in _PLAYERS.items() if issubclass(task.kind, kind)), TurnPlayer)


class _Rollout:
    """One call of `Driver.play`."""

    def __init__(
        self,
        driver: Driver,
        episodes: list[Episode],
        split: str,
        sampling: Sampling,
        seeds: list[int],
        stop: StopRequest,
    ) -> None:
        self.driver = driver
        self.episodes = episodes
        self.split = split
        self.sampling = sampling
        self.seeds = seeds
        self.stop = stop
        config = driver.config
        self.scheduler = Scheduler(driver.engine, driver.costs, config.env_timeout, config.max_active, stop)
        self.players = {label: player_of(task)(task, config, driver.notices) for label, task in driver.tasks.items()}
        self.started: dict[int, Episode] = {}

    def play(self, feed: Feed) -> None:
        """Play until the feed has no more. The loop goes round again only after episodes have been lost."""

        def further() -> dict[int, Coroutine]:
            return self._begin(feed, feed.take())

        while (keys := feed.take()) and self.stop.signal is None:
            outage = self._outage(feed.seems_cut_off)
            while keys and self.stop.signal is None:
                failures = self.scheduler.run(self._begin(feed, keys), self.driver.on_progress, further)
                keys = self._to_try_again(keys, failures, outage)
            if outage.has_run_out:
                return
            self.scheduler.run(feed.giving_up())

    def score(self) -> list[Episode]:
        """Call the reward functions that take a whole group, and return the episodes that were played."""
        judge = self.driver.judge
        outage = self._outage()
        keys = judge.waiting
        while keys and self.stop.signal is None:
            keys = self._to_try_again(keys, judge.score_groups(self.scheduler, keys), outage)
        judge.end_batch(is_complete=self.stop.signal is None)
        return [self.started[key] for key in sorted(self.started)]

    def close(self) -> None:
        for player in self.players.values():
            player.close()

    def _begin(self, feed: Feed, keys: list[int]) -> dict[int, Coroutine]:
        """Return the work of playing these episodes from their start."""
        for key in keys:
            self.started[key] = self.episodes[key]
            self.episodes[key].clear()
        return {key: feed.following(key, self._play_episode(key)) for key in keys}

    def _outage(self, seems_down: Callable[[], bool] = bool) -> Outage:
        return Outage(self.started, self.driver.config.outage_wait, self.driver.reached_tasks, seems_down)

    def _to_try_again(self, tried: list[int], failures: dict[int, Failure], outage: Outage) -> list[int]:
        """Record how an attempt went. Return, after a pause, the episodes that a server's restart has failed."""
        for key in {*tried, *failures}:
            self.started[key].error = failures[key].cause if key in failures else None
        if again := [] if self.stop.signal else outage.to_play_again(failures):
            with self.driver.costs.timing("environment"):
                time.sleep(PAUSE)
        return again

    def _play_episode(self, key: int) -> Generator[Any, Any, Failure | None]:
        driver = self.driver
        episode = self.episodes[key]
        task = driver.tasks[episode.task]
        begin = partial(TaskInstance, task, episode.seed, self.split, driver.config.env_timeout)
        instance = yield from result_of(begin, task.blocking)
        if isinstance(instance, Failure):
            return instance
        driver.reached_tasks.add(episode.task)
        reply_format = format_for(instance, driver.formats)
        sampler = Sampler(reply_format, self.sampling, self.seeds[key], episode.group, driver.context, driver.costs)
        try:
            ending = yield from self.players[episode.task].play(episode, instance, sampler)
        finally:
            sampler.end_conversation()
        episode.metrics = instance.metrics
        for kind, notice in instance.notices.items():
            driver.notices.once_in_a_run(notice, kind)
        if ending is None or isinstance(ending, Failure):
            failure = ending
        else:
            failure = yield from driver.judge.score_episode(key, episode, ending, task, reply_format)
            if failure is None and ending.close_later is not None:
                return None
        closing_failure = yield from result_of(instance.close, task.blocking)
        if closing_failure and not failure:  # the rewards are in, so the episode is sound
            cause = closing_failure.cause.splitlines()[-1]
            driver.notices.once_in_a_batch(f"A task failed to close. Its episode still counts. {cause}", "close")
        return failure
