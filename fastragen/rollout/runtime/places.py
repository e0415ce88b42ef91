"""Decide which of the coroutines that are waiting to start is next, within `rollout.max_active`."""

from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from fastragen.rollout.runtime.waits import Coroutine, Gather


@dataclass(eq=False)
class Line:
    """The coroutines of one `Gather`."""

    gather: Gather
    asker: Any
    waiting: deque[tuple[int, Coroutine]] = field(default_factory=deque)
    running: int = 0
    longest_wait: float = 0.0


class Places:
    """The batch that a step waits for comes first, and then the others from the oldest on."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.lines: list[Line] = []
        self.playing = 0  # episodes

    @property
    def are_all_taken(self) -> bool:
        """Whether an episode is waiting for a place."""
        return any(line.waiting for line in self.lines if line.gather.group_of)

    def take(self) -> tuple[Line, int, Coroutine] | None:
        is_held_up = False
        for line in sorted((line for line in self.lines if line.waiting), key=_turn):
            is_of_episodes = line.gather.group_of is not None
            if is_of_episodes and (is_held_up := is_held_up or self._needed(line) > self.count - self.playing):
                continue
            if line.running < self.count:
                line.running += 1
                self.playing += is_of_episodes
                return line, *line.waiting.popleft()
        return None

    def give_back(self, line: Line) -> None:
        line.running -= 1
        self.playing -= line.gather.group_of is not None

    def _needed(self, line: Line) -> int:
        """Ahead of its step a group starts as a whole, as episodes that began under other weights differ for that."""
        group_of = line.gather.group_of
        if group_of is None or not line.gather.standing.is_ahead:
            return 1
        group = group_of(line.waiting[0][0])
        return sum(1 for _ in takewhile(lambda entry: group_of(entry[0]) == group, line.waiting))


def _turn(line: Line) -> tuple[bool, int]:
    return line.gather.standing.is_ahead, line.gather.standing.age
