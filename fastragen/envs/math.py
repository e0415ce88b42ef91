"""Math questions with retries, judged by math-verify."""

import hashlib
import logging
import random
from functools import cache
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from fastragen.config import Name, Number
from fastragen.envs.answers import final_result, is_ambiguous, same_answer
from fastragen.envs.data import Row, read_rows
from fastragen.envs.splits import is_validation
from fastragen.errors import UserError

INSTRUCTION = "Solve the math problem. Your answer is the final result alone."
RETRY = "That is not correct. Try again."


class Problem(NamedTuple):
    question: str
    answer: str
    family: str  # rephrasings of one question share this, and stay on one side of the split


class Columns(NamedTuple):
    question: str | None
    answer: str | None
    family: str | None


class Math:
    """1 for the right answer, halved for each retry."""

    max_actions = 1
    needs_history = True  # a retry does not repeat the question

    def __init__(
        self,
        data: Name,
        val_data: Name | None = None,
        val_share: Annotated[Number, Field(gt=0, lt=1)] = 0.1,
        subset: Name | None = None,
        split: Name = "train",
        val_split: Name = "test",
        question_column: Name | None = None,
        answer_column: Name | None = None,
        family_column: Name | None = None,
    ) -> None:
        columns = Columns(question_column, answer_column, family_column)
        self.train, self.val = _load(data, val_data, val_share, subset, split, val_split, columns)

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        problems = self.val if is_validation(options) else self.train
        self.problem = problems[seed % len(problems)]  # so consecutive seeds visit each once before any comes again
        self.retries = 0
        return self.problem.question, {"instruction": INSTRUCTION}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if same_answer(self.problem.answer, action):
            return "Correct.", 0.5**self.retries, True, False, {"success": True}
        self.retries += 1
        return RETRY, 0.0, False, False, {"success": False}


@cache
def _load(
    data: str, val_data: str | None, val_share: float, subset: str | None, split: str, val_split: str, columns: Columns
) -> tuple[list[Problem], list[Problem]]:
    problems = _problems(data, read_rows(data, subset, split), columns)
    if val_data is None:
        families = sorted({p.family for p in problems}, key=lambda family: hashlib.sha256(family.encode()).digest())
        held_out = set(families[: max(1, round(val_share * len(families)))])
        val = [problem for problem in problems if problem.family in held_out]
    else:
        val = _problems(val_data, read_rows(val_data, subset, val_split), columns)
    seen = {problem.family for problem in val} | {_normalized(problem.question) for problem in val}
    train = [p for p in problems if p.family not in seen and _normalized(p.question) not in seen]
    if not train:
        raise UserError(f"Every question in {data} is used for validation. Add more, or give other env.val_data.")
    if val_data is not None and len(train) < len(problems):
        logging.getLogger(__name__).warning(
            "%d rows of %s are also validation questions, and are not trained on.", len(problems) - len(train), data
        )
    return random.Random(0).sample(train, len(train)), random.Random(0).sample(val, len(val))


def _problems(source: str, rows: list[Row], columns: Columns) -> list[Problem]:
    question = _column(source, rows, "question_column", columns.question, ("question", "query", "problem"))
    answer = _column(source, rows, "answer_column", columns.answer, ("answer", "response", "solution"))
    family = "original_question"
    if columns.family is not None:
        family = _column(source, rows, "family_column", columns.family, ())
    problems = []
    for number, row in enumerate(rows, 1):
        text, solution = (_cell(source, number, row, column) for column in (question, answer))
        if not (result := final_result(solution)):
            raise UserError(f"{source}, row {number}, has no result at the end of {answer!r}.")
        problems.append(Problem(text, result, _normalized(text if row.get(family) in (None, "") else str(row[family]))))
    if unclear := [(number, p.answer) for number, p in enumerate(problems, 1) if is_ambiguous(p.answer)]:
        logging.getLogger(__name__).warning(
            "%s has %d results, such as %r in row %d, that will not be read as one number. "
            "If they are, write them with a decimal point and a leading minus.",
            *(source, len(unclear), unclear[0][1], unclear[0][0]),
        )
    return problems


def _column(source: str, rows: list[Row], option: str, chosen: str | None, usual: tuple[str, ...]) -> str:
    wanted = usual if chosen is None else (chosen,)
    present = list(dict.fromkeys(column for row in rows for column in row))
    for name in wanted:
        if alike := [column for column in present if column.strip().lower() == name.lower()]:
            return name if name in alike else alike[0]
    raise UserError(
        f"{source} has no column {' or '.join(map(repr, wanted))}. Set env.{option} to one of: {', '.join(present)}. "
        "A CSV file's first line must hold the column names."
    )


def _cell(source: str, number: int, row: Row, column: str) -> str:
    value = row.get(column)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value or not str(value).strip():
        raise UserError(f"{source}, row {number}: {column!r} must be text or a number, not {value!r:.60}.")
    return str(value).strip()


def _normalized(question: str) -> str:
    return " ".join(question.lower().split())
