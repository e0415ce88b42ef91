"""The tasks of a run. A lone task is a mixture of one, whose label is empty."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Annotated, Self, TypeVar

from pydantic import Field, model_validator

from fastragen.config.objects import name_of
from fastragen.config.schema import EnvConfig, Integer, Section
from fastragen.config.validation import validated
from fastragen.envs.task.protocol import LoadedTask
from fastragen.envs.task.registry import unknown_options
from fastragen.envs.task.splits import leave_out
from fastragen.errors import UserError, suggest

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class _Options(Section):
    tasks: Annotated[dict[Annotated[str, Field(pattern=r"^[\w-]+$")], dict[str, object] | None], Field(min_length=1)]
    weights: dict[str, Annotated[Integer, Field(ge=1, le=10000)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _weights_name_tasks(self) -> Self:
        for label in self.weights.keys() - self.tasks.keys():
            raise ValueError(f"weights has {label!r}, which is not in env.tasks. {suggest(label, self.tasks)}")
        return self


class Mixture:
    def __init__(self, config: EnvConfig) -> None:
        self.configs = {"": config}
        weights = {}
        if config.name == "mixture":
            options = validated(_Options, config.model_extra, "env.")
            self.configs = {label: _task_config(label, own or {}) for label, own in options.tasks.items()}
            weights = options.weights
        self.weights = {label: weights.get(label, 1) for label in self.configs}
        # Each task's turns are spread evenly, so that even a small batch is near the proportions.
        turns = [(label, count) for label, weight in self.weights.items() for count in range(weight)]
        self._cycle = sorted(turns, key=lambda turn: (turn[1] + 0.5) / self.weights[turn[0]])

    def draw(self, number: int) -> tuple[str, int]:
        """The label of the run's `number`th task, and how many earlier ones had that label."""
        cycles, position = divmod(number, len(self._cycle))
        label, count = self._cycle[position]
        return label, cycles * self.weights[label] + count

    def each(self, function: Callable[[EnvConfig, str], Result]) -> dict[str, Result]:
        """Call `function` with each task's config, and the key that it stands under."""
        return {label: function(config, config_key(label)) for label, config in self.configs.items()}


def kept_apart(tasks: dict[str, LoadedTask]) -> dict[str, LoadedTask]:
    """Return the tasks, of which none trains on a question that another is validated on."""
    splits = {label: task.data_split for label, task in tasks.items() if task.data_split is not None}
    held_out = {label: list(split.held_out) for label, split in splits.items()}
    tasks = dict(tasks)
    for label, split in splits.items():
        if not (of_others := [question for other in splits if other != label for question in held_out[other]]):
            continue
        key = config_key(label)
        if taken := leave_out(split, of_others):
            logger.warning("%d rows of %s are another task's validation questions, and are not trained on.", taken, key)
        if not split.train:
            raise UserError(f"Every question of {key} is used for validation, by it or by another task.")
        tasks[label] = replace(tasks[label], counts={**tasks[label].counts, "train": len(split.train)})
    return tasks


def without_leftovers(config: EnvConfig, inherited: Collection[str]) -> EnvConfig:
    """Drop those of the `inherited` options, which were written for another task, that this one does not take."""
    options = config.model_extra or {}
    unknown = options.keys() - _Options.model_fields.keys() if config.name == "mixture" else unknown_options(config)
    leftovers = [name for name in options if name in unknown and name in inherited]
    if leftovers:
        keys = ", ".join(f"env.{name}" for name in leftovers)
        logger.warning("%s does not take the config's %s, which it goes without.", name_of(config.name), keys)
    return EnvConfig(name=config.name, **{name: value for name, value in options.items() if name not in leftovers})


def config_key(label: str) -> str:
    return f"env.tasks.{label}" if label else "env"


def _task_config(label: str, options: dict[str, object]) -> EnvConfig:
    if options.get("name", label) == "mixture":
        raise UserError(f"env.tasks.{label} is a mixture itself. List its tasks in env.tasks.")
    return validated(EnvConfig, {"name": label} | options, f"env.tasks.{label}.")
