"""The HTTP server of the endpoint. It has a thread of its own, and leaves all work on tokens to the rollout's."""

import asyncio
import hashlib
import json
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from fastragen.errors import UserError
from fastragen.rollout.endpoint.chat_completions import ChatCompletion
from fastragen.rollout.endpoint.protocol import MODEL, Refusal
from fastragen.rollout.endpoint.responses import Response
from fastragen.rollout.endpoint.session import Call, Session, unknown_key

LARGEST_REQUEST = 2**24
_HEARTBEAT = 0.25  # seconds. Most clients time out only on silence.
_SESSION = web.RequestKey("session", Session)
_MODEL = {"id": MODEL, "object": "model", "created": 0, "owned_by": "fastragen"}

# The library logs a traceback for whatever is not HTTP, which its sender is told already.
_OF_THE_SENDER = (HttpProcessingError, web.RequestPayloadError)
_library_log = logging.getLogger(f"{__name__}.library")
_library_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], _OF_THE_SENDER)))


class Server:
    def __init__(self, host: str, keeps_alive: bool = False) -> None:
        """Listen on a free port. If it `keeps_alive`, a call that has to wait gets white space meanwhile."""
        self._heartbeat = _HEARTBEAT if keeps_alive else None
        self._sessions: dict[str, Session] = {}
        try:
            listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise UserError(f"env.host: cannot listen on {host} ({error.strerror}).") from None
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.base_url = f"http://{name}:{listener.getsockname()[1]}/v1"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._runner = asyncio.run_coroutine_threadsafe(self._start(listener), self._loop).result()

    def admit(self, session: Session) -> None:
        self._sessions[session.key] = session

    def dismiss(self, session: Session) -> None:
        del self._sessions[session.key]
        session.close()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, listener: socket.socket) -> web.AppRunner:
        @web.middleware
        async def guard(request: web.Request, handler: Any) -> web.StreamResponse:
            return await self._guarded(request, handler)

        app = web.Application(client_max_size=LARGEST_REQUEST, middlewares=[guard])
        app.router.add_post("/v1/chat/completions", partial(_complete, ChatCompletion, self._heartbeat))
        app.router.add_post("/v1/responses", partial(_complete, Response, self._heartbeat))
        app.router.add_get("/v1/models", partial(_constant, {"object": "list", "data": [_MODEL]}))
        app.router.add_get("/v1/models/{name:.+}", partial(_constant, _MODEL))
        runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.5, access_log=None, logger=_library_log
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        return runner

    async def _guarded(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Check the key before any of the body is read, and give every error OpenAI's shape."""
        try:
            session = self._sessions.get(request.headers.get("Authorization", "").rpartition(" ")[2])
            if session is None:
                raise unknown_key()
            request[_SESSION] = session
            return await handler(request)
        except Refusal as error:
            refusal = error
        except web.HTTPRequestEntityTooLarge:
            refusal = Refusal(f"A request may have {LARGEST_REQUEST >> 20} MiB.", "request_too_large", status=413)
        except web.HTTPException as error:
            refusal = Refusal(f"{request.method} {request.path:.200}: {error.reason}.", status=error.status)
        except web.RequestPayloadError as error:
            refusal = Refusal(f"The body cannot be read: {error!s:.200}")
        except Exception as error:
            logging.getLogger(__name__).exception("The endpoint failed on a request.")
            refusal = Refusal(f"The endpoint failed with {error!r:.200}", status=500)
        return web.json_response(refusal.body, status=refusal.status)


async def _constant(body: dict[str, Any], _: web.Request) -> web.Response:
    return web.json_response(body)


async def _complete(
    api: type[ChatCompletion | Response], heartbeat: float | None, request: web.Request
) -> web.StreamResponse:
    if (request.content_length or 0) > LARGEST_REQUEST:
        raise web.HTTPRequestEntityTooLarge(LARGEST_REQUEST, request.content_length or 0)
    body = await request.read()
    try:
        exchange = api(_parsed(body), request[_SESSION].reader)
    except RecursionError:
        raise Refusal("The body is nested too deeply.") from None
    # OpenAI's clients count their retries. One may come after an answer that was sent just as the client gave up.
    is_a_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"
    call = request[_SESSION].call_for(exchange.query, hashlib.sha256(body).digest(), is_a_retry)
    response = web.StreamResponse()
    response.content_type = "text/event-stream" if exchange.is_streamed else "application/json"
    response.charset = "utf-8"

    async def beat() -> None:
        await response.prepare(request)
        await response.write(b":\n" if exchange.is_streamed else b" ")

    call.listeners += 1
    try:
        await _wait_for(call, heartbeat, beat)
    except ConnectionError:
        return response
    finally:
        call.listeners -= 1
    if response.prepared and call.answer.exception() is not None:  # too late for a status
        if request.transport is not None:
            request.transport.close()
        return response
    answer = call.answer.result()
    call.is_delivered = True
    text = "".join(map(_event, exchange.events(answer))) if exchange.is_streamed else json.dumps(exchange.whole(answer))
    if not response.prepared:
        return web.Response(text=text, content_type=response.content_type)
    with suppress(ConnectionError):
        await response.write_eof(text.encode())
    return response


async def _wait_for(call: Call, heartbeat: float | None, beat: Callable[[], Awaitable[None]]) -> None:
    """Wait for an answer. If the connection drops meanwhile, the call goes on, for a client that asks again."""
    loop = asyncio.get_running_loop()
    is_ready = asyncio.Event()
    call.answer.add_done_callback(lambda _: loop.call_soon_threadsafe(is_ready.set))
    while not is_ready.is_set():
        try:
            async with asyncio.timeout(heartbeat):
                await is_ready.wait()
        except TimeoutError:
            if call.is_accepted:
                await beat()


def _parsed(body: bytes) -> Any:
    try:
        return json.loads(body)
    except ValueError as error:
        raise Refusal(f"The body is not JSON: {error}.") from None


def _event(event: tuple[str | None, Any]) -> str:
    name, data = event
    return (f"event: {name}\n" if name else "") + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
