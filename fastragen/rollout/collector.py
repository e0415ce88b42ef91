"""Draw a batch's tasks, share them among the ranks' engines, and give every rank all the episodes."""

import random
from functools import partial

from fastragen.config import Config
from fastragen.distributed.signals import StopRequest
from fastragen.distributed.world import World
from fastragen.envs.mixture import Mixture
from fastragen.episode import Episode, by_group, varied_groups
from fastragen.rollout.driver import Driver
from fastragen.rollout.engines import Sampling
from fastragen.rollout.judging import penalize_forfeits
from fastragen.rollout.screening import FEWEST_PILOTS, screening_metrics
from fastragen.rollout.screening.candidates import Candidate, count_skipped, further_candidates
from fastragen.rollout.screening.memory import Memory
from fastragen.rollout.screening.waves import Waves


class Collector:
    def __init__(self, driver: Driver, mixture: Mixture, config: Config, world: World, stop: StopRequest) -> None:
        self.driver = driver
        self.mixture = mixture
        self.config = config
        self.world = world
        self.stop = stop
        # Consecutive seeds let a data set be walked without repeats. They start far above validation's.
        self._first_seed = config.rng("tasks").randrange(2**24, 2**30)

    def training(self, step: int, drawn: int) -> list[Episode]:
        """Play a step's batch, given the number of tasks `drawn` by earlier steps.

        An algorithm that resamples plays further rounds, until enough groups have unequal returns.
        """
        rollout = self.config.rollout
        algorithm = self.config.algorithm
        rng = self.config.rng("sampling", step)
        played: list[Episode] = []
        for attempt in range(1 + (algorithm.max_resamples if algorithm.traits.resamples else 0)):
            groups = range(attempt * rollout.prompts, (attempt + 1) * rollout.prompts)
            tasks = [
                self._task(group, drawn + group, self._first_seed)
                for group in groups
                for _ in range(rollout.group_size)
            ]
            played += self.play(tasks, "train", Sampling(rollout.temperature), rng)
            if len(varied_groups([episode for episode in played if episode.usable])) >= rollout.prompts:
                break
        return played

    def screened(self, step: int, drawn: int, memory: Memory) -> tuple[list[Episode], dict[str, float]]:
        """Play pilots of a step's tasks and of further ones, and complete the promising groups. Return metrics too.

        Each engine fills its own share of the batch from its own candidates, so none waits for another's verdicts.
        """
        config = self.config
        prompts = config.rollout.prompts
        size = config.rollout.group_size
        usual = [self._task(group, drawn + group, self._first_seed) for group in range(prompts)]
        candidates = [Candidate(episode.task, episode.seed) for episode in usual]
        count = (config.filter.candidates - 1) * prompts
        candidates += list(
            further_candidates(candidates, count, self.mixture, self.driver.tasks, memory, config.rng("screen", step))
        )
        rng = config.rng("sampling", step)
        seeds = [[rng.getrandbits(63) for _ in range(size)] for _ in candidates]
        engine, engines = self._place()
        own = range(0) if engine is None else range(engine, len(candidates), engines)
        episodes = []
        for group in own:
            label, seed, _ = candidates[group]
            pilots = FEWEST_PILOTS if memory.needs_few_pilots(label, seed) else config.filter.pilots
            episodes += [Episode(group, seed, task=label, pilot=member < pilots) for member in range(size)]
        waves = Waves(episodes, size, sum(group < prompts for group in own), memory)
        own_seeds = [seed for group in own for seed in seeds[group]]
        played = self._play_shares(episodes, "train", Sampling(config.rollout.temperature), own_seeds, waves)
        played.sort(key=lambda episode: episode.group)
        skipped = count_skipped([candidates[group] for group in by_group(played)])
        return played, screening_metrics(played, skipped, size)

    def validation_tasks(self) -> list[Episode]:
        return [self._task(number, number, first_seed=0) for number in range(self.config.eval.episodes)]

    def validation(self, tasks: list[Episode] | None = None) -> list[Episode]:
        """Play the same tasks with the same random draws every time, so that a change comes from the weights."""
        config = self.config.eval
        sampling = Sampling(config.temperature, config.top_p, config.top_k)
        return self.play(tasks or self.validation_tasks(), "val", sampling, self.config.rng("val"))

    def play(self, episodes: list[Episode], split: str, sampling: Sampling, rng: random.Random) -> list[Episode]:
        """Play this rank's share of the episodes, and return all ranks' results.

        An episode's draws come from its own seed, so they do not depend on the rank that plays it.
        """
        seeds = [rng.getrandbits(63) for _ in episodes]
        mine = self._own_share(episodes)
        return self._play_shares(episodes[mine], split, sampling, seeds[mine])

    def _play_shares(
        self, own: list[Episode], split: str, sampling: Sampling, seeds: list[int], waves: Waves | None = None
    ) -> list[Episode]:
        world = self.world
        for episode in own:
            episode.engine = world.rank
        play = partial(self.driver.play, own, split, sampling, seeds, self.stop, waves)
        # The ranks of a tensor-parallel engine wait for each other.
        own = play() if self.config.rollout.tensor_parallel > 1 else world.together(play)
        played = [episode for share in world.gather(own) for episode in share]
        self.stop.check(world)
        penalize_forfeits(played)  # only now, as a group may have been played on several ranks
        return played

    def _place(self) -> tuple[int | None, int]:
        """Return the engine that this rank plays on, if it is the first of that engine's ranks, and their number."""
        tensor_parallel = self.config.rollout.tensor_parallel
        engine, tp_rank = divmod(self.world.rank, tensor_parallel)
        return None if tp_rank else engine, self.world.size // tensor_parallel

    def _own_share(self, episodes: list[Episode]) -> slice:
        """Return the episodes that this rank plays.

        Neighbouring episodes go to one engine, so that a group shares a prefix cache.
        """
        engine, engines = self._place()
        if engine is None:
            return slice(0)
        starts = list(range(len(episodes)))
        if self.driver.needs_whole_groups:  # for a reward function that compares a group's episodes
            starts = [at for at in starts if at == 0 or episodes[at].group != episodes[at - 1].group]
        bounds = [*starts, len(episodes)]
        return slice(bounds[len(starts) * engine // engines], bounds[len(starts) * (engine + 1) // engines])

    def _task(self, group: int, number: int, first_seed: int) -> Episode:
        label, earlier = self.mixture.draw(number)
        return Episode(group, first_seed + earlier, task=label)
