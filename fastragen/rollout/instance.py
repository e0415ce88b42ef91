"""One instance of a task, which takes an episode's actions and tool calls a turn at a time."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fastragen.data.messages import Observation, as_text, joined
from fastragen.envs.task.awaiting import awaited
from fastragen.envs.task.protocol import LoadedTask, checked_reset, checked_step
from fastragen.envs.task.rewards import as_number
from fastragen.envs.task.tool_servers import ToolServer
from fastragen.envs.task.tools import Output, Tool, by_name, offered_tools, timed_out
from fastragen.episode import ToolCall, Turn
from fastragen.rollout.runtime.failures import Failure, failure_of
from fastragen.rollout.runtime.waits import Coroutine, Job

_NO_ANSWER = "Your reply held no answer."


class Outcome(NamedTuple):
    rewards: list[float]  # one for each action taken, then any penalty
    invalid: bool


class TaskInstance:
    """A task that has been reset with a seed, and its state so far."""

    def __init__(self, task: LoadedTask, seed: int, split: str, timeout: float) -> None:
        self.env = task.make()
        self.timeout = timeout
        self.over = False
        self.success: bool | None = None  # until the task says
        self.answer: str | None = None  # the last action
        self.metrics: dict[str, float] = {}
        self.notices: dict[str, str] = {}  # by their kind
        try:
            result = awaited(self.env.reset(seed=seed, options={"split": split}), timeout)
            self.opening, info = checked_reset(result)
            own_tools = offered_tools(info)
            self.tools = by_name([*task.tools, *(own_tools or ())])
        except BaseException:  # a time limit may also cut it short
            with suppress(Exception):  # what failed to start often fails to close, and the first error is the cause
                self.close()
            raise
        if own_tools is None:
            self.notices["tools"] = 'info["tools"] is not a list of functions, so the model is not shown it.'
        self.state: Observation = self.opening
        self.observation = self.state  # what the model is shown next
        self.instruction = str(info.get("instruction") or "")
        self._take_metrics(info.get("metrics"))

    def take(self, actions: list[str], penalty: float) -> Outcome:
        """Carry out a turn's actions, until the episode ends."""
        rewards = []
        invalid = not actions
        for action in actions:
            self.state, reward, terminated, truncated, info = checked_step(awaited(self.env.step(action), self.timeout))
            self.answer = action
            rewards.append(float(reward))
            invalid |= bool(info.get("invalid"))
            if "success" in info:
                self.success = bool(info["success"])
            self._take_metrics(info.get("metrics"))
            self.over = bool(terminated or truncated)
            if self.over:
                break
        if invalid:
            rewards.append(-penalty)
        self.observation = self.state if actions else joined([_NO_ANSWER, as_text(self.state)], "\n")
        return Outcome(rewards, invalid)

    def _take_metrics(self, metrics: Any) -> None:
        """Keep each metric's latest number. Other values get only a notice, as a task may have its own use for them."""
        unusable = None if metrics is None or isinstance(metrics, Mapping) else f"{metrics!r:.60}"
        for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
            if (number := as_number(value)) is not None:
                self.metrics[str(name)] = number
            elif value is not None:
                unusable = f"{name!r}: {value!r:.60}"
        if unusable is not None:
            self.notices["metrics"] = (
                f'Only finite numbers in a dict are logged of info["metrics"], and not {unusable}.'
            )

    def close(self) -> None:
        if hasattr(self.env, "close"):
            awaited(self.env.close(), self.timeout)


class Lease:
    """Opens an instance and closes it once, though its episode may be given up at any moment in between."""

    def __init__(self, make: Callable[[], TaskInstance]) -> None:
        self._make: Callable[[], TaskInstance] | None = make
        self._instance: TaskInstance | None = None
        self._lock = threading.Lock()

    def open(self) -> TaskInstance | None:
        with self._lock:
            self._instance = self._make and self._make()
            return self._instance

    def close(self) -> None:
        with self._lock:
            instance, self._instance, self._make = self._instance, None, None
            if instance is not None:
                instance.close()


def run_calls(instance: TaskInstance, turn: Turn, is_blocking: bool, is_last_turn: bool) -> Coroutine:
    """Fill in each call's result, and make the results the instance's next observation.

    As in TRL, calls whose results the model could never see are not run. A step of the task itself is.
    """
    for call in turn.calls:
        if call.failure is None and call.name not in instance.tools:
            call.failure = "unknown"
            call.result = f"Error: there is no tool {call.name!r:.80}. The tools are {', '.join(instance.tools)}."
    possible = [call for call in turn.calls if call.failure is None]
    for call in possible:
        call.failure = "not_run"  # until it has been
    possible = [call for call in possible if not is_last_turn or instance.tools[call.name].is_a_step]
    concurrent = [call for call in possible if instance.tools[call.name].is_concurrent]
    batches = [[call] for call in possible if not instance.tools[call.name].is_concurrent]
    for batch in filter(None, [*batches, concurrent]):
        if instance.over:
            break
        if failure := (yield from _wait_for_servers([instance.tools[call.name] for call in batch], instance.timeout)):
            return failure
        jobs = [
            Job(
                partial(instance.tools[call.name].run, call.arguments, instance.timeout),
                is_blocking or batch is concurrent,
                f"the tool {call.name}",
            )
            for call in batch
        ]
        for call, result in zip(batch, (yield jobs), strict=True):
            tool = instance.tools[call.name]
            if isinstance(result, Failure) and tool.can_fail_its_episode:
                return failure_of(tool.overdue(instance.timeout)) if tool.server and result.timed_out else result
            output, call.seconds = _as_output(result, instance.timeout) if isinstance(result, Failure) else result
            _record(call, output, instance, turn)
    instance.observation = [call.as_result() for call in turn.calls]
    return None


def _wait_for_servers(tools: Iterable[Tool], timeout: float) -> Coroutine:
    """Wait for those that are starting again, so that this takes none of a call's own time."""

    def wait_for(server: ToolServer) -> None:
        awaited(server.get_ready(), timeout)

    for server in dict.fromkeys(tool.server for tool in tools):
        if server is not None and not server.is_ready:
            (failure,) = yield [Job(partial(wait_for, server), is_blocking=True, cause="a tool's server")]
            if failure is not None:
                slow = Failure(f"{server.name} was not back within rollout.env_timeout ({timeout:g} s).")
                return failure if failure.was_refused else replace(slow, is_io_error=True, was_refused=True)
    return None


def _as_output(failure: Failure, timeout: float) -> tuple[Output, float]:
    """Return the output and seconds of a tool that hung, or raised what is not an `Exception`, as `exit()` does."""
    if failure.timed_out:
        return timed_out(timeout), timeout
    return Output(f"Error: {failure.cause.splitlines()[-1]}", failed=True), 0.0


def _record(call: ToolCall, output: Output, instance: TaskInstance, turn: Turn) -> None:
    call.result = output.text
    call.failure = "error" if output.failed else None
    if output.reward is not None:
        turn.rewards.append(output.reward)
    if output.success is not None:
        instance.success = output.success
    instance.over |= output.ends_episode
