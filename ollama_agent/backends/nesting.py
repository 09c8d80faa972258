"""Tie the agents and clients that a tool uses to the run around them.

A `ContextVar` carries the call. So it reaches the tool, asyncio tasks, `asyncio.to_thread`, and
any thread that is started through `contextvars.copy_context().run`.
"""

import contextvars
import copy
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .._util import jsonio
from .._util.effects import Effect, Effects, intercepted
from .._util.secrets import Secrets
from ..errors import AgentError, DefinitionError
from ..events import EventHook, HookEvent, Nested, RunEnded, RunStarted
from ..results import Call, RunTools, Usage
from ..writes.policy import WritePolicy

if TYPE_CHECKING:
    from ..recording.fixture import Step
    from ..recording.player import Player
    from ..recording.recorder import Recorder
    from ..writes.shared import SharedWrites

T = TypeVar("T")

MAX_DEPTH = 5
"""How many agents may run one inside the other, below the first."""


class Replay(NamedTuple):
    """A fixture that is being played."""

    player: "Player"
    run_tools: RunTools | None
    goes_live: bool = False
    """It plays only until something differs."""
    forked: "list[Step] | None" = None
    """For an agent inside a call of a fork, the steps that it plays before it goes live."""


@dataclass(eq=False, repr=False)
class RunScope:
    """What a run or a client's request shares with all that its tools start."""

    secrets: Secrets
    outer: "ActiveCall | None" = None
    """The call that started it."""
    held_by: "ActiveCall | None" = None
    """If no call is known to have started it: a replayed or evaluated call that may have."""
    id: str = ""
    depth: int = 0
    policy: WritePolicy = field(default_factory=WritePolicy)
    hooks: tuple[EventHook, ...] = ()
    is_followed: bool = False
    """Someone reads its events, or those of a run around it, from a stream."""
    replay: Replay | None = None
    replayed_step: int = 0
    recorders: "dict[Recorder, tuple[int, int]]" = field(default_factory=dict)
    """For each recording, this run's index and its latest step."""
    invocation_id: str = field(default_factory=lambda: os.urandom(8).hex())

    @classmethod
    def of_request(cls, secrets: Secrets) -> "RunScope":
        """Return the scope of a client's request that starts now."""
        if outer := current():
            outer.run.secrets |= secrets  # The tool's own error may quote them too.
            return cls(outer.run.secrets, outer)
        return cls(secrets, held_by=next(reversed(_holding_back[:]), None))

    @classmethod
    def of_run(
        cls,
        id: str,
        secrets: Secrets,
        policy: WritePolicy | None,
        hook: EventHook | None,
        is_followed: bool,
    ) -> "RunScope":
        """Return the scope of a run that starts now."""
        scope = cls.of_request(secrets)
        scope.id = id
        scope.is_followed = is_followed
        if outer := scope.outer:
            outer.check_depth()
            scope.depth = outer.run.depth + 1
            scope.hooks = outer.run.hooks
            scope.is_followed = is_followed or outer.run.is_followed
        if scope.parent:
            scope.policy = scope.parent.policy
        if policy and not scope.policy.only_stand_ins:
            scope.policy = policy
        if hook and hook not in scope.hooks:
            scope.hooks += (hook,)
        return scope

    @property
    def parent(self) -> "RunScope | None":
        """The run whose replay or evaluation this one is bound by."""
        call = self.outer or self.held_by
        return call.run if call else None

    def calls_around(self) -> Iterator["ActiveCall"]:
        """Yield the call that this run is inside, then the one around that, and so on."""
        if self.outer:
            yield self.outer
            yield from self.outer.run.calls_around()

    def report(self, event: HookEvent) -> HookEvent:
        """Give an event its ids, show it to the hooks, and pass it to the run around this one."""
        if self.hooks and not isinstance(event, Nested):
            parent_id = self.outer.run.invocation_id if self.outer else ""
            event = _with_ids(event, self.id, self.invocation_id, parent_id)
            for hook in self.hooks:
                try:
                    hook(event)
                except Exception as error:  # A broken hook must not stop a run between two writes.
                    self.secrets.log.error("on_event raised", exc_info=error)
        if isinstance(event, RunStarted | RunEnded):  # These are for hooks only.
            return event
        call = self.outer
        if call and call.run.is_followed and not call.has_ended:
            call.events.append(Nested(call.call.id, event))
        return event


@dataclass(eq=False, repr=False)
class ActiveCall:
    """A call while it runs, and what comes back to it from the agents and clients inside."""

    run: RunScope
    call: Call
    step: int
    index: int
    writes: "SharedWrites"
    """The writes of all the runs around and inside it, as seen from this call."""
    started_at: float = field(default_factory=time.time)
    usages: list[Usage] = field(default_factory=list)
    events: list[Nested] = field(default_factory=list)
    inner_calls: dict[str, list[Call]] = field(default_factory=dict)
    """By the id of each run inside it, the calls that this run has made so far."""
    error: AgentError | None = None
    """It ends the outer run, even if the tool catches it."""
    has_ended: bool = False
    """The run has stopped waiting for it."""
    is_overdue: bool = False
    """Its function is still running though it has ended, as a thread is after its timeout."""
    is_abandoned: bool = False
    """It has ended with no result, so an agent that goes on inside it must not write."""
    _runs_by_prompt: dict[str, Iterator[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A copy, since a tool may outlast its step.
        self.run = copy.copy(self.run)
        self.run.recorders = dict(self.run.recorders)

    def next_run_id(self, prompt: str) -> str:
        """Return an id for a run inside this call. Two resumes of one state get the same ids."""
        number = next(self._runs_by_prompt.setdefault(prompt, itertools.count()))
        return jsonio.digest([self.writes.trail, prompt, number])

    def check_depth(self) -> None:
        """Raise if one more agent inside this call would be too deep."""
        if self.run.depth >= MAX_DEPTH:
            self.error = DefinitionError(
                f"{self.call.name} starts an agent more than {MAX_DEPTH} levels inside another. "
                "Check for agents that call each other without end."
            )
            raise self.error

    def take_events(self) -> list[Nested]:
        """Remove and return the events that have come so far. Another thread may be adding more."""
        return [self.events.pop(0) for _ in range(len(self.events))]

    def around(self, effects: Effects[T]) -> Effects[T]:
        """Perform the effects inside this call. Whoever reads their items stays outside it."""
        outside = _active_call.get()

        def pass_on(step: Effect | list[Any]) -> Effects[Any]:
            if isinstance(step, Effect):
                return (yield step)
            _active_call.set(outside)
            yield step
            _active_call.set(self)

        _active_call.set(self)
        try:
            return (yield from intercepted(effects, pass_on))
        finally:
            self.has_ended = True
            _active_call.set(outside)

    def holding_back(self, tool: Effects[T]) -> Effects[T]:
        """Run the tool. If it is replayed or evaluated, hold back runs that start outside any call.

        Such a run may be the tool's own, on a thread that did not get the context.
        """
        if not (self.run.replay or self.run.policy.only_stand_ins):
            return (yield from tool)
        _holding_back.append(self)
        try:
            return (yield from tool)
        finally:
            _holding_back.remove(self)


_active_call = contextvars.ContextVar[ActiveCall | None]("active_call", default=None)
_holding_back: list[ActiveCall] = []
"""The replayed or evaluated calls whose tools are running now. It is empty at any other time."""


def _with_ids(event: HookEvent, run_id: str, invocation_id: str, parent_id: str) -> HookEvent:
    """Return a copy of an event that says which run it is from."""
    # No constructor takes the ids, since most events never get any and a stream makes thousands.
    stamped = copy.copy(event)
    object.__setattr__(stamped, "run_id", run_id)
    object.__setattr__(stamped, "invocation_id", invocation_id)
    object.__setattr__(stamped, "parent_id", parent_id)
    return stamped


def current() -> ActiveCall | None:
    """Return the call that this code runs in. Once a tool has returned, what it started is free."""
    call = _active_call.get()
    if call is None or (call.has_ended and not call.is_overdue):
        return None
    return call
