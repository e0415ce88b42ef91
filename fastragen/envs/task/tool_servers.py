"""Servers that run a task's tools. Each is stopped when the command or the function that loaded its task ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Protocol

_stops: ContextVar[ExitStack | None] = ContextVar("stops", default=None)


class ToolServer(Protocol):
    name: str  # for messages, so it holds no secret

    @property
    def is_ready(self) -> bool: ...

    async def get_ready(self) -> object:
        """Start the server or connect to it, if that is needed. Raise a `ConnectionError` if it is down."""

    def stop(self) -> None: ...


def stop_later(server: ToolServer) -> None:
    """Leave a server to the innermost `stopping_servers`. Outside of any, it lasts as long as this process."""
    if (stops := _stops.get()) is not None:
        stops.callback(server.stop)


@contextmanager
def stopping_servers() -> Iterator[None]:
    """Afterwards, stop the servers of the tasks that were loaded meanwhile."""
    with ExitStack() as stops:
        stops.callback(_stops.reset, _stops.set(stops))
        yield
