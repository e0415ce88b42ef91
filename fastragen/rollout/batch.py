"""Play one batch of episodes on one engine, through any outage of a task's server, and have them scored."""

import time
from collections.abc import Callable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any

from fastragen.engines.protocol import Sampling
from fastragen.envs.adapters.trl import TrlEnvironment
from fastragen.envs.agent.task import Agent
from fastragen.envs.dataset import DatasetTask
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode
from fastragen.rollout.endpoint.player import AgentPlayer
from fastragen.rollout.instance import Lease, TaskInstance
from fastragen.rollout.play import DatasetPlayer, Player, TrlPlayer, TurnPlayer
from fastragen.rollout.replies import Sampler
from fastragen.rollout.runtime.failures import PAUSE, Failure, Outage
from fastragen.rollout.runtime.waits import Coroutine, Deadline, Gather, Job, Overdue, Standing, result_of
from fastragen.rollout.scoring import Judge

if TYPE_CHECKING:
    from fastragen.rollout.driver import Driver

_PLAYERS: dict[type, type[Player]] = {Agent: AgentPlayer, TrlEnvironment: TrlPlayer, DatasetTask: DatasetPlayer}


class Feed:
    """Says which of a batch's episodes to start, by their indices. This one starts all of them at once."""

    def __init__(self, count: int) -> None:
        self._waiting = list(range(count))

    def take(self) -> list[int]:
        """Return the episodes that can start now, each once. It is asked again whenever an episode ends."""
        taken, self._waiting = self._waiting, []
        return taken

    def following(self, key: int, play: Coroutine, judge: Judge) -> Coroutine:
        """Return `play`, followed by whatever the feed does when that episode ends."""
        return play

    def seems_cut_off(self) -> bool:
        """Whether the feed has seen a sign that a server is down, beyond most of the batch failing."""
        return False

    def giving_up(self, judge: Judge) -> dict[int, Coroutine]:
        """Return any work that lets the feed go on without the episodes that have been lost."""
        return {}


def player_of(task: LoadedTask) -> type[Player]:
    return next((player for kind, player in _PLAYERS.items() if issubclass(task.kind, kind)), TurnPlayer)


class Rollout:
    """A batch in play. Each episode has a seed, so what it samples depends neither on the others nor on its timing."""

    def __init__(
        self,
        driver: "Driver",
        episodes: list[Episode],
        split: str,
        sampling: Sampling,
        seeds: list[int],
        judge: Judge,
        standing: Standing,
    ) -> None:
        self.driver = driver
        self.episodes = episodes
        self.split = split
        self.sampling = sampling
        self.seeds = seeds
        self.judge = judge
        self.standing = standing
        config = driver.config
        self.players = {label: player_of(task)(task, config, driver.notices) for label, task in driver.tasks.items()}
        self.started: dict[int, Episode] = {}
        self.samplers: dict[int, Sampler] = {}
        self.unfinished = len(episodes)
        self.is_over = False

    def play(self, feed: Feed) -> Coroutine:
        """Play the episodes that the feed chooses, and then call the reward functions that take a whole group."""
        try:
            yield from self._play_episodes(feed)
        finally:
            for player in self.players.values():
                player.close()
        outage = self._outage()
        keys = self.judge.waiting
        while keys:
            failures = yield from self.judge.score_groups(keys, self.standing)
            keys = yield from self._to_try_again(keys, failures, outage)
        self.is_over = True
        return None

    def settle(self) -> list[Episode]:
        """Return the episodes that were played. They have their rewards unless the batch was left unfinished."""
        self.judge.end_batch(is_complete=self.is_over)
        return [self.started[key] for key in sorted(self.started)]

    def _play_episodes(self, feed: Feed) -> Generator[Any, Any, None]:
        """Play until the feed has no more. The loop goes round again only after episodes have been lost."""

        def on_end() -> dict[int, Coroutine]:
            self.unfinished -= 1
            return self._begin(feed, feed.take())

        self.unfinished = 0
        while keys := feed.take():
            outage = self._outage(feed.seems_cut_off)
            while keys:
                plays = self._begin(feed, keys)
                failures = yield Gather(plays, self.standing, lambda key: self.episodes[key].group, on_end)
                keys = yield from self._to_try_again(keys, failures, outage)
            if outage.has_run_out:
                return
            yield Gather(feed.giving_up(self.judge), self.standing)

    def _begin(self, feed: Feed, keys: list[int]) -> dict[int, Coroutine]:
        """Return the work of playing these episodes from their start."""
        for key in keys:
            self.started[key] = self.episodes[key]
            self.episodes[key].clear()
        self.unfinished += len(keys)
        if not self.standing.is_ahead:
            self.driver.on_progress(len(self.started) - self.unfinished, len(self.started))
        return {key: feed.following(key, self._play_episode(key), self.judge) for key in keys}

    def _outage(self, seems_down: Callable[[], bool] = bool) -> Outage:
        driver = self.driver
        clock = driver.scheduler.time_awake
        return Outage(self.started, driver.config.outage_wait, driver.reached_tasks, clock, seems_down)

    def _to_try_again(
        self, tried: list[int], failures: dict[int, Failure], outage: Outage
    ) -> Generator[list[Job], Any, list[int]]:
        """Record how an attempt went. Return, after a pause, the episodes that a server's restart has failed."""
        for key in {*tried, *failures}:
            self.started[key].error = failures[key].cause if key in failures else None
        if again := outage.to_play_again(failures):
            yield [Job(partial(time.sleep, PAUSE), is_blocking=True, cause="")]
        return again

    def _play_episode(self, key: int) -> Coroutine:
        """Play and score an episode within its time, and close its task however that ends."""
        driver = self.driver
        episode = self.episodes[key]
        task = driver.tasks[episode.task]
        limit = driver.config.episode_timeout
        lease = Lease(partial(TaskInstance, task, episode.seed, self.split, driver.config.env_timeout))
        try:
            if limit is not None:
                yield Deadline(limit)
            instance = yield from result_of(lease.open, task.blocking)
            failure, stays_open = (instance, False)
            if not isinstance(instance, Failure):
                failure, stays_open = yield from self._act(key, instance)
            if limit is not None:
                yield Deadline(None)
            if isinstance(instance, Failure) or stays_open:
                return failure
            closing_failure = yield from result_of(lease.close, task.blocking)
        except BaseException as error:
            driver.scheduler.clean_up(Job(lease.close, task.blocking))
            if isinstance(error, Overdue):
                return Failure(f"The episode did not end within rollout.episode_timeout ({limit:g} s).", timed_out=True)
            raise
        if closing_failure and not failure:  # the rewards are in, so the episode is sound
            cause = closing_failure.cause.splitlines()[-1]
            driver.notices.once_in_a_batch(f"A task failed to close. Its episode still counts. {cause}", "close")
        return failure

    def _act(self, key: int, instance: TaskInstance) -> Generator[Any, Any, tuple[Failure | None, bool]]:
        """Return any failure, and whether the task has to stay open until the whole batch is scored."""
        driver = self.driver
        episode = self.episodes[key]
        task = driver.tasks[episode.task]
        driver.reached_tasks.add(episode.task)
        sampler = driver.sampler_for(episode, instance, self.sampling, self.seeds[key])
        if isinstance(sampler, Sampler):
            self.samplers[key] = sampler
        try:
            ending = yield from self.players[episode.task].play(episode, instance, sampler)
        finally:
            sampler.end_conversation()
        episode.metrics = instance.metrics
        for kind, notice in instance.notices.items():
            driver.notices.once_in_a_run(notice, kind)
        if ending is None or isinstance(ending, Failure):
            return ending, False
        failure = yield from self.judge.score_episode(key, episode, ending, task, sampler.reply_format)
        return failure, failure is None and ending.close_later is not None
