"""Wait for a task's coroutines. They all run on one event loop, so that they can share its clients and locks."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable
from functools import cache
from typing import Any

_starting = threading.Lock()


class TookTooLong(RuntimeError):
    """Not a TimeoutError, which is an I/O error, and would have the episode played again."""


def is_async(env: object) -> bool:
    return any(inspect.iscoroutinefunction(getattr(env, name, None)) for name in ("reset", "step", "close"))


def awaited(result: Any, timeout: float) -> Any:
    """Return `result`, after awaiting it if it is awaitable. One that takes too long is cancelled."""
    if not inspect.isawaitable(result):
        return result
    future = asyncio.run_coroutine_threadsafe(_within(result, timeout), shared_loop())
    try:
        return future.result()
    finally:
        future.cancel()


def shared_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _loop()


async def _within(awaitable: Awaitable[Any], timeout: float) -> Any:
    try:
        async with asyncio.timeout(timeout) as limit:
            result = await awaitable
        if not limit.expired():  # or else it caught the cancellation, and its result is made up
            return result
    except TimeoutError:
        if not limit.expired():
            raise
    except (SystemExit, KeyboardInterrupt) as error:  # these would end the loop, for every episode
        raise RuntimeError(f"The environment raised {error!r}.") from error
    raise TookTooLong(f"The environment did not return within rollout.env_timeout ({timeout:g} s).")


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
