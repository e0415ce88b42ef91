"""A task made of a data file, in which the model's answer ends the episode and the user's functions score it."""

import inspect
import logging
from collections.abc import Awaitable
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from fastragen.config import Importable, Name, Number
from fastragen.config.objects import name_of
from fastragen.data.cells import is_blank
from fastragen.data.image_cells import ImageCells
from fastragen.data.messages import Observation
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.common.data_task import DataTask, prompt_reader, shared, whole_text
from fastragen.envs.common.extras import Extras
from fastragen.envs.common.splits import Question
from fastragen.errors import UserError

logger = logging.getLogger(__name__)

ImageColumn = Name | Literal[False] | None
Step = tuple[str, float, bool, bool, dict[str, Any]]


class Problem(NamedTuple):
    question: str
    family: str
    row: dict[str, Any]
    prompt: Observation = ""
    asked: Question | None = None  # where the prompt does not say, as the user's code reads the row


class _Asking(DataTask[Problem]):
    max_actions = 1
    usual_columns: ClassVar[tuple[str, ...]] = ("question", "prompt", "query", "problem")

    instruction: str
    question_column: str | None
    family_column: str | None
    image_column: ImageColumn

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Observation, dict[str, Any]]:
        self.problem = self.draw(seed, options)
        return self.problem.prompt or self.problem.question, {"instruction": self.instruction}

    def read(self, table: Table) -> list[Problem]:
        column = table.column("question_column", self.question_column, *self.usual_columns)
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


@dataclass
class Questions(_Asking):
    """The task `dataset`. It gives no reward itself: `env.reward` does."""

    instruction: str = ""
    question_column: Name | None = None
    family_column: Name | None = None
    image_column: ImageColumn = None

    def step(self, action: str) -> Step:
        return "Done.", 0.0, True, False, {}


class Prompts(Questions):
    """`dataset` with tools, or with TRL's or verl's rewards. Those read `prompt`, whatever other columns are left."""

    usual_columns = ("prompt", "question", "query", "problem")


@dataclass
class Dataset(_Asking):
    """`dataset` for programs that call `step` themselves, or that build on this class. It scores each answer there."""

    reward: Importable = field(kw_only=True)
    instruction: str = ""
    success_reward: Number = 1.0
    blocking: bool = False
    question_column: Name | None = None
    family_column: Name | None = None
    image_column: ImageColumn = None

    def __post_init__(self) -> None:
        self.function = shared(f"reward of {self}", self._find_function)
        super().__post_init__()
        self.blocking |= inspect.iscoroutinefunction(self.function)

    def step(self, action: str) -> Step | Awaitable[Step]:
        reward = self.function(action, deepcopy(self.problem.row))  # other episodes share the row
        return self._ending_later(reward) if inspect.isawaitable(reward) else self._ending(reward)

    def _find_function(self) -> Any:
        rewards = Extras({"reward": self.reward}, "env").rewards
        if [sorted(reward.takes.values()) for reward in rewards] != [["answer", "row"]]:
            raise UserError(f"env.reward: {name_of(self.reward)} must be a function of two arguments, (answer, row).")
        return rewards[0].function

    async def _ending_later(self, reward: Awaitable[Any]) -> Step:
        return self._ending(await reward)

    def _ending(self, reward: Any) -> Step:
        if not isinstance(reward, Real | np.bool_):
            raise TypeError(f"{name_of(self.reward)} must return a number or a bool, not {reward!r:.60}")
        return "Done.", float(reward), True, False, {"success": float(reward) >= self.success_reward}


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
