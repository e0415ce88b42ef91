"""Watch a run's entropy and success at every step, from its metrics alone, so that a resumed run judges alike.

They move before MI does. docs/guides/collapse.md has the rules, and docs/study.md how they were set.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, median, variance
from typing import Any, NamedTuple

Row = Mapping[str, Any]

ENTROPY = "rollout/entropy"  # of the whole batch, since the filter keeps the groups that the model is least sure of
TEMPERATURE_CHANGES = "temperature_changes"
RECENT, SETTLED = 3, 10  # steps in a mean


class Limits(NamedTuple):
    entropy_factor: float  # over its low
    entropy_rise: float  # nats a token
    success_share: float  # of its best, to fall under
    standard_errors: float


WARNING = Limits(1.4, 0.15, 0.6, 4.0)
# A step within these is one to go back to. They are tighter, as a warning comes after the harm has begun.
SOUND = Limits(1.2, 0.05, 0.9, 2.0)


class Change(NamedTuple):
    before: float
    now: float


class _Rate(NamedTuple):
    value: float
    tasks: int  # behind it

    @property
    def at_least(self) -> float:
        """What luck would not explain: two standard errors less, at their largest."""
        return self.value - self.tasks**-0.5


class _Success:
    """A success rate, beside the best that it has been for some time."""

    def __init__(self, recent: int, settled: int) -> None:
        self._recent = recent
        self._rates: deque[_Rate] = deque(maxlen=recent + settled)
        self._best: _Rate | None = None

    def add(self, rate: _Rate) -> None:
        self._rates.append(rate)
        if earlier := list(self._rates)[: -self._recent] or list(self._rates)[:-1][:1]:
            self._best = max(_pooled(earlier), self._best or _pooled(earlier), key=lambda own: own.at_least)

    def fall(self, limits: Limits, steps: int = RECENT) -> Change | None:
        if (best := self._best) is None:
            return None
        now = _pooled(list(self._rates)[1:][-min(steps, self._recent) :])
        both = _pooled([best, now]).value
        error = math.sqrt(both * (1 - both) * (1 / best.tasks + 1 / now.tasks))
        has_fallen = now.value < min(limits.success_share * best.value, best.value - limits.standard_errors * error)
        return Change(best.value, now.value) if has_fallen else None


class Health:
    def __init__(self, history: Iterable[Row] = (), has_lost: Callable[[int], bool] = lambda _: False) -> None:
        """`has_lost` tells whether the alarm had found a loss at a step, in any task of a mixture."""
        self.rows: deque[Row] = deque(maxlen=SETTLED)  # of the latest steps
        self.idle_steps = 0  # in a row, in which the filter has kept nothing
        self.steps_since_sound = 0
        self._sound_rows: deque[Row] = deque(maxlen=SETTLED)
        self._success = {"train": _Success(RECENT, SETTLED), "val": _Success(1, 1)}
        self._entropies: deque[float] = deque(maxlen=SETTLED)
        self._low_entropy = math.inf
        self._rewards_then: list[float] = []  # when entropy was at its low
        self._divergence_then = math.inf  # from any teacher
        self._unsound: set[int] = set()
        self._is_alarmed = self._had_signal = False
        self._has_lost = has_lost
        self._temperature_changes = 0
        for row in history:
            self.add(row)

    def add(self, row: Row) -> None:
        """Take in the next step's metrics, with any validation."""
        row = {ENTROPY: row.get("train/entropy"), **row}  # which is all that older runs have logged
        if row["step"]:
            self.rows.append(row)
            self.idle_steps = self.idle_steps + 1 if row.get("rollout/groups_kept") == 0 else 0
        validated = "val/tasks" if "val/tasks" in row else "val/episodes"  # a task's samples are not independent
        for split, key in (("train", "rollout/groups_played"), ("val", validated)):
            if row.get(f"{split}/success") is not None and row.get(key):
                self._success[split].add(_Rate(row[f"{split}/success"], row[key]))
        if (changes := row.get(TEMPERATURE_CHANGES, 0)) != self._temperature_changes:
            self._temperature_changes = changes
            self._entropies.clear()  # they are no baseline for those at another temperature
        if entropies := _values([row], ENTROPY):
            self._add_entropy(entropies[0])
        if row.get("alarm/collapsed") is not None:
            self._had_signal |= not row["alarm/collapsed"]
            self._is_alarmed = (self._had_signal and bool(row["alarm/collapsed"])) or self._has_lost(row["step"])
        played = self._success["train"]
        if self._is_alarmed or self.entropy_rise(SOUND) or played.fall(SOUND) or played.fall(SOUND, steps=1):
            sampled_by = row["step"] - 1 - int(row.get("rollout/max_staleness") or 0)
            self._unsound.update(range(sampled_by, row["step"] + 1))
        if self._success["val"].fall(SOUND):
            self._unsound.add(row["step"])
        self.steps_since_sound = 0 if self.is_sound(row["step"]) else self.steps_since_sound + 1
        if row["step"] and not (self.steps_since_sound and self._sound_rows):
            self._sound_rows.append(row)

    def is_sound(self, step: int) -> bool:
        """Whether the weights after this step show no sign of harm, as far as is known."""
        return not step or step not in self._unsound

    def entropy_rise(self, limits: Limits = WARNING) -> Change | None:
        if len(self._entropies) <= RECENT:
            return None
        low, now = self._low_entropy, fmean(list(self._entropies)[-RECENT:])
        return Change(low, now) if now > max(limits.entropy_factor * low, low + limits.entropy_rise) else None

    def success_fall(self, limits: Limits = WARNING) -> Change | None:
        return self._success["train"].fall(limits) or self._success["val"].fall(limits)

    @property
    def is_ruined(self) -> bool:
        fall = self.success_fall()
        return fall is not None and fall.now < fall.before / 4

    @property
    def entropy_when_sound(self) -> float:
        return self.median_when_sound(ENTROPY)

    def latest(self, key: str) -> float | None:
        return next(reversed(_values(self.rows, key)), None)

    def median(self, key: str, steps: int) -> float | None:
        return median(values) if (values := _values(self.rows, key)[-steps:]) else None

    def has_logged(self, key: str) -> bool:
        """Whether the last steps that showed no harm have this metric."""
        return bool(_values(self._sound_rows, key))

    def median_when_sound(self, key: str) -> float:
        """Return a metric's median over the last steps that showed no harm, or 0 if they lack it."""
        return median(_values(self._sound_rows, key) or [0.0])

    def _add_entropy(self, entropy: float) -> None:
        """Entropy that has risen with the reward, or on the way to a teacher, does no harm, and becomes the new low."""
        self._entropies.append(entropy)
        rewards = _values(self.rows, "train/reward")
        level = fmean(self._entropies)
        divergence = fmean(_values(self.rows, "train/teacher_divergence")[-RECENT:] or [math.inf])
        if divergence < self._divergence_then:
            level = max(level, fmean(list(self._entropies)[-RECENT:]))
        has_gained = divergence < self._divergence_then or _has_risen(self._rewards_then, rewards)
        if len(self._entropies) <= RECENT or level <= self._low_entropy or has_gained:
            self._low_entropy, self._rewards_then, self._divergence_then = level, rewards, divergence
        elif len(self._rewards_then) < SETTLED:
            self._rewards_then = rewards


def _values(rows: Iterable[Row], key: str) -> list[float]:
    return [row[key] for row in rows if row.get(key) is not None and math.isfinite(row[key])]


def _pooled(rates: Sequence[_Rate]) -> _Rate:
    counts = [rate.tasks for rate in rates]
    return _Rate(fmean([rate.value for rate in rates], counts), sum(counts))


def _has_risen(before: Sequence[float], now: Sequence[float]) -> bool:
    if min(len(before), len(now)) < 2:
        return False
    return fmean(now) - fmean(before) > 3 * math.sqrt(variance(before) / len(before) + variance(now) / len(now))
