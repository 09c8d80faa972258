"""The web service: its routes, and the page. It needs the extra `serve`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._util.asgi import JsonResponse, Refused
from ..agent import Agent
from ..errors import FixtureError
from .chat import ChatRoutes
from .guard import Policy
from .views import FAILED
from .workbench import Workbench

_PAGE = Path(__file__).parent / "page"
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; "
    "frame-ancestors 'none'; base-uri 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def create_app(
    agents: Mapping[str, Agent],
    policy: Policy,
    allowed: Collection[str] = (),
    fixtures: Path | None = None,
    prefix: str = "",
) -> ASGIApp:
    """Make the page and the API for these agents. Writes named in `allowed` need no approval."""
    chat = ChatRoutes(agents, policy, allowed)
    workbench = Workbench(fixtures, next(iter(agents.values())), policy)
    routes = [
        Route(f"{prefix}/api/agent", chat.ask, methods=["POST"]),
        Route(f"{prefix}/api/agent/stream", chat.ask, methods=["POST"]),
        Route(f"{prefix}/api/approval", chat.decide, methods=["POST"]),
        Route(f"{prefix}/api/stop", chat.stop, methods=["POST"]),
        Route(f"{prefix}/api/turn", chat.turn, methods=["POST"]),
        Route(f"{prefix}/api/recover", chat.recover, methods=["POST"]),
        Route(f"{prefix}/api/warm", chat.warm, methods=["POST"]),
        Route(f"{prefix}/api/replay", chat.replay, methods=["POST"]),
        Route(f"{prefix}/api/index", chat.index),
        Route(f"{prefix}/api/fixtures", workbench.listing),
        Route(f"{prefix}/api/fixture", workbench.fixture),
        Route(f"{prefix}/api/fixture/{{step:int}}", workbench.exchange),
        Route(f"{prefix}/api/diff", workbench.diff),
        Route(f"{prefix}/api/evaluation", workbench.evaluation),
        Route(f"{prefix}/api/send", workbench.send, methods=["POST"]),
        Route(f"{prefix}/api/prompt", workbench.prompt, methods=["POST"]),
        Route(f"{prefix}/", _page),
        *(Route(f"{prefix}/{file.name}", _page) for file in _PAGE.iterdir()),
    ]
    if prefix:
        routes.append(Route(prefix, lambda request: RedirectResponse(f"{prefix}/")))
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
        return JsonResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, FixtureError):
        return JsonResponse({"error": str(error)}, 422)
    return JsonResponse({"error": FAILED}, 500)
