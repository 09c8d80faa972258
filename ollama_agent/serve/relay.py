"""The recording proxy: everything passes through as it arrives, and chats are written down."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import jsonio
from ..errors import FixtureError
from ..fixtures.manifest import Entry, Failure, Lookup
from ..fixtures.record import Recorder
from ..host import Host
from ..results import Json
from ..session import CONNECT_SECONDS, connect, describe
from ..wire import Reply, is_streamed
from .listen import Refused, log, read_body, while_connected

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_SHOWN = ("template", "system", "parameters", "capabilities", "model_info", "parser", "remote_host")


@contextmanager
def recording(path: Path, upstream: Host, timeout: float) -> Iterator[tuple[ASGIApp, Recorder]]:
    with Recorder(path) as recorder:
        relay = _Relay(recorder, upstream, timeout)
        yield relay, recorder
        # One good chat makes a good fixture: clients also ask for things that fail.
        recorder.close("ok" if relay.has_answered else None)


class _Relay:
    def __init__(self, recorder: Recorder, upstream: Host, timeout: float) -> None:
        self.has_answered = False
        self._recorder = recorder
        self._upstream = upstream
        self._timeout = timeout
        self._client = connect(httpx.AsyncClient, upstream)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        if path not in ("/api/chat", "/api/show", "/api/version"):
            return await self._forward(request, None, send, Reply(), keep=False)
        body, payload = await read_body(request, jsonio.MAX_BYTES), None
        with suppress(ValueError):
            payload = jsonio.decode(body)
        is_chat = (
            path == "/api/chat"
            and isinstance(payload, dict)
            and not payload.get("_debug_render_only")
        )
        try:
            work = self._chat if is_chat else self._look_up
            return await while_connected(receive, work(request, body, payload, send))
        except FixtureError as error:
            log.error(error)
            raise Refused(500, "The proxy cannot write its recording. See its log.") from None

    async def _chat(self, request: Request, body: bytes, payload: Any, send: Send) -> None:
        reply, started, broke = Reply(streamed=is_streamed(payload)), time.monotonic(), None
        number = self._recorder.add_request(body, Entry())
        try:
            await self._forward(request, body, send, reply)
        except (Refused, ConnectionError) as error:
            broke = Failure("OllamaError", str(error))
            raise
        finally:
            self._recorder.add_response(number, reply, started, broke)
            self.has_answered |= not reply.fault()
        await send({"type": "http.response.body"})

    async def _look_up(self, request: Request, body: bytes, payload: Any, send: Send) -> None:
        reply, path = Reply(), request.scope["path"]
        await self._forward(request, body, send, reply)
        if reply.status == 200 and reply.last:
            answer = _without_paths(reply.last) if path == "/api/show" else reply.last
            self._recorder.add_lookup(Lookup(path, payload, answer))
        await send({"type": "http.response.body"})

    async def _forward(
        self, request: Request, body: bytes | None, send: Send, reply: Reply, keep: bool = True
    ) -> None:
        """With `keep`, fill in `reply` and leave the response open until it has been recorded."""
        ours = {b"host", *(name.encode() for name in self._upstream.headers)}
        ours |= {b"accept-encoding"} if keep else set()
        headers = [(k, v) for k, v in request.headers.raw if k not in _HOP_BY_HOP | ours]
        has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
        target = httpx.URL(self._upstream.url)
        query = request.scope["query_string"]
        outgoing = httpx.Request(
            request.method,
            target.copy_with(
                raw_path=target.raw_path.rstrip(b"/")
                + request.scope["raw_path"]
                + (b"?" + query if query else b"")
            ),
            headers=[
                *headers,
                *((k.encode(), v.encode()) for k, v in self._upstream.headers.items()),
            ],
            content=request.stream() if body is None and has_body else body,
            extensions={"timeout": httpx.Timeout(self._timeout, connect=CONNECT_SECONDS).as_dict()},
        )
        try:
            response = await self._client.send(outgoing, stream=True)
        except httpx.HTTPError as error:
            raise Refused(502, str(describe(error, self._upstream, self._timeout))) from None
        reply.status = response.status_code
        dropped = _HOP_BY_HOP | {b"date"} | ({b"content-length"} if keep else set())
        passed = [(k, v) for k, v in response.headers.raw if k.lower() not in dropped]

        async def pass_on() -> None:
            await send({"type": "http.response.start", "status": reply.status, "headers": passed})
            async for data in response.aiter_raw():
                if keep:
                    reply.feed(data)
                await send({"type": "http.response.body", "body": data, "more_body": True})
            reply.end()
            if not keep:
                await send({"type": "http.response.body"})

        try:
            await (pass_on() if keep else while_connected(request.receive, pass_on()))
        except httpx.HTTPError as error:
            # Raised, so that the client's connection breaks as ours did.
            raise ConnectionError(str(describe(error, self._upstream, self._timeout))) from None
        finally:
            await response.aclose()


def _without_paths(shown: Json) -> Json:
    """`/api/show` names files on the server's disk, which have no place in a fixture."""
    kept = {key: shown[key] for key in _SHOWN if key in shown}
    details = {k: v for k, v in (shown.get("details") or {}).items() if k != "parent_model"}
    parsers = re.findall(r"^(?:PARSER|RENDERER) \S+", str(shown.get("modelfile")), re.M)
    return kept | {"details": details, "modelfile": "\n".join(parsers)}
