"""What the streaming methods return. Leaving the `with` block closes the request."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from ._util.effects import Effects, Observer, adrive, drive
from .errors import AgentError, IncompleteReply
from .wire.http import Server

Item = TypeVar("Item")
Value = TypeVar("Value")


@dataclass(eq=False, repr=False)
class Work(Generic[Value]):
    """A run or a request, to be driven once.

    It holds no reference to its stream, so a stream that is dropped is closed at once.
    """

    effects: Effects[None]
    server: Server
    so_far: Callable[[], Value]
    observe: Observer | None = None
    is_done: bool = False
    error: AgentError | None = None

    def items(self) -> Generator[Item, None, None]:
        with self._tracking(), closing(self.server):
            yield from drive(self.effects, self.observe)

    async def aitems(self) -> AsyncGenerator[Item, None]:
        with self._tracking():
            async with aclosing(self.server), aclosing(adrive(self.effects, self.observe)) as items:
                async for item in items:
                    yield item

    @contextmanager
    def _tracking(self) -> Iterator[None]:
        try:
            yield
        except AgentError as error:
            self.error = error
            raise
        self.is_done = True


class _Progress(Generic[Value]):
    _work: Work[Value]

    @property
    def so_far(self) -> Value:
        """What has arrived up to now."""
        return self._work.so_far()

    @property
    def result(self) -> Value:
        """The finished result. Raises if there is none."""
        if not self._work.is_done:
            raise self._work.error or IncompleteReply(
                "The stream was not read to its end. Finish iterating, or use `so_far`."
            )
        return self.so_far


class Stream(_Progress[Value], Generic[Item, Value]):
    """A run or request under way. Iterate over it in a `with` block, and then read `result`."""

    def __init__(self, work: Work[Value]) -> None:
        self._work = work
        self._items: Generator[Item, None, None] = work.items()

    def __iter__(self) -> Iterator[Item]:
        return self._items

    def __next__(self) -> Item:
        return next(self._items)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._items.close()

    def finish(self) -> Value:
        """Read the rest of the stream, and return `result`."""
        with self:
            for _ in self._items:
                pass
        return self.result


class AsyncStream(_Progress[Value], Generic[Item, Value]):
    """A `Stream` for `async with` and `async for`."""

    def __init__(self, work: Work[Value]) -> None:
        self._work = work
        self._items: AsyncGenerator[Item, None] = work.aitems()

    def __aiter__(self) -> AsyncIterator[Item]:
        return self._items

    async def __anext__(self) -> Item:
        return await anext(self._items)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._items.aclose()

    async def finish(self) -> Value:
        """Read the rest of the stream, and return `result`."""
        async with self:
            async for _ in self._items:
                pass
        return self.result
