"""A model with tools. It checks what it is given, and makes a run of it."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, Unpack, cast

from typing_extensions import TypeForm

from . import backends
from ._util.effects import Clock, Effects, is_async, ready
from ._util.secrets import Secrets
from .backends import FixtureOptions, ForkOptions
from .backends.live import LiveBackend, Runtime
from .backends.nesting import RunScope, current
from .delegation import AgentTool, DelegateOptions
from .errors import AgentError, DefinitionError
from .events import Event, EventHook, RunEnded, RunStarted
from .images import Image, ImageSource
from .loop.backend import Backend
from .loop.config import Config, Settings
from .loop.history import History, load_examples
from .loop.inputs import Decisions, add_system, prompt_input, resume_input
from .loop.run import Run
from .loop.state import RunInput, RunState
from .quirks.model import ModelInfo
from .results import Output, Result, RunTools
from .streams import AsyncStream, Stream, Work
from .tools.functions import needs_context
from .tools.tool import Tool
from .wire.host import resolve
from .wire.http import Server
from .wire.messages import Message
from .writes.approval import Approver
from .writes.memory import UnknownWrite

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
    images: Sequence[ImageSource | Image]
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

    def as_tool(
        self, *, name: str, description: str, output: Any = None, **options: Unpack[DelegateOptions]
    ) -> Tool[..., Any]:
        """Return a tool that gives this agent a `prompt`, and returns its answer.

        The agent gets the outer run's context, and its approver if it has none. Its pause is the
        outer run's. `output` is a type for its answer, and the other options are those of `tool`.
        """
        backends.check_keywords("Agent.as_tool", options, DelegateOptions)
        return AgentTool(self, name, description, output, **options)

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
        return [write for write in remembered_writes(self) if write._is_listed]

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
        return self._work(method, prompt_input(self, prompt, output, options), options)

    def _resume(
        self, method: str, state: str, decisions: Decisions, output: Any, options: ResumeOptions
    ) -> Work[Result]:
        backends.check_keywords(f"Agent.{method}", options, ResumeOptions)
        given = resume_input(state, decisions, output, options.get("context"))
        return self._work(method, given, cast(RunOptions, options))

    def _work(
        self, method: str, given: RunInput, options: RunOptions, outer: LiveBackend | None = None
    ) -> Work[Result]:
        """Prepare a run. Nothing happens until a stream drives it, or the `outer` run does."""
        config, state = self._for_run(given.state, options), given.state
        if given.context is None and config.context_user:
            raise DefinitionError(f"{config.context_user} needs a context. {_PASS_CONTEXT}")
        clock = Clock(config.max_seconds, state.seconds, outer.clock if outer else None)
        is_followed = method.endswith(("stream", "events"))
        server = self._server(clock)
        secrets = _with_secrets_of_tools(server.host.secrets, self)
        if (around := current()) and not (outer or given.resume):
            state.id = around.next_run_id(given.question["content"])
        scope = RunScope.of_run(
            state.id, secrets, self._runtime.policy, config.on_event, is_followed
        )
        call, used_before = scope.outer, state.usage
        so_far: Callable[[], Result] = lambda: Result(  # noqa: E731
            calls=[*state.calls], messages=[*state.messages], usage=state.usage
        )

        def loop(backend: Backend) -> Effects[None]:
            nonlocal so_far
            run = Run(
                config, given, backend, clock, scope.secrets, streamed=method.endswith("stream")
            )
            so_far = run.result
            yield from add_system(config, given)
            yield from run.effects()

        def effects() -> Effects[None]:
            failure = None
            scope.report(RunStarted(self.model, *((call.call, call.started_at) if call else ())))
            try:
                yield from _require_asyncio()
                clock.start()
                if call:
                    call.inner_calls[state.id] = state.calls
                live = LiveBackend(config, given, server, clock, self._runtime, scope, method)
                yield from backends.with_backend(live, scope, options, loop)
            except BaseException as error:
                failure = error
                if isinstance(error, AgentError):
                    error.result = so_far()
                raise
            finally:
                if call:
                    call.usages.append(state.usage - used_before)
                scope.report(RunEnded(so_far(), failure))

        observe = scope.report if scope.hooks or call else None
        return Work(effects(), server, lambda: so_far(), observe)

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
        server, given = self._server(), prompt_input(self, ".", None, {"context": context})

        def effects() -> Effects[None]:
            yield from add_system(self, given)
            live = LiveBackend(self, given, server, Clock(), self._runtime, scope, "warm")
            yield from Run(self, given, live, Clock(), scope.secrets, streamed=False).warm()

        scope = RunScope.of_request(server.host.secrets)
        is_offline = backends.active_scope or (scope.parent and scope.parent.replay)
        return Work(ready(None) if is_offline else effects(), server, lambda: None)


def all_tools(agent: Agent) -> Iterator[Tool[..., Any]]:
    """Yield an agent's tools, and those of the agents among them."""
    for tool in agent.toolbox.values():
        yield from [tool, *(all_tools(tool.agent) if tool.agent else ())]


def secrets_of(agent: Agent) -> Secrets:
    """Return the secrets that an agent's runs hide."""
    return _with_secrets_of_tools(resolve(agent.host, agent.headers).secrets, agent)


def _with_secrets_of_tools(secrets: Secrets, agent: Agent) -> Secrets:
    for tool in agent.toolbox.values():
        secrets |= secrets_of(tool.agent) if tool.agent else tool.secrets
    return secrets


def remembered_writes(agent: Agent) -> list[UnknownWrite]:
    """Return the unknown writes of an agent and those inside it, with the lately settled ones."""
    agents = [agent, *(tool.agent for tool in all_tools(agent) if tool.agent)]
    return list(dict.fromkeys(w for each in agents for w in [*each._runtime.unknown_writes]))


def with_inner_agents(agent: Agent, change: Callable[[Agent], Agent]) -> Agent:
    """Return a copy of `agent`, in which `change` has replaced each agent among its tools."""
    tools = [copy.copy(tool) if tool.agent else tool for tool in agent.toolbox.values()]
    for tool in (tool for tool in tools if tool.agent):
        tool.agent = change(tool.agent)
    return agent.replace(tools=tools) if any(tool.agent for tool in tools) else agent


def with_runtime(agent: Agent, **changes: Any) -> Agent:
    """Return a copy of `agent` for a front end, with other fields of its `Runtime`."""
    derived = agent.replace()
    vars(derived)["_runtime"] = dataclasses.replace(agent._runtime, **changes)
    return derived


def _example_at(path: str | os.PathLike[str]) -> list[Message]:
    from .recording.store import load  # Most agents read no fixture, and start faster without.

    if (fixture := load(path)).outcome != "ok":
        raise DefinitionError(
            f"The example {path} is {fixture.outcome}. Use a run that went right."
        )
    return fixture.conversation()


def _require_asyncio() -> Effects[None]:
    if (yield from is_async()):
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise DefinitionError(
                "An agent's async methods need asyncio. Under trio, call `run` in a thread."
            ) from None
