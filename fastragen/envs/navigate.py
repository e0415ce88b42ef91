"""The quickstart's task: walk to a goal whose direction the observation gives."""

import random
from functools import cache
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import Field

from fastragen.config.schema import Count, Integer
from fastragen.envs.grids import Cell, Layer, after_a_mistake, draw, moved, parse_move, require_pillow
from fastragen.envs.task.splits import is_validation
from fastragen.errors import UserError

INSTRUCTION = "Walk to the goal. The moves are up, down, left and right."
_COLOURS = " You are the red circle, and the goal is green."


class Navigate:
    """Walk to a goal on a grid.

    The return is 1 at the goal. Short of it, it is 0.5 × the share of the distance that was covered.
    """

    max_actions = 1

    def __init__(
        self,
        size: Annotated[Integer, Field(ge=2, le=26)] = 6,
        distance: Count = 2,
        view: Literal["text", "image"] = "text",
    ) -> None:
        if distance > 2 * (size - 1):
            raise UserError(f"env.distance is {distance}, but no two cells are that far apart. Raise env.size.")
        self.size = size
        self.distance = distance
        self.gives_images = view == "image"
        if self.gives_images:
            require_pillow()
        self.task_counts = {split: len(_tasks(size, distance, split == "val")) for split in ("train", "val")}

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        tasks = _tasks(self.size, self.distance, is_validation(options))
        self.position, self.goal = tasks[seed % len(tasks)]
        self.earned = 0.0
        return self._observe(), {"instruction": INSTRUCTION + (_COLOURS if self.gives_images else "")}

    def step(self, action: str) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if (move := parse_move(action)) is None:
            return after_a_mistake(self._observe(), " "), 0.0, False, False, {"success": False, "invalid": True}
        target = moved(self.position, move)
        if all(0 <= coordinate < self.size for coordinate in target):
            self.position = target
        left = _distance(self.position, self.goal)
        worth = 1.0 if left == 0 else 0.5 * (1 - left / self.distance)
        reward = worth - self.earned
        self.earned = worth
        return self._observe(), reward, left == 0, False, {"success": left == 0}

    def expert(self) -> tuple[str, list[str]]:
        """Return a reasoning, and a move towards the goal."""
        way = self._ways()[0]
        return f"Go {way}.", [way]

    def _observe(self) -> Any:
        if self.gives_images:
            goal = Layer([self.goal], "tile", "limegreen")
            return draw(self.size, "white", goal, Layer([self.position], "circle", "red"))
        row, column = self.position
        return f"You are at {chr(ord('A') + column)}{row + 1}. Goal: {' and '.join(self._ways()) or 'here'}."

    def _ways(self) -> list[str]:
        """The moves that lead nearer to the goal."""
        row, column = self.position
        goal_row, goal_column = self.goal
        ways = {
            "up": goal_row < row,
            "down": goal_row > row,
            "left": goal_column < column,
            "right": goal_column > column,
        }
        return [way for way, leads_there in ways.items() if leads_there]


def _distance(first: Cell, second: Cell) -> int:
    return abs(first[0] - second[0]) + abs(first[1] - second[1])


@cache
def _tasks(size: int, distance: int, validation: bool) -> list[tuple[Cell, Cell]]:
    """Pairs of start and goal, in a fixed order. A third are held out."""
    cells = [(row, column) for row in range(size) for column in range(size)]
    pairs = [(start, goal) for start, goal in product(cells, cells) if _distance(start, goal) == distance]
    random.Random(0).shuffle(pairs)
    return pairs[: len(pairs) // 3] if validation else pairs[len(pairs) // 3 :]
