"""Call into tasks under a time limit: in the main loop for cheap ones, and on threads for those that block."""

import itertools
import math
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from fastragen.rollout.runtime.failures import Failure, failure_of

_PATIENCE = 1.0  # seconds that a call has to clean up, before it is forced out

# The longest single wait, in seconds. A signal that the system hands to another thread does not wake this one.
_SIGNAL_DELAY = 0.2


class _Pending(NamedTuple):
    key: Any
    deadline: float


class EnvCalls:
    """The calls into tasks that are under way. Each ends with its result, or with a `Failure`."""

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

    def submit(self, key: Any, call: Callable[[], Any], blocking: bool, at_most: float = math.inf) -> None:
        """A call in the main loop is cut short after `at_most` seconds, if that is less than the time limit."""
        number = next(self._numbers)
        self._pending[number] = _Pending(key, time.monotonic() + self.timeout)
        if blocking or not self._limit.is_available:
            # Not a pool: a hung call would hold its worker, and then the interpreter's exit.
            threading.Thread(target=lambda: self._results.put((number, _outcome(call))), daemon=True).start()
            return
        self._limit.seconds = min(self.timeout, max(at_most, 1e-3))
        try:
            result = self._limit.run(partial(_outcome, call, passing_on=(CutShort, KeyboardInterrupt)))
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

    def collect(self, wait: bool, patience: float = math.inf) -> list[tuple[Any, Any]]:
        """Return the calls that have ended, by their keys, each with its result or a `Failure`.

        With `wait`, it returns at least one if any is under way, unless `patience` runs out or it is woken.
        """
        ended: list[tuple[Any, Any]] = []
        end = time.monotonic() + patience
        while self._pending or self._untimed or (wait and not ended and patience < math.inf):
            oldest = next(iter(self._pending), None)
            deadline = math.inf if oldest is None else self._pending[oldest].deadline
            longest = min(max(end - time.monotonic(), 0), _SIGNAL_DELAY) if wait and not ended else 0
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
        self.wake()

    def wake(self) -> None:
        self._results.put(None)


class CutShort(BaseException):
    """Raised in a call that must end.

    Not an Exception, so that an environment's own `except Exception` cannot turn a hang into a reward.
    """


class TimeLimit:
    """Ends a call on the main thread, by a signal, once it has taken too long."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.is_available = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
        self._caller: FrameType | None = None  # the frame of `run`, while a call is under way
        self._has_expired = False

    def run(self, call: Callable[[], Any]) -> Any:
        """Return the call's result, or raise `CutShort`."""
        self._has_expired = False
        hooks = sys.gettrace(), sys.getprofile()
        handler = signal.signal(signal.SIGALRM, self._interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, self.seconds, _PATIENCE)
        try:
            self._caller = sys._getframe()
            result = next(_in_a_generator(call))
        finally:
            self._caller = None
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)
            if self._has_expired:
                sys.setprofile(hooks[1])
                sys.settrace(hooks[0])
        if self._has_expired:  # it caught the interruption, so its result is made up
            raise CutShort
        return result

    def expire(self) -> None:
        """End the call that is under way, if there is one."""
        if self._caller is not None and not self._has_expired:
            signal.setitimer(signal.ITIMER_REAL, 1e-3, _PATIENCE)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        if self._caller is None or frame is self._caller:  # the call has not begun, or has just ended
            return
        if self._has_expired:
            self._force_out(frame)
        self._has_expired = True
        raise CutShort

    def _force_out(self, frame: FrameType | None) -> None:
        """Raise again at the next line that the call runs, which is in the `except` clause that caught the last one.

        Python turns off a trace function that raises, so it is turned on again each time that a function is left.
        """

        def raise_at_next_line(_: FrameType, event: str, __: Any) -> Any:
            if event == "line":
                raise CutShort
            return raise_at_next_line

        def trace(frame: FrameType | None) -> None:
            sys.settrace(lambda *_: None)  # a frame's own trace function runs only while there is a global one
            while frame is not None and frame is not self._caller:
                frame.f_trace = raise_at_next_line
                frame = frame.f_back

        def trace_the_caller(frame: FrameType, event: str, _: Any) -> None:
            if event == "return" and self._caller is not None:
                trace(frame.f_back)

        trace(frame)
        sys.setprofile(trace_the_caller)


def _in_a_generator(call: Callable[[], Any]) -> Iterator[Any]:
    """Give the call a record of its own of the exception being handled, which forcing it out can leave stale."""
    yield call()


def _outcome(call: Callable[[], Any], passing_on: tuple[type[BaseException], ...] = ()) -> Any:
    try:
        return call()
    except passing_on:
        raise
    except BaseException as error:  # a task may also call exit(), or let a cancellation out
        return failure_of(error)
