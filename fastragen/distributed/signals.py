"""Turn SIGTERM, SIGHUP and Ctrl-C into a request to stop, which the ranks act on together at a safe point."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from fastragen.errors import Interrupted

if TYPE_CHECKING:
    from fastragen.distributed.world import World


def ending_signals() -> list[int]:
    """Return SIGTERM, and SIGHUP unless it is ignored, as under nohup."""
    return [signal.SIGTERM] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGTERM, signal.SIGHUP]


@contextmanager
def raising_on_signals() -> Iterator[None]:
    """Inside, SIGTERM and SIGHUP raise `Interrupted`, so that temporary files are removed as they are on Ctrl-C."""
    received = []

    def receive(number: int, _: Any) -> None:
        received.append(number)
        if len(received) == 1:  # a second one would break off the removal
            raise Interrupted(number)

    with _handling(ending_signals(), receive):
        yield


class StopRequest:
    """Notes a signal while it is `listening`, and raises only at the next `check`."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._interrupt: Callable[[], None] | None = None

    def listening(self) -> AbstractContextManager[None]:
        return _handling([*ending_signals(), signal.SIGINT], self._receive)

    @contextmanager
    def interrupting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Inside, a signal also calls `interrupt`, to end a wait that would put off the stop."""
        self._interrupt = interrupt
        try:
            yield
        finally:
            self._interrupt = None

    def check(self, world: "World") -> None:
        """Raise on every rank if any has been signalled."""
        if received := [number for number in world.gather(self.signal) if number is not None]:
            raise Interrupted(received[0])

    def _receive(self, number: int, _: Any) -> None:
        # A second SIGTERM means nothing: a scheduler signals every process, and torchrun passes its own on too.
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        if self._interrupt is not None:
            self._interrupt()


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    can_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if can_handle}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
