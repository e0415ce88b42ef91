"""Run many coroutines, each of which waits on the engine or on calls to its task, and never on another."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastragen.distributed.signals import StopRequest
from fastragen.engines.protocol import Engine, Request
from fastragen.model.costs import Costs
from fastragen.rollout.runtime.failures import Failure
from fastragen.rollout.runtime.time_limits import EnvCalls


class Job(NamedTuple):
    call: Callable[[], Any]
    is_blocking: bool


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
    inbox: Inbox
    is_timed: bool


class Spawn(NamedTuple):
    coroutine: "Coroutine"


# For a `Request` it is sent the engine's completion, and for jobs a result or a `Failure` for each. For a `Wait` it is
# sent the inbox's next item, or a `Failure` if the time is up. What it spawns runs beside it, and does not count as
# active. It returns any failure of its own.
Coroutine = Generator[Request | list[Job] | Wait | Spawn, Any, Failure | None]


def result_of(call: Callable[[], Any], is_blocking: bool) -> Generator[list[Job], Any, Any]:
    """In a coroutine, `yield from` this gives the call's result or a `Failure`."""
    (result,) = yield [Job(call, is_blocking)]
    return result


class Scheduler:
    def __init__(self, engine: Engine, costs: Costs, timeout: float, max_active: int, stop: StopRequest) -> None:
        self.engine = engine
        self.costs = costs
        self.timeout = timeout
        self.max_active = max_active
        self.stop = stop

    def run(
        self,
        coroutines: dict[int, Coroutine],
        on_progress: Callable[[int, int], None] = lambda ended, total: None,
        more: Callable[[], dict[int, Coroutine]] = dict,
    ) -> dict[int, Failure]:
        """Run the coroutines, `max_active` at a time, until they end or a stop is requested. Return their failures.

        Whenever one ends, `more` is asked for further ones.
        """
        coroutines = dict(coroutines)
        waiting = deque(coroutines)
        running: dict[int, Coroutine] = {}  # with the spawned ones
        spawned_keys = itertools.count(-1, -1)
        ready: deque[tuple[int, Any]] = deque()  # the coroutines that can go on, and what to send them
        generating: set[int] = set()
        active = 0
        failures = {}
        jobs = _Jobs(self.timeout)
        on_progress(0, len(coroutines))
        with self.stop.interrupting(jobs.calls.cut_short), _closing_all(running):
            while (waiting or running) and self.stop.signal is None:
                if ready:
                    key, result = ready.popleft()
                    generating.discard(key)
                    try:
                        request = running[key].send(result)
                    except StopIteration as end:
                        del running[key]
                        if key in coroutines:
                            active -= 1
                            coroutines |= (further := more())
                            waiting += further
                            on_progress(len(coroutines) - len(waiting) - active, len(coroutines))
                        if end.value is not None:
                            failures[key] = end.value
                        continue
                    if isinstance(request, Request):
                        generating.add(key)
                        self.engine.submit(key, request)
                    elif isinstance(request, Spawn):
                        running[child := next(spawned_keys)] = request.coroutine
                        ready += [(child, None), (key, None)]
                    else:
                        with self.costs.timing("environment"):
                            jobs.submit(key, request)
                elif waiting and active < self.max_active:
                    key = waiting.popleft()
                    running[key] = coroutines[key]
                    ready.append((key, None))
                    active += 1
                else:
                    with self.costs.timing("environment"):
                        ready += jobs.collect(wait=not generating)
                    if generating and not ready:
                        with self.costs.timing("generation"):
                            ready += self.engine.step()
                        self.costs.totals["decoding_steps"] += 1
        return failures


@contextmanager
def _closing_all(running: dict[int, Coroutine]) -> Iterator[None]:
    """Let the coroutines clean up, if the run ends before they do."""
    try:
        yield
    finally:
        for coroutine in running.values():
            coroutine.close()


class _Jobs:
    """Holds back a coroutine's results until all of its jobs have ended."""

    def __init__(self, timeout: float) -> None:
        self.calls = EnvCalls(timeout)
        self._counts: dict[int, int] = {}
        self._results: dict[int, dict[int, Any]] = {}

    def submit(self, key: int, jobs: list[Job] | Wait) -> None:
        if isinstance(jobs, Wait):
            jobs.inbox.deliver_next(self.calls.expect((key, None), jobs.is_timed))
            return
        self._counts[key] = len(jobs)
        self._results[key] = {}
        for number, job in enumerate(jobs):
            self.calls.submit((key, number), job.call, job.is_blocking)

    def collect(self, wait: bool) -> list[tuple[int, Any]]:
        finished = []
        for (key, number), result in self.calls.collect(wait):
            if number is None:
                finished.append((key, result))
                continue
            self._results[key][number] = result
            if len(self._results[key]) == self._counts[key]:
                results = self._results.pop(key)
                finished.append((key, [results[number] for number in range(self._counts.pop(key))]))
        return finished
