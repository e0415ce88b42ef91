"""A source of batches that spends rollouts on the tasks whose rewards are likely to vary."""

from itertools import cycle, islice
from typing import Any

from fastragen.config import Config
from fastragen.episode import Episode, by_group
from fastragen.rollout.collector import Collector
from fastragen.rollout.engines import Sampling
from fastragen.rollout.screening.candidates import Candidate, count_skipped, further_candidates
from fastragen.rollout.screening.memory import Memory
from fastragen.rollout.screening.pilots import Pilots
from fastragen.rollout.screening.waves import Waves
from fastragen.rollout.source import PlainSource, Played

MIN_PILOTS = 2  # a variance needs two rewards


class ScreenedSource(PlainSource):
    def __init__(self, collector: Collector, config: Config) -> None:
        super().__init__(collector, config)
        self.continue_from({})

    def continue_from(self, state: dict[str, Any]) -> None:
        self.memory = Memory(self.collector.driver.tasks, state)

    def learn_from(self, episodes: list[Episode]) -> None:
        self.memory.learn(episodes, self.config.rollout.prompts)

    def play(self, step: int, drawn: int) -> Played:
        """Play pilots of a step's tasks and of further ones, and complete the promising groups."""
        prompts = self.config.rollout.prompts
        candidates = self._candidates(step, drawn)
        episodes = sorted(self._play_candidates(candidates, step), key=lambda episode: episode.group)
        groups = by_group(episodes)
        skipped = count_skipped([candidates[group] for group in groups])
        whole = completed(episodes)
        metrics: dict[str, float] = {
            "screen/completed": len(by_group(whole)),
            "screen/skipped": skipped,
            "screen/episodes_avoided": (len(groups) + skipped) * self.config.rollout.group_size - len(episodes),
            "screen/usual_tasks": prompts,
        }
        pilots = [episode for episode in episodes if episode.pilot and episode.group < prompts]
        return Played(episodes, whole, pilots, _evened_out(pilots), metrics)

    def _candidates(self, step: int, drawn: int) -> list[Candidate]:
        """Return the step's usual tasks, and then those that may take their places."""
        config = self.config
        collector = self.collector
        tasks = [collector.training_task(group, drawn) for group in range(config.rollout.prompts)]
        usual = [Candidate(episode.task, episode.seed) for episode in tasks]
        count = (config.filter.candidates - 1) * len(usual)
        rng = config.rng("screen", step)
        return [*usual, *further_candidates(usual, count, collector.mixture, collector.driver.tasks, self.memory, rng)]

    def _play_candidates(self, candidates: list[Candidate], step: int) -> list[Episode]:
        """Each engine fills its share of the batch from its own candidates, so none waits for another's verdicts."""
        rollout = self.config.rollout
        size = rollout.group_size
        rng = self.config.rng("sampling", step)
        seeds = [[rng.getrandbits(63) for _ in range(size)] for _ in candidates]
        engine, engines = self.collector.place()
        own = range(0) if engine is None else range(engine, len(candidates), engines)
        episodes = []
        for group in own:
            label, seed, _ = candidates[group]
            pilots = MIN_PILOTS if self.memory.needs_few_pilots(label, seed) else self.config.filter.pilots
            episodes += [Episode(group, seed, task=label, pilot=member < pilots) for member in range(size)]
        waves = Waves(episodes, size, sum(group < rollout.prompts for group in own), self.memory)
        feed = Pilots(waves, episodes, self.collector.driver.judge)
        own_seeds = [seed for group in own for seed in seeds[group]]
        return self.collector.play_shares(episodes, "train", Sampling(rollout.temperature), own_seeds, feed)


def completed(episodes: list[Episode]) -> list[Episode]:
    """Leave out the groups of which only pilots were played."""
    groups = {episode.group for episode in episodes if not episode.pilot}
    return [episode for episode in episodes if episode.group in groups]


def _evened_out(sample: list[Episode]) -> list[Episode]:
    """Repeat the episodes of tasks that had fewer pilots, so that every task weighs the same in a mean."""
    groups = by_group(sample).values()
    size = max(map(len, groups), default=0)
    return [episode for group in groups for episode in islice(cycle(group), size)]
