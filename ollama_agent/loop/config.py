"""An agent's settings."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypedDict, get_args

from .._util import jsonio
from ..calling import CallingName
from ..errors import DefinitionError
from ..events import EventHook
from ..quirks.cache import ModelCache
from ..results import Json
from ..tools.calls import MAX_RESULT, Toolbox
from ..tools.functions import Injected, Source, needs_context
from ..tools.tool import Tool
from ..wire.http import SILENCE_SECONDS, Transport
from ..wire.messages import Message
from ..writes.approval import ApprovalChain, Approver
from ..writes.memory import UnknownWrite
from ..writes.policy import WritePolicy
from .history import Example

DEFAULT_MODEL = "qwen2.5:7b"
System = str | Callable[..., str | Awaitable[str]]

RECORDED_SETTINGS = (
    *("model", "calling", "adapt", "single_round", "drop_old_turns", "retries", "max_steps"),
    *("max_repeats", "max_total_tokens", "max_seconds", "max_context", "max_result"),
)
"""Those that steer the loop. A fixture has them for each run."""
_LIMITS = ("max_steps", "max_repeats", "max_context", "max_result", "timeout")
_OPTIONAL_LIMITS = ("max_total_tokens", "max_seconds", "tool_timeout")


class Runtime(NamedTuple):
    """What an agent shares with its copies."""

    models: ModelCache
    unknown_writes: list[UnknownWrite]
    policy: WritePolicy | None = None


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Config:
    """The settings of an `Agent`, checked and frozen."""

    model: str = DEFAULT_MODEL
    tools: Sequence[Callable[..., Any]] = ()
    _: KW_ONLY
    system: System | None = None
    examples: Sequence[Example] = field(default=(), repr=False)
    host: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    transport: Transport | None = field(default=None, repr=False)
    options: Mapping[str, Any] | None = None
    format: Json | str | None = None
    think: bool | str | None = None
    keep_alive: float | str | None = None
    approve: Approver | None = None
    caller: Callable[[Any], object] | None = None
    on_event: EventHook | None = None
    calling: CallingName = "auto"
    single_round: bool = False
    adapt: bool = True
    drop_old_turns: bool = False
    max_steps: int = 10
    max_total_tokens: int | None = None
    max_seconds: float | None = None
    max_repeats: int = 4
    max_context: int = 32_768
    max_result: int = MAX_RESULT
    timeout: float = SILENCE_SECONDS
    tool_timeout: float | None = None
    retries: int = 3
    _runtime: Runtime = field(default_factory=lambda: Runtime(ModelCache(), []), repr=False)
    toolbox: Toolbox = field(init=False, repr=False)
    example_messages: tuple[Message, ...] = field(default=(), init=False, repr=False)
    context_user: str | None = field(init=False, repr=False)
    """Names a part of the agent that cannot run without a context."""

    def __post_init__(self) -> None:
        toolbox: dict[str, Tool[..., Any]] = {}
        for function in self.tools:
            tool = function if isinstance(function, Tool) else Tool(function)
            if tool.name in toolbox:
                raise DefinitionError(f"Two tools are named {tool.name!r}. Rename one of them.")
            toolbox[tool.name] = tool
        self._check()
        # Copies, so that nothing the caller still holds can change the agent.
        frozen = {
            "tools": tuple(toolbox.values()),
            "toolbox": MappingProxyType(toolbox),
            "context_user": self._context_user(toolbox),
            "headers": MappingProxyType(dict(self.headers or {})),
            "options": MappingProxyType(copy.deepcopy(dict(self.options or {}))),
            "format": copy.deepcopy(self.format),
        }
        for name, value in frozen.items():
            object.__setattr__(self, name, value)

    def _check(self) -> None:
        for name in (*_LIMITS, *_OPTIONAL_LIMITS):
            limit = getattr(self, name)
            if limit is None and name in _OPTIONAL_LIMITS:
                continue
            if not (isinstance(limit, int | float) and 0 < limit < 2**31):
                raise DefinitionError(f"`{name}` must be above zero and finite, not {limit!r}.")
        if inspect.iscoroutinefunction(self.on_event):
            raise DefinitionError("`on_event` must not be async. Use `astream` to await on events.")
        if self.calling not in get_args(CallingName):
            *others, last = (f'"{name}"' for name in get_args(CallingName))
            raise DefinitionError(f"`calling` must be {', '.join(others)} or {last}.")
        if self.caller is not None and not callable(self.caller):
            raise DefinitionError("`caller` must be a function, such as `lambda user: user.id`.")
        system = None if callable(self.system) else self.system
        try:
            jsonio.compact([self.model, system, dict(self.options or {}), self.format])
        except ValueError as error:
            raise DefinitionError(
                f"The agent's settings must be UTF-8 JSON values: {error}."
            ) from None
        if self.options:
            from .. import findings  # Most agents have no options, and start faster without.

            request = findings.Exchange("/api/chat", {"options": dict(self.options)})
            findings.warn_of(findings.of_request(request), stacklevel=5)

    def _context_user(self, toolbox: Toolbox) -> str | None:
        if needs_context(ApprovalChain.of(self.approve).approve):
            return "`approve`"
        if callable(self.system) and needs_context(self.system):
            return "`system`"
        for name, tool in toolbox.items():
            takes_it = Injected(Source.CONTEXT, True) in tool.injected.values()
            passes_it_on = tool.agent and tool.agent.context_user
            has_guard_that_takes_it = needs_context(tool.state) or needs_context(tool.reconcile)
            if takes_it or passes_it_on or has_guard_that_takes_it:
                return f"The tool {name}"
        return None


def result_limit(config: Config, name: str) -> int:
    """Return how many characters of a tool's result the model gets."""
    tool = config.toolbox.get(name)
    if tool and tool.max_result:
        return tool.max_result
    return config.max_result


class Settings(TypedDict, total=False):
    """The keywords of `Agent.replace`, which are those of `Agent`."""

    model: str
    tools: Sequence[Callable[..., Any]]
    system: System | None
    examples: Sequence[Example]
    host: str | None
    headers: Mapping[str, str] | None
    transport: Transport | None
    options: Mapping[str, Any] | None
    format: Json | str | None
    think: bool | str | None
    keep_alive: float | str | None
    approve: Approver | None
    caller: Callable[[Any], object] | None
    on_event: EventHook | None
    calling: CallingName
    single_round: bool
    adapt: bool
    drop_old_turns: bool
    max_steps: int
    max_total_tokens: int | None
    max_seconds: float | None
    max_repeats: int
    max_context: int
    max_result: int
    timeout: float
    tool_timeout: float | None
    retries: int
