"""Tie the agents and clients that a tool uses to the run around them, on any thread."""

import contextvars
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from ._util import log
from ._util.effects import Effect, Effects, intercepted
from .errors import AgentError, DefinitionError
from .events import EventHook, HookEvent, Nested, RunEnded, RunStarted
from .results import Call, Usage

T = TypeVar("T")

MAX_DEPTH = 5
"""How many agents may run one inside the other, below the first."""


class WritePolicy(NamedTuple):
    """How a front end wants writes to run."""

    outlast_cancelling: bool = False
    """An async write goes on when its run is cancelled, and settles its own outcome."""
    only_stand_ins: bool = False
    """No real write runs, as in an evaluation."""


@dataclass(eq=False, repr=False)
class RunScope:
    """What a run shares with all that its tools start. `outer` is the call that started it."""

    outer: "Enclosure | None" = None
    id: str = ""
    depth: int = 0
    policy: WritePolicy = field(default_factory=WritePolicy)
    hooks: tuple[EventHook, ...] = ()
    is_followed: bool = False
    """Someone reads its events, or those of a run around it, from a stream."""
    replay: Any = None
    """The `Replay` that it is part of."""
    replayed_step: int = 0
    recorders: dict[Any, tuple[int, int]] = field(default_factory=dict)
    """For each `Recorder`, this run's index and its latest step."""
    invocation_id: str = field(default_factory=lambda: os.urandom(8).hex())

    @classmethod
    def of(
        cls, id: str, policy: WritePolicy | None, hook: EventHook | None, is_followed: bool
    ) -> "RunScope":
        """Return the scope of a run that starts now."""
        outer = current()
        around = outer.run if outer else cls(depth=-1)
        if outer and around.depth >= MAX_DEPTH:
            outer.error = DefinitionError(
                f"{outer.call.name} starts an agent more than {MAX_DEPTH} levels inside another. "
                "Check for agents that call each other without end."
            )
            raise outer.error
        policy = around.policy if around.policy.only_stand_ins else policy or around.policy
        hooks = (*around.hooks, hook) if hook and hook not in around.hooks else around.hooks
        return cls(outer, id, around.depth + 1, policy, hooks, is_followed or around.is_followed)

    def calls_around(self) -> Iterator["Enclosure"]:
        """Yield the call that this run is inside, then the one around that, and so on."""
        if self.outer:
            yield from (self.outer, *self.outer.run.calls_around())

    def note_write(self) -> None:
        for call in self.calls_around():
            call.has_write = True

    def report(self, event: HookEvent) -> HookEvent:
        """Give an event its ids, show it to the hooks, and pass it to the run around this one."""
        if self.hooks and not isinstance(event, Nested):
            vars(event).update(run_id=self.id, invocation_id=self.invocation_id)
            vars(event).update(parent_id=self.outer.run.invocation_id if self.outer else "")
            for hook in self.hooks:
                try:
                    hook(event)
                except Exception:  # A broken log or trace must not stop a run between two writes.
                    log.exception("on_event raised")
        is_passed_on = self.outer and self.outer.run.is_followed and not self.outer.has_ended
        if self.outer and is_passed_on and not isinstance(event, RunStarted | RunEnded):
            self.outer.events.append(Nested(self.outer.call.id, event))
        return event


@dataclass(eq=False, repr=False)
class Enclosure:
    """A call while it runs, and what comes back to it from the agents and clients inside."""

    run: RunScope
    call: Call
    index: int
    started_at: float = field(default_factory=time.time)
    usages: list[Usage] = field(default_factory=list)
    events: list[Nested] = field(default_factory=list)
    error: AgentError | None = None
    """It ends the outer run, even if the tool catches it."""
    has_write: bool = False
    has_ended: bool = False
    is_abandoned: bool = False
    """It has ended with no result, as at a timeout, so an agent that goes on must not write."""

    def __post_init__(self) -> None:
        # A copy, since a tool may outlast its step.
        self.run = replace(self.run, recorders=dict(self.run.recorders))

    @property
    def holds_back(self) -> bool:
        """Whether nothing inside may go live, or make a write."""
        return bool(self.run.replay or self.run.policy.only_stand_ins)

    def take_events(self) -> list[Nested]:
        return [self.events.pop(0) for _ in range(len(self.events))]

    def around(self, effects: Effects[T]) -> Effects[T]:
        """Perform the effects inside this call. Whoever reads their items stays outside it."""
        outside = _enclosing.get()

        def pass_on(step: Effect | list[Any]) -> Effects[Any]:
            if isinstance(step, Effect):
                return (yield step)
            _enclosing.set(outside)
            yield step
            _enclosing.set(self)

        _follow_threads()
        _enclosing.set(self)
        try:
            return (yield from intercepted(effects, pass_on))
        finally:
            self.has_ended = True
            _enclosing.set(outside)


_enclosing = contextvars.ContextVar[Enclosure | None]("enclosing", default=None)
_holding_back: list[Enclosure] = []


def current() -> Enclosure | None:
    """Return the call that this code runs in. A thread that outlasts it stays held back."""
    own = _enclosing.get()
    if own and not own.has_ended:
        return own
    # A worker that is fed by a queue cannot be traced to a call, and may be serving this one.
    holder = next(iter(_holding_back[-1:]), own)
    if not (holder and holder.holds_back):
        return None
    held = RunScope(policy=holder.run.policy, replay=holder.run.replay)
    return Enclosure(held, holder.call, holder.index, has_ended=True)


def holding_back(tool: Effects[T]) -> Effects[T]:
    """While a replayed or evaluated tool runs, hold back whatever starts outside any call."""
    own = _enclosing.get()
    held = [own] if own and own.holds_back else []
    _holding_back.extend(held)
    try:
        return (yield from tool)
    finally:
        for each in held:
            _holding_back.remove(each)


def _call_in(call: Enclosure | None, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    token = _enclosing.set(call)
    try:
        return function(*args, **kwargs)
    finally:
        _enclosing.reset(token)


@functools.cache
def _follow_threads() -> None:
    """Pass the call on to the threads and the pool jobs that a tool starts, as Python does not.

    Outside a tool, both methods do what they did.
    """
    import concurrent.futures  # A `Client` alone starts faster without.

    start = threading.Thread.start
    submit: Any = concurrent.futures.ThreadPoolExecutor.submit
    pickles_jobs = getattr(concurrent.futures, "InterpreterPoolExecutor", ())

    @functools.wraps(start)
    def start_inside(thread: Any) -> None:
        if call := _enclosing.get():
            thread.run = functools.partial(_call_in, call, thread.run)
        start(thread)

    @functools.wraps(submit)
    def submit_inside(pool: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (call := _enclosing.get()) and not isinstance(pool, pickles_jobs):
            # A worker that is started for this job serves others later, so it stays outside.
            return _call_in(None, submit, pool, _call_in, call, job, *args, **kwargs)
        return submit(pool, job, *args, **kwargs)

    threading.Thread.start = start_inside  # type: ignore[method-assign,assignment]
    concurrent.futures.ThreadPoolExecutor.submit = submit_inside  # type: ignore[method-assign]
