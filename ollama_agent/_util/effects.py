"""How one generator serves sync and async callers.

Code that has to wait is a generator of type `Steps`. It yields an `Effect` to have something
done, and anything else to pass it on to the caller. `drive` and `adrive` do the waiting.
"""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Steps = Generator[object, Any, T]


class Effect(NamedTuple):
    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


def drive(steps: Steps[None]) -> Generator[Any, None, None]:
    resume: Callable[[Any], object] = steps.send
    outcome = None
    with closing(steps):
        while True:
            try:
                item = resume(outcome)
            except StopIteration:
                return
            resume, outcome = steps.send, None
            if type(item) is not Effect:
                yield item
                continue
            try:
                outcome = item.run()
            except BaseException as error:
                resume, outcome = steps.throw, error


async def adrive(steps: Steps[None]) -> AsyncGenerator[Any, None]:
    resume: Callable[[Any], object] = steps.send
    outcome = None
    with closing(steps):
        while True:
            try:
                item = resume(outcome)
            except StopIteration:
                return
            resume, outcome = steps.send, None
            if type(item) is not Effect:
                yield item
                continue
            try:
                outcome = await item.arun()
            except BaseException as error:
                resume, outcome = steps.throw, error


def perform(run: Callable[[], T], arun: Callable[[], Awaitable[T]]) -> Steps[T]:
    outcome: T = yield Effect(run, arun)
    return outcome


def ready(value: T) -> Steps[T]:
    """Steps that have nothing to wait for."""
    yield from ()
    return value


def sleep(seconds: float) -> Steps[None]:
    async def arun() -> None:
        import asyncio  # Slow to import, and sync programs never need it.

        await asyncio.sleep(seconds)

    return perform(lambda: time.sleep(seconds), arun)


def together(tasks: Sequence[Steps[None]]) -> Steps[None]:
    """Run tasks that report nothing: one by one for a sync caller, at once for an async one."""

    def run() -> None:
        for task in tasks:
            for _ in drive(task):
                pass

    async def drain(task: Steps[None]) -> None:
        async for _ in adrive(task):
            pass

    async def arun() -> None:
        import asyncio

        try:
            async with asyncio.TaskGroup() as group:
                for task in tasks:
                    group.create_task(drain(task))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    return tasks[0] if len(tasks) == 1 else perform(run, arun)
