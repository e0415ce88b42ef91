"""Read back what a run has written. Its folder may still be growing."""

from pathlib import Path
from typing import Any

from fastragen.data.files import read_rows
from fastragen.episode import ROLLOUTS_VERSION
from fastragen.errors import UserError
from fastragen.run.folder import METRICS_VERSION
from fastragen.run.migrations import current_episode, hide_old_secrets


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return read_versioned(run / "metrics.jsonl", METRICS_VERSION, "step")


def read_episodes(path: Path) -> list[dict[str, Any]]:
    """Read saved episodes, in today's form whichever release wrote them."""
    episodes = list(map(current_episode, read_versioned(path, ROLLOUTS_VERSION, "group", "turns", "return")))
    hide_old_secrets(episodes, path)
    return episodes


def list_checkpoints(run: Path) -> list[Path]:
    """Return the complete checkpoints, oldest first."""
    complete = [path for path in (run / "checkpoints").glob("step_*") if path.name.removeprefix("step_").isdecimal()]
    return sorted(complete, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def read_versioned(path: Path, version: int, *keys: str) -> list[dict[str, Any]]:
    """Read a file of fastragen's, whose rows must all have this `version` and these `keys`."""
    rows = []
    for row in read_rows(path, is_log=True):
        if not row.cells.keys() >= {"version", *keys}:
            raise UserError(f"{path}, {row.place}, was not written by fastragen: {row.cells!r:.60}")
        if row.cells["version"] != version:
            raise UserError(f"{path} has format version {row.cells['version']}, which needs a newer fastragen.")
        rows.append(dict(row.cells))
    return rows
