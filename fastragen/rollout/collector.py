"""Draw a batch's tasks, share them among the ranks' engines, and give every rank all the episodes."""

import random

from fastragen.algo.selection import varied_groups
from fastragen.config import Config
from fastragen.envs.mixture import Mixture
from fastragen.episode import Episode
from fastragen.rollout.driver import Driver
from fastragen.rollout.engine import Sampling
from fastragen.run.signals import StopRequest
from fastragen.world import World


class Collector:
    def __init__(self, driver: Driver, mixture: Mixture, config: Config, world: World, stop: StopRequest) -> None:
        self.driver, self.mixture, self.config, self.world, self.stop = driver, mixture, config, world, stop

    def training(self, step: int, drawn: int) -> list[Episode]:
        """`drawn` tasks came before. DAPO plays further rounds, until enough groups have unequal returns."""
        rollout, algorithm = self.config.rollout, self.config.algorithm
        # Consecutive seeds let a data set be walked without repeats. They start far above validation's.
        first_seed, rng = self.config.rng("tasks").randrange(2**24, 2**30), self.config.rng("sampling", step)
        played: list[Episode] = []
        for attempt in range(1 + (algorithm.max_resamples if algorithm.name == "dapo" else 0)):
            groups = range(attempt * rollout.prompts, (attempt + 1) * rollout.prompts)
            tasks = [
                self._task(group, drawn + group, first_seed) for group in groups for _ in range(rollout.group_size)
            ]
            played += self.play(tasks, "train", Sampling(rollout.temperature), rng)
            if len(varied_groups([episode for episode in played if episode.usable])) >= rollout.prompts:
                break
        return played

    def validation_tasks(self) -> list[Episode]:
        return [self._task(number, number, first_seed=0) for number in range(self.config.eval.episodes)]

    def validation(self, tasks: list[Episode] | None = None) -> list[Episode]:
        """The same tasks and the same random draws every time, so that a change comes from the weights."""
        config = self.config.eval
        sampling = Sampling(config.temperature, config.top_p, config.top_k)
        return self.play(tasks or self.validation_tasks(), "val", sampling, self.config.rng("val"))

    def play(self, episodes: list[Episode], split: str, sampling: Sampling, rng: random.Random) -> list[Episode]:
        """An episode's draws come from its own seed, so they do not depend on the rank that plays it."""
        world, team_size = self.world, self.config.rollout.tensor_parallel
        seeds = [rng.getrandbits(63) for _ in episodes]
        (team, seat), teams = divmod(world.rank, team_size), world.size // team_size
        # Neighbours stay together, so that a group shares one prefix cache.
        mine = slice(0) if seat else slice(len(episodes) * team // teams, len(episodes) * (team + 1) // teams)
        for episode in episodes[mine]:
            episode.engine = world.rank
        self.driver.play(episodes[mine], split, sampling, seeds[mine], lambda: self.stop.signal is not None)
        played = [episode for share in world.gather(episodes[mine]) for episode in share]
        self.stop.check(world)
        return played

    def _task(self, group: int, number: int, first_seed: int) -> Episode:
        label, earlier = self.mixture.draw(number)
        return Episode(group, first_seed + earlier, task=label)
