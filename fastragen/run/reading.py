"""Read back what a run has written. Its folder may still be growing."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fastragen.config.loading import read_values
from fastragen.data.files import read_rows
from fastragen.episode import ROLLOUTS_VERSION
from fastragen.errors import UserError
from fastragen.redaction import remember_secrets, without_secrets
from fastragen.run.folder import METRICS_VERSION


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return read_versioned(run / "metrics.jsonl", METRICS_VERSION, "step")


def read_episodes(path: Path) -> list[dict[str, Any]]:
    """Read saved episodes. Errors in them may quote a secret that an earlier release left in the run's config."""
    episodes = read_versioned(path, ROLLOUTS_VERSION, "group", "turns", "return")
    for folder in path.absolute().parents[:2]:  # an evaluation's, or a run's
        with suppress(UserError):  # episodes can be read without their config
            remember_secrets(read_values(str(folder / "config.yaml")))
    for episode in episodes:
        episode["error"] = episode.get("error") and without_secrets(episode["error"])
        episode["notes"] = {name: without_secrets(text) for name, text in episode.get("notes", {}).items()}
        for call in (call for turn in episode["turns"] for call in turn.get("calls", ()) if call["failure"]):
            call["result"] = without_secrets(call["result"])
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
