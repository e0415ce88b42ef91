"""What a run must remember besides its tensors. All randomness derives from the seed and the step, so none is here."""

import bisect
import json
from collections.abc import Callable, Iterable
from typing import Any

Metrics = dict[str, Any]


class Progress:
    """A run's step and its rows of metrics. Totals and rankings are updated with each row, and never recomputed."""

    def __init__(self, step: int = 0, history: Iterable[Metrics] = ()) -> None:
        self.step = step  # the last one whose update is in the weights
        self.unlogged: Metrics | None = {"step": 0}  # that step's row, until it is validated
        self.averages: dict[str, float] = {}  # the collapse monitor's
        self.screening: dict[str, Any] = {}  # what screening remembers of each task
        self.replies: list[list[int]] = []  # some of that step's, from which the engine drafts
        self.is_sound: Callable[[int], bool] = lambda _: False  # whether a step's weights are known to be healthy
        self.steps_in_doubt = 0  # the latest steps, whose weights a further batch may yet show to be harmed
        self.history: list[Metrics] = []  # the rows of metrics.jsonl
        self.tasks_drawn = 0
        self.updates = 0  # the policy's optimizer steps
        self._validated: list[Metrics] = []  # the rows of trained steps, from the worst to the best
        self._encoded_rows: list[str] = []
        for row in history:
            self.add(row)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Progress":
        progress = cls(saved["step"], saved["history"])
        progress.unlogged = saved["unlogged"]
        progress.averages = saved["averages"]
        progress.screening = saved["screening"]
        progress.replies = saved["replies"]
        return progress

    def to_json(self) -> str:
        names = "step", "unlogged", "averages", "screening", "replies"
        rest = json.dumps({name: getattr(self, name) for name in names})
        return f'{{"history": [{", ".join(self._encoded_rows)}], {rest.removeprefix("{")}'

    def add(self, row: Metrics) -> None:
        self.history.append(row)
        self._encoded_rows.append(json.dumps(row))
        self.tasks_drawn += tasks_drawn_in(row)
        self.updates += row.get("train/updates", 0)
        if row["step"] and "val/success" in row:
            bisect.insort_right(self._validated, row, key=merit)

    @property
    def best_step(self) -> int | None:
        return self._validated[-1]["step"] if self._validated else None

    def sound_steps(self) -> list[int]:
        """Return the steps that a run could go back to, from the latest down. Unplayed weights are not yet known."""
        is_validated = (
            bool(self.history) and self.history[-1]["step"] == self.step and "val/success" in self.history[-1]
        )
        return list(filter(self.is_sound, range(self.step if is_validated else self.step - 1, -1, -1)))

    def steps_to_keep(self) -> list[list[int]]:
        """Return rankings of steps. Of each, the first that has a checkpoint is to keep it."""
        rankings = [self.ranked_steps(), sound := self.sound_steps()]
        if self.steps_in_doubt and self.history:
            last_settled = max(self.history[-1]["step"] - self.steps_in_doubt, 0)
            rankings.append([step for step in sound if step <= last_settled])
        return rankings

    def ranked_steps(self) -> list[int]:
        """Return the trained steps that were validated, from the best down. Of equals, the latest comes first."""
        return [row["step"] for row in reversed(self._validated)]


def tasks_drawn_in(row: Metrics) -> int:
    """Return how many tasks a step drew towards the epoch. Screening's extra candidates do not count."""
    return row.get("screen/usual_tasks") or row.get("rollout/groups_played", 0)


def merit(row: Metrics) -> tuple[float, ...]:
    """Return the key that ranks validations: by success, then by reward.

    Rewards from before and after a change to their scale cannot be compared, so there the later validation wins.
    """
    return row["val/success"], row.get("reward_changes", 0), row["val/reward"]
