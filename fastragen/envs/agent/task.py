"""The user's own agent as a task: a function or a program that calls the model as it would OpenAI's."""

import ast
import base64
import inspect
import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from importlib.util import find_spec
from numbers import Real
from typing import Annotated, Any

from pydantic import Field

from fastragen.config.objects import name_of
from fastragen.config.schema import Importable, Name, Number, one_of
from fastragen.data.messages import Messages
from fastragen.data.tables import Table
from fastragen.envs.agent.running import NO_TRACING, Endpoint, Running, RunningCommand, RunningFunction
from fastragen.envs.dataset import Problem
from fastragen.envs.task.data import DataTask, shared
from fastragen.envs.task.imports import import_object
from fastragen.envs.task.rewards import Reward, as_number, without_metrics
from fastragen.envs.task.row_questions import RowQuestions, agents_lots
from fastragen.envs.task.splits import is_validation
from fastragen.errors import UserError, missing_extra

Command = Annotated[Name | Annotated[list[str], Field(min_length=1)], one_of("a command line, or a list of its words")]


@dataclass(frozen=True)
class Result:
    """What an agent has returned."""

    rewards: dict[str, float | None]  # a lone reward has no name, and one that does not apply is None
    answer: str | None = None  # for `env.reward`, in place of the model's last reply
    metrics: Mapping[str, Any] = field(default_factory=dict)  # logged, and no reward
    weights: Mapping[str, float] = field(default_factory=dict)  # of the rewards, where that is not 1
    decisive: float | None = None  # the episode succeeds if this reaches `env.success_reward`

    @property
    def total(self) -> float:
        return sum(value * self.weights.get(name, 1) for name, value in self.rewards.items() if value is not None)


class TaskFailed(Exception):
    """What scores an agent has failed, and not the agent. Its episode is left out, and is never a forfeit."""


@dataclass
class Agent(DataTask[Problem]):
    """The task `agent`. It draws rows and starts the agent; rollout/endpoint/player.py answers its calls."""

    max_actions = 1

    data: Name | None = None  # type: ignore[assignment]
    run: Importable | None = field(default=None, kw_only=True)
    command: Command | None = field(default=None, kw_only=True)
    host: Name = "127.0.0.1"
    limit_reward: Number = 0.0
    family_column: Name | None = None
    question_column: Name | None = None

    def __post_init__(self) -> None:
        if (self.run is None) == (self.command is None):
            raise UserError("An agent is either env.run, a function, or env.command, a program. Give one of them.")
        if isinstance(self.command, list) and shutil.which(self.command[0]) is None:
            raise UserError(f"env.command: there is no program {self.command[0]!r}.")
        if any(find_spec(package) is None for package in ("aiohttp", "llguidance", "psutil")):
            raise missing_extra("An agent's endpoint", "agent")
        self._function = None if self.run is None else shared(f"agent of {self}", self._find_function)
        if self.data is not None:
            super().__post_init__()
        elif self.val_data is not None:
            raise UserError("env.val_data needs env.data.")

    @property
    def task_counts(self) -> dict[str, int]:
        return {} if self.data is None else super().task_counts

    @property
    def columns(self) -> list[str]:
        return ["seed", "split"] if self.data is None else super().columns

    @property
    def gives_messages(self) -> bool:
        return True

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Messages, dict[str, Any]]:
        """Draw the row. The messages only choose the chat format: the agent writes its own."""
        if self.data is None:
            self.problem = Problem("", "", {"seed": seed, "split": "val" if is_validation(options) else "train"})
        else:
            self.problem = self.draw(seed, options)
        return [{"role": "user", "content": ""}], {}

    def step(self, action: str) -> Any:
        raise UserError("An agent takes its own steps. To try one, use `fastragen play`.")

    def start(self, endpoint: Endpoint) -> Running:
        if self._function is not None:
            return RunningFunction(self._function, deepcopy(self.row), endpoint)
        assert self.command is not None
        return RunningCommand(self.command, json.dumps(self.row, default=_as_text), endpoint)

    def read_result(self, result: Any, functions: Sequence[Reward], needs_a_reward: bool = True) -> Result:
        """Read what a function returned, or the last line that a command printed.

        It is the model's answer if one of the `functions` of `env.reward` takes that. Otherwise numbers are rewards.
        """
        rest, metrics = without_metrics(result if self.command is None else _value_of(result))
        if not any(function.takes_the_answer for function in functions):
            rewards = self._rewards_in(rest, functions, needs_a_reward)
            return Result(rewards, metrics=metrics, decisive=next(iter(rewards.values()), None))
        if self.command is not None or rest is None:
            return Result({}, metrics=metrics)
        # The answer keeps its `metrics`, which may be a part of what the model was asked for.
        return Result({}, json.dumps(result, default=str) if isinstance(result, dict | list) else str(result), metrics)

    def _rewards_in(self, result: Any, functions: Sequence[Reward], needs_a_reward: bool) -> dict[str, float | None]:
        named = result if isinstance(result, Mapping) else {"": result}
        given = [value for value in named.values() if value is not None]
        if given and None not in map(as_number, given):
            return {str(name): as_number(value) for name, value in named.items()}
        # Beside reward functions an agent may return anything else, such as its state, but no reward may be lost.
        numbers = {name for name, value in named.items() if isinstance(value, Real)}
        if functions and not (numbers & {"reward", "score"} or 0 < len(numbers) == len(given)):
            return {}
        if not (functions or needs_a_reward or numbers):
            return {}
        wanted = "The agent must return" if self.command is None else "The command's last line must be"
        raise TypeError(
            f"{wanted} its reward, a finite number or a dict of them, or else env.reward must score it. It gave "
            f"{result!r:.200}"
        )

    def read(self, table: Table) -> list[Problem]:
        questions = RowQuestions(table, self.question_column, self.family_column)
        lot_of = agents_lots(table)
        return table.each(lambda row: Problem("", "", row.cells, asked=questions.read(row, lot_of(row))))

    def _find_function(self) -> Any:
        _keep_traces_from_openai()
        function = import_object(self.run, "env.run", "function")
        try:
            inspect.signature(function).bind({}, None)
        except TypeError:
            raise UserError(
                f"env.run: {name_of(self.run)} must be a function of two arguments, (row, endpoint)."
            ) from None
        return function


def _keep_traces_from_openai() -> None:
    """Turn off the Agents SDK's tracing, which uploads every prompt and reply, unless the user has turned it on."""
    is_off = os.environ.setdefault(NO_TRACING, "1").lower() in ("1", "true")
    if is_off and (tracing := sys.modules.get("agents.tracing")):  # it reads the variable only once
        tracing.set_tracing_disabled(True)


def _value_of(line: str) -> Any:
    """Read a printed line as JSON, or as Python prints a value, such as `True`. Any other stays text."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return read(line)
    return line


def _as_text(cell: Any) -> str:
    """Write what JSON has no type for. Bytes, such as an image's, go as a data URL, which a request can hold."""
    if isinstance(cell, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(cell).decode()}"
    return str(cell)
