"""The routes that run an agent."""

from collections.abc import Collection, Mapping

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .. import examples
from ..agent import Agent
from ..recording.store import load
from . import bodies
from .approvals import Approvals
from .guard import Policy
from .listen import Refused
from .responses import TurnResponse
from .turn import LiveTurn, RecentTurns, served
from .warming import Warmer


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
            for name, agent in self._agents.items()
        ]
        recordings = [
            {"name": name, "agent": agent, "question": _question(name)}
            for name, agent in examples.RECORDINGS.items()
        ]
        return JSONResponse(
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
        body = await bodies.Question.of(request)
        agent, is_for_page = self._agent(body), body.turn is not None
        turn = LiveTurn(
            agent.replace(drop_old_turns=True) if is_for_page else agent,
            body.message,
            request.scope["path"].endswith("/stream"),
            body.messages(),
            allowed=self._allowed,
            approvals=self._approvals if body.ask else None,
            is_for_page=is_for_page,
            with_causes=is_for_page and self._policy.is_from_this_machine(request),
        )
        self._turns.add(body.turn, turn)
        self._warmer.watch(agent, turn.task)
        return TurnResponse(turn)

    async def replay(self, request: Request) -> Response:
        """Stream a shipped recording through the real loop."""
        body = await bodies.RecordingChoice.of(request)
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
        body = await bodies.Verdict.of(request)
        self._approvals.answer(body.id, body.approve)
        return JSONResponse({"approve": body.approve})

    async def stop(self, request: Request) -> Response:
        """Stop a turn if it still runs, and give its last event."""
        turn = self._turns.get((await bodies.TurnChoice.of(request)).turn)
        turn.stop()
        return JSONResponse(await turn.ending())

    async def warm(self, request: Request) -> Response:
        """Take the hint that a message is coming."""
        self._warmer.warm(self._agent(await bodies.AgentChoice.of(request)))
        return Response(status_code=204)

    def _agent(self, choice: bodies.AgentChoice) -> Agent:
        name = next(iter(self._agents)) if choice.agent is None else choice.agent
        if name not in self._agents:
            raise Refused(400, f'"agent" must be one of: {", ".join(self._agents)}.')
        return self._agents[name]


def _question(recording: str) -> str:
    return load(examples.FIXTURES / recording).turn_at().prompt
