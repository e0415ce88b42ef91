"""Say which team a ball belongs to. The text is always the same, and only rewards tell that a team is a colour."""

import random
from typing import Any

from PIL import Image, ImageDraw

SIDE = 256
TEAMS = ("red", "blue", "green", "yellow")
# There are few pictures, since encoding one takes a CPU longer than all else that is done with it.
PICTURES = {"train": 16, "val": 24}


class Ball:
    max_actions = 1
    task_counts = PICTURES

    def __init__(self, blank: bool = False) -> None:
        """`blank` leaves the ball out, as a control: the right answers stay the same."""
        self.blank = blank

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        split = options.get("split", "train")
        self.team = TEAMS[seed % len(TEAMS)]
        rng = random.Random(f"{split} {seed % PICTURES[split]}")
        picture = Image.new("RGB", (SIDE, SIDE), "white")
        if not self.blank:
            centre = rng.uniform(0.3, 0.7) * SIDE, rng.uniform(0.3, 0.7) * SIDE
            ImageDraw.Draw(picture).circle(centre, rng.uniform(0.2, 0.3) * SIDE, self.team)
        return [picture, "Which team is this?"], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_right = action.strip().lower().startswith(self.team)
        return "", float(is_right), True, False, {"success": is_right}
