"""Users' code runs away from the service's event loop, so that a call that waits there holds up no heartbeat."""

import asyncio
import functools
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from kuberl.usercode import Deferred, made

log = logging.getLogger(__name__)

_STALL_SECONDS = 0.5
_STUCK_SECONDS = 120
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


class Stalls:
    """Time in which no episode could go on, since async code blocked its loop or a computation held the interpreter."""

    def __init__(self) -> None:
        self._total = 0.0
        self._asked = time.monotonic()

    def seconds(self) -> float:
        late = time.monotonic() - self._asked
        return self._total + (late if late > _STALL_SECONDS else 0)

    async def watch(self) -> None:
        """Raises if a stall does not end. Only a new process can put that right."""
        while True:
            ping = asyncio.run_coroutine_threadsafe(asyncio.sleep(0.1), _user_loop())
            try:
                await asyncio.wait_for(asyncio.wrap_future(ping), _STUCK_SECONDS)
            except TimeoutError:
                raise RuntimeError(f"async code has blocked its event loop for {_STUCK_SECONDS} s") from None
            if (total := self.seconds()) > self._total + 2:
                log.warning("users' code held up every episode for %.0f s", total - self._total)
            self._total = total
            self._asked = time.monotonic()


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

    if any(isinstance(value, Deferred) for value in arguments.values()):
        arguments = await asyncio.to_thread(made, arguments)
    if inspect.iscoroutinefunction(function):
        result = start()
    else:
        result = await asyncio.wrap_future((thread or _shared).submit(start))
    if inspect.isawaitable(result):
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(finish(result), _user_loop()))
    return result
