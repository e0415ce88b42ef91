"""The task `math`: its episodes, and reading the expected result from a data set's row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fastragen.config.schema import Name
from fastragen.data.images.cells import ImageCells
from fastragen.data.messages import Observation
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.dataset import ImageColumn
from fastragen.envs.math.final_answer import count_words, final_answer
from fastragen.envs.math.judge import is_right
from fastragen.envs.math.units import unit_named
from fastragen.envs.task.data import DataTask, prompt_reader, whole_text

INSTRUCTION = "Solve the math problem. Your answer is the final result alone."
RETRY = "That is not correct. Try again."

# As pandas and spreadsheets write a missing value, or a solution that ends in an empty box or marker.
_MISSING = re.compile(r"nan|#?n/a|#[a-z/0]+[!?]|\[\s*\]|.*\\boxed\{\s*\}\W*|[^#]*####", re.I | re.S)
_WITH_DECIMAL_COMMA = re.compile(r"([^\d,.(\[{]*)(\d{1,3}(?:\.\d{3})+|\d+)(?:,(\d+))?([^\d,]*)")


class Problem(NamedTuple):
    question: str
    answer: str
    family: str
    row: dict[str, Any] = {}  # noqa: RUF012, as it is never changed
    prompt: Observation = ""
    as_decimal: str | None = None  # 1.25 for the answer 1,25, which may be a number or a list


@dataclass
class Math(DataTask[Problem]):
    """Answer a maths question. The reward is 1 for the right answer, halved for each retry."""

    max_actions = 1
    needs_history = True  # a retry does not repeat the question

    question_column: Name | None = None
    answer_column: Name | None = None
    family_column: Name | None = None
    image_column: ImageColumn = None

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Observation, dict[str, Any]]:
        self.problem = self.draw(seed, options)
        self.retries = 0
        if isinstance(self.problem.prompt, list):  # messages say for themselves how to answer
            return self.problem.prompt, {}
        return self.problem.prompt or self.problem.question, {"instruction": INSTRUCTION}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        results = filter(None, (self.problem.answer, self.problem.as_decimal))
        if any(is_right(result, action, self.problem.question) for result in results):
            return "Correct.", 0.5**self.retries, True, False, {"success": True}
        self.retries += 1
        return RETRY, 0.0, False, False, {"success": False}

    def read(self, table: Table) -> list[Problem]:
        question = table.column("question_column", self.question_column, "question", "query", "problem", "prompt")
        usual_answers = "answer", "final_answer", "response", "solution", "reward_model.ground_truth", "ground_truth"
        answer = table.column("answer_column", self.answer_column, *usual_answers)
        read_prompt = prompt_reader(table, question, is_chosen=self.question_column is not None)
        family = table.find("original_question")
        if self.family_column is not None:
            family = table.column("family_column", self.family_column)
        images = ImageCells(table, self.image_column)

        def problem(row: Row) -> Problem:
            prompt = images.add_to(row, read_prompt(row))
            text = whole_text(prompt)
            result = _read_result(row, answer, text)
            return Problem(
                text, result, str(row.cells[family]) if family and row.has(family) else text, row.cells, prompt
            )

        problems = table.each(problem)
        decimals = _decimal_comma_readings([problem.answer for problem in problems])
        return [problem._replace(as_decimal=decimals.get(problem.answer)) for problem in problems]


def _read_result(row: Row, column: str, question: str) -> str:
    """Return the result in a row's cell, which holds a result, a worked solution, or a list of one of those."""
    cell = _without_list(row, column).text(column)
    result = _result_in(cell)
    if not result or _MISSING.fullmatch(cell) or _MISSING.fullmatch(result):
        raise row.error(f"there is no result at the end of {column!r}.")
    if re.fullmatch(r"\d[\d.,]*-", result):  # as accounting programs write a negative number
        return "-" + result[:-1]
    return _with_plain_unit(result, question)


def _decimal_comma_readings(results: Sequence[str]) -> dict[str, str]:
    """Return the number that each result would be if its comma were a decimal one, as in 1,25.

    That is none if no result looks so, or if the others show that a comma separates items: they hold lists or LaTeX.
    """
    numbers = {result: _WITH_DECIMAL_COMMA.fullmatch(result) for result in results if re.search(r"[.,\\]", result)}
    has_lists = any(re.search(r"\d,[^,]*,(?!\d{3})|\d,[-\d]+\.|\\[a-z]", result) for result in numbers)
    if has_lists or not any(number and number[3] and len(number[3]) != 3 for number in numbers.values()):
        return {}
    return {
        result: f"{number[1]}{number[2].replace('.', '')}.{number[3] or 0}{number[4]}"
        for result, number in numbers.items()
        if number
    }


def _result_in(cell: str) -> str:
    """Return the answer of a worked solution, found as in a reply. Any other cell is the result as it stands."""
    _, marker, label = cell.rpartition("The answer is:")
    if marker:  # MetaMathQA's label, which counts over any box in the working
        cell = f"Answer: {label}"
    answer = final_answer(cell)
    text = answer.statement if answer.is_marked else cell
    words = count_words(text)
    is_prose = words >= 5 or (words >= 2 and re.search(r"=|\. |\n| is ", text) is not None)
    return answer.value if is_prose and answer.value else text


def _with_plain_unit(result: str, question: str) -> str:
    """Write the m of 5m as a unit if the question speaks of metres, and has no variable m. Likewise for other units."""
    quantity = re.fullmatch(r"(-?[\d.,]+) ?([A-Za-z])", result)
    if quantity is None or (unit := unit_named(quantity[2])) is None:
        return result
    letter = quantity[2]
    without_quantities = re.sub(rf"\d ?{letter}\b(?! ?[-+*/^=$\\])", " ", question)
    is_variable = re.search(rf"(?<![A-Za-z'\u2019]){letter}(?![A-Za-z])", without_quantities) is not None
    is_named = any(unit_named(word) == unit for word in re.findall("[A-Za-z]+", question))
    return rf"{quantity[1]} \text{{{letter}}}" if is_named and not is_variable else result


def _without_list(row: Row, column: str) -> Row:
    """Return the row with a list of one in this column replaced by its item."""
    cell = row.cells.get(column)
    if isinstance(cell, str):
        # Only quotes tell a list from an interval, such as [1, 2].
        if python_list := re.fullmatch(r"\s*\[\s*('.*')\s*\]\s*", cell, re.S):  # as pandas saves it
            cell = [item.replace("\\\\", "\\") for item in re.findall(r"'([^']*)'", python_list[1])]
        elif re.fullmatch(r'\s*\[\s*".*"\s*\]\s*', cell, re.S):
            cell = row.nested(column)
    if not isinstance(cell, list):
        return row
    if len(cell) != 1:
        raise row.error(
            f"{column!r} is a list of {len(cell)} results, and must be one. "
            'Write a result that has several parts as one text, such as "1, 2".'
        )
    return replace(row, cells={**row.cells, column: cell[0]})
