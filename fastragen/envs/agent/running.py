"""Start an agent without waiting for it, and stop it."""

import asyncio
import inspect
import os
import subprocess
import tempfile
import threading
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import IO, Any, Protocol
from urllib.parse import urlsplit

from fastragen.envs.agent.guardian import KEY_VARIABLE, OF_A_RANK, Guardian, kill_group, kill_holders
from fastragen.envs.task.awaiting import shared_loop

NO_TRACING = "OPENAI_AGENTS_DISABLE_TRACING"
_KEPT = 2**16  # bytes, of the end of each of a command's outputs
_PATIENCE = 1.0  # seconds for a killed program's output to end
_guardian = Guardian()


@dataclass(frozen=True)
class Endpoint:
    """Where an agent finds the model. The key is of one episode, and ends with it."""

    base_url: str
    api_key: str = field(repr=False)
    model: str

    @property
    def anthropic_base_url(self) -> str:
        """Anthropic's clients add the `/v1` themselves."""
        return self.base_url.rstrip("/").removesuffix("/v1")


class Running(Protocol):
    ended: Future[Any]  # with the function's result, or the last line of the command's output

    def stop(self) -> None:
        """End whatever is left of it. This does not wait."""


class RunningFunction:
    """A plain function has a thread of its own, which cannot be stopped. All coroutines share the tasks' event loop."""

    def __init__(self, function: Callable[..., Any], row: dict[str, Any], endpoint: Endpoint) -> None:
        self.ended: Future[Any] = Future()
        self._awaiting: Future[Any] | None = None
        self._is_stopped = False
        if inspect.iscoroutinefunction(function):
            self._call(function, row, endpoint)
        else:
            threading.Thread(target=self._call, args=(function, row, endpoint), daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True
        if self._awaiting is not None:
            self._awaiting.cancel()

    def _call(self, function: Callable[..., Any], *arguments: Any) -> None:
        try:
            result = function(*arguments)
        except BaseException as error:  # an agent may also call exit()
            self.ended.set_exception(error)
            return
        if not inspect.isawaitable(result):
            self.ended.set_result(result)
            return
        self._awaiting = asyncio.run_coroutine_threadsafe(self._await(result), shared_loop())
        if self._is_stopped:
            self._awaiting.cancel()

    async def _await(self, awaitable: Awaitable[Any]) -> None:
        try:
            self.ended.set_result(await awaitable)
        except BaseException as error:  # exit() would end the loop, for every episode
            self.ended.set_exception(error)


class RunningCommand:
    """The program leads a process group, all of which is killed when it exits, is stopped or outlives the run."""

    def __init__(self, command: str | list[str], row: str, endpoint: Endpoint) -> None:
        self.ended: Future[Any] = Future()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopped = False
        self._lock = threading.Lock()
        threading.Thread(target=self._run, args=(command, row, endpoint), daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            if self._process is not None and not self._is_stopped:
                kill_group(self._process.pid)
                _guardian.forget(self._process.pid)
            self._is_stopped = True

    def _run(self, command: str | list[str], row: str, endpoint: Endpoint) -> None:
        try:
            with tempfile.TemporaryFile() as stdin, self._lock:
                if self._is_stopped:
                    return
                stdin.write(row.encode() + b"\n")
                stdin.seek(0)
                _guardian.watch(endpoint.api_key)
                self._process = process = subprocess.Popen(
                    command,
                    shell=isinstance(command, str),
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env=_variables(endpoint),
                    start_new_session=True,
                )
                _guardian.watch(process.pid)
            output, errors = _Tail(process.stdout), _Tail(process.stderr)
            status = process.wait()
            self.stop()
            if status:
                *earlier, last = errors.lines() or output.lines() or ["It printed nothing."]
                lines = [*earlier[-20:], f"The command exited with status {status}: {last}"]
                raise CommandFailed("\n".join(lines), status)
            self.ended.set_result(["", *output.lines()][-1])
        except Exception as error:
            self.ended.set_exception(error)


class CommandFailed(Exception):
    def __init__(self, report: str, status: int) -> None:
        """The `report` ends with the last lines that the command printed."""
        super().__init__(report)
        self.status = status


class _Tail:
    """Reads a pipe to its end, and keeps only the last of it."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        self._kept = bytearray()
        self._reader = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self._reader.start()

    def lines(self) -> list[str]:
        self._reader.join(_PATIENCE)  # a child that left the group may still hold the pipe
        return [line.rstrip() for line in bytes(self._kept).decode(errors="replace").splitlines() if line.strip()]

    def _read(self, pipe: Any) -> None:
        with pipe:
            while chunk := pipe.read1():
                self._kept = (self._kept + chunk)[-_KEPT:]


def _variables(endpoint: Endpoint) -> dict[str, str]:
    host = urlsplit(endpoint.base_url).hostname
    # The Agents SDK would send its traces to OpenAI. Without the ranks' variables, a program's torch runs by itself.
    variables = {NO_TRACING: "1"} | {k: v for k, v in os.environ.items() if k not in OF_A_RANK}
    for name in ("no_proxy", "NO_PROXY"):
        variables[name] = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), host]))
    return variables | {
        "OPENAI_BASE_URL": endpoint.base_url,
        "OPENAI_API_BASE": endpoint.base_url,
        KEY_VARIABLE: endpoint.api_key,
        "OPENAI_MODEL": endpoint.model,
        "ANTHROPIC_BASE_URL": endpoint.anthropic_base_url,
        "ANTHROPIC_API_KEY": endpoint.api_key,
        "ANTHROPIC_MODEL": endpoint.model,
    }


def kill_strays(keys: Collection[str]) -> None:
    """Kill the processes that have left their command's group. They are known by the key that they inherited."""
    kill_holders(keys)
    for key in keys:
        _guardian.forget(key)
