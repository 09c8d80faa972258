"""The routes that run an agent, and warm it while someone is still typing."""

import asyncio
import time
from collections.abc import Collection, Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .. import examples
from .._util import jsonio
from .._util.asgi import JsonResponse, Refused, while_connected
from ..agent import Agent, all_tools, remembered_writes
from ..recording.store import load
from ..results import Json
from ..runs import secrets_of
from ..writes.memory import UnknownWrite
from . import outcomes, views
from .guard import (
    MAX_BODY,
    AgentChoice,
    LostTurn,
    Policy,
    Question,
    RecordingChoice,
    TurnChoice,
    Verdict,
)
from .turn import Approvals, LiveTurn, RecentTurns, served

IDLE_SECONDS = 240
"""A little less than the five minutes for which Ollama keeps a model loaded."""


class ChatRoutes:
    """Runs the served agents for callers."""

    def __init__(
        self, agents: Mapping[str, Agent], policy: Policy, allowed: Collection[str]
    ) -> None:
        self._agents = {name: served(agent) for name, agent in agents.items()}
        self._allowed = allowed
        self._policy = policy
        self._approvals = Approvals()
        self._warmer = Warmer()
        self._turns = RecentTurns()

    def index(self, request: Request) -> Response:
        """Give what the page needs to start."""
        agents = [
            {"name": name, "model": agent.model, "tools": list(agent.toolbox)}
            | {"may_write": any(tool.writes for tool in all_tools(agent))}
            for name, agent in self._agents.items()
        ]
        recordings = [
            {"name": name, "agent": agent, "question": _question(name)}
            for name, agent in examples.RECORDINGS.items()
            if agent in self._agents and self._agents[agent].tools == examples.example(agent).tools
        ]
        return JsonResponse(
            {
                "agents": agents,
                "recordings": recordings,
                "recorded_model": examples.RECORDED_MODEL,
                "can_send": self._policy.is_from_this_machine(request),
            }
        )

    async def ask(self, request: Request) -> Response:
        """Answer a message, whole or as a stream."""
        self._policy.check_rate(request)
        body = await Question.of(request)
        agent = self._agent(body)
        is_for_page = body.turn is not None
        history = body.messages()
        if is_for_page:
            history = [outcomes.with_late_outcome(each, self._find_write) for each in history]
        turn = LiveTurn(
            agent.replace(drop_old_turns=True) if is_for_page else agent,
            body.message,
            request.scope["path"].endswith("/stream"),
            history,
            allowed=self._allowed,
            approvals=self._approvals if body.ask else None,
            is_for_page=is_for_page,
            with_causes=is_for_page and self._policy.is_from_this_machine(request),
            find_write=self._find_write,
        )
        self._turns.add(body.turn, turn)
        self._warmer.watch(agent, turn.task)
        return TurnResponse(turn)

    async def replay(self, request: Request) -> Response:
        """Stream a shipped recording through the real loop."""
        body = await RecordingChoice.of(request)
        if (name := body.recording) not in examples.RECORDINGS:
            raise Refused(404, f'"recording" must be one of: {", ".join(examples.RECORDINGS)}.')
        agent = examples.example(examples.RECORDINGS[name]).replace(model=examples.RECORDED_MODEL)
        turn = LiveTurn(
            agent,
            _question(name),
            streamed=True,
            replay=examples.FIXTURES / name,
            is_for_page=bool(body.turn),
        )
        self._turns.add(body.turn, turn)
        return TurnResponse(turn)

    async def decide(self, request: Request) -> Response:
        """Approve or deny a write."""
        body = await Verdict.of(request)
        self._approvals.answer(body.id, body.approve)
        return JsonResponse({"approve": body.approve})

    async def stop(self, request: Request) -> Response:
        """Stop a turn if it still runs, and give its last event."""
        turn = self._turns.get((await TurnChoice.of(request)).turn)
        turn.stop()
        return JsonResponse(await turn.ending())

    async def turn(self, request: Request) -> Response:
        """Give a turn's last event as it stands now, or say that the turn still runs."""
        turn = self._turns.get((await TurnChoice.of(request)).turn)
        return JsonResponse(await turn.ending() if turn.task.done() else {"type": "running"})

    async def recover(self, request: Request) -> Response:
        """Give a last event for a turn that only its caller remembers."""
        body = await LostTurn.of(request, 4 * MAX_BODY)
        history = body.messages()
        so_far = outcomes.recovered(history, body.message, body.seen, body.is_unapproved)
        last = views.failure(404, "The service has restarted, or has forgotten this turn.", so_far)
        return JsonResponse(views.for_page(last, history, so_far))

    async def warm(self, request: Request) -> Response:
        """Take the hint that a message is coming."""
        self._warmer.warm(self._agent(await AgentChoice.of(request)))
        return Response(status_code=204)

    def _find_write(self, key: str) -> UnknownWrite | None:
        writes = (write for agent in self._agents.values() for write in remembered_writes(agent))
        return next((write for write in writes if write.key and key.startswith(write.key)), None)

    def _agent(self, choice: AgentChoice) -> Agent:
        name = next(iter(self._agents)) if choice.agent is None else choice.agent
        if name not in self._agents:
            raise Refused(400, f'"agent" must be one of: {", ".join(self._agents)}.')
        return self._agents[name]


def _question(recording: str) -> str:
    return load(examples.FIXTURES / recording).turn_at().prompt


class TurnResponse(Response):
    """Runs a turn, and sends all its events or only its ending."""

    def __init__(self, turn: LiveTurn) -> None:
        super().__init__()
        self._turn = turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            work = self._stream(send) if self._turn.streamed else self._whole(scope, receive, send)
            await while_connected(receive, work)
        finally:
            self._turn.stop()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._turn.start(None)
        ending = await self._turn.ending()
        fields = {key: value for key, value in ending.items() if key not in ("type", "status")}
        await JsonResponse(fields, ending.get("status", 200))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def emit(event: Json) -> None:
            line = jsonio.as_lines([event])
            await send({"type": "http.response.body", "body": line, "more_body": True})

        headers = [(b"content-type", b"application/x-ndjson"), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._turn.start(emit)
        await emit(await self._turn.ending())
        await send({"type": "http.response.body"})


class Warmer:
    """Warms an agent only if it is idle, so that callers cannot keep the model busy this way.

    It also keeps a warm-up from displacing a conversation in the server's prompt cache.
    """

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._last_used: dict[Agent, float] = {}

    def watch(self, agent: Agent, task: asyncio.Task[Any]) -> None:
        """Count `task` as use of the agent."""

        def ended(task: asyncio.Task[Any]) -> None:
            self._running.discard(task)
            self._last_used[agent] = time.monotonic()

        self._running.add(task)
        task.add_done_callback(ended)

    def warm(self, agent: Agent) -> None:
        """Return at once, and warm the agent in the background if it is idle."""
        last_used = self._last_used.get(agent, float("-inf"))
        if not self._running and time.monotonic() - last_used > IDLE_SECONDS:
            self.watch(agent, asyncio.create_task(_quietly_warm(agent)))


async def _quietly_warm(agent: Agent) -> None:
    try:
        await agent.awarm()
    except Exception as error:  # The run that follows reports it to the person who can act on it.
        secrets_of(agent).log.info("warming %r failed: %s", agent.model, error)
