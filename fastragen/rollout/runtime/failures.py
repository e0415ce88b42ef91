"""What went wrong in a task, a reward function or an agent, and which of those episodes to play again."""

import errno
import logging
import os
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from fastragen.envs.task.http_client import BUSY_STATUSES, NOT_THE_REQUESTS_FAULT
from fastragen.episode import Episode
from fastragen.redaction import without_secrets

logger = logging.getLogger(__name__)


_NETWORK_LIBRARIES = (
    *("aiohttp", "grpc", "http.client", "httpcore", "httpx", "requests", "socket", "ssl", "urllib", "websockets"),
)
# Any other OSError may be the model's doing, as when it has written a path or the contents of a file.
_OF_THE_MACHINE = (
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EADDRINUSE, errno.EADDRNOTAVAIL),
    *(errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN),
)
# How Python, Node and curl report a lost connection, or a server's error.
_PRINTED_BY_CLIENTS = re.compile(
    r"Connect(ion)?\w*(Error|Timeout)|ReadTimeout|APITimeoutError|Remote(Disconnected|ProtocolError)|URLError"
    r"|ECONN(REFUSED|RESET)|Connection (refused|reset)|Failed to connect"
    r"|(\b|API|HTTP|Response|Status|Server|RateLimit)Error( code)?\W{1,3}(40[138]|429|5\d\d)\b",
    re.IGNORECASE,
)

PAUSE = 1.0  # seconds between attempts


@dataclass(frozen=True)
class Failure:
    cause: str
    is_io_error: bool = False  # such as a broken connection, which the same call may not meet again
    is_of_a_server: bool = False  # or of a connection or the machine, so the model cannot have caused it
    was_refused: bool = False  # nothing was listening at a server's address, or the server said that it is busy
    timed_out: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", without_secrets(self.cause))  # it is printed, and saved with the episode

    def during(self, activity: str) -> "Failure":
        """Return the failure with this put before its last line, which is the one that notices quote."""
        earlier, newline, last = self.cause.rpartition("\n")
        return replace(self, cause=f"{earlier}{newline}{activity}: {last}")


def failure_of(error: BaseException) -> Failure:
    causes = list(_causes(error, set()))
    is_of_a_server = any(map(_is_of_a_server, causes))
    report = traceback.TracebackException.from_exception(error)
    # Notes, such as LangGraph's, go first, so that the last line is the error itself.
    notes = [f"{note}\n" for note in getattr(error, "__notes__", ())]
    report.__notes__ = None
    return Failure(
        "".join([*notes, *report.format()]).strip(),
        is_io_error=is_of_a_server or any(isinstance(cause, OSError) for cause in causes),
        is_of_a_server=is_of_a_server,
        was_refused=any(
            isinstance(cause, ConnectionRefusedError) or _status_of(cause) in BUSY_STATUSES for cause in causes
        ),
    )


def failure_of_a_program(report: str, status: int) -> Failure:
    """Return a command's failure. With no exception to inspect, its exit status and last lines tell whose it is."""
    is_temporary = status == getattr(os, "EX_TEMPFAIL", None)
    # A Python traceback's indented lines are source code, which may name errors that were not raised.
    said = [line for line in report.splitlines() if not line.startswith(" ")]
    is_of_a_server = is_temporary or any(_PRINTED_BY_CLIENTS.search(line[:500]) for line in said)
    return Failure(report, is_io_error=is_of_a_server, is_of_a_server=is_of_a_server, was_refused=is_temporary)


class Outage:
    """One batch's attempts to recover from I/O errors, such as broken connections."""

    def __init__(
        self,
        episodes: Mapping[int, Episode],
        patience: float,
        reached_tasks: set[str],
        clock: Callable[[], float],
        seems_down: Callable[[], bool] = bool,
    ) -> None:
        """`reached_tasks` have begun an episode before. Another task's address may just be wrong.

        `seems_down` is a further sign of a server that is worth waiting for.
        """
        self.seems_down = seems_down
        self.has_run_out = False  # of patience
        self.episodes = episodes
        self.patience = patience
        self.reached_tasks = reached_tasks
        self.clock = clock
        self._deadline: float | None = None

    def to_play_again(self, failures: dict[int, Failure]) -> list[int]:
        """Given the last attempt's failures, by their episodes' indices, return the episodes for the next attempt."""
        lost = [
            key
            for key, failure in failures.items()
            if failure.is_io_error and self.episodes[key].task in self.reached_tasks
        ]
        if not lost or not self.patience:
            return []
        if self._deadline is None:  # a server that is back already has forgotten its episodes, so one attempt is due
            self._deadline = self.clock() + self.patience
            logger.warning(
                "%d of %d episodes failed with an I/O error, and are played again. If the task's server is down, it "
                "has %g s to come back (rollout.outage_wait). The first: %s",
                *(len(lost), len(self.episodes), self.patience, failures[lost[0]].cause.splitlines()[-1]),
            )
            return lost
        # A few episodes that fail again, at a server that is up, have met a fault of their own.
        is_down = 2 * len(lost) > len(self.episodes) or any(failures[key].was_refused for key in lost)
        if not (is_down or self.seems_down()):
            return []
        self.has_run_out = self.clock() >= self._deadline
        return [] if self.has_run_out else lost


def _is_of_a_server(error: BaseException) -> bool:
    if (status := _status_of(error)) is not None:
        return status >= 500 or status in NOT_THE_REQUESTS_FAULT
    if type(error).__module__.startswith(_NETWORK_LIBRARIES):
        # The model may have written a malformed URL, for which httpx alone raises no ValueError.
        return not isinstance(error, ValueError) and type(error).__name__ not in ("InvalidURL", "UnsupportedProtocol")
    return isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _OF_THE_MACHINE


def _status_of(error: BaseException) -> int | None:
    """Return the HTTP status that an error of openai, httpx, requests, aiohttp or urllib reports."""
    holders = error, getattr(error, "response", None)
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return next((status for status in statuses if isinstance(status, int) and 300 <= status < 600), None)


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """Yield an error and those that led to it. HTTP clients wrap the system's errors in their own."""
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _causes(member, seen)
        error = error.__cause__ or error.__context__
