"""What a coroutine can ask of the scheduler, by yielding it."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastragen.engines.protocol import Request
from fastragen.rollout.runtime.failures import Failure

THE_TASK = "the task"


class Job(NamedTuple):
    """A call into a user's code. For a list of them, the coroutine is sent a result or a `Failure` for each."""

    call: Callable[[], Any]
    is_blocking: bool
    cause: str = THE_TASK  # what a notice says that the engine has waited for


class Inbox:
    """What other threads have for one coroutine."""

    def __init__(self) -> None:
        self._items: deque[Any] = deque()
        self._deliver: Callable[[Any], None] | None = None
        self._lock = threading.Lock()

    def post(self, item: Any) -> None:
        with self._lock:
            self._items.append(item)
            self._pass_on()

    def deliver_next(self, deliver: Callable[[Any], None]) -> None:
        with self._lock:
            self._deliver = deliver
            self._pass_on()

    def _pass_on(self) -> None:
        if self._items and self._deliver is not None:
            self._deliver(self._items.popleft())
            self._deliver = None


class Wait(NamedTuple):
    """The coroutine is sent the inbox's next item, or a `Failure` if the time is up."""

    inbox: Inbox
    is_timed: bool
    cause: str


class Spawn(NamedTuple):
    """Run another coroutine beside this one, and no longer than it."""

    coroutine: "Coroutine"


class Deadline(NamedTuple):
    """Raise `Overdue` in the coroutine after so long, not counting any time that it waits for an update."""

    seconds: float | None  # None lifts it


class Overdue(Exception):
    pass


@dataclass
class Standing:
    """A batch's place in the queue for `rollout.max_active`."""

    age: int
    is_ahead: bool = True  # no step waits for it yet
    waited: float = 0.0  # the longest that its episodes have spent in calls on other threads, in seconds


@dataclass(eq=False)
class Gather:
    """Run coroutines side by side. Once all have ended, the one that asked is sent their failures, by their keys."""

    coroutines: dict[int, "Coroutine"]
    standing: Standing
    # If they are episodes, the group of each. Then they share `rollout.max_active` with those of other batches.
    group_of: Callable[[int], int] | None = None
    on_end: Callable[[], dict[int, "Coroutine"]] = dict  # called whenever one ends, and may return further ones
    failures: dict[int, Failure] = field(default_factory=dict)


# For a `Request` it is sent the engine's completion. It returns any failure of its own.
Coroutine = Generator[Request | list[Job] | Wait | Spawn | Deadline | Gather, Any, Failure | None]


def result_of(call: Callable[[], Any], is_blocking: bool) -> Generator[list[Job], Any, Any]:
    """In a coroutine, `yield from` this gives the call's result or a `Failure`."""
    (result,) = yield [Job(call, is_blocking)]
    return result
