"""A model with tools: the public face of the loop."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, Unpack, cast

from typing_extensions import TypeForm

from ._util.effects import Effects, is_async, ready
from .backends import select
from .backends.cache import AgentCache
from .backends.live import LiveBackend
from .backends.options import FixtureOptions, ForkOptions, RunTools
from .errors import AgentError, DefinitionError
from .events import Event
from .loop import hooks, inputs
from .loop.config import Config, EventHook, Settings, check_context
from .loop.history import History
from .loop.inputs import Image, RunInput
from .loop.run import Run
from .quirks.model_info import ModelInfo
from .results import Output, Result
from .streams import AsyncStream, Stream, Work
from .tools.approval import Approver, Decision
from .tools.writes import UnknownWrite
from .wire.host import resolve
from .wire.http import Session

Decisions = Mapping[str, Decision]


class ResumeOptions(FixtureOptions, total=False):
    """The keywords of `Agent.resume` and its variants."""

    context: Any
    """Given to every `Context[T]` parameter. It is never sent or recorded."""
    approve: Approver | None
    """In place of the agent's."""
    options: Mapping[str, Any] | None
    """Merged over the agent's."""
    on_event: EventHook | None
    """In place of the agent's."""
    run_tools: RunTools
    """Run the tools of replayed steps for real: all of them, or only the "reads"."""


class RunOptions(ResumeOptions, ForkOptions, total=False):
    """The keywords of `Agent.run` and its variants."""

    history: History | None
    """The `messages` of an earlier result."""
    images: Sequence[Image]
    """Paths or bytes."""
    tool_choice: str | None
    """For the first step: "none", "required" or a tool's name."""


@dataclass(frozen=True, eq=False)
class Agent(Config):
    """A model with tools. It is immutable, and safe to share between threads and tasks.

    Args:
        model: The name of an Ollama model.
        tools: Functions or `Tool`s.
        system: The system prompt, or a function that returns it and may take a `Context[T]`.
        examples: Fixtures or message lists, shown to the model as earlier turns.
        host, headers: The server, by default `OLLAMA_HOST`, and headers to send to it.
        transport: An httpx transport, in place of the network.
        options, think, keep_alive: Sent to Ollama as they are.
        format: "json" or a JSON Schema for the final answer.
        approve: Decides on each write: `True`, `False`, `Deny("why")` or `Defer()`.
        on_event: Called with every event of every run.
        single_round: Allow one round of calls, and then ask for the answer.
        adapt: Work around chat-template bugs.
        drop_old_turns: When the window is full, drop old results and then old turns.
        max_steps, max_total_tokens, max_seconds: Limits on one run, across pauses.
        max_repeats: How often one call may give the same result with no progress between.
        max_context: The cap on growing `num_ctx`.
        max_result: Characters of a tool's result that the model gets.
        timeout: Seconds that the server may stay silent, loading the model included.
        tool_timeout: Seconds for tools that have no timeout of their own.
        retries: How often a request is sent again to a busy server or a dropped connection.
    """

    _cache: AgentCache = field(default_factory=AgentCache, init=False, repr=False)

    def run(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> Result[Output]:
        """Return a finished answer, or raise an `AgentError`.

        `output` is a type for `result.output`. `RunOptions` lists the other keywords.
        """
        return Stream[Event, Result](self._ask("run", prompt, output, options)).finish()

    async def arun(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> Result[Output]:
        """`run` for asyncio."""
        return await AsyncStream[Event, Result](self._ask("arun", prompt, output, options)).finish()

    def stream(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> Stream[Event, Result[Output]]:
        """Yield the events of a run as they happen. `result` then has the answer."""
        return Stream(self._ask("stream", prompt, output, options))

    def astream(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> AsyncStream[Event, Result[Output]]:
        """`stream` for asyncio."""
        return AsyncStream(self._ask("astream", prompt, output, options))

    def events(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> Stream[Event, Result[Output]]:
        """The events of `stream`, from the unstreamed requests of `run`."""
        return Stream(self._ask("events", prompt, output, options))

    def resume(
        self,
        state: str,
        decisions: Decisions,
        *,
        output: TypeForm[Output] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Result[Output]:
        """Go on from `Paused.state`, in any process, with a decision for each call's id.

        A write with no decision stays paused. Pass `context` and `output` again: neither is in
        the state, and without `output` a typed answer comes as plain JSON values.
        """
        work = self._resume("resume", state, decisions, output, options)
        return Stream[Event, Result](work).finish()

    async def aresume(
        self,
        state: str,
        decisions: Decisions,
        *,
        output: TypeForm[Output] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Result[Output]:
        """`resume` for asyncio."""
        work = self._resume("aresume", state, decisions, output, options)
        return await AsyncStream[Event, Result](work).finish()

    def resume_stream(
        self,
        state: str,
        decisions: Decisions,
        *,
        output: TypeForm[Output] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> Stream[Event, Result[Output]]:
        """`resume`, with events as in `stream`."""
        return Stream(self._resume("resume_stream", state, decisions, output, options))

    def aresume_stream(
        self,
        state: str,
        decisions: Decisions,
        *,
        output: TypeForm[Output] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> AsyncStream[Event, Result[Output]]:
        """`resume_stream` for asyncio."""
        return AsyncStream(self._resume("aresume_stream", state, decisions, output, options))

    def warm(self, *, context: Any = None) -> None:
        """Load the model and evaluate the fixed start of the prompt, so that a run need not.

        It runs no tool, and does nothing in a test that replays, records or is scripted.
        """
        Stream[Event, None](self._warm(context)).finish()

    async def awarm(self, *, context: Any = None) -> None:
        """`warm` for asyncio."""
        await AsyncStream[Event, None](self._warm(context)).finish()

    def replace(self, **changes: Unpack[Settings]) -> Self:
        """A copy with other settings. Headers given for one host do not follow to another.

        The copy shares what the agent has learned about models, and its unknown writes.
        """
        select.check_keywords("Agent.replace", changes, Settings)
        has_host = self.host or os.environ.get("OLLAMA_HOST")
        if (
            has_host
            and self.headers
            and resolve(changes.get("host", self.host)).url != resolve(self.host).url
        ):
            changes.setdefault("headers", None)
        derived = dataclasses.replace(self, **changes)
        object.__setattr__(derived, "_cache", self._cache)
        return derived

    @property
    def model_info(self) -> ModelInfo | None:
        """What live runs have learned about the server and the model's template."""
        return self._cache.known(self, self._session())

    @property
    def unknown_writes(self) -> list[UnknownWrite]:
        """The writes that may or may not have been applied. Each has a `settle` method."""
        return self._cache.unknown_writes.unsettled()

    def __deepcopy__(self, memo: object) -> Self:
        return self.replace()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = {name: getattr(self, name) for name in Settings.__annotations__}
        settings |= {name: dict(settings[name]) for name in ("headers", "options")}
        return functools.partial(type(self), **settings), ()

    def _session(self) -> Session:
        return Session(
            resolve(self.host, self.headers), self.timeout, select.transport(self.transport)
        )

    def _ask(self, method: str, prompt: str, output: Any, options: RunOptions) -> Work[Result]:
        select.check_keywords(f"Agent.{method}", options, RunOptions)
        given = inputs.for_prompt(
            self,
            prompt,
            output,
            options.get("context"),
            options.get("history"),
            options.get("images", ()),
            options.get("tool_choice"),
        )
        return self._work(given, method.endswith("stream"), options)

    def _resume(
        self, method: str, state: str, decisions: Decisions, output: Any, options: ResumeOptions
    ) -> Work[Result]:
        select.check_keywords(f"Agent.{method}", options, ResumeOptions)
        given = inputs.for_state(state, decisions, output, options.get("context"))
        return self._work(given, method.endswith("stream"), cast(RunOptions, options))

    def _work(self, given: RunInput, streamed: bool, options: RunOptions) -> Work[Result]:
        state, changes = given.state, Settings()
        state.options = {**(state.options or {}), **(options.get("options") or {})} or None
        if state.options:
            changes["options"] = {**(self.options or {}), **state.options}
        if "approve" in options:
            changes["approve"] = options["approve"]
        if "on_event" in options:
            changes["on_event"] = options["on_event"]
        config = self.replace(**changes) if changes else self
        check_context(config, given.context)
        pause_id = "" if given.decisions is None else state.pause_id
        run, session = Run(config, given, streamed), self._session()

        def effects() -> Effects[None]:
            yield from _require_asyncio()
            try:
                live = LiveBackend(config, session, self._cache)
                yield from select.with_backend(live, options, run.effects, pause_id)
            except AgentError as error:
                error.result = run.result()
                raise

        if hook := config.on_event:
            return Work(
                hooks.reporting(effects(), hook, state.id, self.model, run.result),
                session,
                run.result,
            )
        return Work(effects(), session, run.result)

    def _warm(self, context: Any) -> Work[None]:
        check_context(self.replace(tools=(), examples=(), approve=None), context)
        session = self._session()
        live = LiveBackend(self, session, self._cache)
        effects = ready(None) if select.is_in_test() else live.warm(context)
        return Work(effects, session, lambda: None)


def _require_asyncio() -> Effects[None]:
    if (yield from is_async()):
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise DefinitionError(
                "An agent's async methods need asyncio. Under trio, call `run` in a thread."
            ) from None
