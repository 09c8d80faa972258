"""A model with tools. It checks what it is given, and makes a run of it."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, Unpack, cast

from typing_extensions import TypeForm

from . import backends, runs
from .backends.live import RunMode
from .delegation import AgentTool, DelegateOptions
from .errors import DefinitionError
from .events import Event
from .loop.config import Config, Settings
from .loop.history import load_examples
from .loop.inputs import Decisions, prompt_input, resume_input
from .quirks.model import ModelInfo
from .results import Output, Result
from .runs import ResumeOptions, RunOptions
from .streams import AsyncStream, Stream, Work
from .tools.tool import InnerAgent, Tool
from .wire.host import resolve
from .wire.messages import Message
from .writes.memory import UnknownWrite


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

    def __post_init__(self) -> None:
        super().__post_init__()
        examples = load_examples(self.examples, self.toolbox, _example_at)
        messages = tuple(message for each in examples for message in each)
        object.__setattr__(self, "examples", examples)
        object.__setattr__(self, "example_messages", messages)

    def run(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> Result[Output]:
        """Return a finished answer, or raise an `AgentError`.

        `output` is a type for `result.output`. `RunOptions` lists the other keywords.
        """
        return Stream[Event, Result](self._ask("run", runs.WHOLE, prompt, output, options)).finish()

    async def arun(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> Result[Output]:
        """`run` for asyncio."""
        return await AsyncStream[Event, Result](
            self._ask("arun", runs.WHOLE, prompt, output, options)
        ).finish()

    def stream(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> Stream[Event, Result[Output]]:
        """Yield the events of a run as they happen. `result` then has the answer."""
        return Stream(self._ask("stream", runs.STREAMED, prompt, output, options))

    def astream(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> AsyncStream[Event, Result[Output]]:
        """`stream` for asyncio."""
        return AsyncStream(self._ask("astream", runs.STREAMED, prompt, output, options))

    def events(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> Stream[Event, Result[Output]]:
        """Yield the events of `stream`, from the unstreamed requests of `run`."""
        return Stream(self._ask("events", runs.FOLLOWED, prompt, output, options))

    def aevents(
        self, prompt: str, *, output: TypeForm[Output] | None = None, **options: Unpack[RunOptions]
    ) -> AsyncStream[Event, Result[Output]]:
        """`events` for asyncio."""
        return AsyncStream(self._ask("aevents", runs.FOLLOWED, prompt, output, options))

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
        work = self._resume("resume", runs.WHOLE, state, decisions, output, options)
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
        work = self._resume("aresume", runs.WHOLE, state, decisions, output, options)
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
        return Stream(
            self._resume("resume_stream", runs.STREAMED, state, decisions, output, options)
        )

    def aresume_stream(
        self,
        state: str,
        decisions: Decisions,
        *,
        output: TypeForm[Output] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> AsyncStream[Event, Result[Output]]:
        """`resume_stream` for asyncio."""
        return AsyncStream(
            self._resume("aresume_stream", runs.STREAMED, state, decisions, output, options)
        )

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
        Stream[Event, None](runs.prepare_warming(self, context)).finish()

    async def awarm(self, *, context: Any = None) -> None:
        """`warm` for asyncio."""
        await AsyncStream[Event, None](runs.prepare_warming(self, context)).finish()

    def replace(self, **changes: Unpack[Settings]) -> Self:
        """Return a copy with other settings. Headers given for one host do not follow to another.

        The copy shares what the agent has learned about models, and its unknown writes.
        """
        backends.check_keywords("Agent.replace", changes, Settings)
        has_host = self.host or os.environ.get("OLLAMA_HOST")
        if has_host and self.headers:
            new_host = resolve(changes.get("host", self.host))
            if new_host.url != resolve(self.host).url:
                changes.setdefault("headers", None)
        return dataclasses.replace(self, **changes)

    @property
    def model_info(self) -> ModelInfo | None:
        """What live runs have learned about the server and the model's template."""
        return self._runtime.models.known(runs.server_of(self), self.model)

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

    def _ask(
        self, method: str, mode: RunMode, prompt: str, output: Any, options: RunOptions
    ) -> Work[Result]:
        backends.check_keywords(f"Agent.{method}", options, RunOptions)
        return runs.prepare(self, mode, prompt_input(self, prompt, output, options), options)

    def _resume(
        self,
        method: str,
        mode: RunMode,
        state: str,
        decisions: Decisions,
        output: Any,
        options: ResumeOptions,
    ) -> Work[Result]:
        backends.check_keywords(f"Agent.{method}", options, ResumeOptions)
        given = resume_input(state, decisions, output, options)
        return runs.prepare(self, mode, given, cast(RunOptions, options))


def all_tools(agent: InnerAgent) -> Iterator[Tool[..., Any]]:
    """Yield an agent's tools, and those of the agents among them."""
    for tool in agent.toolbox.values():
        yield tool
        if tool.agent:
            yield from all_tools(tool.agent)


def remembered_writes(agent: Agent) -> list[UnknownWrite]:
    """Return the unknown writes of an agent and those inside it, with the lately settled ones."""
    agents = [agent, *(tool.agent for tool in all_tools(agent) if isinstance(tool.agent, Agent))]
    writes = [write for each in agents for write in each._runtime.unknown_writes.copy()]
    return list(dict.fromkeys(writes))


def with_inner_agents(agent: Agent, change: Callable[[Agent], Agent]) -> Agent:
    """Return a copy of `agent`, in which `change` has replaced each agent among its tools."""
    tools = dict(agent.toolbox)
    for name, tool in agent.toolbox.items():
        if isinstance(tool.agent, Agent):
            tools[name] = copy.copy(tool)
            tools[name].agent = change(tool.agent)
    if tools == agent.toolbox:
        return agent
    return agent.replace(tools=list(tools.values()))


def with_runtime(agent: Agent, **changes: Any) -> Agent:
    """Return a copy of `agent` for a front end, with other fields of its `Runtime`."""
    return dataclasses.replace(agent, _runtime=agent._runtime._replace(**changes))


def _example_at(path: str | os.PathLike[str]) -> list[Message]:
    from .recording.store import load  # Most agents read no fixture, and start faster without.

    if (fixture := load(path)).outcome != "ok":
        raise DefinitionError(
            f"The example {path} is {fixture.outcome}. Use a run that went right."
        )
    return fixture.conversation()
