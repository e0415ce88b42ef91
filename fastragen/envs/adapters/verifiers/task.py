"""The task `verifiers`: its options, its rows, and what a rubric's parts mean for training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fastragen.config.schema import Count, Importable, Name
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.envs.agent.running import Endpoint, Running, RunningFunction
from fastragen.envs.agent.task import Agent, Command, Result, TaskFailed
from fastragen.envs.dataset import Problem
from fastragen.envs.task.data import DataTask, digest_of, shared
from fastragen.envs.task.rewards import Reward, as_number
from fastragen.envs.task.splits import is_validation
from fastragen.errors import UserError, missing_extra, suggest

if TYPE_CHECKING:
    from fastragen.envs.adapters.verifiers.environment import Environment


@dataclass(kw_only=True)
class Verifiers(Agent):
    """An agent that is one episode of a verifiers environment. A row is the data of one of its tasks."""

    id: Name
    taskset: dict[str, Any] = field(default_factory=dict)
    val_taskset: dict[str, Any] | None = None  # what differs in the taskset of validation
    options: dict[str, Any] = field(default_factory=dict)
    max_tasks: Count | None = None
    success: Name | None = None

    # An agent's options that do not apply.
    data: Name | None = field(default=None, init=False)
    val_data: Name | None = field(default=None, init=False)
    subset: Name | None = field(default=None, init=False)
    split: Name = field(default="train", init=False)
    val_split: Name = field(default="val", init=False)
    skip_bad_rows: bool | None = field(default=None, init=False)
    run: Importable | None = field(default=None, init=False)
    command: Command | None = field(default=None, init=False)
    host: Name = field(default="127.0.0.1", init=False)

    def __post_init__(self) -> None:
        self.data = self.id
        self.val_data = None if self.val_taskset is None else self.id
        self._environments = shared(f"environments of {self}", self._load_environments)
        self._playing = self._environments[self.split]
        try:
            DataTask.__post_init__(self)
        except UserError as error:
            raise UserError(str(error).replace("env.val_data", "env.val_taskset")) from None

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> Any:
        self._playing = self._environments[self.val_split if is_validation(options) else self.split]
        return super().reset(seed=seed, options=options)

    def start(self, endpoint: Endpoint) -> Running:
        return RunningFunction(self._playing.play, self.row, endpoint)

    def read_result(self, result: Any, functions: Sequence[Reward], needs_a_reward: bool = True) -> Result:
        """Read the trace of the trained role."""
        parts = {name: part for name, part in result.rewards.items() if part is not None}
        scores = {name: part.score for name, part in parts.items()}
        weights = {name: part.weight for name, part in parts.items()}
        for name, part in parts.items():
            if as_number(part.value) is None:
                raise TaskFailed(f"The reward {name} of {self.id} must be a finite number, not {part.value!r}.")
        if needs_a_reward and not (parts or functions):
            raise TaskFailed(f"{self.id} gave the episode no reward, and there is no env.reward.")
        figures = {name: value for name, value in result.metrics.items() if value is not None} | scores
        if self.success is None:
            heaviest = [name for name in parts if 0 < weights[name] == max(weights.values())]
            decisive = min((scores[name] for name in heaviest), default=None)
        elif (decisive := figures.get(self.success)) is None:
            raise TaskFailed(
                f"env.success: the episode has no reward or metric {self.success!r}. {suggest(self.success, figures)}"
            )
        return Result(dict(scores), metrics=result.metrics, weights=weights, decisive=decisive)

    def _load_environments(self) -> dict[str, "Environment"]:
        if any(find_spec(package) is None for package in ("verifiers", "aiohttp", "llguidance", "psutil")):
            raise missing_extra("The task verifiers", "verifiers")
        # What keeps the library on this machine relies on its internals.
        if not (installed := version("verifiers")).startswith("0.4."):
            raise missing_extra(f"verifiers {installed} is installed, but the task verifiers", "verifiers")
        from fastragen.envs.adapters.verifiers.environment import Environment

        load = partial(Environment, self.id, self.options, self.max_tasks)
        trained = load(self.taskset)
        return {self.split: trained, self.val_split: load(self.taskset, self.val_taskset) if self.val_data else trained}

    def _read_source(self, source: str, split: str) -> tuple[list[Problem], str]:
        cells = self._environments[split].rows()
        if not cells:
            raise UserError(f"env.id: {source} has no tasks{' for validation' * (split == self.val_split)}.")
        rows = [Row(source, f"task {own['idx']}", own) for own in cells]
        return self.read(Table(source, rows)), digest_of(sorted(own.items()) for own in cells)
