"""An MCP server's tools. All episodes share one connection, which is made anew when the server stops answering."""

import asyncio
import json
import logging
import math
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from fastragen.data.messages import joined
from fastragen.envs.task.awaiting import shared_loop
from fastragen.envs.task.mcp.content import result_text
from fastragen.envs.task.mcp.options import McpOptions
from fastragen.envs.task.tool_servers import stop_later
from fastragen.envs.task.tools import Output, Tool, error_output
from fastragen.errors import UserError, first_line, missing_extra, suggest
from fastragen.redaction import without_secrets
from fastragen.terminal import one_line

try:
    import anyio
    import psutil  # noqa: F401, for the guardian
    from mcp import Client, MCPError, types

    from fastragen.envs.task.mcp.transports import BUSY, FAILED, Command, http_streams
except ImportError as error:
    raise missing_extra("An MCP server", "mcp") from error

logger = logging.getLogger(__name__)
# The SDK logs a traceback for each stray line that a server prints. Whatever fails a call is also raised.
logging.getLogger("mcp").addHandler(logging.NullHandler())

_TO_ANSWER = 10.0  # seconds in which a server must list its tools, after a call has failed
_TO_STOP = 3.0  # seconds to end a session. The SDK gives a process up to 4 s of its own
_LONGEST_STOP = 10.0
# No arguments of the model's can cause these.
_OF_THE_CONNECTION = (
    *(types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR, types.INVALID_REQUEST, types.METHOD_NOT_FOUND),
    FAILED,
)


class McpServer:
    """Apart from `tools` and `stop`, its methods run on the tasks' event loop."""

    def __init__(self, options: McpOptions, key: str) -> None:
        """`key` is the server's place in the config. Messages name that, as a command or a URL may hold a secret."""
        self.options = options
        self.key = key
        self.name = f"The MCP server of {key}"
        self._offered: list[str] = []
        self._connection: _Connection | None = None
        self._is_stopped = False

    def tools(self) -> list[Tool]:
        """Start the server or connect to it, and return the tools that the model is offered."""
        stop_later(self)
        try:
            listed = asyncio.run_coroutine_threadsafe(self.get_ready(), shared_loop()).result().tools
        except ConnectionError as error:
            raise UserError("\n".join([str(error), *getattr(error, "__notes__", ())])) from None
        if not listed:
            raise UserError(f"{self.name} has no tools.")
        self._offered = self.options.only or list(listed)
        for name in self._offered:
            if name not in listed:
                raise UserError(f"{self.key}.only: the server has no tool {name!r}. {suggest(name, listed)}")
        return [
            Tool(_schema(listed[name]), partial(self._call, name), is_concurrent=True, server=self)
            for name in dict.fromkeys(self._offered)
        ]

    def stop(self) -> None:
        self._is_stopped = True
        with suppress(TimeoutError):  # a task's own code blocks the loop, so this is left to the guardian
            asyncio.run_coroutine_threadsafe(self._close(), shared_loop()).result(_LONGEST_STOP)

    @property
    def is_ready(self) -> bool:
        return self._connection is not None and self._connection.is_ready

    async def get_ready(self) -> "_Connection":
        while not self._is_stopped:
            if self._connection is None or self._connection.is_over:
                self._connection = _Connection(self.options, self.name, self._offered)
            connection = self._connection
            if await connection.comes_through():
                return connection
            if not connection.has_served:
                failed = "could not be reached" if self.options.url else "did not start"
                raise connection.error(ConnectionRefusedError, failed)
        raise RuntimeError(f"{self.name} has been stopped.")

    async def _close(self) -> None:
        if self._connection is not None:
            await self._connection.close()

    async def _call(self, name: str, arguments: dict[str, Any]) -> Output:
        try:
            json.dumps(arguments, ensure_ascii=False).encode()
        except UnicodeEncodeError:  # it would break the connection, for every episode
            return error_output("Error: wrong arguments. They hold half of a surrogate pair.")
        connection = await self.get_ready()
        try:
            result = await connection.client.call_tool(name, arguments)
        except asyncio.CancelledError:  # its time is up
            connection.doubt()
            raise
        except MCPError as error:
            if error.code == BUSY:
                raise ConnectionRefusedError(f"{self.name} is busy: {error.message}") from None
            if error.code not in _OF_THE_CONNECTION:
                return error_output(f"Error: {error.message}")
            connection.doubt()
            await connection.comes_through()  # a server that has died may have said why
            raise connection.error(ConnectionError, f"failed in a call of {name}", error.message) from None
        blocks = [block.model_dump(mode="json", exclude={"meta", "annotations"}) for block in result.content]
        text = result_text(blocks, result.structured_content)
        if result.is_error:
            return error_output(text if text.startswith("Error") else joined(["Error: ", text]))
        return Output(text)


class _Connection:
    """One run of a command, or one session with a URL. One task holds it, as the SDK closes where it opens."""

    client: Client
    tools: dict[str, types.Tool]

    def __init__(self, options: McpOptions, name: str, needed: list[str]) -> None:
        self.has_served = self.is_over = self._is_closing = False
        self._options = options
        self._name = name
        self._needed = needed
        self._fault = ""
        self._command: Command | None = None
        self._is_settled = asyncio.Event()  # it is not starting, being checked or ending
        self._is_doubted = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + options.start_timeout)
        self._task = asyncio.create_task(self._live())

    @property
    def is_ready(self) -> bool:
        return self._is_settled.is_set() and not self.is_over

    async def comes_through(self) -> bool:
        """Wait for any start or check that is under way, and return whether the server answers."""
        while not self._is_settled.is_set():
            await self._is_settled.wait()
        return not self.is_over

    def doubt(self) -> None:
        """Hold back calls until the server has shown that it still answers. If it does not, this connection ends."""
        if not self.is_over:
            self._is_settled.clear()
            self._is_doubted.set()

    async def close(self) -> None:
        self._is_closing = True
        self._scope.deadline = anyio.current_time() + _TO_STOP * self.is_ready
        self.doubt()
        await asyncio.shield(self._task)

    def error(self, kind: type[ConnectionError], what: str, reason: str = "") -> ConnectionError:
        """Return an error of one line, with any last words of the server's in a note."""
        error = kind(f"{self._name} {what}: {one_line(reason or self._fault).rstrip('.')}.")
        if self.is_over and self._command is not None and (lines := self._command.last_lines()):
            error.add_note("\n".join(["Its stderr ends with:", *lines]))
        return error

    async def _live(self) -> None:
        try:
            with self._scope:
                async with AsyncExitStack() as stack:
                    self.client = await self._opened(stack)
                    self.tools = await _all_tools(self.client)
                    if missing := [name for name in self._needed if name not in self.tools]:
                        raise LookupError(f"it no longer has the tool {missing[0]}")
                    if not self._is_closing:
                        self.has_served, self._scope.deadline = True, math.inf
                        await self._serve()
            self._fault = (
                self._fault or f"it did not list its tools within start_timeout ({self._options.start_timeout:g} s)"
            )
        except Exception as error:
            self._fault = self._fault or _reason(error)
        finally:
            self.is_over = True
            self._is_settled.set()
        if self.has_served and not self._is_closing:
            said = self._command.last_lines()[-1:] if self._command else []
            notice = f"{self._name} is lost ({self._fault}). The next call tries to bring it back."
            logger.warning("%s", one_line(without_secrets(" Its last line was: ".join([notice, *said]))))

    async def _opened(self, stack: AsyncExitStack) -> Client:
        options = self._options
        if options.url is not None:
            return await stack.enter_async_context(Client(http_streams(options.url, options.headers), cache=None))

        async def start(mode: str) -> Client:
            self._command = Command(options.mcp, options.env, on_exit=self.doubt)
            return await stack.enter_async_context(Client(self._command.streams(), mode=mode, cache=None))

        try:
            return await start("legacy")  # first, as early servers crash on the newer handshake
        except Exception as error:
            if not isinstance(refusal := _innermost(error), MCPError) or refusal.code == types.CONNECTION_CLOSED:
                raise
        return await start("auto")

    async def _serve(self) -> None:
        """Return once the server fails a check, or is to be closed."""
        while not self._fault:
            self._is_doubted.clear()
            self._is_settled.set()
            await self._is_doubted.wait()
            if self._is_closing:
                return
            with anyio.move_on_after(_TO_ANSWER) as limit:
                try:
                    await self.client.list_tools()  # newer versions of the protocol have no ping
                except MCPError as error:
                    self._fault = "" if error.code == BUSY else error.message
            if limit.cancelled_caught:
                self._fault = f"it did not answer for {_TO_ANSWER:g} s"
        self._scope.cancel()  # a server that has hung would not answer a goodbye either


async def _all_tools(client: Client) -> dict[str, types.Tool]:
    tools: dict[str, types.Tool] = {}
    page = await client.list_tools()
    while True:
        for tool in page.tools:
            if tools.setdefault(tool.name, tool) is not tool:
                raise LookupError(f"it lists the tool {tool.name} twice")
        if not page.next_cursor:
            return tools
        page = await client.list_tools(cursor=page.next_cursor)


def _schema(tool: types.Tool) -> dict[str, Any]:
    parameters = tool.input_schema | {"properties": tool.input_schema.get("properties") or {}}  # templates need it
    described = {"name": tool.name, "description": (tool.description or "").strip(), "parameters": parameters}
    return {"type": "function", "function": described}


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _reason(error: BaseException) -> str:
    error = _innermost(error)
    return str(error) if isinstance(error, MCPError) or type(error) is LookupError else first_line(error)
