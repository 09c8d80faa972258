"""The replaying proxy: an Ollama that answers from a fixture."""

from collections.abc import Iterable
from pathlib import Path

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .._util import jsonio
from .._util.asgi import Refused, log, read_body
from .._util.text import one_line
from ..errors import AgentError
from ..findings import Exchange
from ..formats import endpoints
from ..recording.player import Player
from ..recording.rules import Rule
from ..recording.store import load
from ..results import Json
from . import lookups
from .report import Reporter


def replaying(fixture: Path, ignore: Iterable[Rule]) -> ASGIApp:
    """Return a server that answers from a fixture, in place of Ollama."""
    how_to_record = f"ollama-agent proxy --record {fixture}"
    # Loaded without the values of its secrets, which are not for whoever connects.
    player = Player(load(fixture), ignore=ignore, how_to_record=how_to_record)
    # The guard in front has already refused foreign origins.
    return CORSMiddleware(
        ReplayingProxy(player, reuse=True),
        allow_origins=["*"],
        allow_methods=["*"],
        allow_headers=["*"],
    )


class ReplayingProxy:
    """An ASGI app that answers from a player. With `reuse`, a step may be served many times."""

    def __init__(self, player: Player, reuse: bool) -> None:
        self._player = player
        self._reuse = reuse
        self._reporter = Reporter()
        self._answers = lookups.Answers(player.fixture)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        endpoint = endpoints.endpoint_of(scope["path"])
        body = await read_body(Request(scope, receive), jsonio.MAX_BYTES)
        try:
            payload = endpoints.decode_request(endpoint or path, body) if body or endpoint else {}
        except ValueError as error:
            raise Refused(400, f"Cannot read the request: {error}.") from None
        if endpoint and not lookups.is_render(payload):
            await self._play(endpoint, body, payload)(scope, receive, send)
        else:
            await self._look_up(path, payload)(scope, receive, send)

    def _play(self, endpoint: str, sent: bytes, payload: Json) -> Response:
        try:
            step = self._player.take(sent, "proxy", endpoint, reuse=self._reuse)
        except AgentError as error:
            log.warning(error)
            self._reporter.report("That request", Exchange(endpoint, payload))
            raise Refused(400, str(error)) from None
        self._reporter.report(f"Step {step.number}", step.exchange())
        if step.entry.error and not step.response_body:
            raise Refused(502, step.entry.error.message)
        status, body, content_type, failure = self._player.play(step, sent)
        kind = _BrokenOff if failure and not failure.is_interruption else Response
        return kind(body, status or 200, media_type=content_type)

    def _look_up(self, path: str, payload: Json) -> Response:
        if path == "/":
            return PlainTextResponse("Ollama is running")
        if (answer := self._answers.to(path, payload)) is None:
            message = f"The fixture holds no answer to this request to {one_line(path, 100)}."
            log.warning(message)
            raise Refused(404, message)
        return JSONResponse(answer)


class _BrokenOff(Response):
    """A response that never ends, so the client sees the connection break, as recorded."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [header for header in self.raw_headers if header[0] != b"content-length"]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
