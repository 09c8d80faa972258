"""The routes of the web service."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import examples
from .._util import jsonio
from ..agent import Agent
from ..errors import FixtureError
from ..results import Json
from .guard import Policy
from .index import FixtureIndex
from .listen import Refused, read_body
from .runs import Approvals, RunResponse

MAX_BODY = 1024 * 1024
MAX_MESSAGE = 32_000
TOOL_SECONDS = 30

_PAGE = Path(__file__).parent / "page"
_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def create(
    agents: Mapping[str, Agent],
    policy: Policy,
    allowed: Collection[str] = (),
    fixtures: Path | None = None,
    prefix: str = "",
) -> ASGIApp:
    service = _Service(agents, policy, allowed, FixtureIndex(fixtures))
    routes = [
        Route(f"{prefix}/api/agent", service.ask, methods=["POST"]),
        Route(f"{prefix}/api/agent/stream", service.ask, methods=["POST"]),
        Route(f"{prefix}/api/approval", service.decide, methods=["POST"]),
        Route(f"{prefix}/api/replay", service.replay, methods=["POST"]),
        Route(f"{prefix}/api/index", service.index),
        Route(f"{prefix}/api/fixture", service.fixture),
        Route(f"{prefix}/api/diff", service.diff),
        Route(f"{prefix}/", _page),
        *(Route(f"{prefix}/{file.name}", _page) for file in _PAGE.iterdir()),
        *([Route(prefix, lambda request: RedirectResponse(f"{prefix}/"))] if prefix else []),
    ]
    handlers: Any = dict.fromkeys(
        [Refused, FixtureError, HTTPException, ClientDisconnect, Exception], _error
    )
    app = Starlette(routes=routes, exception_handlers=handlers)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        try:
            policy.check_place(Headers(scope=scope))
            if scope["path"].startswith(f"{prefix}/api/"):
                policy.check_token(Headers(scope=scope))
        except Refused as refused:
            return await refused.response(scope, receive, send_with_headers)
        return await app(scope, receive, send_with_headers)

    return guarded


def _page(request: Request) -> Response:
    return FileResponse(_PAGE / (request.scope["path"].rpartition("/")[2] or "index.html"))


def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, Refused):
        return error.response
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, FixtureError):
        return JSONResponse({"error": str(error)}, 422)
    return JSONResponse({"error": "The service failed. See its log."}, 500)


class _Service:
    def __init__(
        self,
        agents: Mapping[str, Agent],
        policy: Policy,
        allowed: Collection[str],
        shelf: FixtureIndex,
    ) -> None:
        self._agents = {
            name: a.replace(tool_timeout=a.tool_timeout or TOOL_SECONDS)
            for name, a in agents.items()
        }
        self._policy = policy
        self._allowed = allowed
        self._shelf = shelf
        self._approvals = Approvals()

    async def ask(self, request: Request) -> Response:
        self._policy.check_rate(request)
        body = await _json(request)
        message, name = body.get("message"), body.get("agent", next(iter(self._agents)))
        if not isinstance(message, str) or not message.strip():
            raise Refused(400, '"message" must be a string that is not empty.')
        if len(message) > MAX_MESSAGE:
            raise Refused(413, f'"message" is longer than {MAX_MESSAGE:,} characters.')
        if not isinstance(name, str) or name not in self._agents:
            raise Refused(400, f'"agent" must be one of: {", ".join(self._agents)}.')
        streamed = request.scope["path"].endswith("/stream")
        approvals = self._approvals if streamed and body.get("ask") is True else None
        history = _history(body.get("history"))
        return RunResponse(
            self._agents[name], message, {"history": history}, streamed, self._allowed, approvals
        )

    async def decide(self, request: Request) -> Response:
        body = await _json(request)
        if not isinstance(body.get("approve"), bool):
            raise Refused(400, '"approve" must be true or false.')
        self._approvals.decide(str(body.get("id")), body["approve"])
        return JSONResponse({"approve": body["approve"]})

    async def replay(self, request: Request) -> Response:
        name = str((await _json(request)).get("recording"))
        if name not in examples.RECORDINGS:
            raise Refused(404, f'"recording" must be one of: {", ".join(examples.RECORDINGS)}.')
        agent = examples.example(examples.RECORDINGS[name]).replace(model=examples.RECORDED_MODEL)
        return RunResponse(
            agent, self._shelf.question(name), {"replay": examples.FIXTURES / name}, streamed=True
        )

    def index(self, request: Request) -> Response:
        agents = [
            {"name": name, "model": a.model, "tools": list(a.toolbox)}
            for name, a in self._agents.items()
        ]
        recordings = {name: self._shelf.question(name) for name in examples.RECORDINGS}
        return JSONResponse(
            {
                "agents": agents,
                "recordings": recordings,
                "recorded_model": examples.RECORDED_MODEL,
                "fixtures": list(self._shelf.paths()),
            }
        )

    def fixture(self, request: Request) -> Response:
        return JSONResponse(self._shelf.story(request.query_params.get("name", "")))

    def diff(self, request: Request) -> Response:
        return JSONResponse(
            self._shelf.diff(*(request.query_params.get(side, "") for side in "ab"))
        )


async def _json(request: Request) -> Json:
    try:
        body = jsonio.decode(await read_body(request, MAX_BODY))
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise Refused(400, "The request must be a JSON object.")
    return body


def _history(given: Any) -> list[Json]:
    """A caller's past, in which it cannot speak as the system."""
    if given is None:
        return []
    roles = ("system", "user", "assistant", "tool")
    if not isinstance(given, list) or not all(
        isinstance(m, dict) and m.get("role") in roles for m in given
    ):
        raise Refused(400, '"history" must be the list of messages from an earlier answer.')
    # Ollama reads keys in any letter case, so an unknown key could be another `role`.
    keys = ("role", "content", "thinking", "tool_calls", "tool_name", "tool_call_id", "status")
    return [
        {k: v for k, v in message.items() if k in keys}
        for message in given
        if message["role"] != "system"
    ]
