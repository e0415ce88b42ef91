"""Call a reward function in its own form: fastragen's, verl's or TRL's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

from fastragen.config.objects import name_of
from fastragen.data.cells import Cells, unpacked
from fastragen.data.images import PLACE
from fastragen.data.messages import Messages
from fastragen.envs.common.awaiting import awaited
from fastragen.envs.common.results import LARGEST_REWARD, as_number

Form = Literal["own", "verl", "trl", "environment"]

GROUND_TRUTHS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
OF_TRL = ("prompts", "completions", "completion_ids", "environments", "trainer_state", "log_metric", "log_extra")
OF_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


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


def row_of(env: Any) -> dict[str, Any]:
    """Return a task's row of data. A class of the user's may well mean a grid's row by that name."""
    row = getattr(env, "row", None)
    return row if isinstance(row, dict) else {}


@dataclass
class Score:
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
    name: str
    function: Callable[..., Any]
    form: Form
    weight: float = 1.0
    columns: Sequence[str] = ()  # of the whole data set, which a row may lack some of

    @property
    def takes_a_group(self) -> bool:
        return self.form == "trl"

    @property
    def is_async(self) -> bool:
        function = self.function.func if isinstance(self.function, partial) else self.function
        return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)

    def score(self, transcripts: list[Transcript], state: TrainerState, timeout: float) -> list[Score]:
        """Score a group's episodes, or any one episode if the function does not take a group."""
        if self.takes_a_group:
            return self._as_trl_does(transcripts, state, timeout)
        (transcript,) = transcripts
        if self.form == "verl":
            return [self._as_verl_does(transcript, timeout)]
        if self.form == "environment":
            value = awaited(self.function(transcript.environment), timeout)
            return [Score(None if value is None else self._number(value))]
        if transcript.answer is None:
            return [Score(0.0, success=False)]
        row = deepcopy(transcript.row)  # other episodes share it
        return [Score(self._number(awaited(self.function(transcript.answer, row), timeout)))]

    def _as_verl_does(self, transcript: Transcript, timeout: float) -> Score:
        row = Cells(deepcopy(transcript.row))
        truth = next((name for name in GROUND_TRUTHS if name in row), None)
        if truth is None:
            raise LookupError(f"{self.name} takes a ground_truth, but the task's row has no {GROUND_TRUTHS[0]}.")
        extra_info = _nested(row, "extra_info")
        arguments = {
            "data_source": row.get("data_source"),
            "solution_str": transcript.text,
            "ground_truth": row[truth],
            "extra_info": extra_info | {"num_turns": len(transcript.completion) + 1, "rollout_reward_scores": {}},
        }
        result = awaited(self._called_with(arguments), timeout)
        if not isinstance(result, Mapping):
            return Score(self._number(result))
        if "score" not in result:
            raise TypeError(f"{self.name} returned a dict without 'score': {result!r:.80}")
        accuracy = as_number(result.get("acc"))
        score = Score(self._number(result["score"]), None if accuracy is None else accuracy >= 1)
        for name, value in result.items():
            if name != "score":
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
        for score, value in zip(scores, values, strict=True):
            score.value = None if value is None else self._number(value)
        return scores

    def _called_with(self, arguments: dict[str, Any]) -> Any:
        """Call the function with those of the arguments that it takes. A column's name may differ in its case."""
        parameters = self._parameters
        named = Cells(arguments)
        taken = {name: named[name] for name in parameters if name in named}
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        fixed = self.function.keywords if isinstance(self.function, partial) else {}
        return self.function(**(arguments | taken if takes_any else taken) | fixed)

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def _number(self, value: Any) -> float:
        if (number := as_number(value)) is None:
            raise TypeError(
                f"{name_of(self.function)} must return a number or a bool, finite and within ±{LARGEST_REWARD:g}, "
                f"not {value!r:.60}"
            )
        return number


def _nested(row: Cells, column: str) -> dict[str, Any]:
    value = unpacked(row.get(column))
    return value if isinstance(value, dict) else {}
