"""The two ways to reach an MCP server: a command's standard streams, and Streamable HTTP."""

import asyncio
import inspect
import ipaddress
import os
import re
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from fastragen.envs.agent.guardian import OF_A_RANK, SERVER_VARIABLE, Guardian, kill_group, kill_holders
from fastragen.envs.task.http_client import BUSY_STATUSES, LARGEST_REPLY, NOT_THE_REQUESTS_FAULT
from fastragen.errors import first_line
from fastragen.redaction import is_secret

# Codes of the errors that stand in for an HTTP server's answer. They lie outside the range that JSON-RPC reserves.
FAILED, BUSY = -39001, -39002

_KEPT = 2**14  # bytes, of the end of a command's stderr
_SHOWN = 20  # lines of that
_NO_CALLING_HOME = {"DO_NOT_TRACK": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}
_guardian = Guardian()


class Command:
    """One run of a server's command. All the processes that it starts end with it, or with this process."""

    def __init__(self, command: str | list[str], variables: dict[str, str], on_exit: Callable[[], None]) -> None:
        self._key = uuid.uuid4().hex
        words = ["/bin/sh", "-uc", command] if isinstance(command, str) else command
        # The SDK makes a process group for the server, but does not tell its id. So a shell says it first.
        self._parameters = StdioServerParameters(
            command="/bin/sh",
            args=["-c", f'echo "${SERVER_VARIABLE} $$" >&2; exec "$@"', "sh", *words],
            env=_NO_CALLING_HOME | _inherited(command) | variables | {SERVER_VARIABLE: self._key},
            encoding_error_handler="replace",
        )
        self._on_exit = on_exit
        self._group: int | None = None
        self._stderr = b""

    def last_lines(self) -> list[str]:
        """Return the end of what it has written to stderr."""
        return [line.rstrip() for line in self._stderr.decode(errors="replace").splitlines() if line.strip()][-_SHOWN:]

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        loop = asyncio.get_running_loop()
        loop.add_reader(reading, self._read, reading)
        try:
            with os.fdopen(writing, "w") as errors:
                _guardian.watch(self._key)
                async with stdio_client(self._parameters, errors) as streams:
                    errors.close()  # so that the pipe ends with the server
                    yield streams
        finally:
            self._read(reading)
            loop.remove_reader(reading)
            os.close(reading)
            # The SDK leaves the children of a server that has exited by itself.
            if self._group is not None:
                kill_group(self._group)
                _guardian.forget(self._group)
            kill_holders([self._key])
            _guardian.forget(self._key)

    def _read(self, pipe: int) -> None:
        try:
            chunk = os.read(pipe, 2**20)
        except BlockingIOError:
            return
        if not chunk:
            asyncio.get_running_loop().remove_reader(pipe)
            self._on_exit()
        written = self._stderr + chunk
        if self._group is None and (found := re.search(rb"%b (\d+)\n" % self._key.encode(), written)):
            self._group = int(found[1])
            _guardian.watch(self._group)
            written = written.replace(found[0], b"")
        self._stderr = written[-_KEPT:]


def _inherited(command: str | list[str]) -> dict[str, str]:
    """Return this process's variables. A tool could show the model a secret, so only those that it names are kept."""
    named = re.findall(r"\$\{?(\w+)", command) if isinstance(command, str) else []
    return {
        name: value
        for name, value in os.environ.items()
        if name in named or not (name in OF_A_RANK or is_secret(name, value))
    }


@asynccontextmanager
async def http_streams(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    # Servers close an idle connection after 5 s. One that is reused just then would look like an outage.
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=2)
    # A client that is given a transport ignores the environment's proxies.
    direct = httpx2.AsyncHTTPTransport(limits=limits) if _is_this_machine(str(urlsplit(url).hostname)) else None
    size: dict[str, Any] = {"max_sse_event_size": LARGEST_REPLY}  # where the SDK has a limit, a screenshot exceeds it
    if not size.keys() <= inspect.signature(streamable_http_client).parameters.keys():
        size = {}
    async with (
        _HttpClient(headers=headers, timeout=None, limits=limits, transport=direct) as client,
        streamable_http_client(url, http_client=client, **size) as streams,
    ):
        yield streams


class _HttpClient(httpx2.AsyncClient):
    """Turns a request's failure in HTTP into a JSON-RPC error with a code of its own.

    The SDK would report a 503 as it does a tool's exception, and end every call under way when one loses its socket.
    """

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":
            return await super().send(request, **options)
        try:
            response = await super().send(request, **options)
        except httpx2.TransportError as error:
            return _failure(request, FAILED, first_line(error))
        status = response.status_code
        is_json = response.headers.get("content-type", "").lower().startswith("application/json")
        if status >= 500 or status in NOT_THE_REQUESTS_FAULT or (status >= 400 and not is_json):
            await response.aclose()
            return _failure(
                request, BUSY if status in BUSY_STATUSES else FAILED, f"HTTP {status} {response.reason_phrase}"
            )
        return response


def _failure(request: httpx2.Request, code: int, message: str) -> httpx2.Response:
    body = {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}}
    return httpx2.Response(502, json=body, request=request)


def _is_this_machine(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host.rpartition(".")[2] == "localhost"
