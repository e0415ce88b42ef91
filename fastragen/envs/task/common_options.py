"""The options that any task takes beside its own: tools and reward functions."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, Self

from pydantic import field_validator, model_validator

from fastragen.config.objects import name_of
from fastragen.config.schema import Importable, Number, Section, one_of
from fastragen.config.validation import validated
from fastragen.data.cells import Cells
from fastragen.envs.task.imports import import_object
from fastragen.envs.task.mcp.options import McpOptions
from fastragen.envs.task.rewards import GROUND_TRUTHS, TRL_ARGUMENTS, Reward, arguments_of, required_parameters
from fastragen.envs.task.tools import Tool, by_name, tool_of
from fastragen.errors import UserError, first_line

_ToolSource = Annotated[Importable | dict[str, Any], one_of("a function's name, {mcp: …}, or in Python a function")]


class _Options(Section):
    tools: list[_ToolSource] = []  # noqa: RUF012, as pydantic copies it
    reward: Any = None
    success_reward: Number = 1.0
    blocking: bool | None = None

    @field_validator("tools", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str | dict) or callable(value) else value


class _RewardOptions(Section):
    function: Importable | None = None
    factory: Importable | None = None  # it is called with `kwargs`, and returns the function
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    weight: Number = 1.0
    success: bool | None = None  # whether it decides success

    @model_validator(mode="after")
    def _names_one_callable(self) -> Self:
        if (self.function is None) == (self.factory is None):
            raise ValueError("it needs a function, or else a factory that returns one")
        return self


NAMES = tuple(_Options.model_fields)


class CommonOptions:
    """A task's tools and reward functions, which are imported, or their servers started, when first asked for."""

    def __init__(self, options: dict[str, Any], key: str) -> None:
        """`key` is where the options stand in the config, which errors name."""
        self.key = key
        self._options = checked = validated(_Options, options, f"{key}.")
        self.success_reward = checked.success_reward
        self.blocking = checked.blocking
        self._tool_sources = [
            validated(McpOptions, given, f"{key}.tools.{index}.") if isinstance(given, dict) else given
            for index, given in enumerate(checked.tools)
        ]

    @cached_property
    def tools(self) -> list[Tool]:
        tools = []
        for index, source in enumerate(self._tool_sources):
            if isinstance(source, McpOptions):
                from fastragen.envs.task.mcp.server import McpServer  # it needs an extra

                tools += McpServer(source, f"{self.key}.tools.{index}").tools()
            else:
                function = import_object(source, f"{self.key}.tools", "function")
                tools.append(tool_of(function, self.blocking is not False))
        return list(by_name(tools).values())

    @cached_property
    def rewards(self) -> list[Reward]:
        given = self._options.reward
        key = f"{self.key}.reward"
        if isinstance(given, dict) and not _is_one_reward(given):
            for name in given:
                if not re.fullmatch(r"[\w-]+", str(name)):
                    raise UserError(f"{key}: a reward's name is letters, digits, _ and -, and {name!r} is not.")
            return [_reward(own, f"{key}.{name}", str(name)) for name, own in given.items() if own is not None]
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        rewards = [_reward(own, key, None) for own in listed]
        if len({reward.name for reward in rewards}) < len(rewards):
            raise UserError(f"{key} lists two functions of one name. Name them, as in {{first: …, second: …}}.")
        return rewards

    def rewards_for(self, columns: Sequence[str] | None) -> list[Reward]:
        """Return the rewards, after checking that a data set with these columns has what each one takes."""
        if columns is None:
            return self.rewards
        known = Cells(dict.fromkeys(columns))
        for reward in self.rewards:
            needed = required_parameters(reward.function) if reward.takes_a_group else []
            missing = [name for name in needed if name not in TRL_ARGUMENTS and name not in known]
            if "ground_truth" in reward.takes and not any(name.partition(".")[0] in known for name in GROUND_TRUTHS):
                missing = [GROUND_TRUTHS[0]]
            if missing:
                raise UserError(
                    f"{self.key}.reward: {reward.name} needs a column {missing[0]!r}, and the data has "
                    f"{', '.join(columns):.300}."
                )
        return [replace(reward, columns=columns) for reward in self.rewards]


def _is_one_reward(options: dict[str, Any]) -> bool:
    return bool(options.keys() & {"function", "factory"})


def _reward(given: Any, key: str, name: str | None) -> Reward:
    options = validated(_RewardOptions, given if isinstance(given, dict) else {"function": given}, f"{key}.")
    reference = options.function or options.factory
    function = import_object(reference, key, "function")
    if not callable(function):
        raise UserError(f"{key}: {name_of(reference)} must be a function, and is {function!r:.60}.")
    own_name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    if options.factory is not None:
        try:
            function = function(**options.kwargs)
        except Exception as error:
            raise UserError(f"{key}: calling {name_of(reference)} failed with {first_line(error)}") from error
    elif options.kwargs:
        function = partial(function, **options.kwargs)
    takes = arguments_of(function, f"{key}: {name_of(reference)}")
    name = name or re.sub(r"[^\w-]", "", own_name)
    return Reward(name, function, "group" if takes is None else "episode", options.weight, options.success, takes or {})
