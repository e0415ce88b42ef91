"""The study's task in words: what the warm start is taught to say, and whether a reasoning still says it."""

import random
import re
from statistics import fmean

from fastragen.envs.grid import MOVES, Cell, moved
from fastragen.rollout.protocol import ANSWER, END_ANSWER, END_THINK, SEPARATOR

# The script picks one of each at random, so that reasoning varies for one prompt too.
WORDINGS = (
    ("I am at", "Starting at", "I stand on", "Here is"),
    (", holes at", ", avoid", ", mind", ", keep off"),
    (", so go.", ", now walk.", ", then cross.", ", onward."),
)


def script(board: str, rng: random.Random) -> str:
    """What follows `<think>`: where the player and the holes are, and then a shortest safe path."""
    (start,), (goal,), holes = (_cells(board, kind) for kind in "PGO")
    distances, frontier, safe = {goal: 0}, [goal], _cells(board, "_P")
    for cell in frontier:
        for neighbour in (moved(cell, move) for move in MOVES):
            if neighbour in safe and neighbour not in distances:
                distances[neighbour] = distances[cell] + 1
                frontier.append(neighbour)
    path, cell = [], start
    while cell != goal:
        path.append(rng.choice([move for move in MOVES if distances.get(moved(cell, move)) == distances[cell] - 1]))
        cell = moved(cell, path[-1])
    opening, warning, closing = map(rng.choice, WORDINGS)
    reasoning = f"{opening}{name(start)}{warning}{''.join(map(name, holes))}{closing}"
    return f"{reasoning}{END_THINK}{ANSWER}{''.join(move + SEPARATOR for move in path)}{END_ANSWER}"


def grounding(boards: list[str], replies: list[str]) -> float:
    """How much better the cells that a reasoning names fit its own lake than any of these, by Jaccard's index.

    It reads the text and no log-prob, so it can judge the alarm.
    """
    named = [set(re.findall(r" [A-Z]\d", reply.partition(END_THINK)[0])) for reply in replies]
    true = [set(map(name, _cells(board, "PO"))) for board in boards]
    fits = [[len(said & cells) / len(said | cells) for cells in true] for said in named]
    return fmean(row[own] - fmean(row) for own, row in enumerate(fits))


def name(cell: Cell) -> str:
    return f" {chr(ord('A') + cell[1])}{cell[0] + 1}"


def _cells(board: str, kinds: str) -> list[Cell]:
    rows = board.splitlines()
    return [(row, column) for row, tiles in enumerate(rows) for column, tile in enumerate(tiles) if tile in kinds]
