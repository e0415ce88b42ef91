"""Draw a batch's tasks, share them among the ranks' engines, and give every rank all the episodes."""

import random
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastragen.config.schema import Config
from fastragen.distributed.signals import StopRequest
from fastragen.distributed.world import World
from fastragen.engines.protocol import Sampling
from fastragen.envs.task.mixture import Mixture
from fastragen.episode import Episode
from fastragen.rollout.batch import Feed
from fastragen.rollout.driver import Driver
from fastragen.rollout.scoring import penalize_forfeits

Result = TypeVar("Result")


class Collector:
    """Plays a batch on all ranks at once, so every rank must call it."""

    def __init__(self, driver: Driver, mixture: Mixture, config: Config, world: World, stop: StopRequest) -> None:
        self.driver = driver
        self.mixture = mixture
        self.config = config
        self.world = world
        self.stop = stop
        # Consecutive seeds let a data set be walked without repeats. They start far above validation's.
        self._first_seed = config.rng("tasks").randrange(2**24, 2**30)

    def training_task(self, group: int, drawn: int) -> Episode:
        """Return an unplayed episode of a step's group, given the number of tasks `drawn` by earlier steps."""
        return self._task(group, drawn + group, self._first_seed)

    def validation_tasks(self) -> list[Episode]:
        return [self._task(number, number, first_seed=0) for number in range(self.config.eval.episodes)]

    def validation(self, tasks: list[Episode] | None = None) -> list[Episode]:
        """Play each task `eval.samples` times, always with the same draws, so that a change comes from the weights."""
        config = self.config.eval
        sampling = Sampling(config.temperature, config.top_p, config.top_k)
        tasks = tasks or self.validation_tasks()
        new = self.driver.episode_class
        attempts = [new(task.group, task.seed, task=task.task) for task in tasks for _ in range(config.samples)]
        return self.play(attempts, "val", sampling, self.config.rng("val"))

    def play(self, episodes: list[Episode], split: str, sampling: Sampling, rng: random.Random) -> list[Episode]:
        """Play this rank's share of the episodes, and return all ranks' results.

        An episode's draws come from its own seed, so they do not depend on the rank that plays it.
        """
        _, own, seeds = self.own_share(episodes, rng)
        return self.play_shares(own, split, sampling, seeds)

    def play_shares(
        self, own: list[Episode], split: str, sampling: Sampling, seeds: list[int], feed: Feed | None = None
    ) -> list[Episode]:
        """Play the episodes that are this rank's `own`, and return all ranks' results."""
        return self.gather(self._together(partial(self.driver.play, own, split, sampling, seeds, self.stop, feed)))

    def until_all(
        self,
        is_done: Callable[[], bool],
        play: Callable[[Callable[[], bool], StopRequest], Result],
        while_waiting: Callable[[], None],
    ) -> Result:
        """Call `play` with a condition that holds once every rank `is_done`, so that no engine idles meanwhile."""
        follows = self.place()[0] is None  # it has to go and repeat the calls of its engine's first rank

        def play_on() -> Result:
            with self.world.meeting(survives_errors=self.config.rollout.tensor_parallel == 1) as meeting:

                def have_all_ended() -> bool:
                    if (meeting.has_arrived or is_done()) and (meeting.arrive() or follows):
                        return True
                    while_waiting()
                    return False

                return play(have_all_ended, self.stop)

        return self._together(play_on)

    def gather(self, own: list[Episode]) -> list[Episode]:
        """Return the episodes that all ranks have played."""
        world = self.world
        for episode in own:
            episode.engine = world.rank
        played = [episode for share in world.gather(own) for episode in share]
        self.stop.check(world)
        penalize_forfeits(played)  # only now, as a group may have been played on several ranks
        return played

    def own_share(self, episodes: list[Episode], rng: random.Random) -> tuple[int, list[Episode], list[int]]:
        """Return the index of this rank's first episode, its episodes, and their seeds."""
        seeds = [rng.getrandbits(63) for _ in episodes]
        mine = self._own_share(episodes)
        return mine.start, episodes[mine], seeds[mine]

    def _together(self, play: Callable[[], Result]) -> Result:
        # The ranks of a tensor-parallel engine wait for each other.
        return play() if self.config.rollout.tensor_parallel > 1 else self.world.together(play)

    def place(self) -> tuple[int | None, int]:
        """Return the engine that this rank plays on, if it is the first of that engine's ranks, and their number."""
        tensor_parallel = self.config.rollout.tensor_parallel
        engine, tp_rank = divmod(self.world.rank, tensor_parallel)
        return None if tp_rank else engine, self.world.size // tensor_parallel

    def _own_share(self, episodes: list[Episode]) -> slice:
        """Return the episodes that this rank plays.

        Neighbouring episodes go to one engine, so that a group shares a prefix cache.
        """
        engine, engines = self.place()
        if engine is None:
            return slice(0, 0)
        starts = list(range(len(episodes)))
        if self.driver.needs_whole_groups:  # for a reward function that compares a group's episodes
            starts = [at for at in starts if at == 0 or episodes[at].group != episodes[at - 1].group]
        bounds = [*starts, len(episodes)]
        return slice(bounds[len(starts) * engine // engines], bounds[len(starts) * (engine + 1) // engines])

    def _task(self, group: int, number: int, first_seed: int) -> Episode:
        label, earlier = self.mixture.draw(number)
        return Episode(group, first_seed + earlier, task=label)
