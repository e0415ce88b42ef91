"""A task made of a data file, in which the model's answer ends the episode and the user's functions score it."""

import logging
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fastragen.config.schema import Name
from fastragen.data.cells import is_blank
from fastragen.data.images.cells import ImageCells
from fastragen.data.messages import Observation
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.task.data import DataTask, prompt_reader, whole_text
from fastragen.envs.task.splits import Question

logger = logging.getLogger(__name__)

ImageColumn = Name | Literal[False] | None
Step = tuple[str, float, bool, bool, dict[str, Any]]


class Problem(NamedTuple):
    question: str
    family: str
    row: dict[str, Any]
    prompt: Observation = ""
    asked: Question | None = None  # where the prompt does not say, as the user's code reads the row


@dataclass
class DatasetTask(DataTask[Problem]):
    """The task `dataset`. It gives no reward itself: `env.reward` does."""

    max_actions = 1

    instruction: str = ""
    question_column: Name | None = None
    family_column: Name | None = None
    image_column: ImageColumn = None
    # Set for tools, and for TRL's or verl's rewards. Their data often has a leftover `question` beside its `prompt`.
    _prefers_prompt: bool = False

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Observation, dict[str, Any]]:
        self.problem = self.draw(seed, options)
        return self.problem.prompt or self.problem.question, {"instruction": self.instruction}

    def step(self, action: str) -> Step:
        return "Done.", 0.0, True, False, {}

    def read(self, table: Table) -> list[Problem]:
        usual = ("prompt", "question") if self._prefers_prompt else ("question", "prompt")
        column = table.column("question_column", self.question_column, *usual, "query", "problem")
        family = self.family_column and table.column("family_column", self.family_column)
        read_prompt = prompt_reader(table, column, is_chosen=self.question_column is not None)
        images = ImageCells(table, self.image_column)
        answer = _required_answer(table)

        def problem(row: Row) -> Problem:
            if answer is not None and is_blank(row.cells.get(answer)):
                raise row.error(
                    f"{answer!r} is blank. Fill it, or remove the row if it is no question. If some questions are "
                    "meant to have none, rename the column, or save the file as JSON Lines."
                )
            prompt = images.add_to(row, read_prompt(row))
            question = whole_text(prompt)
            return Problem(question, row.text(family) if family else question, row.cells, prompt)

        return table.each(problem)


def _required_answer(table: Table) -> str | None:
    """Return the column of answers, if every row must fill it.

    In a sheet, a row without an answer may be a footer or a heading. Other formats hold only rows, and data for several
    reward functions leaves answers out on purpose, so there it gets a notice.
    """
    answer = table.find("answer", "answers", "solution", "ground_truth", "target", "label")
    if answer is None or not (blank := [row for row in table.rows if is_blank(row.cells.get(answer))]):
        return None
    if table.is_sheet and len(blank) < len(table.rows):
        return answer
    logger.warning(
        "%s has no %r in %d of its rows, first in %s. The reward functions get these rows as they are.",
        *(table.source, answer, len(blank), blank[0].place),
    )
    return None
