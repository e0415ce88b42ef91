"""Draw a board for `view: image`."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

from fastragen.envs.common.grid import Cell
from fastragen.errors import missing_extra

_SIDE = 336  # pixels, which is 144 tokens to Qwen2.5-VL
_SMALLEST_CELL = 24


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
