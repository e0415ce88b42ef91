"""Measure collapse: sample turns, cross-score them and keep the moving averages."""

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fastragen.collapse.alarm import FIRST_TURN, TRAJECTORY
from fastragen.collapse.metrics import ZSCORE_EPSILON, collapse_metrics
from fastragen.collapse.reasoning import with_openings
from fastragen.episode import Episode, Pick, Turn
from fastragen_kernels.tree import Indices

_EMA_DECAY = 0.9


@dataclass
class Sample:
    """The turns behind one matrix."""

    prompts: list[Indices]
    reasonings: list[Indices]
    source: list[int]
    tasks: list[str]  # of each prompt


class Meter:
    """Cross-scores samples of turns, and keeps moving averages from one measurement to the next."""

    def __init__(
        self,
        cross_score: Callable[[Sequence[Indices], Sequence[Indices]], Tensor],
        samples: int,
        convention: str,
        context: int | None,
        backend: str = "auto",
    ) -> None:
        self.cross_score = cross_score
        self.samples = samples
        self.convention = convention
        self.context = context
        self.backend = backend
        self._averages: dict[str, float] = {}

    def state_dict(self) -> dict[str, float]:
        """A copy of the moving averages."""
        return dict(self._averages)

    def load_state_dict(self, averages: dict[str, float]) -> None:
        self._averages = dict(averages)

    def draw(
        self, episodes: list[Episode], rng: random.Random, renewed: Callable[[list[Pick]], list[Pick]] = list
    ) -> dict[str, Sample]:
        return _draw_samples(episodes, self.samples, rng, renewed)

    def measure(self, episodes: list[Episode], samples: dict[str, Sample]) -> tuple[dict[str, float], dict[str, dict]]:
        """Return the metrics of both scopes, and for each scope the arguments that `collapse_metrics` was given."""
        metrics: dict[str, float] = {}
        matrices: dict[str, dict] = {}
        for scope, turns in (
            (FIRST_TURN, [episode.turns[0] for episode in episodes]),
            (TRAJECTORY, [turn for episode in episodes for turn in episode.turns]),
        ):
            values: dict[str, float] = {"empty_reasoning": sum(not _has_reasoning(turn) for turn in turns)}
            if scope in samples:
                scored, matrices[scope] = self.score(scope, samples[scope])
                values |= scored
            metrics |= {f"{scope}/{name}": value for name, value in values.items()}
        return metrics, matrices

    def score(self, scope: str, sample: Sample) -> tuple[dict[str, float], dict[str, Any]]:
        """Return one sample's metrics, and the arguments that `collapse_metrics` was given."""
        values: dict[str, float] = {"clipped_reasoning": self._clip(sample), "samples": len(sample.source)}
        prompts = [prompt.tobytes() for prompt in sample.prompts]
        scores = self.cross_score(sample.prompts, sample.reasonings)
        arguments: dict[str, Any] = {
            "source": sample.source,
            "lengths": [len(reasoning) for reasoning in sample.reasonings],
            "prompt_ids": [prompts.index(prompt) for prompt in prompts],
            "convention": self.convention,
        }
        values |= collapse_metrics(scores, **arguments, backend=self.backend)
        values |= self._smoothed(scope, values) | self._by_task(scores, sample, arguments)
        return values, {"scores": scores.tolist(), **arguments}

    def _by_task(self, scores: Tensor, sample: Sample, arguments: dict[str, Any]) -> dict[str, float]:
        """Measure each task in its own block of the matrix. Across tasks, even templates would show a high MI."""
        metrics: dict[str, float] = {}
        for task in filter(None, dict.fromkeys(sample.tasks[column] for column in sample.source)):
            columns = [column for column, label in enumerate(sample.tasks) if label == task]
            rows = [row for row, column in enumerate(sample.source) if sample.tasks[column] == task]
            own = collapse_metrics(
                scores[rows][:, columns],
                [columns.index(sample.source[row]) for row in rows],
                [arguments["lengths"][row] for row in rows],
                [arguments["prompt_ids"][column] for column in columns],
                self.convention,
                backend=self.backend,
            )
            metrics |= {f"{task}/{name}": value for name, value in (own | {"samples": len(rows)}).items()}
        return metrics

    def _clip(self, sample: Sample) -> int:
        """Cut reasonings to what fits in the context after the longest prompt, and return how many were cut."""
        if self.context is None:
            return 0
        room = self.context - max(map(len, sample.prompts))
        clipped = sum(len(reasoning) > room for reasoning in sample.reasonings)
        sample.reasonings = [reasoning[:room] for reasoning in sample.reasonings]
        return clipped

    def _smoothed(self, scope: str, values: dict[str, float]) -> dict[str, float]:
        """Update the moving averages, and return the metrics that use them."""
        smoothed = {}
        for suffix in ("", "_seq"):
            spread = values[f"marginal_std{suffix}"]
            average = _EMA_DECAY * self._averages.get(scope + suffix, spread) + (1 - _EMA_DECAY) * spread
            self._averages[scope + suffix] = average
            smoothed[f"marginal_std_ema{suffix}"] = average
            smoothed[f"mi_zscore_ema{suffix}"] = values[f"mi{suffix}_estimate"] / (average + ZSCORE_EPSILON)
        return smoothed


def _has_reasoning(turn: Turn) -> bool:
    return turn.reasoning_end > turn.reasoning_start


def _prompts(picks: list[Pick]) -> list[Indices]:
    prompts = with_openings(
        [episode.tokens[turn.context : turn.start] for episode, turn in picks],
        [e.tokens[turn.start : turn.reasoning_start] if _has_reasoning(turn) else None for e, turn in picks],
        [episode.task for episode, _ in picks],
    )
    return [np.array(prompt, np.int64) for prompt in prompts]


def _reasoning(episode: Episode, turn: Turn) -> Indices:
    return np.array(episode.tokens[turn.reasoning_start : turn.reasoning_end], np.int64)


def grouped_sample(
    groups: Sequence[Hashable],
    prompts: Sequence[Any],
    reasonings: Sequence[Any],
    samples: int,
    rng: random.Random,
    tasks: Sequence[str] | None = None,
) -> Sample:
    """Draw a matrix's rows from the reasonings that are not empty. Its columns are the groups' prompts."""
    eligible = [row for row, reasoning in enumerate(reasonings) if len(reasoning)]
    rows = sorted(rng.sample(eligible, min(samples, len(eligible))))
    return _sample_of_rows(groups, prompts, {row: reasonings[row] for row in rows}, tasks)


def _sample_of_rows(
    groups: Sequence[Hashable], prompts: Sequence[Any], reasonings: dict[int, Any], tasks: Sequence[str] | None
) -> Sample:
    # The prompt is part of the key in case an environment does not keep its promise to be fixed by the seed.
    keys = [(group, np.array(prompt, np.int64).tobytes()) for group, prompt in zip(groups, prompts, strict=True)]
    columns = list(dict.fromkeys(keys))
    return Sample(
        [np.frombuffer(prompt, np.int64) for _, prompt in columns],
        [np.array(reasoning, np.int64) for reasoning in reasonings.values()],
        [columns.index(keys[row]) for row in reasonings],
        [tasks[keys.index(column)] if tasks else "" for column in columns],
    )


def _draw_samples(
    episodes: list[Episode], count: int, rng: random.Random, renewed: Callable[[list[Pick]], list[Pick]] = list
) -> dict[str, Sample]:
    """Draw the turns of each scope that has any reasoning. They are measured as they are once `renewed`.

    For the trajectory's scope, an episode is picked uniformly, and then one of its turns. Each is a row and a column.
    """
    firsts = [(episode, episode.turns[0]) for episode in episodes]
    eligible = [row for row, (_, turn) in enumerate(firsts) if _has_reasoning(turn)]
    rows = sorted(rng.sample(eligible, min(count, len(eligible))))
    reasoned = [(episode, turns) for episode in episodes if (turns := list(filter(_has_reasoning, episode.turns)))]
    picks = [(episode, rng.choice(turns)) for episode, turns in rng.choices(reasoned, k=count if reasoned else 0)]
    drawn = renewed([firsts[row] for row in rows] + picks)

    samples = {}
    reasonings = {row: _reasoning(*pick) for row, pick in zip(rows, drawn, strict=False) if _has_reasoning(pick[1])}
    if reasonings:
        groups, tasks = [episode.group for episode in episodes], [episode.task for episode in episodes]
        samples[FIRST_TURN] = _sample_of_rows(groups, _prompts(firsts), reasonings, tasks)
    if picks := [pick for pick in drawn[len(rows) :] if _has_reasoning(pick[1])]:
        own = [_reasoning(*pick) for pick in picks]
        samples[TRAJECTORY] = Sample(_prompts(picks), own, list(range(len(picks))), [e.task for e, _ in picks])
    return samples
