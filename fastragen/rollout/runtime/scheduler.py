"""Run many coroutines, each of which waits on the engine or on calls to its task.

They run on the caller's thread while the engine is awake. If any are left after that, another thread takes them as far
as they get without the engine, and without the calls that need the main thread.
"""

import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastragen.distributed.signals import StopRequest
from fastragen.engines.protocol import Engine, Request
from fastragen.model.costs import Costs
from fastragen.rollout.runtime.generation import Generation
from fastragen.rollout.runtime.places import Line, Places
from fastragen.rollout.runtime.time_limits import EnvCalls
from fastragen.rollout.runtime.waits import Coroutine, Deadline, Gather, Job, Overdue, Spawn, Wait

logger = logging.getLogger(__name__)

IDLE, BLOCKED, COMPUTING = "idle", "blocked", "computing"  # among the costs, each is followed by a colon and a cause
_GLANCE = 0.01  # seconds for which to wait, before looking at deadlines and at whether to go on
_CLEANUP = 3.0  # seconds that tasks have to close, when a signal ends a run


@dataclass(eq=False)
class _Strand:
    """A coroutine that has started."""

    coroutine: Coroutine
    number: int  # under which the engine knows its request
    place: tuple[Line, int] | None = None  # with its key there
    parent: "_Strand | None" = None
    children: set["_Strand"] = field(default_factory=set)
    calls: "_Calls | None" = None
    waited: float = 0.0  # seconds, for other threads
    is_cleanup: bool = False
    is_over: bool = False


@dataclass(eq=False)
class _Calls:
    """The calls that a strand waits for."""

    strand: _Strand
    asked: list[Job] | Wait
    results: dict[int, Any] = field(default_factory=dict)
    began: float | None = None  # on another thread

    def cause(self, index: int) -> str:
        return self.asked.cause if isinstance(self.asked, Wait) else self.asked[index].cause


class Scheduler:
    def __init__(self, costs: Costs, timeout: float, max_active: int) -> None:
        self.costs = costs
        self.generation = Generation()
        self.places = Places(max_active)
        self.generating_time = self.idle_time = 0.0  # seconds so far, while the engine was awake
        self._calls = EnvCalls(timeout)
        self._strands: dict[int, _Strand] = {}
        self._numbers = itertools.count()  # of gathered coroutines
        self._other_numbers = itertools.count(-1, -1)
        self._ready: deque[tuple[_Strand, Any]] = deque()  # those that can go on, and what to send them
        self._deadlines: dict[_Strand, float] = {}
        self._held_since: dict[_Strand, float] = {}  # those that wait for an update
        self._held_jobs: list[tuple[_Calls, int, Job]] = []
        self._unexplained_idle_time = 0.0
        self._held_up = 0.0  # seconds so far, by calls in the loop itself
        self._earlier_runs = 0.0  # seconds
        self._run_began: float | None = None
        self._thread: threading.Thread | None = None
        self._is_called_back = False
        self._error: BaseException | None = None
        self._stop = StopRequest()  # of the latest `run`

    def start(self, coroutine: Coroutine) -> None:
        self._call_back()
        self._start(_Strand(coroutine, next(self._other_numbers)))

    def run(self, engine: Engine, version: int, is_done: Callable[[], bool], stop: StopRequest) -> None:
        """Run until `is_done`, or until a stop is requested. The engine must be awake, with this version's weights.

        `is_done` is asked whenever no coroutine can go on.
        """
        self._call_back()
        self._stop, self._unexplained_idle_time = stop, 0.0
        error, self._error = self._error, None
        if error is not None:
            raise error
        for strand in self._held_since.keys() & self._deadlines.keys():
            self._deadlines[strand] += self._now() - self._held_since[strand]
        self._held_since.clear()
        self._run_began = time.monotonic()
        self.generation.resume(engine, version)
        with stop.interrupting(self._calls.cut_short):
            while self._held_jobs and stop.signal is None:
                self._submit(*self._held_jobs.pop(0))
            self._loop(is_done, stop)
        self.generation.pause()
        self._earlier_runs, self._run_began = self.time_awake(), None
        for number in self.generation.open:
            self._hold(self._strands[number])

    def time_awake(self) -> float:
        """Return the seconds spent in `run` so far. This clock stands still during an update."""
        return self._earlier_runs + (0.0 if self._run_began is None else time.monotonic() - self._run_began)

    def go_on_meanwhile(self, stop: StopRequest) -> None:
        """Leave any coroutines that have not ended to another thread, until the next `start`, `run` or `close`."""

        def go_on() -> None:
            try:
                self._loop(lambda: self._is_called_back or not self._strands, stop)
            except BaseException as error:
                self._error = error

        if self._strands:
            self._thread = threading.Thread(target=go_on, name="fastragen rollouts", daemon=True)
            self._thread.start()

    def clean_up(self, job: Job) -> None:
        """From a coroutine, start a call that nothing waits for, but for `close`."""

        def call() -> Coroutine:
            yield [job]
            return None

        self._start(_Strand(call(), next(self._other_numbers), is_cleanup=True))

    def close(self) -> None:
        """End all coroutines, and let them clean up: for as long as one call may take, or briefly after a signal."""
        self._call_back()
        for strand in reversed(list(self._strands.values())):  # an agent's episode needs its batch's server to end
            if not strand.is_cleanup:
                self._drop(strand)
        self.generation = Generation()
        self.places = Places(self.places.count)
        timeout = self._calls.timeout
        try:
            with self._stop.interrupting(self._calls.cut_short):
                self._finish_cleaning_up()
            if self._strands:
                logger.warning("Some tasks took too long to close. What they have started may still be running.")
        finally:
            self._calls.timeout = timeout
            for strand in list(self._strands.values()):
                self._drop(strand)

    def _finish_cleaning_up(self) -> None:
        timeout = self._calls.timeout
        end = time.monotonic() + max(timeout, _CLEANUP)
        while self._strands and (now := time.monotonic()) < end:
            if self._stop.signal is not None:
                end = min(end, now + _CLEANUP)
            self._calls.timeout = min(timeout, end - now)
            if self._held_jobs:
                calls, index, job = self._held_jobs.pop()
                if not calls.strand.is_over:
                    self._calls.submit((calls, index), job.call, job.is_blocking)
            elif self._ready:
                self._resume(*self._ready.popleft())
            else:
                self._collect(_GLANCE)

    def _call_back(self) -> None:
        if self._thread is not None:
            self._is_called_back = True
            self._calls.wake()
            self._thread.join()
            self._thread, self._is_called_back = None, False

    def _loop(self, is_done: Callable[[], bool], stop: StopRequest) -> None:
        generation = self.generation
        while stop.signal is None:
            if self._ready:
                self._resume(*self._ready.popleft())
            elif taken := self.places.take():
                line, key, coroutine = taken
                self._start(_Strand(coroutine, next(self._numbers), place=(line, key)))
            elif self._collect(0) or self._end_an_overdue_one():
                continue
            elif is_done():
                return
            elif self._ready:
                continue
            elif generation.open and not generation.is_paused:
                self._generate()
            else:
                self._collect(_GLANCE)

    def _start(self, strand: _Strand) -> None:
        self._strands[strand.number] = strand
        self._ready.append((strand, None))

    def _resume(self, strand: _Strand, value: Any) -> None:
        """Run a coroutine up to what it next asks for."""
        if strand.is_over:
            return
        try:
            if strand in self._deadlines and self._time_left(strand) <= 0:
                del self._deadlines[strand]
                self._held_jobs = [held for held in self._held_jobs if held[0].strand is not strand]
                self.generation.forget(strand.number)
                strand.calls = None
                asked = strand.coroutine.throw(Overdue())
            else:
                asked = strand.coroutine.send(value)
        except StopIteration as end:
            self._drop(strand)
            if strand.place is not None:
                self._leave_line(*strand.place, strand.waited, end.value)
            return
        if isinstance(asked, Request):
            self.generation.submit(strand.number, asked)
            if self.generation.is_paused:
                self._hold(strand)
        elif isinstance(asked, Spawn):
            strand.children.add(child := _Strand(asked.coroutine, next(self._other_numbers), parent=strand))
            self._start(child)
            self._ready.append((strand, None))
        elif isinstance(asked, Deadline):
            self._deadlines[strand] = self._now() + (asked.seconds or math.inf)
            self._ready.appendleft((strand, None))
        elif isinstance(asked, Gather):
            self.places.lines.append(line := Line(asked, strand, deque(asked.coroutines.items())))
            self._answer_if_gathered(line)
        else:
            self._call(_Calls(strand, asked))

    def _drop(self, strand: _Strand) -> None:
        if strand.is_over:
            return
        strand.is_over = True
        del self._strands[strand.number]
        self._deadlines.pop(strand, None)
        self.generation.forget(strand.number)
        strand.coroutine.close()
        if strand.parent is not None:
            strand.parent.children.discard(strand)
        for child in list(strand.children):
            self._drop(child)

    def _leave_line(self, line: Line, key: int, waited: float, failure: Any) -> None:
        self.places.give_back(line)
        line.longest_wait = max(line.longest_wait, waited)
        if failure is not None:
            line.gather.failures[key] = failure
        line.waiting += line.gather.on_end().items()
        self._answer_if_gathered(line)

    def _answer_if_gathered(self, line: Line) -> None:
        if not line.waiting and not line.running:
            self.places.lines.remove(line)
            line.gather.standing.waited += line.longest_wait
            self._ready.append((line.asker, line.gather.failures))

    def _generate(self) -> None:
        began = time.perf_counter()
        self._ready += [(self._strands[number], completion) for number, completion in self.generation.step()]
        seconds = time.perf_counter() - began
        self.generating_time += seconds
        self.costs.totals["generation"] += seconds
        self.costs.totals["decoding_steps"] += 1

    def _call(self, calls: _Calls) -> None:
        calls.strand.calls = calls
        if isinstance(calls.asked, Wait):
            calls.began = time.monotonic() if calls.asked.is_timed else None
            calls.asked.inbox.deliver_next(self._calls.expect((calls, 0), calls.asked.is_timed))
            return
        for index, job in enumerate(calls.asked):
            if job.is_blocking or not self.generation.is_paused:
                self._submit(calls, index, job)
            else:
                self._held_jobs.append((calls, index, job))
                self._hold(calls.strand)

    def _submit(self, calls: _Calls, index: int, job: Job) -> None:
        if job.is_blocking:
            calls.began = time.monotonic()
            self._calls.submit((calls, index), job.call, blocking=True)
            return
        began, computed = time.perf_counter(), time.thread_time()
        self._calls.submit((calls, index), job.call, blocking=False, at_most=self._time_left(calls.strand))
        seconds, computed = time.perf_counter() - began, time.thread_time() - computed
        self._held_up += seconds
        if calls.strand in self._deadlines:
            self._deadlines[calls.strand] -= seconds
        self.costs.totals["environment"] += seconds
        self.costs.totals[f"{COMPUTING}:{job.cause}"] += computed
        self.costs.totals[f"{BLOCKED}:{job.cause}"] += seconds - computed

    def _collect(self, patience: float) -> bool:
        """Take in the calls that have ended, waiting so long for one. Return whether any has."""
        began = time.perf_counter()
        ended = self._calls.collect(bool(patience), patience)
        if patience and not self.generation.is_paused:
            self._note_idle_time(time.perf_counter() - began, ended)
        for (calls, index), result in ended:
            strand, asked = calls.strand, calls.asked
            calls.results[index] = result
            if strand.calls is calls and (isinstance(asked, Wait) or len(calls.results) == len(asked)):
                strand.calls = None
                strand.waited += 0.0 if calls.began is None else time.monotonic() - calls.began
                results = [calls.results[index] for index in range(len(calls.results))]
                self._ready.append((strand, result if isinstance(asked, Wait) else results))
        return bool(ended)

    def _note_idle_time(self, seconds: float, ended: list[tuple[Any, Any]]) -> None:
        """The call that ends a wait is taken for its cause."""
        self.idle_time += seconds
        self.costs.totals["environment"] += seconds
        self.costs.totals["without_places"] += seconds * self.places.are_all_taken
        self._unexplained_idle_time += seconds
        if ended:
            (calls, index), _ = ended[0]
            self._explain_idle_time(calls.cause(index))

    def _explain_idle_time(self, cause: str) -> None:
        self.costs.totals[f"{IDLE}:{cause}"] += self._unexplained_idle_time
        self._unexplained_idle_time = 0.0

    def _now(self) -> float:
        """The clock of deadlines. A call in the loop holds every coroutine up, but counts only against its own."""
        return time.monotonic() - self._held_up

    def _hold(self, strand: _Strand) -> None:
        self._held_since.setdefault(strand.parent or strand, self._now())

    def _time_left(self, strand: _Strand) -> float:
        return self._deadlines.get(strand, math.inf) - (self._held_since.get(strand) or self._now())

    def _end_an_overdue_one(self) -> bool:
        overdue = next((strand for strand in self._deadlines if self._time_left(strand) <= 0), None)
        if overdue is not None:
            if (calls := overdue.calls) is not None and not self.generation.is_paused:
                self._explain_idle_time(calls.cause(next(i for i in itertools.count() if i not in calls.results)))
            self._resume(overdue, None)
        return overdue is not None
