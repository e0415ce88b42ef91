"""Read what the report shows from a run's folder, which may still be growing."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fastragen.collapse import alarm
from fastragen.config.schema import Config
from fastragen.errors import UserError
from fastragen.run.folder import MATRIX_VERSION, read_ending
from fastragen.run.reading import read_episodes, read_metrics, read_versioned
from fastragen.run.resuming import Stretch, read_stretches
from fastragen.run.rewinding import Recovery, read_recoveries

Item = TypeVar("Item")

# These bound the page's size, however long the run.
MOST_STEPS = 6
MOST_GROUPS = 8
MOST_EPISODES = 4
MOST_TURNS = 10


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    stretches: list[Stretch]
    rows: list[dict[str, Any]]
    ending: str | None
    matrices: list[dict[str, Any]]
    batches: dict[str, list[list[dict[str, Any]]]]  # by title: groups of episodes
    recoveries: list[Recovery]
    abandoned: list[list[dict[str, Any]]]  # for each recovery, the rows that it left, from the one that it went back to

    @property
    def config(self) -> Config:
        """The latest settings."""
        return self.stretches[-1].config

    def alarm_states(self) -> dict[str, list[alarm.State]]:
        """Return the alarm's states by task, each judged with the window that was in force at its step."""
        states: dict[str, list[alarm.State]] = {}
        for stretch in self.stretches:
            for task, found in alarm.states(self.rows, stretch.config.collapse.window).items():
                earlier = [state for state in states.get(task, []) if state.step < stretch.first_step]
                states[task] = earlier + [state for state in found if state.step >= stretch.first_step]
        return states

    def series(self, key: str) -> tuple[list[int], list[float]]:
        rows = [row for row in self.rows if row.get(key) is not None]
        if key in ("train/loss", "train/grad_norm"):  # a step without an update logs 0 for these
            rows = [row for row in rows if row.get("train/updates")]
        return [row["step"] for row in rows], [row[key] for row in rows]


def read_run(folder: Path, name: str) -> Run:
    if not (folder / "metrics.jsonl").is_file() or not (folder / "config.yaml").is_file():
        raise UserError(f"{folder} is not a run's folder: it needs config.yaml and metrics.jsonl. Give the output_dir.")
    rows = read_metrics(folder)
    last = rows[-1]["step"] if rows else -1

    def logged(pattern: str) -> list[Path]:
        """List the files of the steps that have been logged.

        Files past the last row are of a step in progress, or of one that a resumed run will repeat.
        """
        steps = {path: path.stem.rpartition("_")[2] for path in sorted(folder.glob(pattern))}
        return _spread([path for path, step in steps.items() if step.isdecimal() and int(step) <= last])

    matrices = [
        matrix
        for scope in ("first_turn", "trajectory")
        for path in reversed(logged(f"mi/*{scope}*.json"))
        for matrix in read_versioned(path, MATRIX_VERSION, "scores", "source", "scope", "step")
    ]
    batches = {
        f"{path.stem.partition('_')[0]}, step {int(path.stem.partition('_')[2])}": _groups(path)
        for path in [*reversed(logged("rollouts/train_*.jsonl")), *logged("rollouts/val_*.jsonl")[-1:]]
    }
    ending = read_ending(folder) if (folder / "model" / "fastragen.json").is_file() else {}
    reason = ending["reason"] if ending.get("step") == last else None
    recoveries = read_recoveries(folder)
    abandoned = [
        [row for row in read_metrics(folder / own.abandoned) if row["step"] >= own.back_to]
        for own in recoveries
        if (folder / own.abandoned / "metrics.jsonl").is_file()
    ]
    return Run(name, folder, read_stretches(folder), rows, reason, matrices, batches, recoveries, abandoned)


def _spread(items: list[Item]) -> list[Item]:
    """Pick up to MOST_STEPS items, evenly spaced, with the first and the last among them."""
    count = min(len(items), MOST_STEPS)
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


def _groups(path: Path) -> list[list[dict[str, Any]]]:
    groups = defaultdict(list)
    for episode in read_episodes(path):
        if episode["turns"]:
            shown = {key: episode[key] for key in ("group", "seed", "task", "return", "success", "kept", "error")}
            turns = episode["turns"][:MOST_TURNS]
            earlier = [message for message in episode["messages"][:-1] if "parts" in message]
            earlier = [message for message in earlier if message["content"] not in turns[0]["observation"]]
            shown |= {"turns": turns, "rewards": episode["rewards"], "earlier": earlier}
            shown["forfeit"] = (episode["forfeit"] or "").replace("_", " ")
            groups[episode["group"]].append(shown)
    return [episodes[:MOST_EPISODES] for episodes in list(groups.values())[:MOST_GROUPS]]
