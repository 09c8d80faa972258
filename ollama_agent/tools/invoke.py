"""Call a user's function, sync or async, from a sync or async run."""

import atexit
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from .._util.effects import Steps, perform

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

_idle_loops: list["AbstractEventLoop"] = []


@atexit.register
def _close_idle_loops() -> None:
    while _idle_loops:
        _idle_loops.pop().close()


class Invocation:
    """One call of `function`. Running past `timeout` or `time_left` raises TimeoutError.

    With no `timeout`, a sync run calls a sync function on the caller's thread and cannot stop it.
    """

    def __init__(
        self,
        function: Callable[[], Any],
        timeout: float | None = None,
        time_left: float | None = None,
    ) -> None:
        self._function = function
        self._needs_thread = timeout is not None
        self._timeout = min(filter(None, (timeout, time_left)), default=None)
        self._thread: Future[Any] | None = None

    @property
    def is_running(self) -> bool:
        """A thread cannot be stopped, so a function may outlive its timeout."""
        return self._thread is not None and not self._thread.done()

    def steps(self) -> Steps[Any]:
        return perform(self._run, self._arun)

    def _run(self) -> Any:
        if self._needs_thread:
            return self._start(lambda: self._resolve(self._function())).result(self._timeout)
        value = self._function()
        if inspect.isawaitable(value):
            # On its own thread, because this one may already be running an event loop.
            return self._start(lambda: self._resolve(value)).result(self._timeout)
        return value

    async def _arun(self) -> Any:
        import asyncio

        async with asyncio.timeout(self._timeout):
            if inspect.iscoroutinefunction(self._function):
                return await self._function()
            value = await asyncio.wrap_future(self._start(self._function))
            return await value if inspect.isawaitable(value) else value

    def _resolve(self, value: Any) -> Any:
        if not inspect.isawaitable(value):
            return value
        import asyncio

        async def bounded(awaitable: Awaitable[Any]) -> Any:
            async with asyncio.timeout(self._timeout):
                return await awaitable

        # Loops are kept, since what a tool shares between calls, such as a client, is tied to one.
        try:
            loop = _idle_loops.pop()
        except IndexError:
            loop = asyncio.new_event_loop()
        try:
            return loop.run_until_complete(bounded(value))
        finally:
            _idle_loops.append(loop)

    def _start(self, function: Callable[[], Any]) -> "Future[Any]":
        from concurrent.futures import Future

        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(function())
            except StopIteration as error:  # An asyncio future cannot carry this one.
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)

        self._thread = future
        # A daemon, unlike a pool's thread, does not keep the process alive.
        threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
        return future
