"""Name a run's regime from its metrics alone, so that a resumed run judges alike.

docs/guides/collapse.md has the rule.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean, variance
from typing import Any, NamedTuple

FIRST_TURN = "collapse_first_turn_sample"
TRAJECTORY = "collapse_trajectory_sample"
NEAR_CHANCE = 0.2  # of the signal
LOW_ENTROPY = 0.1  # nats a token
ENTROPY_DROP = 0.25  # a share of the early value
STANDARD_ERRORS = 2  # by which a signal must lie under NEAR_CHANCE
NOISE = 4.0  # nats a token: more than any fluent text has

TEMPLATE, EXPLODING, LOW_ENTROPY_COLLAPSE = "template collapse", "exploding entropy", "low-entropy collapse"
# For runs whose figures are not known, such as another trainer's.
USUAL_CAUSES = {
    TEMPLATE: "The usual cause is training on groups whose rewards hardly vary. Filter those out.",
    EXPLODING: "The usual cause is an entropy bonus or a learning rate that is too high. Lower it.",
    LOW_ENTROPY_COLLAPSE: "The usual cause is updates that are too large. Lower the learning rate, or add a KL term.",
}

History = Sequence[Mapping[str, Any]]


class Fall(NamedTuple):
    share: float  # of the early signal, to fall under
    standard_errors: float


FALL = Fall(0.7, 3)  # set on the study's tuning seeds: see docs/study.md


class Reading(NamedTuple):
    step: int
    signal: float  # retrieval accuracy, from 0 at chance to 1
    noise: float  # the variance of that estimate
    entropy: float
    least_entropy: float  # that, or the entropy under any of the prompts. Text that suits another prompt is no noise.


@dataclass(frozen=True)
class State:
    step: int
    signal: float
    entropy: float
    early: Reading
    collapsed: bool
    low_entropy: bool
    is_noise: bool

    @property
    def regime(self) -> str:
        if self.signal < NEAR_CHANCE and not self.collapsed:  # too noisy for the alarm, but not healthy either
            return "inconclusive"
        return regime(self.collapsed, self.low_entropy, self.is_noise)

    def evidence(self, task: str) -> str:
        early = self.early
        where = f" in {task}" if task else ""
        what = "Reasoning is hard to match to its prompt"
        if self.low_entropy:
            what = "The model gives nearly one reply to every prompt"
        return (
            f"{what}{where}: the signal is {self.signal:.2f}, where chance is 0, and began at {early.signal:.2f}. "
            f"Entropy is {self.entropy:.2f} nats a token, and began at {early.entropy:.2f}."
        )


@dataclass
class _Series:
    readings: list[Reading] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    was_healthy: bool = False


def regime(low_information: bool, low_entropy: bool, is_noise: bool = False) -> str:
    """Name one of the paper's four regimes, unless the reasoning has become noise, which is no template."""
    if low_information:
        return LOW_ENTROPY_COLLAPSE if low_entropy else EXPLODING if is_noise else TEMPLATE
    return "compressed reasoning" if low_entropy else "diverse reasoning"


def explodes(before: float, now: float) -> bool:
    return now > max(2 * before, before + 0.5)


def signal(metrics: Mapping[str, Any], prefix: str = "") -> float:
    return metrics[f"{prefix}retrieval_above_chance"] / (1 - metrics[f"{prefix}retrieval_chance_level"])


def least_entropy(metrics: Mapping[str, Any], prefix: str = "") -> float:
    return min(metrics[f"{prefix}conditional_entropy_est"], metrics.get(f"{prefix}reasoning_entropy_est", math.inf))


class Alarm:
    """Judges each measurement as it comes, at a cost that does not grow with the run."""

    def __init__(self, window: int, history: History = (), fall: Fall = FALL) -> None:
        self._window = window
        self._fall = fall
        self._series: dict[tuple[str, str], _Series] = defaultdict(_Series)  # by scope and task
        self._tasks: dict[str, None] = {}  # of a mixture, in the order that they came
        self._step: int | None = None
        self.steps_with_a_loss: set[int] = set()
        for row in history:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        """Take in the next step's metrics."""
        self._step = row["step"]
        self._tasks |= dict.fromkeys(key.split("/")[1] for key in row if _is_of_a_task(key))
        for scope, task in product((FIRST_TURN, TRAJECTORY), self._tasks or [""]):
            if (reading := _reading(row, f"{scope}/{task}".rstrip("/") + "/")) is None:
                continue
            series = self._series[scope, task]
            series.readings.append(reading)
            if len(series.readings) >= self._window:
                state = _judge(series.readings, self._window, self._fall)
                series.states.append(state)
                series.was_healthy |= not state.collapsed and state.signal >= NEAR_CHANCE
        if self.lost():
            self.steps_with_a_loss.add(row["step"])

    def states(self) -> dict[str, list[State]]:
        """Return the state at each measurement from the `window`th on, by task. A lone task is labelled ""."""
        return {task: series.states for task, series in self._judged().items()}

    def metrics(self) -> dict[str, float]:
        """Return the alarm's metrics for the last row, or nothing while there are too few measurements."""
        latest = [found[-1] for found in self.states().values() if found]
        if not any(state.step == self._step for state in latest):
            return {}
        return {
            "alarm/collapsed": int(any(state.collapsed for state in latest)),
            "alarm/signal": min(state.signal for state in latest),
        }

    def warnings(self, advice: str | None = None) -> list[str]:
        """Return a warning for each task that has just passed into collapse, with this advice or else the usual."""
        return [
            _describe(task, found[-1], advice)
            for task, found in self.states().items()
            if found and found[-1].collapsed and found[-1].step == self._step
            if not any(state.collapsed for state in found[-1 - self._window : -1])
        ]

    def lost(self) -> tuple[str, State] | None:
        """Return a task whose reasoning once depended on the prompt and has collapsed, with its state."""
        judged = self._judged().items()
        return next(((task, s.states[-1]) for task, s in judged if s.was_healthy and s.states[-1].collapsed), None)

    def reason_to_stop(self, remedied_after: int | None = None) -> str | None:
        """Return why the alarm stops the run, or None.

        A model that starts at chance may yet learn, so only a run that has lost something is stopped. If its
        settings changed after the step `remedied_after`, it is first given a whole window of measurements.
        """
        for task, series in self._judged().items():
            if series.was_healthy and series.states[-1].collapsed:
                if remedied_after is not None and series.readings[-self._window].step <= remedied_after:
                    continue
                where = f" in {task}" if task else ""
                return f"Stopped by the collapse alarm: {series.states[-1].regime}{where}"
        return None

    def _judged(self) -> dict[str, _Series]:
        judged = {}
        for task in self._tasks or [""]:
            first_turns = self._series[FIRST_TURN, task]
            # Later turns can be told apart by the model's own words, so they serve only if first turns are alike.
            judged[task] = first_turns if first_turns.readings else self._series[TRAJECTORY, task]
        return judged


def states(history: History, window: int, fall: Fall = FALL) -> dict[str, list[State]]:
    """Judge a whole run at once."""
    return Alarm(window, history, fall).states()


def _is_of_a_task(key: str) -> bool:
    return key.startswith((FIRST_TURN, TRAJECTORY)) and key.count("/") == 2


def _reading(row: Mapping[str, Any], prefix: str) -> Reading | None:
    chance = row.get(f"{prefix}retrieval_chance_level")
    if chance is None or chance >= 1:
        return None
    count = row[f"{prefix}samples"]
    # Smoothed, so that the noise is never 0, even if every sample agrees.
    accuracy = (row[f"{prefix}retrieval_accuracy"] * count + 1) / (count + 2)
    noise = accuracy * (1 - accuracy) / count / (1 - chance) ** 2
    entropy = row[f"{prefix}conditional_entropy_est"]
    return Reading(row["step"], signal(row, prefix), noise, entropy, least_entropy(row, prefix))


def _pool(readings: list[Reading]) -> Reading:
    """Average several readings into one.

    Rows share their prompts, so measurements can scatter more than their counts suggest.
    """
    steps, signals, noises, entropies, least = zip(*readings, strict=True)
    noise = max(fmean(noises), variance(signals) if len(readings) > 1 else 0)
    return Reading(steps[-1], fmean(signals), noise / len(readings), fmean(entropies), fmean(least))


def _judge(readings: list[Reading], window: int, fall: Fall) -> State:
    early = _pool(readings[:window])
    now = _pool(readings[-window:])
    at_chance = now.signal + STANDARD_ERRORS * math.sqrt(now.noise) < NEAR_CHANCE
    fallen = early.signal - now.signal > fall.standard_errors * math.sqrt(early.noise + now.noise)
    collapsed = at_chance or (fallen and now.signal < fall.share * early.signal)
    low_entropy = now.entropy < max(LOW_ENTROPY, ENTROPY_DROP * early.entropy)
    is_noise = now.least_entropy > NOISE or explodes(early.least_entropy, now.least_entropy)
    return State(now.step, now.signal, now.entropy, early, collapsed, low_entropy, is_noise)


def _describe(task: str, state: State, advice: str | None) -> str:
    where = f", in {task}" if task else ""
    advice = advice or USUAL_CAUSES[state.regime]
    return f"Collapse alarm at step {state.step}{where}: {state.regime}. {state.evidence('')} {advice}"
