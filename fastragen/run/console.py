"""The progress display: a line for each step, and on a terminal a live bar under them."""

import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fastragen.terminal import printable

_MI = "collapse_trajectory_sample/mi_seq_estimate"


class Display:
    def __init__(self, steps: int, quiet: bool) -> None:
        self.steps = steps
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
        columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=quiet or not self._console.is_terminal
        )
        self._task = self._bar.add_task("", total=steps)
        self._durations: deque[float] = deque(maxlen=20)
        self._clock = 0.0
        self._activity = ""

    @contextmanager
    def live(self) -> Iterator[None]:
        self._clock = time.monotonic()
        with self._bar:
            yield

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def doing(self, activity: str) -> None:
        self._activity = activity
        self._bar.update(self._task, description=activity)

    def count_episodes(self, ended: int, total: int) -> None:
        self._bar.update(self._task, description=f"{self._activity}, {ended}/{total} episodes")

    def report(self, row: dict[str, Any]) -> None:
        step = row["step"]
        now = time.monotonic()
        parts = [f"step {step:>{len(str(self.steps))}}/{self.steps}"]
        if step:
            self._durations.append(now - self._clock)
            eta = timedelta(seconds=round((self.steps - step) * fmean(self._durations)))
            parts.append(f"ETA {eta}")
        if "rollout/groups_played" not in row and "train/loss" in row:
            parts.append(f"loss {row['train/loss']:.4f}")
        elif "rollout/groups_played" in row and not _has_no_rewards(row, "train"):
            if "train/reward" in row:  # under screening, every episode that counts towards it may have failed
                parts += [f"reward {row['train/reward']:+.2f}", f"success {row['train/success']:4.0%}"]
            parts.append(f"kept {row['rollout/groups_kept']}/{row['rollout/groups_played']}")
        if "train/teacher_divergence" in row:
            parts.append(f"divergence {row['train/teacher_divergence']:.4f}")
        if _MI in row:
            parts.append(f"MI {row[_MI]:+.2f}")
        if _has_no_rewards(row, "val"):
            parts.append(f"val divergence {row['val/teacher_divergence']:.4f}")
        elif "val/success" in row:
            parts.append(f"val success {row['val/success']:.0%}")
            if k := largest_k(row):
                parts.append(f"pass@{k} {row[f'val/pass@{k}']:.0%}")
        if row.get("train/out_of_context"):
            parts.append(f"out of context {row['train/out_of_context']}")
        if "time/generation" in row:
            parts.append(f"generating {row['time/generation']:.1f}s  waiting {row['time/environment']:.1f}s")
        if row.get("rollout/max_staleness"):
            parts.append(f"staleness {row['rollout/staleness']:.1f}")
        if row.get("critic/updates") and not row["train/updates"]:
            parts.append("(the critic alone was updated)")
        elif step and not row["train/updates"]:
            parts.append("(no update)" if row.get("rollout/groups_kept", 1) else "(nothing kept, so no update)")
        self._clock = now
        self._bar.update(self._task, completed=step)
        self.say("  ".join(parts))


def largest_k(keys: Iterable[str]) -> int:
    """Return the largest k for which these metrics have a validation's pass@k, or 0."""
    return max((int(found[1]) for key in keys if (found := re.fullmatch(r"val/pass@(\d+)", key))), default=0)


def _has_no_rewards(row: dict[str, Any], split: str) -> bool:
    return row.get(f"{split}/unrewarded_episodes", -1) == row.get(f"{split}/episodes")
