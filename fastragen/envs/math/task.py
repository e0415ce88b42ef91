"""Math questions with retries, judged by math-verify."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fastragen.config.schema import Name
from fastragen.data.images.cells import ImageCells
from fastragen.data.messages import Observation
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.dataset import ImageColumn
from fastragen.envs.math.answers import is_right
from fastragen.envs.math.results import decimal_comma_readings, read_result
from fastragen.envs.task.data import DataTask, prompt_reader, whole_text

INSTRUCTION = "Solve the math problem. Your answer is the final result alone."
RETRY = "That is not correct. Try again."


class Problem(NamedTuple):
    question: str
    answer: str
    family: str
    row: dict[str, Any] = {}  # noqa: RUF012, as it is never changed
    prompt: Observation = ""
    as_decimal: str | None = None  # of an answer such as 1,25, which may be a number or a list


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
            result = read_result(row, answer, text)
            return Problem(
                text, result, str(row.cells[family]) if family and row.has(family) else text, row.cells, prompt
            )

        problems = table.each(problem)
        decimals = decimal_comma_readings([problem.answer for problem in problems])
        return [problem._replace(as_decimal=decimals.get(problem.answer)) for problem in problems]
