"""Sokoban. Each puzzle is built by playing backwards from its solution, so it can always be solved."""

import random
from collections import deque
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from fastragen.config.schema import Count, Integer
from fastragen.envs.grids import (
    MOVES,
    Cell,
    Layer,
    View,
    after_a_mistake,
    draw,
    legend,
    moved,
    parse_move,
    require_pillow,
    show,
)
from fastragen.envs.task.splits import draw_board, is_validation
from fastragen.errors import UserError

_SYMBOLS = "# is a wall, _ floor, O a target, X a box, * a box on a target, P you, and S you on a target."
_COLOURS = "Walls are dark, a target is a red ring, and a box a brown square. You are the green circle."
_FLOOR_SHARE = 0.75
_MOST_STATES = 3000  # bounds the backward search on large boards

State = tuple[tuple[Cell, ...], Cell]  # the boxes, and the player


class Puzzle(NamedTuple):
    floor: tuple[Cell, ...]
    targets: tuple[Cell, ...]
    boxes: tuple[Cell, ...]
    player: Cell


class Sokoban:
    """Push boxes onto targets.

    −0.1 for an action, +1 for a box pushed onto a target, −1 for one pushed off, and +10 when all are placed.
    """

    def __init__(
        self,
        size: Annotated[Integer, Field(ge=5, le=32)] = 6,
        boxes: Count = 1,
        max_moves: Count = 10,
        view: View = "both",
    ) -> None:
        if 4 * boxes > (size - 2) ** 2:
            raise UserError(f"env.boxes is {boxes}, too many for a board of size {size}. Raise env.size.")
        if max_moves < 2 * boxes - 1:
            raise UserError(f"env.max_moves is {max_moves}, too few to place {boxes} boxes. Raise it.")
        self.size = size
        self.box_count = boxes
        self.max_moves = max_moves
        self.view = view
        self.gives_images = view == "image"
        if self.gives_images:
            require_pillow()

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        puzzle = draw_board(self._generate, random.Random(seed), is_validation(options))
        self.floor = set(puzzle.floor)
        self.targets = set(puzzle.targets)
        self.boxes = set(puzzle.boxes)
        self.player = puzzle.player
        instruction = (
            "Solve the Sokoban puzzle: push every box onto a target. The moves are up, down, left and right. "
            "Walking into a box pushes it, unless a wall or another box is behind it. You cannot pull a box. "
            + legend(self.view, self.size, _SYMBOLS, _COLOURS)
        )
        return self._observe(), {"instruction": instruction}

    def step(self, action: str) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if (move := parse_move(action)) is None:
            return after_a_mistake(self._observe()), 0.0, False, False, {"success": False, "invalid": True}
        placed = len(self.boxes & self.targets)
        ahead = moved(self.player, move)
        beyond = moved(self.player, move, 2)
        if ahead in self.boxes and beyond in self.floor - self.boxes:
            self.boxes ^= {ahead, beyond}
        if ahead in self.floor - self.boxes:
            self.player = ahead
        solved = self.boxes == self.targets
        reward = len(self.boxes & self.targets) - placed + 10 * solved - 0.1
        return self._observe(), reward, solved, False, {"success": solved}

    def expert(self) -> tuple[str, list[str]]:
        """Return a reasoning, and the moves of a shortest solution. The moves so far must have been its own."""
        boxes = tuple(sorted(self.boxes))
        solutions = _play_backwards(self.floor, tuple(sorted(self.targets)), self.max_moves)
        where = " and ".join(map(str, boxes))
        return f"I am at {self.player}, and must push {where}.", list(solutions[boxes, self.player])

    def _observe(self) -> Any:
        if self.gives_images:
            floor = Layer(self.floor, "tile", "white")
            things = Layer(self.boxes, "square", "peru"), Layer([self.player], "circle", "green")
            return draw(self.size, "dimgray", floor, *things, Layer(self.targets, "ring", "red"))
        return self._describe()

    def _describe(self) -> str:
        def symbol(cell: Cell) -> str:
            plain, on_target = "PS" if cell == self.player else "X*" if cell in self.boxes else "_O"
            return on_target if cell in self.targets else plain if cell in self.floor else "#"

        rows = ["".join(symbol((row, column)) for column in range(self.size)) for row in range(self.size)]
        things: dict[str, Any] = {"You": [self.player], "Boxes": self.boxes, "Targets": self.targets}
        if self.view == "coordinates":
            things["Walls, besides the border"] = set(self._interior()) - self.floor
        return show(self.view, rows, things)

    def _interior(self) -> list[Cell]:
        return [(row, column) for row in range(1, self.size - 1) for column in range(1, self.size - 1)]

    def _generate(self, rng: random.Random) -> Puzzle | None:
        interior = self._interior()
        cell = rng.choice(interior)
        floor = {cell}
        while len(floor) < _FLOOR_SHARE * len(interior):  # a random walk keeps the room connected
            if (neighbour := moved(cell, rng.choice(list(MOVES)))) in interior:
                floor.add(cell := neighbour)
        targets = tuple(sorted(rng.sample(sorted(floor), self.box_count)))
        solvable = _play_backwards(floor, targets, self.max_moves)
        starts = [(boxes, player) for boxes, player in solvable if set(boxes).isdisjoint(targets)]
        return Puzzle(tuple(sorted(floor)), targets, *rng.choice(starts)) if starts else None


def _play_backwards(floor: set[Cell], targets: tuple[Cell, ...], max_moves: int) -> dict[State, tuple[str, ...]]:
    """Return states that can be solved within `max_moves`, each with a shortest solution."""
    solutions: dict[State, tuple[str, ...]] = {(targets, player): () for player in sorted(floor - set(targets))}
    queue = deque(solutions)
    while queue and len(solutions) < _MOST_STATES:
        boxes, player = state = queue.popleft()
        for move in MOVES if len(solutions[state]) < max_moves else ():
            before = moved(player, move, -1)
            box = moved(player, move)
            if before not in floor or before in boxes:
                continue
            pulled = tuple(sorted(player if cell == box else cell for cell in boxes))
            for earlier in ((boxes, before), (pulled, before)):
                if earlier not in solutions:
                    solutions[earlier] = (move, *solutions[state])
                    queue.append(earlier)
    return solutions
