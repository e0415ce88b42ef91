"""What the grid tasks share: moves, and ways to show a board."""

from collections.abc import Iterable
from typing import Any, Literal

Cell = tuple[int, int]  # row, column
View = Literal["grid", "coordinates", "both", "image"]

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
NOT_A_MOVE = "That is not a move. The moves are up, down, left and right."


def parse_move(action: str) -> str | None:
    move = action.strip().lower()
    return move if move in MOVES else None


def moved(cell: Cell, move: str, steps: int = 1) -> Cell:
    return cell[0] + steps * MOVES[move][0], cell[1] + steps * MOVES[move][1]


def after_a_mistake(observation: Any, separator: str = "\n") -> Any:
    return NOT_A_MOVE + separator + observation if isinstance(observation, str) else [NOT_A_MOVE, observation]


def show(view: View, rows: Iterable[str], things: dict[str, Iterable[Cell]]) -> str:
    lines = [] if view == "coordinates" else list(rows)
    if view != "grid":
        lines += [f"{name}: {', '.join(map(str, sorted(cells))) or 'none'}" for name, cells in things.items()]
    return "\n".join(lines)


def legend(view: View, size: int, symbols: str, colours: str) -> str:
    coordinates = f"Positions are (row, column), from (0, 0) at the top left to ({size - 1}, {size - 1})."
    return {"grid": symbols, "coordinates": coordinates, "both": f"{symbols} {coordinates}", "image": colours}[view]
