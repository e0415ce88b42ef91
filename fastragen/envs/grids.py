"""What the grid tasks share: moves, and showing a board as text or as an image."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

from fastragen.errors import missing_extra

Cell = tuple[int, int]  # row, column
View = Literal["grid", "coordinates", "both", "image"]

MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
NOT_A_MOVE = "That is not a move. The moves are up, down, left and right."

_SIDE = 336  # pixels, which is 144 tokens to Qwen2.5-VL
_SMALLEST_CELL = 24


def parse_move(action: str) -> str | None:
    move = action.strip().lower()
    return move if move in MOVES else None


def moved(cell: Cell, move: str, steps: int = 1) -> Cell:
    return cell[0] + steps * MOVES[move][0], cell[1] + steps * MOVES[move][1]


def after_a_mistake(observation: Any, separator: str = "\n") -> Any:
    """Return the observation, behind a note that the action was not a move."""
    return NOT_A_MOVE + separator + observation if isinstance(observation, str) else [NOT_A_MOVE, observation]


def show(view: View, rows: Iterable[str], things: dict[str, Iterable[Cell]]) -> str:
    """Return a board as text: its rows, the coordinates of the things on it, or both."""
    lines = [] if view == "coordinates" else list(rows)
    if view != "grid":
        lines += [f"{name}: {', '.join(map(str, sorted(cells))) or 'none'}" for name, cells in things.items()]
    return "\n".join(lines)


def legend(view: View, size: int, symbols: str, colours: str) -> str:
    """Return the part of the instruction that explains this view."""
    coordinates = f"Positions are (row, column), from (0, 0) at the top left to ({size - 1}, {size - 1})."
    return {"grid": symbols, "coordinates": coordinates, "both": f"{symbols} {coordinates}", "image": colours}[view]


class Layer(NamedTuple):
    cells: Iterable[Cell]
    shape: Literal["tile", "square", "circle", "ring"]
    colour: str


def require_pillow() -> None:
    if find_spec("PIL") is None:
        raise missing_extra("env.view=image", "vision")


def draw(size: int, background: str, *layers: Layer) -> Any:
    """Return a PIL image of a square board. Later layers lie on top."""
    from PIL import Image, ImageDraw

    side = max(_SMALLEST_CELL, _SIDE // size)
    image = Image.new("RGB", (side * size, side * size), background)
    pen = ImageDraw.Draw(image)

    def box(cell: Cell, margin: float) -> tuple[int, int, int, int]:
        inset = round(margin * side)
        top = cell[0] * side
        left = cell[1] * side
        return left + inset, top + inset, left + side - 1 - inset, top + side - 1 - inset

    for row in range(size):
        for column in range(size):
            pen.rectangle(box((row, column), 0), outline="gray")
    for cells, shape, colour in layers:
        for cell in cells:
            if shape == "tile":
                pen.rectangle(box(cell, 0), colour, "gray")
            elif shape == "square":
                pen.rectangle(box(cell, 0.2), colour)
            elif shape == "circle":
                pen.ellipse(box(cell, 0.2), colour)
            else:
                pen.ellipse(box(cell, 0.05), outline=colour, width=max(2, side // 10))
    return image
