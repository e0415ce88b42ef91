"""JSON over HTTP, with time-outs and bounded retries."""

import json
from typing import Annotated, Any
from urllib.parse import urlsplit

import urllib3
from pydantic import AfterValidator, Field

from fastragen.config.schema import Integer

LARGEST_REPLY = 2**24
BUSY_STATUSES = (429, 503)
NOT_THE_REQUESTS_FAULT = (401, 403, 408, 429)  # and every status from 500 up
_NOT_IMPLEMENTED = (404, 405, 410, 501)  # or else the server has already forgotten what the request is about


def _plain_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} must be a URL such as http://localhost:8000")
    if parts.username is not None:
        raise ValueError("a URL's password would not be sent. For a bearer token, use token_variable")
    return url


Url = Annotated[str, AfterValidator(_plain_url)]
Retries = Annotated[Integer, Field(ge=0, le=10)]


class Service:
    """A JSON client for a task's server. Any number of threads may share one."""

    def __init__(self, url: str, timeout: float, retries: int, token: str | None = None) -> None:
        self.url = url
        self.retries = retries
        # A server may close an idle connection just as it is reused, which would look like a lost answer.
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self._pool = urllib3.PoolManager(timeout=timeout, maxsize=128, headers=headers)

    def post(self, path: str, message: dict[str, Any], repeatable: bool = True) -> Any:
        """Send a request, and return its answer.

        Unless it is `repeatable`, a request is sent again only if the server cannot have acted on it.
        """
        return self._answer(self._url(path), message, repeatable)

    def get(self, path: str) -> Any:
        return self._answer(self._url(path), None, repeatable=True)

    def _answer(self, url: str, message: dict[str, Any] | None, repeatable: bool) -> Any:
        status, body = self._send(url, message, repeatable)
        _check_status(url, status, body)
        if len(body) > LARGEST_REPLY:
            raise ValueError(f"{url} answered with more than the limit of {LARGEST_REPLY >> 20} MiB")
        try:
            return json.loads(body or "{}")
        except (ValueError, RecursionError):
            raise ValueError(f"{url} must answer with JSON, not {body.decode(errors='replace')!r:.200}") from None

    def notify(self, path: str, message: dict[str, Any]) -> None:
        """Send a request that needs no answer, and that a server need not implement."""
        url = self._url(path)
        status, body = self._send(url, message, repeatable=True)
        if status not in _NOT_IMPLEMENTED:
            _check_status(url, status, body)

    def _url(self, path: str) -> str:
        return f"{self.url.rstrip('/')}/{path}" if path else self.url

    def _send(self, url: str, message: dict[str, Any] | None, repeatable: bool) -> tuple[int, bytes]:
        retry = urllib3.Retry(
            total=self.retries,
            read=None if repeatable else 0,
            other=0,
            allowed_methods=None,
            status_forcelist=(429, 503, *(500, 502, 504) * repeatable),
            backoff_factor=0.25,
            backoff_max=5,
            respect_retry_after_header=False,  # it could ask for hours
            raise_on_status=False,
        )
        try:
            with self._pool.request(
                "GET" if message is None else "POST",
                url,
                json=message,
                retries=retry,
                redirect=False,
                preload_content=False,
            ) as response:
                return response.status, response.read(LARGEST_REPLY + 1)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"{url} did not answer: {getattr(error, 'reason', error)}") from None


def _check_status(url: str, status: int, body: bytes) -> None:
    if not 200 <= status < 300:
        raise ConnectionError(f"{url} answered with status {status}: {body.decode(errors='replace')!r:.200}")
