"""The replaying proxy: an Ollama that answers from a fixture."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .._util import jsonio
from ..errors import AgentError
from ..recording.jsondiff import CALL_IDS, Rule
from ..recording.player import Player
from ..results import Json
from ..serve.listen import Refused, log, read_body
from .lookups import recorded_answer

_DETAILS = {
    "format": "gguf",
    "family": "",
    "families": [],
    "parameter_size": "",
    "quantization_level": "",
}
_NEVER = "1970-01-01T00:00:00Z"


def create(fixture: Path, ignore: Iterable[Rule]) -> ASGIApp:
    # Some clients make up fresh call ids on every run.
    how = f"ollama-agent proxy --record {fixture}"
    player = Player(fixture, ignore=[*CALL_IDS, *ignore], how_to_record=how)
    # The guard in front has already refused foreign origins.
    return CORSMiddleware(
        _Offline(player), allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]
    )


class _Offline:
    def __init__(self, player: Player) -> None:
        self._player = player
        self._manifest = player.fixture.manifest
        names = (str(exchange.request().get("model")) for exchange in player.fixture.exchanges)
        self._models = list(dict.fromkeys(map(_tagged, names)))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(Request(scope, receive), jsonio.MAX_BYTES)
        try:
            payload = jsonio.decode(body) if body or scope["path"] == "/api/chat" else {}
            if not isinstance(payload, dict):
                raise ValueError("it is not an object")
        except ValueError as error:
            raise Refused(400, f"Cannot read the request as JSON: {error}.") from None
        await self._answer(scope["path"], body, payload)(scope, receive, send)

    def _answer(self, path: str, body: bytes, payload: Json) -> Response:
        if path == "/":
            return PlainTextResponse("Ollama is running")
        if path == "/api/chat" and not payload.get("_debug_render_only"):
            return self._chat(body, payload)
        if (answer := recorded_answer(self._manifest, path, payload)) is not None:
            return JSONResponse(answer)
        return JSONResponse(self._made_up(path, payload))

    def _chat(self, body: bytes, payload: Json) -> Response:
        try:
            exchange = self._player.take(body, reuse=True)
        except AgentError as error:
            log.warning(error)
            raise Refused(400, str(error)) from None
        if exchange.entry.error and not exchange.response_body:
            raise Refused(502, exchange.entry.error.message)
        response, content_type = exchange.response_for(payload)
        return Response(response, exchange.entry.status or 200, media_type=content_type)

    def _made_up(self, path: str, payload: Json) -> Any:
        """What clients ask first, answered from what the fixture knows."""
        facts = next((run.model_info for run in self._manifest.runs), None)
        if path == "/api/version":
            return {"version": (facts and facts.version) or "0.0.0"}
        if path in ("/api/tags", "/api/ps"):
            blank = {"modified_at": _NEVER, "size": 0, "digest": "0" * 64, "details": _DETAILS}
            return {"models": [{"name": name, "model": name, **blank} for name in self._models]}
        if path == "/api/show":
            if (
                model := _tagged(str(payload.get("model") or payload.get("name")))
            ) not in self._models:
                raise Refused(404, f"model {model!r} not found in the fixture")
            return {"capabilities": ["completion", "tools"], "details": _DETAILS, "model_info": {}}
        raise Refused(404, "The fixture holds no answer to this request.")


def _tagged(model: str) -> str:
    return model if ":" in model else f"{model}:latest"
