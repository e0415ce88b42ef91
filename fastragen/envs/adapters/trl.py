"""A class written for TRL's `environment_factory`: `reset(**row)`, public methods as tools, and `get_reward`."""

import inspect
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fastragen.config.objects import copy_containers, name_of
from fastragen.config.schema import Importable, Name
from fastragen.data.images.cells import ImageCells
from fastragen.data.messages import Messages, as_messages, illustrated, joined, pictures_of
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.dataset import ImageColumn, Problem, Step
from fastragen.envs.task.awaiting import awaited
from fastragen.envs.task.data import DataTask, shared
from fastragen.envs.task.imports import import_object
from fastragen.envs.task.rewards import Reward
from fastragen.envs.task.row_questions import RowQuestions
from fastragen.envs.task.tools import Tool, tool_of
from fastragen.errors import UserError

_NO_PROMPT = [{"role": "user", "content": ""}]  # then `reset` says it all
_RESET_PATIENCE = 3600.0  # the driver's own limit applies first
_seeding = threading.Lock()


class _Pool:
    """One factory's idle instances. TRL builds few and resets them often, so a class may hold a connection."""

    def __init__(self, factory: Callable[[], Any], name: str) -> None:
        self._factory = factory
        first = factory()
        self.kind = type(first)
        if not callable(getattr(first, "reset", None)):
            raise UserError(f"env.factory: what {name} makes must have a method reset.")
        methods = [name for name, _ in inspect.getmembers(self.kind, inspect.isfunction)]
        self.tool_names = [name for name in methods if name[0] != "_" and name not in ("reset", "get_reward")]
        self.tools_of(first)  # refuses a method that makes no schema
        self.idle = deque([first])

    def take(self) -> Any:
        try:
            return self.idle.pop()
        except IndexError:
            return self._factory()

    def tools_of(self, instance: Any) -> list[Tool]:
        return [tool_of(getattr(instance, name), is_independent=False) for name in self.tool_names]


@dataclass
class TrlEnvironment(DataTask[Problem]):
    """The task `trl`. An episode ends when the model replies without calling a tool."""

    max_actions = 1

    data: Name | None = None  # type: ignore[assignment]
    factory: Importable | dict[str, Importable] = field(kw_only=True)
    options: dict[str, Any] = field(default_factory=dict)  # for the factory
    image_column: ImageColumn = None
    question_column: Name | None = None
    family_column: Name | None = None

    def __post_init__(self) -> None:
        self._pools = shared(f"pools of {self}", self._make_pools)
        self.gives_tools = any(pool.tool_names for pool in self._pools.values())
        kinds = dict.fromkeys(pool.kind for pool in self._pools.values() if hasattr(pool.kind, "get_reward"))
        self.own_rewards = [Reward(kind.__name__, partial(_own_reward, kind), "environment") for kind in kinds]
        self.environment: Any = None
        self._calls_under_way = 0
        if self.data is not None:
            super().__post_init__()
        elif isinstance(self.factory, dict):
            raise UserError("Several factories need env.data, whose column `environment` chooses among them.")
        else:
            self.train = self.val = [Problem("", "", {"prompt": _NO_PROMPT}, _NO_PROMPT)]

    @property
    def task_counts(self) -> dict[str, int]:
        return {} if self.data is None else super().task_counts

    @property
    def gives_messages(self) -> bool:
        return True

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Messages, dict[str, Any]]:
        self.close()
        self.problem = self.draw(seed, options)
        arguments = deepcopy(dict.fromkeys(self.columns) | self.problem.row)
        self._pool = self._pools[arguments.pop("environment") if isinstance(self.factory, dict) else None]
        environment = self._pool.take()
        with _global_seed(seed):
            text = environment.reset(**arguments)
        text = awaited(text, _RESET_PATIENCE)
        text = illustrated(text, "an image that reset returned") or text
        if not isinstance(text, str | None):
            raise TypeError(f"reset of {name_of(self._pool.kind)} must return text or None, not {text!r:.80}")
        self.environment = environment
        *earlier, last = as_messages(self.problem.prompt)
        tools = [replace(tool, function=partial(self._call, tool)) for tool in self._pool.tools_of(environment)]
        return [*earlier, last | {"content": joined([last["content"], text or ""])}], {"tools": tools}

    def step(self, action: str) -> Step:
        return "Done.", 0.0, True, False, {}

    def close(self) -> None:
        """Give the instance back, unless a call that timed out may yet change it."""
        if self.environment is not None and not self._calls_under_way:
            self._pool.idle.append(self.environment)
        self.environment = None

    def read(self, table: Table) -> list[Problem]:
        column = table.find("prompt")
        images = ImageCells(table, self.image_column, task_gets_rows=True)
        questions = RowQuestions(table, self.question_column, self.family_column)

        def problem(row: Row) -> Problem:
            if isinstance(self.factory, dict) and row.cells.get("environment") not in list(self.factory):
                raise row.error(f"its 'environment' must be one of {', '.join(self.factory)}.")
            prompt = images.add_to(row, row.prompt(column) if column and row.has(column) else _NO_PROMPT)
            asked = questions.read(row, repr(sorted(row.cells.items())), pictures_of(prompt))
            return Problem("", "", row.cells, prompt, asked)

        return table.each(problem)

    def _make_pools(self) -> dict[str | None, _Pool]:
        factories: dict[Any, Any] = self.factory if isinstance(self.factory, dict) else {None: self.factory}
        return {
            label: _Pool(
                partial(_build, import_object(factory, "env.factory", "class"), self.options), name_of(factory)
            )
            for label, factory in factories.items()
        }

    def _call(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        self._calls_under_way += 1
        try:
            return tool.function(arguments)
        finally:
            self._calls_under_way -= 1


def _build(factory: Callable[..., Any], options: dict[str, Any]) -> Any:
    return factory(**copy_containers(options))


def _own_reward(kind: Any, environment: Any) -> Any:
    return environment.get_reward() if type(environment) is kind else None


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """Seed the global generators, so that a group shares one task. TRL passes no seed, so its classes draw from those.

    Plain `reset` calls therefore run one at a time.
    """
    with _seeding:
        states = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
