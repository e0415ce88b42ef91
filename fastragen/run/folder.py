"""A run's folder. docs/runs.md describes each format."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastragen.config import Config
from fastragen.config_file import dump_config
from fastragen.episode import Episode
from fastragen.errors import UserError

METRICS_VERSION = ROLLOUTS_VERSION = MATRIX_VERSION = 1
_CONTENTS = ("config.yaml", "metrics.jsonl", "rollouts", "mi", "checkpoints", "model")


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.path = Path(config.output_dir).expanduser()

    def check_free(self) -> None:
        if found := [name for name in _CONTENTS if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} already holds a run (it has {found[0]}), and runs are never overwritten. "
                "Add output_dir=ANOTHER_FOLDER to the command."
            )
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"output_dir: {nearest} is not a folder that can be written to. Choose another.")

    def create(self) -> None:
        """Called once everything has loaded, so that a failed start does not use up the folder."""
        self.check_free()
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "config.yaml").open("x", encoding="utf-8") as file:
            file.write(dump_config(self.config))

    def append_metrics(self, row: dict[str, Any]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"version": METRICS_VERSION, **finite}) + "\n")

    def save_rollouts(self, step: int, split: str, episodes: list[Episode], kept: list[int]) -> None:
        header = {"version": ROLLOUTS_VERSION, "step": step, "split": split}
        rows = (header | {"return": e.total_reward, "kept": e.usable and e.group in kept} | asdict(e) for e in episodes)
        self._write(f"rollouts/{split}_{step:06d}.jsonl", rows)

    def save_matrix(self, step: int, scope: str, matrix: dict[str, Any]) -> None:
        self._write(f"mi/{scope}_{step:06d}.json", [{"version": MATRIX_VERSION, "step": step, "scope": scope} | matrix])

    def save_model(self, model: Any, tokenizer: Any) -> Path:
        partial = self.path / "model.partial"
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        return partial.rename(self.path / "model")

    def _write(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        partial.replace(path)
