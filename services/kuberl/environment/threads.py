"""Users' code runs away from the service's event loop, so that a blocking call in it holds up no heartbeat."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

# A thread is made only when all are busy, so no call waits for another.
_shared = ThreadPoolExecutor(16384, "user")


class UserError(Exception):
    """The user's code raised its cause."""


@functools.cache
def _user_loop() -> asyncio.AbstractEventLoop:
    """One for all, since users' async clients are bound to the loop that first used them."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_shared)
    threading.Thread(target=loop.run_forever, name="user-loop", daemon=True).start()
    return loop


async def call(function: Callable[..., Any], arguments: dict[str, Any], thread: Executor | None = None) -> Any:
    """Cancelling this cancels async code. Sync code cannot be stopped, and is left to end by itself."""

    def start() -> Any:
        try:
            return function(**arguments)
        except BaseException as error:
            raise UserError from error

    async def finish(pending: Awaitable[Any]) -> Any:
        try:
            return await pending
        except (Exception, SystemExit) as error:
            raise UserError from error

    if inspect.iscoroutinefunction(function):
        result = start()
    else:
        result = await asyncio.wrap_future((thread or _shared).submit(start))
    if inspect.isawaitable(result):
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(finish(result), _user_loop()))
    return result
