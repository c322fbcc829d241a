"""Users' code runs away from the worker's event loop, so that a call that waits there holds up no other."""

import asyncio
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from kuberl.usercode import Deferred, made

# A thread is made only when all are busy, so no call waits for another.
_shared = ThreadPoolExecutor(16384, "user")
# Sync calls that still run although they were cancelled, with when that was.
_abandoned: dict[Future[Any], float] = {}


class UserError(Exception):
    """The user's code raised its cause."""


class _UserLoop(asyncio.SelectorEventLoop):
    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        """Sync code that async code has started can be abandoned too."""
        return self.create_task(_in_thread((executor or _shared).submit(func, *args)))


@functools.cache
def _user_loop() -> asyncio.AbstractEventLoop:
    """One for all, since users' async clients are bound to the loop that first used them."""
    loop = _UserLoop()
    threading.Thread(target=loop.run_forever, name="user-loop", daemon=True).start()
    return loop


async def pause(seconds: float) -> None:
    """Lasts longer if async code blocks its loop, or a computation holds the interpreter."""
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(seconds), _user_loop()))


def longest_abandoned() -> float:
    """For how many seconds a call has run on since it was cancelled."""
    return time.monotonic() - min(list(_abandoned.values()), default=time.monotonic())


def wait_for(awaitable: Awaitable[Any]) -> Any:
    """For sync code in a thread."""

    async def result() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(result(), _user_loop()).result()


async def call(function: Callable[..., Any], arguments: dict[str, Any], thread: Executor | None = None) -> Any:
    """Cancelling this cancels async code. Sync code can be stopped only by ending the worker."""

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
        result = await _in_thread((thread or _shared).submit(start))
    if inspect.isawaitable(result):
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(finish(result), _user_loop()))
    return result


async def _in_thread(running: Future[Any]) -> Any:
    try:
        return await asyncio.wrap_future(running)
    except asyncio.CancelledError:
        _abandoned[running] = time.monotonic()
        running.add_done_callback(_abandoned.pop)
        raise
