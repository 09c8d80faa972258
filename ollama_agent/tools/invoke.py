"""Call a user's function, sync or async, from a sync or async run."""

import atexit
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from .._util.effects import Effects, perform

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task
    from concurrent.futures import Future

_idle_loops: list["AbstractEventLoop"] = []
_detached_tasks: set["Task[None]"] = set()


_inherited_loops: list["AbstractEventLoop"] = []
"""Never closed, since they share their sockets with the parent process."""


def _take_idle_loops() -> Iterator["AbstractEventLoop"]:
    while _idle_loops:
        yield _idle_loops.pop()


@atexit.register
def _close_idle_loops() -> None:
    for loop in _take_idle_loops():
        loop.close()


if hasattr(os, "register_at_fork"):
    # A child has none of the parent's threads, which a kept loop's executor would wait for.
    os.register_at_fork(after_in_child=lambda: _inherited_loops.extend(_take_idle_loops()))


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
        self.is_detached = False
        """Whether an async function goes on when its run is cancelled, as a thread does."""
        self._function = function
        self._needs_thread = timeout is not None
        self._timeout = min(filter(None, (timeout, time_left)), default=None)
        self._future: Future[Any] | None = None
        self._context: BaseException | None = None

    def when_ended(self, report: Callable[[bool, Any], None]) -> None:
        """Report whether the function returned, and its value or error, once it has really ended.

        A thread cannot be stopped, so that may be long after its timeout.
        """

        def ended(thread: "Future[Any]") -> None:
            error = thread.exception()
            value = thread.result() if error is None else error
            report(error is None and not inspect.isawaitable(value), value)

        if self._future:
            self._future.add_done_callback(ended)
        else:
            report(False, None)

    def call(self) -> Effects[Any]:
        try:
            return (yield from perform(self._run, self._arun))
        except BaseException as error:
            # Raising it again on this thread may have replaced what the function was handling.
            object.__setattr__(error, "__context__", self._context or error.__context__)
            raise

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

        if self.is_detached and inspect.iscoroutinefunction(self._function):
            return await asyncio.wrap_future(self._start_task())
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

    def _new_future(self) -> "Future[Any]":
        from concurrent.futures import Future

        self._future = Future()
        self._future.set_running_or_notify_cancel()
        return self._future

    def _start_task(self) -> "Future[Any]":
        import asyncio

        future = self._new_future()

        async def work() -> None:
            try:
                async with asyncio.timeout(self._timeout):
                    value = await self._function()
                future.set_result(value)
            except BaseException as error:
                self._context = error.__context__
                future.set_exception(error)

        _detached_tasks.add(task := asyncio.create_task(work()))
        task.add_done_callback(_detached_tasks.discard)
        return future

    def _start(self, function: Callable[[], Any]) -> "Future[Any]":
        future = self._new_future()

        def work() -> None:
            try:
                future.set_result(function())
            except StopIteration as error:  # An asyncio future cannot carry this one.
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                self._context = error.__context__
                future.set_exception(error)

        # A daemon, unlike a pool's thread, does not keep the process alive.
        threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
        return future
