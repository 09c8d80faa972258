"""A model with tools. It checks what it is given, and makes a run of it."""

import base64
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, Unpack, cast

from typing_extensions import TypeForm

from . import backends
from ._util import log
from ._util.effects import Clock, Effects, is_async, ready
from .backends import FixtureOptions, ForkOptions
from .backends.live import LiveBackend, Runtime
from .errors import AgentError, DefinitionError
from .events import Event, HookEvent, RunEnded, RunStarted
from .loop.backend import Backend
from .loop.config import Config, EventHook, Settings
from .loop.history import History, checked, load_examples
from .loop.output import schema_of
from .loop.run import Run
from .loop.state import Resume, RunInput, RunState, restore
from .quirks.model import ModelInfo
from .results import Output, Result, RunTools
from .streams import AsyncStream, Stream, Work
from .tools.approval import Approver, Decision, Defer, Deny
from .tools.functions import injected_parameters, needs_context, values_for
from .tools.invoke import Invocation
from .tools.ledger import UnknownWrite
from .wire import messages as wire
from .wire.host import resolve
from .wire.http import Server
from .wire.messages import Message

Image = bytes | str | os.PathLike[str]
Decisions = Mapping[str, Decision]
_PASS_CONTEXT = "Pass one with `context=`."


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
        caller: Given a run's context, returns the id of whoever its writes are made for.
        on_event: Called with every event of every run.
        calling: "native" sends a `tools` array. "json" lists the tools in the system text, and
            allows only a call or the answer. "auto" takes that where the array cannot work.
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

    _runtime: Runtime = field(default_factory=Runtime, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        examples = load_examples(self.examples, self.toolbox, _example_at)
        messages = tuple(message for each in examples for message in each)
        vars(self).update(examples=examples, example_messages=messages)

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
        """Yield the events of `stream`, from the unstreamed requests of `run`."""
        return Stream(self._ask("events", prompt, output, options))

    def aevents(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> AsyncStream[Event, Result[Output]]:
        """`events` for asyncio."""
        return AsyncStream(self._ask("aevents", prompt, output, options))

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
        """Return a copy with other settings. Headers given for one host do not follow to another.

        The copy shares what the agent has learned about models, and its unknown writes.
        """
        backends.check_keywords("Agent.replace", changes, Settings)
        has_host = self.host or os.environ.get("OLLAMA_HOST")
        if (
            has_host
            and self.headers
            and resolve(changes.get("host", self.host)).url != resolve(self.host).url
        ):
            changes.setdefault("headers", None)
        derived = dataclasses.replace(self, **changes)
        vars(derived)["_runtime"] = self._runtime
        return derived

    @property
    def model_info(self) -> ModelInfo | None:
        """What live runs have learned about the server and the model's template."""
        return self._runtime.models.known(self._server(), self.model)

    @property
    def unknown_writes(self) -> list[UnknownWrite]:
        """The writes that may or may not have been applied. Each has a `settle` method."""
        return [write for write in [*self._runtime.unknown_writes] if write.applied is None]

    def __deepcopy__(self, memo: object) -> Self:
        return self.replace()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = {name: getattr(self, name) for name in Settings.__annotations__}
        settings |= {name: dict(settings[name]) for name in ("headers", "options")}
        return functools.partial(type(self), **settings), ()

    def _server(self, clock: Clock | None = None) -> Server:
        transport = backends.transport(self.transport)
        return Server(self.host, self.headers, self.timeout, transport, clock)

    def _ask(self, method: str, prompt: str, output: Any, options: RunOptions) -> Work[Result]:
        backends.check_keywords(f"Agent.{method}", options, RunOptions)
        return self._work(method, _prompt_input(self, prompt, output, options), options)

    def _resume(
        self, method: str, state: str, decisions: Decisions, output: Any, options: ResumeOptions
    ) -> Work[Result]:
        backends.check_keywords(f"Agent.{method}", options, ResumeOptions)
        given = _resume_input(state, decisions, output, options.get("context"))
        return self._work(method, given, cast(RunOptions, options))

    def _work(self, method: str, given: RunInput, options: RunOptions) -> Work[Result]:
        """Prepare a run. Nothing happens until a stream drives it."""
        config, state = self._for_run(given.state, options), given.state
        if given.context is None and config.context_user:
            raise DefinitionError(f"{config.context_user} needs a context. {_PASS_CONTEXT}")
        clock = Clock(config.max_seconds, state.seconds)
        server, report = self._server(clock), _reporter(config.on_event, state.id)
        so_far: Callable[[], Result] = lambda: Result(  # noqa: E731
            calls=[*state.calls], messages=[*state.messages], usage=state.usage
        )

        def loop(backend: Backend) -> Effects[None]:
            nonlocal so_far
            run = Run(config, given, backend, clock, streamed=method.endswith("stream"))
            so_far = run.result
            yield from _add_system(config, given)
            yield from run.effects()

        def effects() -> Effects[None]:
            failure = None
            report(RunStarted(self.model))
            try:
                yield from _require_asyncio()
                clock.start()
                live = LiveBackend(config, given, server, clock, self._runtime)
                yield from backends.with_backend(live, options, loop)
            except BaseException as error:
                failure = error
                if isinstance(error, AgentError):
                    error.result = so_far()
                raise
            finally:
                report(RunEnded(so_far(), failure))

        return Work(effects(), server, lambda: so_far(), report if config.on_event else None)

    def _for_run(self, state: RunState, options: RunOptions) -> Self:
        """Return the agent with a run's own settings. Its `options` last through a pause."""
        changes = Settings()
        state.options = {**(state.options or {}), **(options.get("options") or {})} or None
        if state.options:
            changes["options"] = {**(self.options or {}), **state.options}
        if "approve" in options:
            changes["approve"] = options["approve"]
        if "on_event" in options:
            changes["on_event"] = options["on_event"]
        return self.replace(**changes) if changes else self

    def _warm(self, context: Any) -> Work[None]:
        if context is None and callable(self.system) and needs_context(self.system):
            raise DefinitionError(f"`system` needs a context. {_PASS_CONTEXT}")
        server, given = self._server(), _prompt_input(self, ".", None, {"context": context})

        def effects() -> Effects[None]:
            yield from _add_system(self, given)
            live = LiveBackend(self, given, server, Clock(), self._runtime)
            yield from Run(self, given, live, Clock(), streamed=False).warm()

        return Work(ready(None) if backends.active_scope else effects(), server, lambda: None)


def with_runtime(agent: Agent, **changes: Any) -> Agent:
    """Return a copy of `agent` for a front end, with other fields of its `Runtime`."""
    derived = agent.replace()
    vars(derived)["_runtime"] = dataclasses.replace(agent._runtime, **changes)
    return derived


def _prompt_input(config: Config, prompt: str, output: Any, options: RunOptions) -> RunInput:
    """Check a prompt and its options, and choose the phase that the run begins in."""
    images, history = options.get("images", ()), options.get("history")
    if not isinstance(prompt, str) or not (prompt.strip() or images):
        raise DefinitionError("The prompt is empty or not a string. Give the model some text.")
    question = wire.user(_text(prompt, "The prompt"))
    if images:
        question["images"] = [_encode_image(image) for image in images]
    earlier = checked(history) if history else []

    choice, names = options.get("tool_choice") or "auto", list(config.toolbox)
    if choice not in (choices := ["auto", "none", *(["required", *names] if names else [])]):
        raise DefinitionError(f"`tool_choice` must be one of: {', '.join(choices)}.")
    schema = schema_of(output, config.format) if output is not None or config.format else None
    state = RunState([*earlier, question], len(earlier), tool_choice=choice)
    state.output_schema = schema.source if schema else None
    if not names or choice == "none":
        state.phase = "must format" if schema else "must answer"
        if schema:
            state.messages[-1] = wire.with_content(question, f"{prompt}\n\n{schema.instruction}")
    elif choice != "auto":
        state.phase, state.required = "must call", names if choice == "required" else [choice]
    return RunInput(state, schema, options.get("context"), earlier, question)


def _resume_input(saved: str, decisions: Decisions, output: Any, context: Any) -> RunInput:
    """Check a paused state, and the decisions on its calls."""
    state, reply = restore(saved)
    waiting = [call.id for call in reply.calls if call.awaits_decision]
    if not isinstance(decisions, Mapping):
        raise DefinitionError("The decisions must map each call's id to its decision.")
    for id, decision in decisions.items():
        if id not in waiting:
            raise DefinitionError(f"No call {id!r} waits in this state. Use: {', '.join(waiting)}.")
        if not isinstance(decision, bool | Deny | Defer):
            raise DefinitionError(f"The decision on {id!r} must be True, False, Deny() or Defer().")
    format = state.output_schema
    schema = schema_of(output, format) if output is not None or format else None
    state.output_schema = schema.source if schema else None
    *earlier, question = state.messages[: state.question_at + 1]
    resume = Resume(state.pause_id(reply.calls), reply, dict(decisions))
    return RunInput(state, schema, context, earlier, question, resume)


def _add_system(config: Config, given: RunInput) -> Effects[None]:
    """Put the system prompt first. A run that resumes has it already."""
    text = None if given.resume else config.system
    if callable(text):
        injected = values_for(injected_parameters(text), given.context)
        returned = yield from Invocation(functools.partial(text, **injected)).call()
        text = _text(returned, "What `system` returns")
    if text:
        given.state.set_system(text)


def _reporter(hook: EventHook | None, run_id: str) -> Callable[[HookEvent], HookEvent]:
    """Return a function that gives an event its run's ids, and shows it to `on_event`."""
    invocation_id = os.urandom(8).hex()

    def report(event: HookEvent) -> HookEvent:
        if hook:
            vars(event).update(run_id=run_id, invocation_id=invocation_id)
            try:
                hook(event)
            except Exception:  # A broken log or trace must not stop a run between two writes.
                log.exception("on_event raised")
        return event

    return report


def _example_at(path: str | os.PathLike[str]) -> list[Message]:
    from .recording.store import load  # Most agents read no fixture, and start faster without.

    if (fixture := load(path)).outcome != "ok":
        raise DefinitionError(
            f"The example {path} is {fixture.outcome}. Use a run that went right."
        )
    return fixture.conversation()


def _text(value: Any, name: str) -> str:
    try:
        return str.encode(value).decode()
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"{name} must be text that has a UTF-8 form: {error}.") from None


def _encode_image(image: Image) -> str:
    try:
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
    except OSError as error:
        raise DefinitionError(
            f"Cannot read the image {str(image)[:200]}: {error.strerror}. Pass a path or bytes."
        ) from None
    return base64.b64encode(data).decode()


def _require_asyncio() -> Effects[None]:
    if (yield from is_async()):
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise DefinitionError(
                "An agent's async methods need asyncio. Under trio, call `run` in a thread."
            ) from None
