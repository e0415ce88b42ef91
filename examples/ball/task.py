"""Say which way a ball lies from the middle of a picture. The text is the same in every task."""

import random
from typing import Any

from PIL import Image, ImageDraw

SIDE = 256
DIRECTIONS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
# Validation has other colours, so none of its pictures is trained on.
COLOURS = {"train": ["red", "blue", "green", "black"], "val": ["orange", "purple", "brown", "teal", "navy", "gray"]}


class Ball:
    """There are few pictures, since encoding one takes a CPU longer than all else that is done with it."""

    max_actions = 1

    def __init__(self, blank: bool = False) -> None:
        """`blank` leaves the ball out, as a control: the answers and their rewards stay the same."""
        self.blank = blank

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        colours = COLOURS[options.get("split", "train")]
        self.direction = list(DIRECTIONS)[seed % 4]
        colour = colours[seed // 4 % len(colours)]
        rng = random.Random(f"{self.direction} {colour}")
        x, y = (SIDE * (0.5 + 0.35 * step + rng.uniform(-0.04, 0.04)) for step in DIRECTIONS[self.direction])
        picture = Image.new("RGB", (SIDE, SIDE), "white")
        if not self.blank:
            ImageDraw.Draw(picture).circle((x, y), SIDE * rng.uniform(0.07, 0.11), colour)
        return [picture, "Which way is the ball: up, down, left or right?"], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_right = action.strip(" .").lower() == self.direction
        return "", float(is_right), True, False, {"success": is_right}
