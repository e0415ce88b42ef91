"""One of reasoning-gym's generated data sets (Stojanovski et al. 2025)."""

import inspect
import logging
import random
import re
from functools import cache, partial
from typing import Any

from fastragen.config.schema import Name
from fastragen.envs.task.data import shared
from fastragen.envs.task.splits import draw_board, is_validation
from fastragen.errors import UserError, missing_extra, suggest

try:
    from reasoning_gym.factory import DATASETS, create_dataset
except ImportError:
    raise missing_extra("The reasoning_gym task", "reasoning-gym") from None

LONGEST_ANSWER = 10_000

_SIZE = 2**31
# These build or check their rows by their size. The rest make any row on request.
_SIZED = ("acre", "gsm_symbolic", "list_functions", "word_ladder")
_FUNCTIONS = re.compile(r"\b(a?(sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|pi|Integral)\b")
_SMALL_POWER = re.compile(r"\*\* *(\d{1,2}\b|\(-?\d{1,2}(/\d{1,2})?\))(?! *\*\*)")


class ReasoningGym:
    max_actions = 1

    def __init__(self, dataset: Name, options: dict[str, Any] | None = None) -> None:
        if dataset not in DATASETS:
            raise UserError(f"env.dataset: reasoning-gym has no {dataset!r}. {suggest(dataset, sorted(DATASETS))}")
        if taken := (options or {}).keys() & {"seed", "size"}:
            raise UserError(f"env.options.{min(taken)} is set by the trainer. Remove it.")
        self.name = dataset
        self.create = partial(create_dataset, dataset, size=1, **options or {})
        self.dataset = shared(f"reasoning-gym {dataset} {options}", partial(self.create, seed=0))

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        def generate(rng: random.Random) -> str:
            number = rng.randrange(_SIZE)
            self.entry = self.create(seed=number)[0] if self.name in _SIZED else self.dataset[number]
            return self.entry["question"]

        question = draw_board(generate, random.Random(seed), is_validation(options))
        return question, {"instruction": "Solve the problem. Your answer is the final result alone."}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        reward = self._score(action)
        return "Done.", reward, True, False, {"success": reward >= 1}

    def _score(self, answer: str) -> float:
        if len(answer) > LONGEST_ANSWER or (_runs_answers(self.dataset.score_answer) and _may_be_code(answer)):
            return 0.0
        if self.name == "game_of_life_halting":  # its scorer takes any text for either verdict
            return float(answer.lower() == self.entry["answer"].lower())
        if self.name == "complex_arithmetic" and "nan" in answer.lower():  # its scorer gives that full marks
            return 0.0
        try:
            return float(self.dataset.score_answer(answer, self.entry))
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            # Some scorers raise on an answer of the wrong form. As a failure, it would go unpunished or stop the run.
            logging.getLogger(__name__).info("Scoring %.60r raised %r", answer, error)
            return 0.0


@cache
def _runs_answers(scorer: Any) -> bool:
    """Whether a data set's scorer executes the answer.

    Several of the library's scorers hand the answer to `eval`, or to sympy, which does.
    """
    return bool(re.search(r"\b(eval|parse_expr|sympify)\((?!entry)", inspect.getsource(scorer)))


def _may_be_code(answer: str) -> bool:
    """Whether an answer has more than numbers, capitals, lone letters and arithmetic, which are safe in `eval`."""
    rest = _SMALL_POWER.sub(" ", _FUNCTIONS.sub(" ", answer))
    return bool(re.search(r"[^-+*/=().,\[\]\sA-Za-z0-9_]|\*\*|[a-z][A-Za-z_]|[A-Z_][a-z]", rest))
