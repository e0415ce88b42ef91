"""A source of batches that starts later ones early, so that the engine has work while a step waits.

A batch starts early for one of two reasons, and never more than `rollout.staleness` steps before its own:

- The newest batch has a long tail: it has been down to half its episodes for half as long as that took.
- Recent batches have waited long for their tools, agents and reward functions. Then each starts as many steps early
  as that time would fill.
"""

import math
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from fastragen.config.schema import Config
from fastragen.envs.task.rewards import TrainerState
from fastragen.episode import Episode, Pick, Turn, by_group
from fastragen.rollout.batch import Rollout
from fastragen.rollout.collector import Collector
from fastragen.rollout.runtime.waits import Coroutine
from fastragen.rollout.source import PlainSource, Played

_TOLERATED_WAIT = 0.25  # of a step. Less is not worth a batch of stale tokens.


@dataclass
class _Batch:
    step: int
    rollout: Rollout
    first: int  # the index of this rank's first episode, in the whole batch
    began: float  # by the engine's clock
    thinned: float | None = None  # when it was down to half of its episodes


class LookaheadSource(PlainSource):
    """Gives each step the tasks and the random draws that `PlainSource` would. Each rank decides when to start them."""

    def __init__(self, collector: Collector, config: Config) -> None:
        super().__init__(collector, config)
        self._driver = collector.driver
        self._scheduler = collector.driver.scheduler
        self._batches: dict[int, _Batch] = {}  # by their steps, from the present one on
        self._step = self._drawn = 0
        self._waits: deque[float] = deque(maxlen=config.rollout.staleness + 1)  # of recent batches
        self._busy_at: deque[float] = deque(maxlen=config.rollout.staleness + 2)  # at the starts of recent steps

    def play(self, step: int, drawn: int) -> Played:
        self._step, self._drawn = step, drawn
        self._busy_at.append(time.perf_counter() - self._scheduler.idle_time)
        self._batches = {number: batch for number, batch in self._batches.items() if number >= step}
        lead = self._lead()
        self._start(step)
        for number in range(step + 1, min(step + lead, self.config.train.steps) + 1):
            self._start(number)
        rollout = self._batches[step].rollout

        def is_done() -> bool:
            # Episodes that have started early for their slow calls must first get as far as those.
            is_engine_busy = lead and 2 * len(self._scheduler.generation.open) > self._width(rollout)
            return rollout.is_over and not is_engine_busy

        collector = self.collector
        own = collector.until_all(is_done, partial(self._driver.finish, rollout), self._start_the_next_if_due)
        episodes = collector.gather(own)
        self._waits.append(rollout.standing.waited)
        return Played(episodes, episodes, episodes, metrics=staleness(episodes, step - 1))

    def witnesses(self) -> list[Episode]:
        ranks = enumerate(self.collector.world.gather(self._scheduler.generation.witnesses.get(self.sampling)))
        return [replace(episode, engine=rank) for rank, episode in ranks if episode is not None]

    def renewed(self, picks: list[Pick], played: Played) -> list[Pick]:
        batch = self._batches[self._step]
        rollout = batch.rollout
        indices = {id(episode): index for index, episode in enumerate(played.episodes)}
        keys = [(indices[id(episode)], turn.start) for episode, turn in picks]
        stale = {
            key: pick for key, pick in zip(keys, picks, strict=True) if (pick[1].versions or [0])[0] < self._step - 1
        }
        if not stale:
            return picks
        own = {key: pick for key, pick in stale.items() if key[0] - batch.first in rollout.samplers}
        sampled: dict[tuple[int, int], Episode] = {}

        def sample(key: tuple[int, int], episode: Episode, turn: Turn) -> Coroutine:
            sampled[key] = yield from rollout.samplers[key[0] - batch.first].reply_again(episode, turn)
            return None

        for key, pick in own.items():
            self._scheduler.start(sample(key, *pick))
        self.collector.until_all(lambda: len(sampled) == len(own), self._driver.run, self._start_the_next_if_due)
        self.collector.stop.check(self.collector.world)
        renewed = {key: episode for share in self.collector.world.gather(sampled) for key, episode in share.items()}
        return [
            (renewed[key], renewed[key].turns[0]) if key in stale else pick
            for key, pick in zip(keys, picks, strict=True)
        ]

    @property
    def _clock(self) -> float:
        """Seconds that the engine has been awake, without those for which a task has held the loop up."""
        return self._scheduler.generating_time + self._scheduler.idle_time

    def _lead(self) -> int:
        """Return how many steps early a batch has to start, if its slowest calls are to end before its step does."""
        if not self._waits:
            return 0
        step_time = (self._busy_at[-1] - self._busy_at[0]) / (len(self._busy_at) - 1)
        return min(self.config.rollout.staleness, max(0, math.ceil(fmean(self._waits) / step_time - _TOLERATED_WAIT)))

    def _width(self, rollout: Rollout) -> int:
        return min(len(rollout.episodes), self.config.rollout.max_active)

    def _start_the_next_if_due(self) -> None:
        newest = self._batches[max(self._batches)]
        if newest.thinned is None and 2 * newest.rollout.unfinished <= self._width(newest.rollout):
            newest.thinned = self._clock
        has_long_tail = (
            newest.thinned is not None and 2 * (self._clock - newest.thinned) > newest.thinned - newest.began
        )
        if has_long_tail and newest.step < min(self._step + self.config.rollout.staleness, self.config.train.steps):
            self._start(newest.step + 1)

    def _start(self, step: int) -> None:
        if step in self._batches:
            return
        config = self.config
        episodes = self._unplayed(0, self._drawn + (step - self._step) * config.rollout.prompts)
        first, own, seeds = self.collector.own_share(episodes, config.rng("sampling", step))
        rollout = self._driver.start(own, "train", self.sampling, seeds, TrainerState(step - 1, config.train.steps))
        self._batches[step] = _Batch(step, rollout, first, self._clock)


def staleness(episodes: list[Episode], version: int) -> dict[str, float]:
    """Return how much older than this version the weights were that sampled a batch."""
    usable = [episode for episode in episodes if episode.usable]
    if not usable:
        return {}
    versions = [own for episode in usable for own in episode.token_versions]
    groups = by_group(usable).values()
    return {
        "rollout/staleness": version - fmean(versions),
        "rollout/max_staleness": version - min(versions),
        "rollout/stale_tokens": 1 - versions.count(version) / len(versions),
        "rollout/mixed_groups": fmean(len({v for e in group for v in e.token_versions}) > 1 for group in groups),
    }
