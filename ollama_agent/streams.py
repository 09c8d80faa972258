"""What callers iterate over. Leaving the `with` block closes the request."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, closing
from typing import Generic, NamedTuple, Self, TypeVar

from ._util.effects import Steps, adrive, drive
from .errors import AgentError, IncompleteReply
from .wire.http import Session

Item = TypeVar("Item")
Value = TypeVar("Value")


class Work(NamedTuple, Generic[Value]):
    steps: Steps[None]
    session: Session
    so_far: Callable[[], Value]


class _Progress(Generic[Value]):
    def __init__(self, work: Work[Value]) -> None:
        self._work = work
        self._is_done = False
        self._error: AgentError | None = None

    @property
    def so_far(self) -> Value:
        return self._work.so_far()

    @property
    def result(self) -> Value:
        """The finished result. Raises if there is none."""
        if not self._is_done:
            raise self._error or IncompleteReply(
                "The stream was not read to its end. Finish iterating, or use `so_far`."
            )
        return self.so_far

    def _steps(self) -> Steps[None]:
        try:
            yield from self._work.steps
        except AgentError as error:
            self._error = error
            raise
        self._is_done = True


class Stream(_Progress[Value], Generic[Item, Value]):
    def __init__(self, work: Work[Value]) -> None:
        super().__init__(work)
        self._items = self._drive()

    def _drive(self) -> Generator[Item, None, None]:
        with closing(self._work.session):
            yield from drive(self._steps())

    def __iter__(self) -> Iterator[Item]:
        return self._items

    def __next__(self) -> Item:
        return next(self._items)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._items.close()

    def finish(self) -> Value:
        with self:
            for _ in self._items:
                pass
        return self.result


class AsyncStream(_Progress[Value], Generic[Item, Value]):
    def __init__(self, work: Work[Value]) -> None:
        super().__init__(work)
        self._items = self._drive()

    async def _drive(self) -> AsyncGenerator[Item, None]:
        async with aclosing(self._work.session), aclosing(adrive(self._steps())) as items:
            async for item in items:
                yield item

    def __aiter__(self) -> AsyncIterator[Item]:
        return self._items

    async def __anext__(self) -> Item:
        return await anext(self._items)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._items.aclose()

    async def finish(self) -> Value:
        async with self:
            async for _ in self._items:
                pass
        return self.result
