"""One message and its run, through any pauses, to an ending that says what happened."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._util.log import log
from ..agent import Agent, Decisions
from ..errors import AgentError, DefinitionError, Paused
from ..events import Event, ToolResult
from ..loop.state import RunState
from ..results import Call, Json, Result
from ..streams import AsyncStream
from ..tools.approval import Defer, allowing
from ..tools.calls import not_run
from ..tools.executor import finishes_writes
from ..wire.messages import with_content
from . import reports
from .approvals import DECISIONS, Answer, Approvals
from .listen import Refused

TOOL_SECONDS = 30
STOPPED = 499
KEPT_SECONDS = 300
MOST_KEPT = 100

Emit = Callable[[Json], Awaitable[None]]


def served(agent: Agent, allowed: Collection[str]) -> Agent:
    """`agent` as the service runs it: it pauses at a write that nothing else decides."""
    return agent.replace(
        approve=allowing(allowed, agent.approve or _defer),
        tool_timeout=agent.tool_timeout or TOOL_SECONDS,
    )


def _defer(call: Call) -> Defer:
    return Defer()


@dataclass
class Turn:
    """A paused state is trusted on resume, so it never leaves this object."""

    agent: Agent
    prompt: str
    history: list[Json] = field(default_factory=list)
    replay: Path | None = None
    approvals: Approvals | None = None
    """Without these, nobody is asked, and a write that waits is denied."""
    is_for_page: bool = False
    with_causes: bool = False

    def __post_init__(self) -> None:
        try:  # Nothing runs yet, but a bad prompt or history is refused while a status can be sent.
            self._events = self.agent.astream(self.prompt, history=self.history, replay=self.replay)
        except DefinitionError as error:
            raise Refused(400, str(error)) from None
        self._so_far: Result = Result()
        self._answers: dict[str, Answer] = {}
        self._started = asyncio.Future[Emit | None]()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(_log_failure)

    def start(self, emit: Emit | None) -> None:
        """Begin the run. It is streamed to `emit`, if there is one."""
        if not self._started.cancelled():
            self._started.set_result(emit)

    def stop(self) -> None:
        """Cancel the run, if it still goes on. A second call does not interrupt its clean-up."""
        if not self.task.cancelling():
            self.task.cancel()

    async def ending(self) -> Json:
        """Wait for the run, and return its `done` or `error` event."""
        await asyncio.wait([self.task])
        so_far = _closed(self._so_far)
        if self.task.cancelled():
            last = reports.failure(STOPPED, "Stopped.", so_far)
        elif error := self.task.exception():
            status, message = reports.explain(error, self.agent.model, self.with_causes)
            last = reports.failure(status, message, so_far)
        else:
            last = reports.answer(so_far := self.task.result())
        return reports.for_page(last, self.history, so_far) if self.is_for_page else last

    async def _run(self) -> Result:
        agent, emit = self.agent, await self._started
        finishes_writes.set(True)
        if emit:
            part = self._relay(self._events, emit)
        else:
            part = agent.arun(self.prompt, history=self.history)
        while True:
            try:
                return await part
            except AgentError as error:
                self._advance(error.result)
                if not isinstance(error, Paused):
                    raise
                state, waiting = error.state, error.calls
            decisions = await self._decide(waiting, emit)
            state = _without_early_readings(state, decisions)
            if emit:
                part = self._relay(agent.aresume_stream(state, decisions, replay=self.replay), emit)
            else:
                part = agent.aresume(state, decisions)

    async def _relay(self, events: AsyncStream[Event, Result], emit: Emit) -> Result:
        try:
            async with events:
                async for event in events:
                    fields = reports.event(event, self.with_causes)
                    if isinstance(event, ToolResult) and event.call.id in self._answers:
                        fields["approval"] = self._answers.pop(event.call.id)
                    await emit(fields)
        finally:
            self._advance(events.so_far)
        return events.result

    async def _decide(self, waiting: list[Call], emit: Emit | None) -> Decisions:
        if not (self.approvals and emit):
            return {call.id: False for call in waiting}
        # One at a time, so that a person sees each write's result before deciding on the next.
        answer = self._answers[waiting[0].id] = await self.approvals.ask(waiting[0], emit)
        return {waiting[0].id: DECISIONS[answer]}

    def _advance(self, result: Result) -> None:
        # A resume that ends before it takes up the paused calls does not list them.
        if len(result.calls) >= len(self._so_far.calls):
            self._so_far = result


class RecentTurns:
    """The page's turns by their ids, so that one whose stream broke off can ask how it ended."""

    def __init__(self) -> None:
        self._turns: dict[str, Turn] = {}

    def add(self, id: str | None, turn: Turn) -> None:
        """Keep a turn that has an id, until a little after it ends."""
        if id is None:
            return
        if self._turns.setdefault(id, turn) is not turn:
            turn.stop()
            raise Refused(400, 'This "turn" has been used. Choose a new random one.')
        for old in [id for id, each in self._turns.items() if each.task.done()][:-MOST_KEPT]:
            del self._turns[old]
        later = asyncio.get_running_loop().call_later
        turn.task.add_done_callback(lambda _: later(KEPT_SECONDS, self._turns.pop, id, None))

    def get(self, id: str) -> Turn:
        """The turn with this id, or a refusal."""
        if id not in self._turns:
            raise Refused(404, "The service does not know this turn.")
        return self._turns[id]


def _without_early_readings(saved: str, decisions: Decisions) -> str:
    """Have later writes read their `state` when their turn comes: an earlier one may change it."""
    state = RunState.from_json(saved)
    if round := state.round:
        round.approvals = {
            at: approval
            for at, approval in round.approvals.items()
            if approval.reading is None or round.calls[at].id in decisions
        }
    return state.to_json()


def _closed(result: Result) -> Result:
    """Calls that still wait when a turn ends will never run, and the history must say so."""
    calls, messages = [*result.calls], [*result.messages]
    never = not_run("the run was stopped.")
    # A paused run's messages end in its last calls' results.
    for back, call in enumerate(reversed(result.calls), start=1):
        if call.status == "pending":
            calls[-back] = never.of(call)
            messages[-back] = with_content(messages[-back], never.output)
    return replace(result, calls=calls, messages=messages)


def _log_failure(task: asyncio.Task[Result]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.warning("%s", error, exc_info=None if isinstance(error, AgentError) else error)
