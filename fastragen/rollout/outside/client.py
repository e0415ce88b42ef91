"""Requests to an OpenAI-compatible chat API: its key, its refusals and its outages."""

import json
import logging
import os
import random
import re
import threading
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import urllib3
from pydantic import BaseModel, Field

from fastragen.config.schema import RolloutConfig
from fastragen.envs.task.http_client import LARGEST_REPLY
from fastragen.errors import RunError, UserError
from fastragen.redaction import remember_secrets, without_secrets

logger = logging.getLogger(__name__)

KEY_VARIABLE = "OPENAI_API_KEY"

_CONNECTING = 20.0  # seconds
_SILENCE = 600.0  # seconds for a reply to come, beyond `_SECONDS_A_TOKEN` for each that it may have
_SECONDS_A_TOKEN = 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0  # seconds between attempts
_TEMPORARY = (408, 409, 429)  # and every status from 500 up, but for 501
_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|maximum model length|prompt is too long|input token count"
    r"|string_above_max_length",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content_(filter|policy)|invalid_prompt")
_UNREACHABLE = (
    urllib3.exceptions.ConnectTimeoutError,  # also a refused connection, and an unknown host
    urllib3.exceptions.SSLError,
    urllib3.exceptions.LocationValueError,
)
_ADVICE = {
    401: f"Check {KEY_VARIABLE}.",
    403: f"Check {KEY_VARIABLE}.",
    404: "Check model.name, and the base URL, which usually ends in /v1.",
    405: "Check the base URL, which usually ends in /v1.",
}


class Overflow(Exception):
    """The request does not fit in the model's context."""


class Filtered(Exception):
    """The server's content filter has withheld the reply."""


class _Trouble(Exception):
    """A fault of the server or the connection, which may pass."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.pause = float(retry_after) if re.fullmatch(r"\d{1,9}(\.\d+)?", retry_after) else 0.0


class Usage(BaseModel):
    """The server's own counts."""

    prompt_tokens: int = Field(gt=0)
    completion_tokens: int = Field(ge=0)


class _Function(BaseModel):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(BaseModel, extra="allow"):  # some servers sign a call, and want that back
    id: str | None = None
    function: _Function


class _Part(BaseModel):
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: Usage | Any = Field(None, union_mode="left_to_right")


class Said(NamedTuple):
    """A reply, as the server has parsed it."""

    content: str
    reasoning: dict[str, str]  # if the server keeps that apart, under the key that it uses
    calls: list[dict[str, Any]]
    is_cut_off: bool
    usage: Usage | None


class ChatClient:
    """Any number of threads may share one. It sends `rollout.max_active` requests at once."""

    def __init__(self, base_url: str, model: str, config: RolloutConfig) -> None:
        self.url = f"{_checked_url(base_url)}/chat/completions"
        self.model = model
        self._patience = config.outage_wait
        self._key = _read_key()
        # A server may close an idle connection just as it is reused, which would look like an outage.
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        timeout = urllib3.Timeout(connect=_CONNECTING, read=_SILENCE + _SECONDS_A_TOKEN * config.max_tokens)
        self._pool = urllib3.PoolManager(timeout=timeout, maxsize=config.max_active, headers=headers, retries=False)
        self._places = threading.Semaphore(config.max_active)
        self._is_closed = threading.Event()
        self._first_trouble = threading.Lock()
        self._has_connected = False
        self._last_reply = 0.0  # on the monotonic clock
        self._refused: set[str] = set()  # options that the server does not take, and that a request can do without

    def complete(self, options: dict[str, Any]) -> Said:
        """Return a reply. An outage ends the evaluation once no request has had one for `rollout.outage_wait`."""
        pause, since = _FIRST_PAUSE, None
        with self._places:
            while not self._is_closed.is_set():
                try:
                    return self._attempt(options)
                except _Trouble as trouble:
                    since = max(since or time.monotonic(), self._last_reply)
                    if (left := since + self._patience - time.monotonic()) <= 0:
                        raise RunError(
                            f"{trouble} It has given no reply for {self._patience:g} s (rollout.outage_wait), so there "
                            "is no score. Under a rate limit, lower rollout.max_active."
                        ) from None
                    if self._first_trouble.acquire(blocking=False):
                        logger.warning("%s Such requests are sent again. See rollout.outage_wait.", trouble)
                    self._is_closed.wait(min(max(trouble.pause, pause * random.SystemRandom().uniform(0.5, 1)), left))
                    pause = min(2 * pause, _LONGEST_PAUSE)
        raise RunError("The evaluation has ended.")

    def close(self) -> None:
        """Send no further request."""
        self._is_closed.set()
        self._pool.clear()

    def _attempt(self, options: dict[str, Any]) -> Said:
        body = {"model": self.model} | {name: value for name, value in options.items() if name not in self._refused}
        if "max_tokens" in options and "max_tokens" not in body:
            body["max_completion_tokens"] = options["max_tokens"]
        status, text, retry_after = self._post(body)
        read = _read(text) if status == 200 else status
        if isinstance(read, _Completion):
            self._last_reply = time.monotonic()
            return _said(read)
        status = read
        answer = f"{self.url} answered with status {status}: {without_secrets(text)!r:.400}."
        if status in (400, 413, 422, 500) and _OVERFLOW.search(text):
            raise Overflow
        is_temporary = status in _TEMPORARY or (status >= 500 and status != 501)
        if (is_temporary and "insufficient_quota" not in text) or (status == 200 and self._last_reply):
            raise _Trouble(answer, retry_after)
        if status == 400 and _FILTERED.search(text):
            raise Filtered(answer)
        if status in (400, 422) and (refused := _dispensable(body, text)):
            self._refused |= refused
            return self._attempt(options)
        raise UserError(f"{answer} {self._advice(status)}".strip())

    def _post(self, body: dict[str, Any]) -> tuple[int, str, str]:
        """Return the status, the text and any Retry-After of the answer."""
        headers = {**self._pool.headers, "Content-Type": "application/json"}
        try:
            with self._pool.request(
                "POST", self.url, body=json.dumps(body), headers=headers, redirect=False, preload_content=False
            ) as response:
                self._has_connected = True
                text = response.read(LARGEST_REPLY).decode(errors="replace")
                return response.status, text, response.headers.get("Retry-After", "")
        except urllib3.exceptions.HTTPError as error:
            if isinstance(error, _UNREACHABLE) and not self._has_connected:
                raise UserError(f"Cannot connect to {self.url}: {error}. Check the base URL.") from None
            self._has_connected = True
            raise _Trouble(without_secrets(f"{self.url} did not answer: {error}.")) from None

    def _advice(self, status: int) -> str:
        if status == 200:
            return "That is not a chat completion. Check the base URL, which usually ends in /v1."
        if 300 <= status < 400:
            return "A redirect is not followed, as the key is for this URL alone. Give the final one."
        return f"{KEY_VARIABLE} is not set." if status in (401, 403) and not self._key else _ADVICE.get(status, "")


def _checked_url(base_url: str) -> str:
    """Refuse a URL without quoting it, as a faulty one may hold a key."""
    try:
        parts = urlsplit(base_url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, AttributeError):
        is_sound = False
    if not is_sound:
        raise UserError("The base URL must be one such as http://localhost:8000/v1.")
    if re.search("[?#]", base_url) or "@" in parts.netloc:
        raise UserError(f"The base URL is saved, so it cannot have a password or a query. Put a key in {KEY_VARIABLE}.")
    return base_url.rstrip("/")


def _read_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    remember_secrets({"api_key": key})
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} has a line break, or another character that cannot be sent.")
    return key


def _dispensable(body: dict[str, Any], refusal: str) -> set[str]:
    """Return the options that a refusal names, and without which the model samples in the same way."""
    named = {
        "seed": "seed" in refusal,
        "top_p": "top_p" in refusal and body.get("top_p") == 1,
        "max_tokens": "max_tokens" in refusal and "max_completion_tokens" in refusal,  # which then takes its place
    }
    return {name for name, is_named in named.items() if is_named and name in body}


def _read(text: str) -> _Completion | int:
    """Return the completion in an answer of status 200, or else the status that it should have had."""
    try:
        body = json.loads(text)
        if isinstance(body, dict) and isinstance(error := body.get("error"), dict):  # as gateways pass one on
            return error["code"] if isinstance(error.get("code"), int) else 502
        completion = _Completion.model_validate(body)
    except (ValueError, RecursionError):
        return 200
    return 502 if completion.choices[0].finish_reason in ("error", "abort") else completion


def _said(completion: _Completion) -> Said:
    choice = completion.choices[0]
    if choice.finish_reason == "content_filter":
        raise Filtered("The server's content filter has withheld the reply.")
    message = choice.message
    content = "".join(part.text for part in message.content) if isinstance(message.content, list) else message.content
    reasoning = [(key, text) for key in ("reasoning_content", "reasoning") if (text := getattr(message, key))]
    return Said(
        content or message.refusal or "",
        dict(reasoning[:1]),
        [call.model_dump(exclude_none=True) for call in message.tool_calls or ()],
        choice.finish_reason == "length",
        completion.usage if isinstance(completion.usage, Usage) else None,
    )
