"""One message and its run, through any approvals, to an ending that says what happened."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from .._util import log
from .._util.asgi import Refused
from ..agent import Agent, with_runtime
from ..errors import AgentError, DefinitionError
from ..nesting import WritePolicy
from ..results import Call, Json, Result
from ..tools.approval import Decision, Deny, Ladder
from ..tools.calls import NOT_STARTED, not_run
from ..wire.messages import with_content
from . import views

APPROVAL_SECONDS = 300

Answer = Literal["approved", "denied", "expired"]
DECISIONS: dict[Answer, Decision] = {
    "approved": True,
    "denied": False,
    "expired": Deny("nobody answered in time."),
}

TOOL_SECONDS = 30
STOPPED = 499
KEPT_SECONDS = 300
MOST_KEPT = 100

Emit = Callable[[Json], Awaitable[None]]


class Approvals:
    """The writes that wait for a person. Only the asking stream learns an id, which works once."""

    def __init__(self) -> None:
        self._waiting: dict[str, asyncio.Future[Answer]] = {}

    async def ask(self, call: Call, is_repeat: bool, emit: Emit) -> Answer:
        """Send an `approval` event, and wait for its answer."""
        id = secrets.token_urlsafe()
        answer = self._waiting[id] = asyncio.Future[Answer]()
        try:
            await emit(views.approval(id, call) | {"repeat": is_repeat})
            async with asyncio.timeout(APPROVAL_SECONDS):
                return await answer
        except TimeoutError:
            return "expired"
        finally:
            del self._waiting[id]

    def answer(self, id: str, is_approved: bool) -> None:
        """Let the run that waits for this id go on."""
        answer = self._waiting.get(id)
        if answer is None or answer.done():
            raise Refused(404, "No write is waiting for this approval.")
        answer.set_result("approved" if is_approved else "denied")


def served(agent: Agent) -> Agent:
    """Return `agent` as the service runs it: no tool hangs, and no caller cuts a write short."""
    limited = agent.replace(tool_timeout=agent.tool_timeout or TOOL_SECONDS)
    return with_runtime(limited, policy=WritePolicy(outlast_cancelling=True))


@dataclass
class LiveTurn:
    """A run that outlives its request just long enough to say how it ended."""

    agent: Agent
    prompt: str
    streamed: bool
    history: list[Json] = field(default_factory=list)
    replay: Path | None = None
    allowed: Collection[str] = ()
    approvals: Approvals | None = None
    """Without these nobody is asked, and a write that nothing else decides is denied."""
    is_for_page: bool = False
    with_causes: bool = False

    def __post_init__(self) -> None:
        start = self.agent.astream if self.streamed else self.agent.aevents
        ladder = Ladder(self.agent.approve, self._ask_person, allowed=self.allowed)
        try:  # Nothing runs yet, but a bad prompt or history is refused while a status can be sent.
            self._events = start(
                self.prompt, history=self.history, replay=self.replay, approve=ladder
            )
        except DefinitionError as error:
            raise Refused(400, str(error)) from None
        self._answers: dict[str, Answer | None] = {}
        """By call. None: the person has not answered."""
        self._emit = asyncio.Future[Emit | None]()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(_log_failure)

    def start(self, emit: Emit | None) -> None:
        """Begin the run. Its events go to `emit`, if there is one."""
        if not self._emit.cancelled():
            self._emit.set_result(emit)

    def stop(self) -> None:
        """Cancel the run, if it still goes on. A second call does not interrupt its clean-up."""
        if not self.task.cancelling():
            self.task.cancel()

    async def ending(self) -> Json:
        """Wait for the run, and return its `done` or `error` event."""
        await asyncio.wait([self.task])
        so_far = self._events.so_far
        if None in self._answers.values():
            so_far = _stopped_at_approval(so_far)
        if self.task.cancelled():
            last = views.failure(STOPPED, "Stopped.", so_far)
        elif error := self.task.exception():
            status, message = views.explain(error, self.agent.model, self.with_causes)
            last = views.failure(status, message, so_far)
        else:
            last = views.answer(so_far)
        return views.for_page(last, self.history, so_far) if self.is_for_page else last

    async def _run(self) -> None:
        emit = await self._emit
        async with self._events as events:
            async for event in events:
                if emit:
                    fields = inner = views.event(event, self.with_causes)
                    while inner["type"] == "nested":
                        inner = inner["event"]
                    if inner["type"] == "tool_result" and inner["call"]["id"] in self._answers:
                        inner["approval"] = self._answers.pop(inner["call"]["id"])
                    await emit(fields)

    async def _ask_person(self, call: Call, is_repeat: bool) -> Decision:
        if not (self.approvals and (emit := self._emit.result())):
            return False
        self._answers[call.id] = None
        answer = self._answers[call.id] = await self.approvals.ask(call, is_repeat, emit)
        return DECISIONS[answer]


class RecentTurns:
    """The page's turns by their ids, so that one whose stream broke off can ask how it ended."""

    def __init__(self) -> None:
        self._turns: dict[str, LiveTurn] = {}

    def add(self, id: str | None, turn: LiveTurn) -> None:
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

    def get(self, id: str) -> LiveTurn:
        """Return the turn with this id, or refuse the request."""
        if id not in self._turns:
            raise Refused(404, "The service does not know this turn.")
        return self._turns[id]


def _stopped_at_approval(result: Result) -> Result:
    """Tell the model that the calls which never started were stopped, which was no accident."""
    calls, messages, told = [*result.calls], [*result.messages], not_run("the run was stopped.")
    # The messages end in the results of the last calls.
    for back, call in enumerate(reversed(result.calls), start=1):
        if (call.status, call.output) == NOT_STARTED[:2]:
            calls[-back] = replace(call, output=told.output)
            messages[-back] = with_content(messages[-back], told.output)
    return replace(result, calls=calls, messages=messages)


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.warning("%s", error, exc_info=None if isinstance(error, AgentError) else error)
