"""Reward functions: work out which arguments one names (fastragen's, verl's or TRL's), call it and read its result."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from fastragen.config.objects import name_of
from fastragen.data.cells import Cells, unpacked
from fastragen.data.images.pictures import PLACE
from fastragen.data.messages import Messages
from fastragen.envs.task.awaiting import awaited
from fastragen.errors import UserError, first_line

Scope = Literal["episode", "group", "environment"]  # what one call of a function scores

LARGEST_REWARD = 1e30  # returns and advantages must fit in fp32
GROUND_TRUTHS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
_GROUP_ARGUMENTS = ("prompts", "completions", "completion_ids", "environments")
TRL_ARGUMENTS = (*_GROUP_ARGUMENTS, "trainer_state", "log_metric", "log_extra")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_EPISODE_ARGUMENTS = ("answer", "row", *_VERL_ARGUMENTS)
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class TrainerState(NamedTuple):
    """The fields of transformers' `TrainerState` that a reward function can follow."""

    global_step: int = 0  # how many steps have finished
    max_steps: int = 0


@dataclass(frozen=True)
class Transcript:
    """An episode that has ended, in each of the ways that a reward function may ask for."""

    row: dict[str, Any]
    answer: str | None  # the last action, if there was one
    text: str  # of all that follows the first prompt
    tokens: list[int]  # the same, as ids
    prompt: Messages
    completion: Messages
    environment: Any


@dataclass
class Score:
    """What one function gave one episode."""

    value: float | None  # None if the function does not apply
    success: bool | None = None  # if the function says so itself
    metrics: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def log(self, name: str, value: Any) -> None:
        if (number := as_number(value)) is not None:
            self.metrics[str(name)] = number
        elif value is not None:
            self.notes[str(name)] = str(value)


@dataclass(frozen=True)
class Reward:
    """One function of `env.reward`, or a TRL class's `get_reward`."""

    name: str
    function: Callable[..., Any]
    scope: Scope
    weight: float = 1.0
    decides_success: bool | None = None  # as the config says, if it does
    takes: Mapping[str, str] = field(default_factory=dict)  # for an episode: the argument that each parameter gets
    columns: Sequence[str] = ()  # of the whole data set, which a row may lack some of

    @property
    def takes_a_group(self) -> bool:
        return self.scope == "group"

    @property
    def takes_the_answer(self) -> bool:
        return "answer" in self.takes.values()

    @property
    def is_async(self) -> bool:
        function = self.function.func if isinstance(self.function, partial) else self.function
        return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)

    def score(self, transcripts: list[Transcript], state: TrainerState, timeout: float) -> list[Score]:
        """Score a group's episodes, or any one episode if the function does not take a group."""
        if self.takes_a_group:
            return self._as_trl_does(transcripts, state, timeout)
        (transcript,) = transcripts
        if self.scope == "environment":
            return [Score(self._number(awaited(self.function(transcript.environment), timeout)))]
        if self.takes_the_answer and transcript.answer is None:
            return [Score(0.0, success=False)]
        return [self._read(awaited(self._called_on(transcript), timeout))]

    def _called_on(self, transcript: Transcript) -> Any:
        row = Cells(deepcopy(transcript.row))  # other episodes share it
        truth = next((name for name in GROUND_TRUTHS if name in row), None)
        if truth is None and "ground_truth" in self.takes:
            raise LookupError(f"{self.name} takes a ground_truth, but the task's row has no {GROUND_TRUTHS[0]}.")
        counts = {"num_turns": len(transcript.completion) + 1, "rollout_reward_scores": {}}
        available = {
            "answer": transcript.answer,
            "row": row,
            "data_source": row.get("data_source"),
            "solution_str": transcript.text,
            "extra_info": _nested(row, "extra_info") | counts,
        } | ({} if truth is None else {"ground_truth": row[truth]})
        arguments = {name: available[name] for name in _VERL_ARGUMENTS if name in available and self._takes_any}
        arguments |= {parameter: available[name] for parameter, name in self.takes.items()}
        # verl passes keywords. Our own form has its leading arguments by position, for decorators with only `*args`.
        ordered = (p.name for p in self._parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        leading = list(takewhile(self.takes.__contains__, ordered)) if self.takes_the_answer else []
        values = [arguments.pop(name) for name in leading]
        return self.function(*values, **arguments | self._fixed)

    def _read(self, result: Any) -> Score:
        """Read a number, or a dict as verl's functions return it, which may also hold `metrics`."""
        result, metrics = without_metrics(result)
        if not isinstance(result, Mapping):
            result = {"score": result}
        if "score" not in result:
            raise TypeError(f"{self.name} returned a dict without 'score': {result!r:.80}")
        accuracy = as_number(result.get("acc"))
        score = Score(self._number(result["score"]), None if accuracy is None else accuracy >= 1)
        for name, value in (*(item for item in result.items() if item[0] != "score"), *metrics.items()):
            score.log(name, value)
        return score

    def _as_trl_does(self, transcripts: list[Transcript], state: TrainerState, timeout: float) -> list[Score]:
        scores = [Score(None) for _ in transcripts]

        def log_metric(name: str, value: Any) -> None:
            for score in scores:
                score.log(name, value)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for score, value in zip(scores, values, strict=True):
                score.notes[str(column)] = str(value)

        row = transcripts[0].row
        asked = transcripts[0].prompt[-1]["content"].replace(PLACE, "")  # so that rows with images are like the rest
        is_plain = isinstance(row.get("prompt"), str) and asked == row["prompt"].strip().replace(PLACE, "")
        columns = {name: [deepcopy(t.row.get(name)) for t in transcripts] for name in (*self.columns, *row)}
        arguments = {name: values for name, values in columns.items() if name not in ("prompt", "completion")} | {
            "prompts": [row["prompt"] if is_plain else deepcopy(t.prompt) for t in transcripts],
            "completions": [t.text if is_plain else deepcopy(t.completion) for t in transcripts],
            "completion_ids": [list(t.tokens) for t in transcripts],
            "environments": [t.environment for t in transcripts],
            "trainer_state": state,
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        values = awaited(self._called_with(arguments), timeout)
        if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or len(values) != len(scores):
            raise TypeError(f"{self.name} must return a list of {len(scores)} rewards, and not {values!r:.80}")
        return [
            replace(own, metrics=logged.metrics | own.metrics, notes=logged.notes | own.notes)
            for logged, own in zip(scores, map(self._read, values), strict=True)
        ]

    def _called_with(self, arguments: dict[str, Any]) -> Any:
        """Call the function with those of the arguments that it takes. A column's name may differ in its case."""
        named = Cells(arguments)
        taken = {name: named[name] for name in self._parameters if name in named}
        return self.function(**(arguments | taken if self._takes_any else taken) | self._fixed)

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @property
    def _takes_any(self) -> bool:
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())

    @property
    def _fixed(self) -> dict[str, Any]:
        """The config's `kwargs`, which win over any argument of the same name."""
        return self.function.keywords if isinstance(self.function, partial) else {}

    def _number(self, value: Any) -> float | None:
        if (number := as_number(value)) is None and value is not None:
            raise TypeError(
                f"{name_of(self.function)} must return a number or a bool, finite and within ±{LARGEST_REWARD:g}, "
                f"not {value!r:.60}"
            )
        return number


def as_number(value: Any) -> float | None:
    """Return a number, a bool or a tensor of one item as a float. None for anything else, and if it is not finite."""
    try:
        number = float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return number if number is not None and abs(number) <= LARGEST_REWARD else None


def without_metrics(result: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return an agent's or a reward function's result without its dict `metrics`, and that dict.

    A result that holds nothing else becomes None.
    """
    if not isinstance(result, Mapping) or not isinstance(metrics := result.get("metrics", 0), Mapping | None):
        return result, {}
    return {name: value for name, value in result.items() if name != "metrics"} or None, metrics or {}


def row_of(env: Any) -> dict[str, Any]:
    """Return a task's row of data. A class of the user's may well mean a grid's row by that name."""
    row = getattr(env, "row", None)
    return row if isinstance(row, dict) else {}


def arguments_of(function: Callable[..., Any], described: str) -> dict[str, str] | None:
    """Return which of an episode's arguments each parameter gets, or None for a function that scores a group.

    Arguments go by name, except that a first parameter with any other name gets the answer.
    """
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError) as error:
        raise UserError(f"{described} cannot be called as the config says ({first_line(error)}).") from None
    named = [p.name for p in parameters if p.kind not in _VARIADIC]
    ordered = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    takes = {name: name for name in named if name in _EPISODE_ARGUMENTS}
    has_args, has_kwargs = (any(p.kind is kind for p in parameters) for kind in _VARIADIC)
    if set(named) & set(_GROUP_ARGUMENTS):
        return None
    if has_kwargs and not (has_args or ordered or takes):
        logging.getLogger(__name__).warning(
            "%s names no argument, so it is called as TRL would. For verl's arguments, name `solution_str`.", described
        )
        return None
    if ordered and ordered[0] not in takes:
        takes[ordered[0]] = "answer"
    # The parameter after the answer is usually the right answer, so leaving it at its default would give wrong rewards.
    beside_the_answer = ordered[1:2] if ordered and takes[ordered[0]] == "answer" else []
    for name in (*beside_the_answer, *required_parameters(function)):
        if name not in takes and not name.startswith("_"):
            raise UserError(
                f"{described} takes {name}, which it would not be given. Rename that `row` for the data's row, or "
                "`ground_truth` for the row's answer, or set it under `kwargs`."
            )
        takes.setdefault(name, "row")  # a parameter such as `_row`
    if has_kwargs and takes and not has_args:
        rest = ("answer", "row") if {"answer", "row"} & set(takes.values()) else ("solution_str",)
        takes |= {name: name for name in rest if name not in takes.values()}
    replies = [name for name, argument in takes.items() if argument in ("answer", "solution_str")]
    # `answer` may be meant for the right answer, unless the function has another way to get that.
    is_clear = set(replies) == {"answer", "solution_str"} and bool(takes.keys() & set(named) & {"row", "ground_truth"})
    if len(replies) > 1 and not is_clear:
        raise UserError(
            f"{described} takes {replies[0]} and {replies[1]}, and both would be the model's reply. For the right "
            "answer, take `ground_truth`, or take `row` and read its column."
        )
    if not replies or (list(takes.values()) == ["answer"] and named != ["answer"]):
        raise UserError(
            f"{described} must be a function of two arguments, (answer, row), or take TRL's `completions` or verl's "
            "`solution_str`. A decorator needs functools.wraps, or it hides those names."
        )
    return takes


def required_parameters(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]


def _nested(row: Cells, column: str) -> dict[str, Any]:
    value = unpacked(row.get(column))
    return value if isinstance(value, dict) else {}
