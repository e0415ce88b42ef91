"""Where a training step's batch comes from. Other sources are in lookahead.py and screening/."""

from dataclasses import dataclass, field
from typing import Any

from fastragen.config.schema import Config
from fastragen.engines.protocol import Sampling
from fastragen.episode import Episode, Pick, varied_groups
from fastragen.rollout.collector import Collector


@dataclass(frozen=True)
class Played:
    """A step's episodes, with any that failed."""

    episodes: list[Episode]
    candidates: list[Episode]  # whole groups, among which the filter chooses
    unbiased: list[Episode]  # those that were played whatever any rewards were, for diagnostics
    # If the source chooses what to play by the rewards, the step's means are of this sample of `unbiased`.
    fair_sample: list[Episode] | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class PlainSource:
    """Plays `rollout.group_size` episodes of each of `rollout.prompts` new tasks."""

    def __init__(self, collector: Collector, config: Config) -> None:
        self.collector = collector
        self.config = config
        rollout = config.rollout
        self.sampling = Sampling(rollout.temperature, rollout.top_p, rollout.top_k, is_trained_on=True)

    def play(self, step: int, drawn: int) -> Played:
        """Play a step's batch, given the number of tasks `drawn` by earlier steps."""
        episodes = self.collector.play(
            self._unplayed(0, drawn), "train", self.sampling, self.config.rng("sampling", step)
        )
        return Played(episodes, episodes, episodes)

    def renewed(self, picks: list[Pick], played: Played) -> list[Pick]:
        """Return these turns of the batch, with any that older weights began sampled again by the present ones."""
        return picks

    def witnesses(self) -> list[Episode]:
        """Return replies of any batch that the present weights sampled, by which to check an engine if need be."""
        return []

    def continue_from(self, state: dict[str, Any]) -> None:
        """Take up a checkpoint's `state`, and keep it up to date in place. It is empty in a new run."""

    def learn_from(self, episodes: list[Episode]) -> None:
        """Take in a step's episodes once it has finished, so that a failed step leaves no trace in the state."""

    def _unplayed(self, round_number: int, drawn: int) -> list[Episode]:
        rollout = self.config.rollout
        groups = range(round_number * rollout.prompts, (round_number + 1) * rollout.prompts)
        return [self.collector.training_task(group, drawn) for group in groups for _ in range(rollout.group_size)]


class ResamplingSource(PlainSource):
    """Plays further rounds until enough groups have unequal returns, as DAPO does."""

    def play(self, step: int, drawn: int) -> Played:
        rng = self.config.rng("sampling", step)
        first = self.collector.play(self._unplayed(0, drawn), "train", self.sampling, rng)
        episodes = list(first)
        for number in range(1, 1 + self.config.algorithm.max_resamples):
            usable = [episode for episode in episodes if episode.usable]
            if len(varied_groups(usable, self.config.filter.reward)) >= self.config.rollout.prompts:
                break
            episodes += self.collector.play(self._unplayed(number, drawn), "train", self.sampling, rng)
        return Played(episodes, episodes, first)
