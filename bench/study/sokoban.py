"""The task on which the agent really learns, and its tokens."""

from itertools import product
from typing import Any

from fastragen.config.schema import Config
from fastragen.envs.grids import MOVES, NOT_A_MOVE
from fastragen.envs.sokoban import Sokoban
from fastragen.envs.task.splits import is_validation
from fastragen.rollout.formats.tags import ANSWER, END_ANSWER, END_THINK, SEPARATOR, THINK, system_prompt


class Puzzles(Sokoban):
    """Sokoban with a fixed set of training puzzles, which recur as a data set's rows do."""

    def __init__(self, count: int | None, size: int, max_moves: int) -> None:
        super().__init__(size=size, max_moves=max_moves, view="grid")
        self.task_counts = {"train": count} if count else {}

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self.task_counts and not is_validation(options):
            seed %= self.task_counts["train"]
        return super().reset(seed=seed, options=options)


def phrases(config: Config) -> list[str]:
    """A sentence, a position, a move, a tile or a stretch of the border is one token."""
    task = Puzzles(**config.env.model_dump(exclude={"name"}))
    size = task.size
    instruction = system_prompt(task.reset(seed=0)[1]["instruction"], config.rollout.max_actions or 2)
    return [
        *(instruction, f"{NOT_A_MOVE}\n", THINK, END_THINK + ANSWER, END_ANSWER, f" {SEPARATOR} "),
        *("I am at", ", and must push", ".", *(f" {cell}" for cell in product(range(1, size - 1), repeat=2))),
        *("#" * size + "\n#", "#\n" + "#" * size, "#\n#", *"#_OX*PS"),
        *MOVES,
    ]
