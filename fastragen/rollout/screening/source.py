"""A source of batches that spends rollouts on the tasks whose rewards are likely to vary."""

import math
import random
from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from typing import Any, NamedTuple

from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode, by_group
from fastragen.rollout.screening.memory import LEAST_CHANCE, Memory
from fastragen.rollout.screening.pilots import Pilots, Waves
from fastragen.rollout.source import PlainSource, Played

_SEEDS = range(3 * 2**29, 2**31)  # past those of a run's usual draws

MIN_PILOTS = 2  # a variance needs two rewards


class Candidate(NamedTuple):
    label: str
    seed: int
    passed_over: tuple[tuple[str, int], ...] = ()  # the tasks that their history ruled out on the way to this one


class ScreenedSource(PlainSource):
    """Plays a few pilot episodes of each task, and the rest of a group only if their rewards vary."""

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
        feed = Pilots(waves, episodes)
        own_seeds = [seed for group in own for seed in seeds[group]]
        return self.collector.play_shares(episodes, "train", self.sampling, own_seeds, feed)


def completed(episodes: list[Episode]) -> list[Episode]:
    """Leave out the groups of which only pilots were played."""
    groups = {episode.group for episode in episodes if not episode.pilot}
    return [episode for episode in episodes if episode.group in groups]


def _evened_out(sample: list[Episode]) -> list[Episode]:
    """Repeat the episodes of tasks that had fewer pilots, so that every task weighs the same in a mean."""
    groups = by_group(sample).values()
    size = max(map(len, groups), default=0)
    return [episode for group in groups for episode in islice(cycle(group), size)]


def further_candidates(
    usual: list[Candidate],
    count: int,
    mixture: Mixture,
    tasks: Mapping[str, LoadedTask],
    memory: Memory,
    rng: random.Random,
) -> Iterator[Candidate]:
    """Yield up to `count` other tasks, in the mixture's proportions.

    They are drawn at random, so a run's usual walk through its tasks is the same with and without screening.
    """
    enough = math.ceil(2 * count / LEAST_CHANCE)
    draws = {
        label: _seeds(task.counts.get("train"), [own.seed for own in usual if own.label == label], enough, rng)
        for label, task in tasks.items()
    }
    offset = rng.getrandbits(32)
    skipped: list[tuple[str, int]] = []
    reported = 0
    missing = 0
    for number in range(offset, offset + count):
        label, _ = mixture.draw(number)
        for seed in draws[label]:
            if rng.random() < memory.chance(label, seed):
                yield Candidate(label, seed, tuple(skipped[reported:]))
                reported = len(skipped)
                break
            skipped.append((label, seed))
        else:
            missing += 1
    # A small data set has run out. If the batch is still short, the best of the skipped tasks are better than none.
    for label, seed in sorted(skipped, key=lambda task: -memory.relative_variance(*task))[:missing]:
        yield Candidate(label, seed, tuple(skipped[reported:]))


def count_skipped(played: list[Candidate]) -> int:
    return len({task for own in played for task in own.passed_over} - {(own.label, own.seed) for own in played})


def _seeds(count: int | None, taken: list[int], enough: int, rng: random.Random) -> Iterator[int]:
    """Yield the seeds of distinct tasks. `count` is how many there are, if that is known."""
    if count is None or count >= len(_SEEDS):
        return (rng.choice(_SEEDS) for _ in range(enough))
    first = rng.choice(_SEEDS[:-count])
    in_use = {seed % count for seed in taken}
    return (seed for seed in rng.sample(range(first, first + count), min(count, enough)) if seed % count not in in_use)
