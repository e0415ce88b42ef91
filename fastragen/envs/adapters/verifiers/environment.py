"""A loaded verifiers environment: its tasks, the servers that its episodes share, and whose fault a failure is."""

import asyncio
import logging
import weakref
from contextlib import suppress
from contextvars import Context
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.utils.loaders import load_environment

from fastragen.envs.adapters.verifiers.local import client_for, keep_local, refusals
from fastragen.envs.adapters.verifiers.settings import check_tasks_fit, import_environment, local_config
from fastragen.envs.agent.running import CommandFailed, Endpoint
from fastragen.envs.agent.task import TaskFailed
from fastragen.envs.task.awaiting import shared_loop
from fastragen.errors import first_line

_OF_AN_ENDLESS_TASKSET = 10_000
_OF_THE_INFRASTRUCTURE = ("SandboxError", "ToolsetError", "InterceptionError")
_UNSCORED = ("setup_timeout", "finalize_timeout", "scoring_timeout")
_CLOSING_TIME = 10.0  # seconds


class Environment:
    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        max_tasks: int | None,
        taskset: dict[str, Any],
        changes: dict[str, Any] | None = None,
    ) -> None:
        """`changes` go over the options of the `taskset`."""
        keep_local()
        config, self._role = local_config(import_environment(name), options, taskset, changes or {})
        self._env = load_environment(config)
        tasks = self._env.taskset
        if max_tasks is not None or not tasks.bounded:
            tasks = tasks.take(max_tasks or _OF_AN_ENDLESS_TASKSET)
        self._tasks = {task.data.idx: task for task in tasks}
        check_tasks_fit(config, self._role, self._tasks.values())
        self._servers = _Servers(self._env)
        weakref.finalize(self, self._servers.close)

    def rows(self) -> list[dict[str, Any]]:
        """Return each task's data, without the library's own fields that it has left unset."""
        unset = vf.TaskData().model_dump(mode="json")
        dumps = (task.data.model_dump(mode="json") for task in self._tasks.values())
        return [{name: cell for name, cell in own.items() if (name, cell) not in unset.items()} for own in dumps]

    async def play(self, row: dict[str, Any], endpoint: Endpoint) -> Any:
        """Play a row's task, and return the scored trace of the trained role."""
        await self._servers.ready()
        refused: list[str] = []
        refusals.set(refused)
        context = vf.ModelContext(endpoint.model, client_for(endpoint))
        episode = await self._env.run_episode(self._tasks[row["idx"]], context)
        if refused:  # the environment may have caught the error, and made up a reward
            raise TaskFailed(refused[0])
        own = [trace for trace in episode.traces if trace.agent.name == self._role]
        if len(own) > 1 or any(not trace.agent.trainable for trace in own):
            raise TaskFailed(
                f"The role {self._role} must be trainable and run once in an episode, as all of its calls are "
                f"trained on with one reward. It {f'ran {len(own)} times' if len(own) > 1 else 'is not trainable'}."
            )
        if own and not own[0].ok:
            raise _exception_for(own[0].errors[-1], is_of_the_model=True)
        others = [error for trace in episode.traces for error in trace.errors]
        if not self._env.complete(episode) and (errors := [*others, *episode.errors]):
            raise _exception_for(errors[0], is_of_the_model=False)
        if not own:
            raise TaskFailed(f"The environment never ran the role {self._role}.")
        if own[0].stop_condition in _UNSCORED:
            raise TaskFailed(f"The episode was not scored, as it ended with {own[0].stop_condition}.")
        return own[0]


def _exception_for(error: Any, is_of_the_model: bool) -> Exception:
    """Turn a recorded error into one that has the episode replayed, forfeited or dropped."""
    summary = f"{error.type}: {error.message}"
    report = f"{error.traceback or ''}{summary}"
    if error.type in _OF_THE_INFRASTRUCTURE:
        return ConnectionError(summary)
    if error.type == "ProviderError":
        if is_of_the_model:  # its status tells a refused request from a server's fault
            return vf.ProviderError(error.message, status_code=error.status_code)
        return TaskFailed(f"Error {error.status_code} from another role's model: {error.message}")
    return CommandFailed(report, 1) if is_of_the_model and error.type == "HarnessError" else TaskFailed(report)


class _Servers:
    """What an environment's episodes share, such as tool servers. It is started for the first of them."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._serving: asyncio.Task[None] | None = None

    async def ready(self) -> None:
        if self._serving is None or self._serving.done():
            self._is_up: asyncio.Future[None] = asyncio.Future()
            self._serving = asyncio.create_task(self._serve(self._is_up), context=Context())
        await asyncio.shield(self._is_up)

    def close(self) -> None:
        if self._serving is None:
            return
        stopped = asyncio.run_coroutine_threadsafe(self._stop(self._serving), shared_loop())
        try:
            asyncio.get_running_loop()  # the garbage collector may call this on the loop, which must not wait
        except RuntimeError:
            with suppress(TimeoutError):
                stopped.result(_CLOSING_TIME)

    async def _serve(self, is_up: asyncio.Future[None]) -> None:
        try:
            async with self._env.serving():
                is_up.set_result(None)
                await asyncio.Future()
        except Exception as error:
            if is_up.done():
                logging.getLogger(__name__).info("Closing an environment raised %s", first_line(error))
            else:
                is_up.set_exception(error)

    @staticmethod
    async def _stop(serving: asyncio.Task[None]) -> None:
        serving.cancel()
        await asyncio.wait([serving])
