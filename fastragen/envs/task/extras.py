"""The options that any task takes beside its own: tools and reward functions."""

import inspect
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from pydantic import field_validator, model_validator

from fastragen.config.objects import name_of
from fastragen.config.schema import Importable, Number, Section
from fastragen.config.validation import validated
from fastragen.data.cells import Cells
from fastragen.envs.task.imports import import_object
from fastragen.envs.task.rewards import GROUND_TRUTHS, OF_A_GROUP, OF_AN_EPISODE, OF_TRL, Reward
from fastragen.envs.task.tools import Tool, by_name, tool_of
from fastragen.errors import UserError, first_line


class _Options(Section):
    tools: list[Importable] = []  # noqa: RUF012, as pydantic copies it
    reward: Any = None
    success_reward: Number = 1.0
    blocking: bool | None = None

    @field_validator("tools", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) or callable(value) else value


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
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class Extras:
    def __init__(self, options: dict[str, Any], key: str) -> None:
        """Errors name the config's `key`, under which the options stand."""
        self.key = key
        self._options = checked = validated(_Options, options, f"{key}.")
        self.success_reward = checked.success_reward
        self.blocking = checked.blocking

    @cached_property
    def tools(self) -> list[Tool]:
        functions = [import_object(tool, f"{self.key}.tools", "function") for tool in self._options.tools]
        return list(by_name(tool_of(function, self.blocking is not False) for function in functions).values())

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
            needed = _required(reward.function) if reward.takes_a_group else []
            missing = [name for name in needed if name not in OF_TRL and name not in known]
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
    takes = _arguments_of(function, f"{key}: {name_of(reference)}")
    name = name or re.sub(r"[^\w-]", "", own_name)
    return Reward(name, function, "group" if takes is None else "episode", options.weight, options.success, takes or {})


def _arguments_of(function: Callable[..., Any], described: str) -> dict[str, str] | None:
    """Return which of an episode's arguments each parameter gets, or None for a function that scores a group.

    Arguments go by name, except that a first parameter with any other name gets the answer.
    """
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError) as error:
        raise UserError(f"{described} cannot be called as the config says ({first_line(error)}).") from None
    named = [p.name for p in parameters if p.kind not in _VARIADIC]
    ordered = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    takes = {name: name for name in named if name in OF_AN_EPISODE}
    has_args, has_kwargs = (any(p.kind is kind for p in parameters) for kind in _VARIADIC)
    if set(named) & set(OF_A_GROUP):
        return None
    if has_kwargs and not (has_args or ordered or takes):
        logging.getLogger(__name__).warning(
            "%s names no argument, so it is called as TRL would. For verl's arguments, name `solution_str`.", described
        )
        return None
    if ordered and ordered[0] not in takes:
        takes[ordered[0]] = "answer"
    # What follows the answer is there to be compared with it, so a default in its place would give wrong rewards.
    beside_the_answer = ordered[1:2] if ordered and takes[ordered[0]] == "answer" else []
    for name in (*beside_the_answer, *_required(function)):
        if name not in takes and not name.startswith("_"):
            raise UserError(
                f"{described} takes {name}, which it would not be given. Rename that `row` for the data's row, or "
                "`ground_truth` for the row's answer, or set it under `kwargs`."
            )
        takes.setdefault(name, "row")  # for one that is named as unused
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


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]
