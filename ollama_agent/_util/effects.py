"""How one generator serves sync and async callers.

Code that has to wait is a generator of type `Effects`. It yields an `Effect` to have something
done, and anything else to pass it on to the caller. `drive` and `adrive` do the waiting.
asyncio is imported where it is used, since it is slow to load and sync programs never need it.
"""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Effects = Generator[object, Any, T]

_TOGETHER_SECONDS = 0.1


class Effect(NamedTuple):
    """A sync and an async way to do one thing."""

    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


def drive(effects: Effects[None]) -> Generator[Any, None, None]:
    resume: Callable[[Any], object] = effects.send
    outcome = None
    with closing(effects):
        while True:
            try:
                item = resume(outcome)
            except StopIteration:
                return
            resume, outcome = effects.send, None
            if type(item) is not Effect:
                yield item
                continue
            try:
                outcome = item.run()
            except BaseException as error:
                resume, outcome = effects.throw, error


async def adrive(effects: Effects[None]) -> AsyncGenerator[Any, None]:
    resume: Callable[[Any], object] = effects.send
    outcome = None
    with closing(effects):
        while True:
            try:
                item = resume(outcome)
            except StopIteration:
                return
            resume, outcome = effects.send, None
            if type(item) is not Effect:
                yield item
                continue
            try:
                outcome = await item.arun()
            except BaseException as error:
                resume, outcome = effects.throw, error


def perform(run: Callable[[], T], arun: Callable[[], Awaitable[T]]) -> Effects[T]:
    outcome: T = yield Effect(run, arun)
    return outcome


def ready(value: T) -> Effects[T]:
    """A value that needs no waiting."""
    yield from ()
    return value


def sleep(seconds: float) -> Effects[None]:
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
            items: list[object] = yield Effect(list, next_items)
            yield from items
    finally:
        for each in running:
            each.cancel()
