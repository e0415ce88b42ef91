"""What a run must remember besides its tensors. All randomness derives from the seed and the step, so none is here."""

from dataclasses import dataclass, field
from typing import Any

Metrics = dict[str, Any]


@dataclass
class Progress:
    step: int = 0  # the last one whose update is in the weights
    history: list[Metrics] = field(default_factory=list)  # the rows of metrics.jsonl
    unlogged: Metrics | None = field(default_factory=lambda: {"step": 0})  # that step's row, until it is validated
    averages: dict[str, float] = field(default_factory=dict)  # the collapse monitor's

    @property
    def tasks_drawn(self) -> int:
        return sum(row.get("rollout/groups_played", 0) for row in self.history)

    @property
    def best_step(self) -> int | None:
        """The trained step with the highest validation success, then reward; the earliest of equals."""
        validated = [row for row in self.history if row["step"] and "val/success" in row]
        best = max(validated, key=lambda row: (row["val/success"], row["val/reward"]), default=None)
        return None if best is None else best["step"]
