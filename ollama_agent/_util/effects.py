"""Waiting, written once for sync and async callers.

Code that has to wait is a generator of type `Effects`. It yields an `Effect` to have something
done, and a list of items to pass them on to the caller. `drive` and `adrive` do the waiting.
asyncio is imported where it is used, since it is slow to load and sync programs never need it.
"""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from ..errors import LimitReached

T = TypeVar("T")

_TOGETHER_SECONDS = 0.1


class Effect(NamedTuple):
    """A sync and an async way to do one thing."""

    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


Effects = Generator[Effect | list[Any], Any, T]
Observer = Callable[[Any], Any]
"""Sees an item just before the caller does, and returns it."""


def drive(effects: Effects[None], observe: Observer | None = None) -> Generator[Any, None, None]:
    """Perform the effects, and yield the items."""
    resume: Callable[[Any], Effect | list[Any]] = effects.send
    outcome = None
    with closing(effects):
        while True:
            try:
                step = resume(outcome)
            except StopIteration:
                return
            resume, outcome = effects.send, None
            if isinstance(step, list):
                yield from map(observe, step) if observe else step
                continue
            try:
                outcome = step.run()
            except BaseException as error:
                resume, outcome = effects.throw, error


async def adrive(
    effects: Effects[None], observe: Observer | None = None
) -> AsyncGenerator[Any, None]:
    """`drive` for async code."""
    resume: Callable[[Any], Effect | list[Any]] = effects.send
    outcome = None
    with closing(effects):
        while True:
            try:
                step = resume(outcome)
            except StopIteration:
                return
            resume, outcome = effects.send, None
            if isinstance(step, list):
                for item in map(observe, step) if observe else step:
                    yield item
                continue
            try:
                outcome = await step.arun()
            except BaseException as error:
                resume, outcome = effects.throw, error


def intercepted(
    effects: Effects[T], handle: Callable[[Effect | list[Any]], Effects[Any]]
) -> Effects[T]:
    """Perform the effects, with `handle` deciding what happens at each of their yields."""
    resume: Callable[[Any], Effect | list[Any]] = effects.send
    outcome = None
    with closing(effects):
        while True:
            try:
                step = resume(outcome)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            try:
                resume, outcome = effects.send, (yield from handle(step))
            except BaseException as error:
                resume, outcome = effects.throw, error


def complete(effects: Effects[T]) -> T:
    """Perform the effects, and return their value."""
    value: T = list(drive(_ending_in_value(effects)))[-1]
    return value


async def acomplete(effects: Effects[T]) -> T:
    """`complete` for async code."""
    value: T = [item async for item in adrive(_ending_in_value(effects))][-1]
    return value


def _ending_in_value(effects: Effects[Any]) -> Effects[None]:
    yield [(yield from effects)]


def perform(run: Callable[[], T], arun: Callable[[], Awaitable[T]]) -> Effects[T]:
    """Have the driver call `run` or await `arun`, and return the value."""
    outcome: T = yield Effect(run, arun)
    return outcome


def ready(value: T) -> Effects[T]:
    """Return a value that needs no waiting."""
    yield from ()
    return value


def sleep(seconds: float) -> Effects[None]:
    """Wait, without stalling an event loop."""

    async def arun() -> None:
        import asyncio

        await asyncio.sleep(seconds)

    return perform(lambda: time.sleep(seconds), arun)


def blocking(function: Callable[[], T]) -> Effects[T]:
    """Call something that blocks, such as a disk sync, without stalling an event loop."""

    async def arun() -> T:
        import anyio.to_thread

        return await anyio.to_thread.run_sync(function)

    return perform(function, arun)


def is_async() -> Effects[bool]:
    """Return whether the driver is the async one."""

    async def arun() -> bool:
        return True

    return perform(bool, arun)


def concurrently(tasks: Sequence[Effects[None]]) -> Effects[None]:
    """Run tasks at once for an async caller, else one by one. Items come as each task ends."""
    if len(tasks) < 2 or not (yield from is_async()):
        for task in tasks:
            yield from task
        return
    import asyncio

    async def collect(task: Effects[None]) -> list[object]:
        return [item async for item in adrive(task)]

    async def next_items() -> list[object]:
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        # Tasks that end together keep their order, whichever thread happened to win.
        if not running[0].done():
            await asyncio.wait(running[:1], timeout=_TOGETHER_SECONDS)
        ended = next(each for each in running if each.done())
        running.remove(ended)
        return ended.result()

    running = [asyncio.create_task(collect(task)) for task in tasks]
    try:
        while running:
            yield (yield Effect(list, next_items))
    finally:
        for each in running:
            each.cancel()


class Clock:
    """The time that a run has used, and its `max_seconds`. It counts from `start`.

    It has no more time than the `outer` run's has left, and stops together with it.
    """

    def __init__(
        self, limit: float | None = None, spent: float = 0.0, outer: "Clock | None" = None
    ) -> None:
        left = outer.left if outer else None
        self.limit = min(filter(None, (limit, left and spent + left)), default=None)
        self._outer = outer
        self._spent = spent
        self._since: float | None = None

    def start(self) -> None:
        self._since = time.monotonic()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Leave the time inside the block uncounted."""
        self._spent = self.spent
        self._since = None
        try:
            with self._outer.stopped() if self._outer else nullcontext():
                yield
        finally:
            self.start()

    @property
    def spent(self) -> float:
        return self._spent + (0.0 if self._since is None else time.monotonic() - self._since)

    @property
    def left(self) -> float | None:
        """Seconds until the limit, if there is one. It is never zero, so it suits a timeout."""
        return self.limit and max(0.001, self.limit - self.spent)

    @property
    def is_up(self) -> bool:
        return self.limit is not None and self.spent >= self.limit

    def check(self) -> None:
        """Raise `LimitReached` if the time is up."""
        if self.is_up:
            raise LimitReached(
                f"Stopped at the time limit of {self.limit:g} s. Raise `max_seconds` to allow more."
            ) from None
