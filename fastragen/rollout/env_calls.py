"""Call into environments under a time limit: in the main loop for cheap ones, on threads for those that block."""

import itertools
import math
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fastragen.redaction import without_secrets
from fastragen.rollout.time_limit import CutShort, TimeLimit

# The longest single wait, in seconds. A signal that the system hands to another thread does not wake this one.
_SIGNAL_DELAY = 0.2


@dataclass(frozen=True)
class Failure:
    cause: str
    is_io_error: bool = False  # such as a broken connection, which the same call may not meet again
    was_refused: bool = False  # nothing was listening at a server's address
    timed_out: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", without_secrets(self.cause))  # it is printed, and saved with the episode

    def during(self, activity: str) -> "Failure":
        """Return the failure with this put before its last line, which is the one that notices quote."""
        earlier, newline, last = self.cause.rpartition("\n")
        return replace(self, cause=f"{earlier}{newline}{activity}: {last}")


class _Pending(NamedTuple):
    key: Any
    deadline: float


class EnvCalls:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._limit = TimeLimit(timeout)
        self._hang = Failure(
            f"The environment did not return within rollout.env_timeout ({timeout:g} s).", timed_out=True
        )
        # Each call has a number of its own, so that a late result cannot be taken for that of the episode's next call.
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}  # oldest first
        self._untimed: dict[int, Any] = {}  # the keys of what is expected with no deadline
        self._results: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()

    def submit(self, key: Any, call: Callable[[], Any], blocking: bool) -> None:
        number = next(self._numbers)
        self._pending[number] = _Pending(key, time.monotonic() + self.timeout)
        if blocking or not self._limit.is_available:
            # Not a pool: a hung call would hold its worker, and then the interpreter's exit.
            threading.Thread(target=lambda: self._results.put((number, _outcome(call))), daemon=True).start()
            return
        try:
            result = self._limit.run(lambda: _outcome(call, passing_on=(CutShort, KeyboardInterrupt)))
        except CutShort:
            result = self._hang
        self._results.put((number, result))

    def expect(self, key: Any, is_timed: bool) -> Callable[[Any], None]:
        """Return a function with which any thread can give a result, as if a call had ended."""
        number = next(self._numbers)
        if is_timed:
            self._pending[number] = _Pending(key, time.monotonic() + self.timeout)
        else:
            self._untimed[number] = key
        return lambda result: self._results.put((number, result))

    def collect(self, wait: bool) -> list[tuple[Any, Any]]:
        """Return the calls that have ended, by their keys, each with its result or a `Failure`.

        With `wait`, it returns at least one if any is under way, unless `cut_short` is called.
        """
        ended: list[tuple[Any, Any]] = []
        while self._pending or self._untimed:
            oldest = next(iter(self._pending), None)
            deadline = math.inf if oldest is None else self._pending[oldest].deadline
            longest = _SIGNAL_DELAY if wait and not ended else 0
            try:
                message = self._results.get(timeout=min(max(deadline - time.monotonic(), 0), longest))
            except queue.Empty:
                if oldest is not None and deadline <= time.monotonic():
                    message = oldest, self._hang
                elif longest:
                    continue
                else:
                    break
            if message is None:
                break
            number, result = message
            if number in self._untimed:
                ended.append((self._untimed.pop(number), result))
            elif number in self._pending:  # or else it has already been given up on
                ended.append((self._pending.pop(number).key, result))
        return ended

    def cut_short(self) -> None:
        """End the main loop's call or its wait, if there is one. A signal's handler may call this."""
        self._limit.expire()
        self._results.put(None)


def _outcome(call: Callable[[], Any], passing_on: tuple[type[BaseException], ...] = ()) -> Any:
    try:
        return call()
    except passing_on:
        raise
    except BaseException as error:  # a task may also call exit(), or let a cancellation out
        return failure_of(error)


def failure_of(error: BaseException) -> Failure:
    causes = list(_causes(error))
    return Failure(
        "".join(traceback.format_exception(error)).strip(),
        is_io_error=any(isinstance(cause, OSError) for cause in causes),
        was_refused=any(isinstance(cause, ConnectionRefusedError) for cause in causes),
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that led to it. HTTP clients wrap the system's errors in their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
