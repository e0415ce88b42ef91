"""One episode's key and calls, which the server's thread hands to the rollout's."""

import secrets
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from fastragen.rollout.endpoint.protocol import Answer, MessageReader, Query, Refusal
from fastragen.rollout.runtime.waits import Inbox


@dataclass(eq=False)
class Call:
    query: Query
    answer: Future[Answer] = field(default_factory=Future)
    is_accepted: bool = False  # it can no longer be refused, unless its episode ends
    listeners: int = 0  # the connections that wait for the answer
    is_delivered: bool = False  # only then has the agent seen the reply, and only then is it a turn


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
        self._by_fingerprint: dict[bytes, list[Call]] = {}
        self._lock = threading.Lock()

    def call_for(self, query: Query, fingerprint: bytes, is_a_retry: bool) -> Call:
        """Return a new call, or the earlier one if the client has lost its answer and asks again."""
        with self._lock:
            if not self.is_open:
                raise unknown_key()
            same = self._by_fingerprint.get(fingerprint, [])
            lost = [call for call in same if not call.listeners and not call.is_delivered]
            if lost or (same and is_a_retry):
                return (lost or same)[-1]
            if len(self._calls) == self.max_calls:
                self.has_hit_the_limit = True
                # Not 429, which clients would retry.
                raise Refusal(
                    f"This episode has made its {self.max_calls} calls (rollout.max_turns).", "call_limit_exceeded"
                )
            self._calls.append(Call(query))
            self._by_fingerprint[fingerprint] = [*same, self._calls[-1]]
            self.inbox.post(self._calls[-1])
            return self._calls[-1]

    def close(self) -> None:
        """End the key, and refuse the calls that still wait. Only the rollout's thread may answer calls, or do this."""
        with self._lock:
            self.is_open = False
        for call in self._calls:
            if not call.answer.done():
                call.answer.set_exception(unknown_key())


def unknown_key() -> Refusal:
    return Refusal("The API key is not that of an episode in progress.", "invalid_api_key", status=401)
