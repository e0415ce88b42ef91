"""Countdown: reach a target with arithmetic, using each given number once."""

import ast
import operator
import random
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from fastragen.config.schema import Integer, Name
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.task.data import DataTask
from fastragen.envs.task.splits import draw_board, is_validation
from fastragen.errors import UserError

INSTRUCTION = (
    "Reach the target with + - * / and parentheses, using each of the numbers exactly once. "
    "Your answer is the expression alone, such as (1 + 2) * 3."
)
LONGEST_EXPRESSION = 300

_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_PLAIN_SIGNS = str.maketrans("×÷−", "*/-")


class Puzzle(NamedTuple):
    numbers: tuple[int, ...]
    target: int

    @property
    def question(self) -> str:
        return f"Numbers: {', '.join(map(str, self.numbers))}\nTarget: {self.target}"

    @property
    def family(self) -> str:
        return f"{sorted(self.numbers)} {self.target}"


@dataclass
class Countdown(DataTask[Puzzle]):
    """Combine numbers to reach a target. The reward is 1 for it, and 0.1 for another value from the right numbers."""

    max_actions = 1

    data: Name | None = None  # type: ignore[assignment]  # without it, puzzles are generated
    numbers: Annotated[Integer, Field(ge=2, le=10)] = 4
    largest: Annotated[Integer, Field(ge=5, le=10**6)] = 100
    numbers_column: Name | None = None
    target_column: Name | None = None

    def __post_init__(self) -> None:
        if self.data is not None:
            super().__post_init__()
        elif self.val_data is not None:
            raise UserError("env.val_data needs env.data. Without either, puzzles are generated.")

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        if self.data is None:
            rng = random.Random(seed)
            numbers, target = draw_board(self._generate, rng, is_validation(options))
            self.puzzle = Puzzle(tuple(rng.sample(numbers, len(numbers))), target)
        else:
            self.puzzle = self.draw(seed, options)
        return self.puzzle.question, {"instruction": INSTRUCTION}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if (expression := _parse(action)) is None:
            return "That is not an expression.", 0.0, True, False, {"success": False}
        used: list[Any] = [node.value for node in ast.walk(expression) if isinstance(node, ast.Constant)]
        if sorted(used) != sorted(self.puzzle.numbers):
            return "Those are not the numbers.", 0.0, True, False, {"success": False}
        try:
            solved = _value(expression) == self.puzzle.target
        except ZeroDivisionError:
            solved = False
        return (
            "Correct." if solved else "That is not the target.",
            1.0 if solved else 0.1,
            True,
            False,
            {"success": solved},
        )

    def read(self, table: Table) -> list[Puzzle]:
        numbers = table.column("numbers_column", self.numbers_column, "nums", "numbers")
        target = table.column("target_column", self.target_column, "target")
        return table.each(lambda row: Puzzle(_numbers(row, numbers), _whole(row, target, row.text(target))))

    def _generate(self, rng: random.Random) -> Puzzle | None:
        """Combine the numbers at random. They are sorted, so that a reordering cannot cross the split."""
        numbers = sorted(rng.randint(1, self.largest) for _ in range(self.numbers))
        values = [Fraction(number) for number in numbers]
        while len(values) > 1:
            rng.shuffle(values)
            operation = rng.choice(list(_OPERATIONS.values()))
            left = values.pop()
            right = values.pop()
            if operation is operator.truediv and right == 0:
                return None
            values.append(operation(left, right))
        whole = values[0].denominator == 1 and 1 <= values[0] <= self.largest
        return Puzzle(tuple(numbers), int(values[0])) if whole else None


def _parse(answer: str) -> ast.expr | None:
    """Parse an arithmetic expression.

    Python's parser builds the tree, and nothing runs it. A closing `= 24` is ignored.
    """
    if len(answer) > LONGEST_EXPRESSION:
        return None
    found = re.fullmatch(r"([-+*/() 0-9]+)(= ?-?[0-9]+)?", " ".join(answer.translate(_PLAIN_SIGNS).split()))
    try:
        tree = ast.parse(found[1] if found else "", mode="eval").body
    except SyntaxError:
        return None
    allowed = (ast.Constant, ast.BinOp, ast.UnaryOp, ast.USub, *_OPERATIONS)
    return tree if all(isinstance(node, allowed) for node in ast.walk(tree)) else None


def _value(node: Any) -> Fraction:
    if isinstance(node, ast.BinOp):
        return _OPERATIONS[type(node.op)](_value(node.left), _value(node.right))
    return -_value(node.operand) if isinstance(node, ast.UnaryOp) else Fraction(node.value)


def _numbers(row: Row, column: str) -> tuple[int, ...]:
    """Read a row's numbers from a list, or from text such as `[3, 7]`, `3,7` or `[3 7]`."""
    cell = row.cells.get(column)
    parts = cell if isinstance(cell, list) else re.split(r"[\s,;]+", row.text(column).strip("[]() "))
    numbers = tuple(_whole(row, column, str(part)) for part in parts)
    if not 2 <= len(numbers) <= 10 or min(numbers) < 0:
        raise row.error(f"{column!r} must list 2 to 10 numbers, none negative, not {cell!r:.60}.")
    return numbers


def _whole(row: Row, column: str, text: str) -> int:
    if not re.fullmatch(r"-?(0|[1-9]\d{0,14}|[1-9]\d{0,2}([,\s]\d{3}){1,4})(\.00?)?", text):
        raise row.error(f"{column!r} holds {text!r:.60}, which is not a whole number such as 1000 or 1,000.")
    return int(re.sub(r"[,\s]|\..*", "", text))
