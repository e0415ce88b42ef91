"""Keep validation tasks out of training: generated ones by their hash, and a data set's by what they ask."""

import hashlib
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Generic, NamedTuple, TypeVar

from fastragen.data.images.pictures import PLACE, Picture, pixel_keys
from fastragen.data.messages import Observation, as_messages, pictures_of
from fastragen.errors import UserError

Board = TypeVar("Board")
Problem = TypeVar("Problem")

_HELD_OUT_ONE_IN = 5
_ATTEMPTS = 2000
# A wording is an instruction, and no question, if more rows than this have it, and also more than one in so many.
_MOST_COPIES = 4
_INSTRUCTION_ONE_IN = 10


class Question(NamedTuple):
    """What a row of a data set asks.

    Its `wordings` go from the barest, such as the user's words, to the fullest, such as all of its cells. Rows are
    compared by their images, and by the first wording that is not an instruction, which many rows share.
    """

    wordings: tuple[str, ...]
    pictures: tuple[Picture, ...]
    # Validation is drawn by this text's hash. Keep it as it is, or stored runs would be validated on trained rows.
    lot: str
    family: str | None = None  # rows that share it stay on one side of the split
    columns: tuple[tuple[str, ...], ...] = ()  # those of each wording that lists the row's cells


@dataclass(frozen=True)
class Split(Generic[Problem]):
    """A data set's problems, each side in a fixed shuffled order. Its questions have only the wording that counts."""

    train: list[Problem]
    val: list[Problem]
    trained: list[Question] = field(repr=False)  # of `train`, in its order
    held_out: list[Question] = field(repr=False)  # validation's, and those that are not trained on for their sake
    # The config's names for these columns, if it gives them. A warm start looks for them in its own data.
    family_column: str | None = None
    question_column: str | None = None


def is_validation(options: dict[str, Any] | None) -> bool:
    split = (options or {}).get("split", "train")
    if split not in ("train", "val"):
        raise ValueError(f"split must be 'train' or 'val', not {split!r}")
    return split == "val"


def draw_board(generate: Callable[[random.Random], Board | None], rng: random.Random, validation: bool) -> Board:
    """Generate until a board falls in the wanted split. Its repr decides the split, so no seed can cross over."""
    for _ in range(_ATTEMPTS):
        board = generate(rng)
        held_out = int.from_bytes(hashlib.sha256(repr(board).encode()).digest()) % _HELD_OUT_ONE_IN == 0
        if board is not None and held_out == validation:
            return board
    raise UserError(
        "The task's options leave too few tasks for both training and validation. Widen them, as with env.size."
    )


def question_of(problem: Any) -> Question:
    """Return a problem's `asked`, or else make it of the problem's `question`, its `family` and any `prompt`."""
    if (asked := getattr(problem, "asked", None)) is not None:
        return asked
    prompt = getattr(problem, "prompt", "") or problem.question
    family = None if problem.family == problem.question else problem.family
    return Question(wordings_of(prompt), tuple(pictures_of(prompt)), problem.family, family)


def wordings_of(prompt: Observation) -> tuple[str, ...]:
    """Return a prompt's text without its system messages, and then with them."""
    messages = as_messages(prompt)
    bare = [message for message in messages if message["role"] not in ("system", "developer")]
    return tuple(
        dict.fromkeys("\n".join(message["content"] for message in own) for own in (bare or messages, messages))
    )


def divide(source: str, problems: Sequence[Problem], val: Sequence[Problem] | float) -> Split[Problem]:
    """Split the problems. `val` is the share to hold out, or else the validation problems of another source."""
    count = len(problems)
    every = [*problems, *val] if isinstance(val, Sequence) else problems
    questions, keys = _told_apart(list(map(question_of, every)), count)
    chosen = list(range(count, len(every))) if isinstance(val, Sequence) else _drawn(questions, keys, val)
    marks = [{key, normalized(question.family or "") or key} for question, key in zip(questions, keys, strict=True)]
    seen = {mark for row in chosen for mark in marks[row]}
    kept = [row for row in range(count) if seen.isdisjoint(marks[row])]
    if not kept:
        raise UserError(
            f"Every question in {source} is used for validation. Add more that differ, or give other env.val_data. If "
            "the rows differ in another column than the question's, name it in env.question_column."
        )
    kept, chosen = (random.Random(0).sample(rows, len(rows)) for rows in (kept, chosen))
    held_out = [question for question, own in zip(questions, marks, strict=True) if not seen.isdisjoint(own)]
    trained = [questions[row] for row in kept]
    return Split([every[row] for row in kept], [every[row] for row in chosen], trained, held_out)


def leave_out(split: Split[Any], held_out: Sequence[Question]) -> int:
    """Take another data set's held-out questions out of this one's training, in place. Return how many rows went."""
    count = len(split.trained)
    _, keys = _told_apart([*split.trained, *held_out], count)
    # Two data sets may number their families alike, so a family counts only where it is the other's question.
    asked = set(keys[count:])
    related = asked | {normalized(question.family) for question in held_out if question.family}
    stays = [
        key not in related and (question.family is None or normalized(question.family) not in asked)
        for question, key in zip(split.trained, keys, strict=False)
    ]
    split.held_out.extend(question for question, own in zip(split.trained, stays, strict=True) if not own)
    split.train[:] = compress(split.train, stays)
    split.trained[:] = compress(split.trained, stays)
    return count - len(split.train)


def normalized(text: str) -> str:
    return " ".join(text.lower().split())


def _told_apart(questions: list[Question], count: int) -> tuple[list[Question], list[str]]:
    """Return each question with the one wording that counts, and a key that it shares with those that ask the same.

    The first `count` questions show which wordings are instructions.
    """
    texts = [[normalized(wording.replace(PLACE, " ")) for wording in question.wordings] for question in questions]
    # Decoding is slow, and a question whose words no other has is told apart by those.
    uses = Counter(own[0] for own in texts)
    compared = [question.pictures if uses[own[0]] > 1 else () for question, own in zip(questions, texts, strict=True)]
    pixels = pixel_keys(picture for pictures in compared for picture in pictures)
    keys = [
        ["\n".join([text, *(pixels[picture] for picture in pictures)]) for text in own]
        for own, pictures in zip(texts, compared, strict=True)
    ]
    copies = Counter(key for own in keys[:count] for key in set(own))
    most = min(max(_MOST_COPIES, count // _INSTRUCTION_ONE_IN), max(1, count - 1))
    levels = [next((level for level, key in enumerate(own) if copies[key] <= most), -1) for own in keys]
    return (
        [own._replace(wordings=(own.wordings[level],)) for own, level in zip(questions, levels, strict=True)],
        [own[level] for own, level in zip(keys, levels, strict=True)],
    )


def _drawn(questions: list[Question], keys: list[str], share: float) -> list[int]:
    """Return the rows to hold out. Lots are drawn in the order of their hash, so that of the rows does not matter.

    Each brings with it the lots of its copies, and those count towards the share.
    """
    lots = [normalized(question.lot) for question in questions]
    keys_by_lot = defaultdict(list)
    lots_by_key = defaultdict(list)
    for question, key, lot in zip(questions, keys, lots, strict=True):
        if question.family is None:
            keys_by_lot[lot].append(key)
            lots_by_key[key].append(lot)
    order = sorted(set(lots), key=lambda lot: hashlib.sha256(lot.encode(errors="replace")).digest())
    chosen: set[str] = set()
    for lot in order:
        if len(chosen) >= max(1, round(share * len(order))):
            break
        chosen.update([lot], *(lots_by_key.pop(key, ()) for key in keys_by_lot[lot]))
    return [row for row, lot in enumerate(lots) if lot in chosen]
