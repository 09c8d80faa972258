"""One message and its run, through any approvals, to an ending that says what happened."""

import asyncio
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .._util.asgi import Refused
from ..agent import Agent, all_tools, with_runtime
from ..errors import AgentError, DefinitionError
from ..events import Event, Nested, ToolCall, ToolResult, as_json
from ..results import Call, Json
from ..runs import secrets_of
from ..writes.approval import ApprovalChain, Decision, Deny, Repeat
from ..writes.memory import UnknownWrite
from ..writes.policy import WritePolicy
from . import outcomes, views
from .outcomes import FindWrite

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

    async def ask(self, call: Call, fields: Json, emit: Emit) -> Answer:
        """Send an `approval` event, and wait for its answer."""
        id = secrets.token_urlsafe()
        answer = self._waiting[id] = asyncio.Future[Answer]()
        try:
            await emit(views.approval(id, call) | fields)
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
    find_write: FindWrite = lambda key: None

    def __post_init__(self) -> None:
        start = self.agent.astream if self.streamed else self.agent.aevents
        chain = ApprovalChain(self.agent.approve, self._ask_person, allowed=self.allowed)
        try:  # Nothing runs yet, but a bad prompt or history is refused while a status can be sent.
            self._events = start(
                self.prompt, history=self.history, replay=self.replay, approve=chain
            )
        except DefinitionError as error:
            raise Refused(400, str(error)) from None
        self._answers: dict[str, Answer | None] = {}
        """By call. None: the person has not answered."""
        self._writes: dict[str, UnknownWrite | None] = {}
        self._tools = list(all_tools(self.agent))
        self._secrets = secrets_of(self.agent)
        self._inside: list[str] = []
        """The ids of the calls around the latest event."""
        self._emit = asyncio.Future[Emit | None]()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._log_failure)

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
        was_at_approval = None in self._answers.values()
        find = self._write if self.is_for_page else lambda key: None
        keys = (key for each in self._events.so_far.messages for key in outcomes.keys_in(each))
        # Read before the outcomes, so that a write that ends in between is asked about again.
        is_writing = any((write := find(key)) and write.is_running for key in keys)
        so_far = outcomes.with_late_outcomes(self._events.so_far, find, was_at_approval)
        if self.task.cancelled():
            last = views.failure(STOPPED, "Stopped.", so_far)
        elif error := self.task.exception():
            status, message = views.explain(error, self.agent.model, self.with_causes)
            last = views.failure(status, message, so_far)
        else:
            last = views.answer(so_far)
        if not self.is_for_page:
            return last
        return views.for_page(last, self.history, so_far) | {"is_writing": is_writing}

    def _write(self, key: str) -> UnknownWrite | None:
        """Keep each write that is found, since its agent forgets one that has been retried."""
        self._writes[key] = self._writes.get(key) or (self.find_write(key) if key else None)
        return self._writes[key]

    async def _run(self) -> None:
        emit = await self._emit
        async with self._events as events:
            async for event in events:
                if emit:
                    await emit(self._described(event))

    def _described(self, event: Event) -> Json:
        fields = inner = as_json(event, payloads=True, causes=self.with_causes)
        self._inside = []
        while isinstance(event, Nested):
            self._inside.append(event.call_id)
            event = event.event
            inner = inner["event"]
        if isinstance(event, ToolCall | ToolResult):
            inner["shown"] = views.shown(event.call, inner.pop("images", ()))
            fields |= self._seen(event.call)
        if isinstance(event, ToolResult) and event.call.id in self._answers:
            inner["approval"] = self._answers.pop(event.call.id)
        return fields

    def _seen(self, call: Call, is_asked: bool = False) -> Json:
        if not self.is_for_page:
            return {}
        named = [tool for tool in self._tools if tool.name == call.name]
        # A plain function's agent has tools that are not known here, and any of them may write.
        is_hidden = bool(self._inside) and not named
        is_write = is_hidden or any(tool.writes for tool in named)
        is_agent = any(tool.agent for tool in named)
        seen = outcomes.seen(call, self._inside, is_write, is_agent, is_asked, self._secrets)
        return {"seen": seen, "may_write": is_write or is_agent}

    async def _ask_person(self, call: Call, repeat: Repeat | None) -> Decision | None:
        if not (self.approvals and (emit := self._emit.result())):
            return None
        self._answers[call.id] = None
        fields = {"repeat": bool(repeat), "earlier": repeat.for_person if repeat else None}
        fields |= self._seen(call, is_asked=True)
        answer = self._answers[call.id] = await self.approvals.ask(call, fields, emit)
        return DECISIONS[answer]

    def _log_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            trace = None if isinstance(error, AgentError) else error
            self._secrets.log.warning("%s", error, exc_info=trace)


class RecentTurns:
    """The page's turns by their ids, so that one whose stream broke off can ask how it ended."""

    def __init__(self) -> None:
        self._turns: dict[str, LiveTurn] = {}
        self._disowned = deque[str](maxlen=MOST_KEPT)
        """Ids that a caller has been told are unknown. A request that comes late must not run."""

    def add(self, id: str | None, turn: LiveTurn) -> None:
        """Keep a turn that has an id, until a little after it ends."""
        if id is None:
            return
        if id in self._disowned or self._turns.setdefault(id, turn) is not turn:
            turn.stop()
            raise Refused(400, 'This "turn" has been used. Choose a new random one.')
        for old in [id for id, each in self._turns.items() if each.task.done()][:-MOST_KEPT]:
            del self._turns[old]
        later = asyncio.get_running_loop().call_later
        turn.task.add_done_callback(lambda _: later(KEPT_SECONDS, self._turns.pop, id, None))

    def get(self, id: str) -> LiveTurn:
        """Return the turn with this id, or refuse the request."""
        if id not in self._turns:
            self._disowned.append(id)
            raise Refused(404, "The service does not know this turn.")
        return self._turns[id]
