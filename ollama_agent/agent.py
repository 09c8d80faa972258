"""The public face of the loop."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self, Unpack, cast

from ._util.effects import Steps
from .backends import select as wiring
from .backends.live import Live, Memory
from .errors import AgentError
from .events import Event
from .loop.config import Image, Settings, make_task
from .loop.run import Run
from .quirks.probe import Facts
from .results import Json, Result
from .streams import AsyncStream, Stream, Work
from .wire.host import resolve
from .wire.http import Session

_SHAPE_THE_FACTS = {"model", "host", "tools", "options", "think", "adapt", "max_context"}


class RunOptions(wiring.ForkOptions, total=False):
    history: Sequence[Json] | None
    """The `messages` of an earlier result."""
    images: Sequence[Image]
    output: Any
    """A type for `result.output`, such as a pydantic model."""
    tool_choice: str | None
    """For the first step: "none", "required" or a tool's name."""


@dataclass(frozen=True, eq=False)
class Agent(Settings):
    """A model with tools. It is immutable, and safe to share between threads and tasks."""

    _memory: Memory = field(default_factory=Memory, init=False, repr=False)

    def run(self, prompt: str, **options: Unpack[RunOptions]) -> Result:
        """Return a finished answer, or raise an `AgentError`."""
        return Stream[Event, Result](self._work(prompt, False, options)).finish()

    async def arun(self, prompt: str, **options: Unpack[RunOptions]) -> Result:
        return await AsyncStream[Event, Result](self._work(prompt, False, options)).finish()

    def stream(self, prompt: str, **options: Unpack[RunOptions]) -> Stream[Event, Result]:
        return Stream(self._work(prompt, True, options))

    def astream(self, prompt: str, **options: Unpack[RunOptions]) -> AsyncStream[Event, Result]:
        return AsyncStream(self._work(prompt, True, options))

    def events(self, prompt: str, **options: Unpack[RunOptions]) -> Stream[Event, Result]:
        """The events of `stream`, from the unstreamed requests of `run`."""
        return Stream(self._work(prompt, False, options))

    def replace(self, **changes: Any) -> Self:
        """A copy with other settings. Headers given for one host do not follow to another."""
        has_host = self.host or os.environ.get("OLLAMA_HOST")
        if (
            has_host
            and self.headers
            and resolve(changes.get("host", self.host)).url != resolve(self.host).url
        ):
            changes.setdefault("headers", None)
        derived = dataclasses.replace(self, **changes)
        is_same_model = not changes.keys() & _SHAPE_THE_FACTS
        memory = self._memory if is_same_model else Memory(self._memory.doubts)
        object.__setattr__(derived, "_memory", memory)
        return derived

    @property
    def facts(self) -> Facts | None:
        """What a live run has learned about the server and the model's template."""
        return self._memory.facts

    def _work(self, prompt: str, streamed: bool, options: RunOptions) -> Work[Result]:
        asked: Json = {
            k: v for k, v in options.items() if k not in wiring.ForkOptions.__annotations__
        }
        fixtures = cast(wiring.ForkOptions, {k: v for k, v in options.items() if k not in asked})
        run = Run(self, make_task(self, prompt, streamed, **asked))
        session = Session(resolve(self.host, self.headers))

        def steps() -> Steps[None]:
            try:
                with wiring.linked(Live(self, session, self._memory), fixtures) as link:
                    yield from run.steps(link)
            except AgentError as error:
                error.result = run.result()
                raise

        return Work(steps(), session, run.result)
