"""The study's task in words: what the warm start is taught to say, and whether a reasoning still says it."""

import random
import re
from statistics import fmean

from fastragen.envs.grids import MOVES, Cell, moved
from fastragen.rollout.formats.tags import ANSWER, END_ANSWER, END_THINK, SEPARATOR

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


def accuracy(boards: list[str], replies: list[str]) -> float:
    """The mean overlap of the cells that a reasoning names with its lake's start and holes, by Jaccard's index."""
    return fmean(fits[board] for board, fits in zip(boards, _fits(boards, replies), strict=True))


def grounding(boards: list[str], replies: list[str]) -> float:
    """How often those cells fit the reasoning's own lake best, from 0 at chance to 1. Ties share the credit.

    It reads the text and no log-prob, so it can judge the alarm.
    """
    credits, chance = [], 1 / len(set(boards))
    for board, fits in zip(boards, _fits(boards, replies), strict=True):
        best = [other for other, fit in fits.items() if fit == max(fits.values())]
        credits.append((board in best) / len(best))
    return (fmean(credits) - chance) / (1 - chance)


def name(cell: Cell) -> str:
    return f" {chr(ord('A') + cell[1])}{cell[0] + 1}"


def _cells(board: str, kinds: str) -> list[Cell]:
    rows = board.splitlines()
    return [(row, column) for row, tiles in enumerate(rows) for column, tile in enumerate(tiles) if tile in kinds]


def _fits(boards: list[str], replies: list[str]) -> list[dict[str, float]]:
    named = [set(re.findall(r" [A-Z]\d", reply.partition(END_THINK)[0])) for reply in replies]
    true = {board: set(map(name, _cells(board, "PO"))) for board in boards}
    return [{board: len(said & cells) / len(said | cells) for board, cells in true.items()} for said in named]
