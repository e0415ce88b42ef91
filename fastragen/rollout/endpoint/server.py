"""The HTTP server of the endpoint. It has a thread of its own, and leaves all work on tokens to the rollout's."""

import asyncio
import hashlib
import json
import logging
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from fastragen.errors import UserError
from fastragen.rollout.endpoint import anthropic_messages, openai_common
from fastragen.rollout.endpoint.chat_completions import ChatCompletion
from fastragen.rollout.endpoint.protocol import MODEL, Api, Event, Json, Refusal, Update
from fastragen.rollout.endpoint.reading import MessageReader
from fastragen.rollout.endpoint.responses import Response
from fastragen.rollout.endpoint.session import Call, Session, unknown_key
from fastragen.rollout.endpoint.streaming import Stream

LARGEST_REQUEST = 2**24
_HEARTBEAT = 0.25  # seconds. Most clients time out only on silence.
# Streams take turns, as they share the interpreter with the rollout: a stream's updates are this far apart for each
# stream that is open, in seconds.
_TURN_OF_A_STREAM = 0.005
_SESSION = web.RequestKey("session", Session)
_APIS: dict[str, Callable[[Any, MessageReader], Api]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": Response,
    "/v1/messages": anthropic_messages.Message,
    "/v1/messages/count_tokens": anthropic_messages.TokenCount,
}
# With OpenAI's fields, and then Anthropic's.
_MODEL = {"id": MODEL, "object": "model", "created": 0, "owned_by": "fastragen"}
_MODEL |= {"type": "model", "display_name": MODEL, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
_MODELS = {"object": "list", "data": [_MODEL], "has_more": False, "first_id": MODEL, "last_id": MODEL}

# The library logs a traceback for whatever is not HTTP, which its sender is told already.
_OF_THE_SENDER = (HttpProcessingError, web.RequestPayloadError)
_library_log = logging.getLogger(f"{__name__}.library")
_library_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], _OF_THE_SENDER)))


class Server:
    def __init__(self, host: str, keeps_alive: bool = False) -> None:
        """Listen on a free port. If it `keeps_alive`, a call that has to wait gets white space meanwhile."""
        self._heartbeat = _HEARTBEAT if keeps_alive else None
        self._sessions: dict[str, Session] = {}
        self._streams = 0  # that are open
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
        for path, api in _APIS.items():
            app.router.add_post(path, partial(self._complete, api))
        app.router.add_get("/v1/models", partial(_constant, _MODELS))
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
        """Check the key before any of the body is read, and give every error the shape of the client's API."""
        try:
            keys = request.headers.get("Authorization", "").rpartition(" ")[2], request.headers.get("X-Api-Key", "")
            if (session := self._sessions.get(keys[0]) or self._sessions.get(keys[1])) is None:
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
        return web.json_response(_error_for(request, refusal), status=refusal.status)

    async def _complete(self, kind: Callable[[Any, MessageReader], Api], request: web.Request) -> web.StreamResponse:
        if (request.content_length or 0) > LARGEST_REQUEST:
            raise web.HTTPRequestEntityTooLarge(LARGEST_REQUEST, request.content_length or 0)
        body = await request.read()
        try:
            api = kind(_parsed(body), request[_SESSION].reader)
        except RecursionError:
            raise Refusal("The body is nested too deeply.") from None
        # Both makers' clients count their retries. One may follow an answer that was sent just as the client gave up.
        is_a_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        fingerprint = request.path.encode() + hashlib.sha256(body).digest()
        calls = request[_SESSION].calls_for(api.query, fingerprint, is_a_retry)
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if api.is_streamed else "application/json"
        response.charset = "utf-8"

        async def write(text: str) -> None:
            await response.prepare(request)
            await response.write(text.encode())

        for call in calls:
            call.listeners += 1
        self._streams += api.is_streamed
        try:
            if api.is_streamed:
                async for event in api.events(self._updates(calls, partial(write, ":\n"))):
                    await write(_event(event))
                return response
            async for _ in _waking(calls, lambda: self._heartbeat):
                if self._heartbeat and _are_under_way(calls):
                    await write(" ")
            text = json.dumps(api.whole([call.answer.result() for call in calls]))
            for call in calls:
                call.is_delivered = True
            if not response.prepared:
                return web.Response(text=text, content_type=response.content_type)
            await write(text)
        except ConnectionError:  # the calls go on, for a client that asks again
            pass
        except Refusal as refusal:
            if not response.prepared:
                raise
            if api.is_streamed:
                await write(_event(("error", _error_for(request, refusal))))
            elif request.transport is not None:  # too late for a status
                request.transport.close()
        finally:
            self._streams -= api.is_streamed
            for call in calls:
                call.listeners -= 1
        return response

    async def _updates(self, calls: list[Call], beat: Callable[[], Awaitable[None]]) -> AsyncIterator[Update]:
        """Yield the pieces of the calls' replies as they come."""
        streams = list(map(Stream, range(len(calls))))

        def news() -> list[Update]:
            updates: list[Update] = []
            for call, stream in zip(calls, streams, strict=True):
                if call.answer.done() and not stream.has_ended:
                    updates += stream.news(call.answer.result(), is_whole=True)
                elif call.so_far is not None and not stream.has_ended:
                    updates += stream.news(call.so_far(), is_whole=False)
            for update in updates:
                calls[update.reply].is_delivered = True
            return updates

        silent_since = self._loop.time()
        async for _ in _waking(calls, lambda: _TURN_OF_A_STREAM * self._streams):
            for update in news():
                silent_since = self._loop.time()
                yield update
            if self._heartbeat and self._loop.time() > silent_since + self._heartbeat and _are_under_way(calls):
                silent_since = self._loop.time()
                await beat()
        for update in news():
            yield update


async def _constant(body: Json, _: web.Request) -> web.Response:
    return web.json_response(body)


async def _waking(calls: list[Call], interval: Callable[[], float | None]) -> AsyncIterator[None]:
    """Yield after each `interval`, in seconds, until all the calls are answered."""
    loop = asyncio.get_running_loop()
    for call in calls:
        is_ready = asyncio.Event()
        call.answer.add_done_callback(lambda _, own=is_ready: loop.call_soon_threadsafe(own.set))  # type: ignore[misc]
        while not is_ready.is_set():
            try:
                async with asyncio.timeout(interval()):
                    await is_ready.wait()
            except TimeoutError:
                yield


def _are_under_way(calls: list[Call]) -> bool:
    """Whether a status of 200 can be sent already."""
    return all(call.so_far is not None for call in calls)


def _error_for(request: web.Request, refusal: Refusal) -> Json:
    is_anthropics = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
    return (anthropic_messages if is_anthropics else openai_common).error_of(refusal)


def _parsed(body: bytes) -> Any:
    try:
        return json.loads(body)
    except ValueError as error:
        raise Refusal(f"The body is not JSON: {error}.") from None


def _event(event: Event) -> str:
    name, data = event
    return (f"event: {name}\n" if name else "") + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
