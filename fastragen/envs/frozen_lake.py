"""gymnasium's FrozenLake, on a random solvable map, in text or as an image."""

import random
from typing import Annotated, Any

from gymnasium.envs.toy_text.frozen_lake import DOWN, LEFT, RIGHT, UP, FrozenLakeEnv, generate_random_map
from pydantic import Field

from fastragen.config.schema import Integer, Number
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

_ACTIONS = {"up": UP, "down": DOWN, "left": LEFT, "right": RIGHT}
_SYMBOLS = "_ is ice, O a hole, G the goal, and P you."
_COLOURS = "Ice is light blue, a hole black, and the goal green. You are the red circle."


class FrozenLake:
    """Cross a lake. The reward is 1 at the goal, and a hole ends the episode."""

    def __init__(
        self,
        size: Annotated[Integer, Field(ge=3, le=32)] = 4,
        frozen: Annotated[Number, Field(ge=0.6, lt=1)] = 0.8,
        success_rate: Annotated[Number, Field(ge=0, le=1)] = 0.98,
        view: View = "both",
    ) -> None:
        self.size = size
        self.frozen = frozen
        self.success_rate = success_rate
        self.view = view
        self.gives_images = view == "image"
        if self.gives_images:
            require_pillow()

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        rng = random.Random(seed)
        self.map = draw_board(self._generate, rng, is_validation(options))
        self.lake = FrozenLakeEnv(desc=self.map, is_slippery=True, success_rate=self.success_rate)
        state, _ = self.lake.reset(seed=rng.getrandbits(63))
        self.player = divmod(int(state), self.size)
        slipping = "The ice is slippery, so a move may take you sideways. " if self.success_rate < 1 else ""
        instruction = (
            "Cross the frozen lake to the goal without falling into a hole. The moves are up, down, left and right. "
            + slipping
            + legend(self.view, self.size, _SYMBOLS, _COLOURS)
        )
        return self._observe(), {"instruction": instruction}

    def step(self, action: str) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if (move := parse_move(action)) is None:
            return after_a_mistake(self._observe()), 0.0, False, False, {"success": False, "invalid": True}
        state, reward, terminated, _, _ = self.lake.step(_ACTIONS[move])
        self.player = divmod(int(state), self.size)
        return self._observe(), float(reward), bool(terminated), False, {"success": reward > 0}

    def expert(self) -> tuple[str, list[str]]:
        """Return a reasoning, and the moves of a shortest safe path."""
        (goal,) = self._cells("G")
        safe = set(self._cells("SF"))
        paths: dict[Cell, list[str]] = {goal: []}
        frontier = [goal]
        for cell in frontier:  # it grows meanwhile
            for move in MOVES:
                before = moved(cell, move, -1)
                if before in safe and before not in paths:
                    paths[before] = [move, *paths[cell]]
                    frontier.append(before)
        return f"From {self.player} to {goal}.", paths[self.player]

    def _cells(self, kinds: str) -> list[Cell]:
        return [(r, c) for r, row in enumerate(self.map) for c, tile in enumerate(row) if tile in kinds]

    def _generate(self, rng: random.Random) -> list[str]:
        """Generate a map.

        gymnasium always runs from top left to bottom right; mirroring keeps one answer from fitting every map.
        """
        rows = generate_random_map(self.size, self.frozen, rng.getrandbits(63))
        vertical, horizontal = rng.choices((1, -1), k=2)
        return [row[::horizontal] for row in rows[::vertical]]

    def _observe(self) -> Any:
        if self.gives_images:
            holes = Layer(self._cells("H"), "tile", "black")
            goal = Layer(self._cells("G"), "tile", "limegreen")
            return draw(self.size, "lightblue", holes, goal, Layer([self.player], "circle", "red"))
        tiles = {(r, c): tile for r, row in enumerate(self.map) for c, tile in enumerate(row)}
        symbols = {cell: {"H": "O", "G": "G"}.get(tile, "_") for cell, tile in tiles.items()} | {self.player: "P"}
        rows = ["".join(symbols[row, column] for column in range(self.size)) for row in range(self.size)]
        return show(self.view, rows, {"You": [self.player], "Goal": self._cells("G"), "Holes": self._cells("H")})
