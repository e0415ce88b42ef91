"""One episode's key and calls, which the server's thread hands to the rollout's."""

import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from fastragen.rollout.endpoint.protocol import Answer, Query, Refusal
from fastragen.rollout.endpoint.reading import MessageReader
from fastragen.rollout.runtime.waits import Inbox

_COUNTS_FOR_A_CALL = 100  # how often an agent may have a prompt's tokens counted


@dataclass(eq=False)
class Call:
    """One reply that is asked for, or one count of a prompt's tokens."""

    query: Query
    answer: Future[Answer] = field(default_factory=Future)
    so_far: Callable[[], Answer] | None = None  # set once its prompt is accepted. Any thread may call it.
    listeners: int = 0  # the connections that wait for the answer
    is_delivered: bool = False  # only then has the agent seen any of the reply, and only then is it a turn


class Session:
    """One episode at the endpoint: its API key, and the calls made with it."""

    def __init__(self, max_calls: int) -> None:
        self.key = f"sk-{secrets.token_urlsafe(32)}"
        self.max_calls = max_calls
        self.inbox = Inbox()  # it gets each new call
        self.reader = MessageReader()
        self.has_hit_the_limit = False
        self.is_open = True
        self._calls: list[Call] = []
        self._replies = 0  # how many of those are for one
        self._by_fingerprint: dict[bytes, list[list[Call]]] = {}
        self._lock = threading.Lock()

    @property
    def is_streaming(self) -> bool:
        """Whether the agent has seen the start of a reply that is still being sampled."""
        return any(call.is_delivered and not call.answer.done() for call in list(self._calls))

    def calls_for(self, query: Query, fingerprint: bytes, is_a_retry: bool) -> list[Call]:
        """Return a new call for each reply, or the earlier ones if the client has lost its answer and asks again."""
        with self._lock:
            if not self.is_open:
                raise unknown_key()
            same = self._by_fingerprint.get(fingerprint, [])
            lost = [calls for calls in same if not any(call.listeners or call.is_delivered for call in calls)]
            if lost or (same and is_a_retry):
                return (lost or same)[-1]
            self._check_limits(query)
            calls = [Call(query) for _ in range(query.replies or 1)]
            self._calls += calls
            self._by_fingerprint[fingerprint] = [*same, calls]
            for call in calls:
                self.inbox.post(call)
            return calls

    def _check_limits(self, query: Query) -> None:
        """Count a request, or refuse it. The status is not 429, which clients would retry."""
        if self._replies + query.replies > self.max_calls:
            message = f"This episode has made its {self.max_calls} calls (rollout.max_turns)."
            if query.replies > 1:
                message = f"An episode may have {self.max_calls} replies (rollout.max_turns), and each of n is one."
        elif not query.replies and len(self._calls) - self._replies == _COUNTS_FOR_A_CALL * self.max_calls:
            message = f"Tokens may be counted {_COUNTS_FOR_A_CALL} times for each call in rollout.max_turns."
        else:
            self._replies += query.replies
            return
        self.has_hit_the_limit = True
        raise Refusal(message, "call_limit_exceeded")

    def close(self) -> None:
        """End the key, and refuse the calls that still wait. Only the rollout's thread may answer calls, or do this."""
        with self._lock:
            self.is_open = False
        for call in self._calls:
            if not call.answer.done():
                call.answer.set_exception(unknown_key())


def unknown_key() -> Refusal:
    return Refusal("The API key is not that of an episode in progress.", "invalid_api_key", status=401)
