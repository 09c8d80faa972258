"""The response to a message, whose run stops when the caller goes away."""

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .._util import jsonio
from ..results import Json
from .listen import while_connected
from .turn import LiveTurn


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
        await JSONResponse(fields, ending.get("status", 200))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def emit(event: Json) -> None:
            line = jsonio.as_lines([event])
            await send({"type": "http.response.body", "body": line, "more_body": True})

        headers = [(b"content-type", b"application/x-ndjson"), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._turn.start(emit)
        await emit(await self._turn.ending())
        await send({"type": "http.response.body"})
