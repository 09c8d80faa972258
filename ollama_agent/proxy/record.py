"""The recording proxy: everything passes through as it arrives, and chats are written down."""

import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from .._util import jsonio
from ..errors import FixtureError
from ..recording.manifest import Entry, Failure, Lookup
from ..recording.recorder import Recorder
from ..results import Json
from ..serve.listen import Refused, log, read_body, while_connected
from ..wire.host import Host
from ..wire.http import CONNECT_SECONDS, connect, describe
from ..wire.messages import is_streamed
from ..wire.reply import Reply

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_FORWARDED = {*_HOP_BY_HOP, b"host", b"accept-encoding"}
_RECORDED = ("/api/chat", "/api/show", "/api/version")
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
        request = Request(scope, receive)
        try:
            if scope["path"] in _RECORDED:
                body = await read_body(request, jsonio.MAX_BYTES)
                await while_connected(receive, self._record(request, body, send))
            else:
                has_body = {"content-length", "transfer-encoding"} & set(request.headers)
                response = await self._forward(request, request.stream() if has_body else None)
                await while_connected(receive, self._pass_on(response, send, None))
            await send({"type": "http.response.body"})
        except FixtureError as error:
            log.error(error)
            raise Refused(500, "The proxy cannot write its recording. See its log.") from None
        except ConnectionError as error:
            log.warning(error)  # The response stays unfinished, so it breaks off as ours did.

    async def _record(self, request: Request, body: bytes, send: Send) -> None:
        path, payload = request.scope["path"], None
        with suppress(ValueError):
            payload = jsonio.decode(body)
        if (
            path == "/api/chat"
            and isinstance(payload, dict)
            and not payload.get("_debug_render_only")
        ):
            return await self._record_chat(
                request, body, Reply(streamed=is_streamed(payload)), send
            )
        await self._pass_on(await self._forward(request, body), send, reply := Reply())
        if reply.status == 200 and reply.last:
            answer = _without_paths(reply.last) if path == "/api/show" else reply.last
            self._recorder.add_lookup(Lookup(path=path, request=payload, response=answer))
        return None

    async def _record_chat(self, request: Request, body: bytes, reply: Reply, send: Send) -> None:
        number, started, broke = self._recorder.add_request(body, Entry()), time.monotonic(), None
        try:
            await self._pass_on(await self._forward(request, body), send, reply)
        except (Refused, ConnectionError) as error:
            broke = Failure(type="OllamaError", message=str(error))
            raise
        finally:
            self._recorder.add_response(number, reply, started, broke)
            self.has_answered |= not reply.fault()

    async def _forward(
        self, request: Request, body: bytes | AsyncIterator[bytes] | None
    ) -> httpx.Response:
        scope, base = request.scope, httpx.URL(self._upstream.url)
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        url = base.copy_with(raw_path=base.raw_path.rstrip(b"/") + scope["raw_path"] + query)
        headers = httpx.Headers([(k, v) for k, v in scope["headers"] if k not in _NOT_FORWARDED])
        headers.update(self._upstream.headers)
        timeout = httpx.Timeout(self._timeout, connect=CONNECT_SECONDS).as_dict()
        outgoing = httpx.Request(
            request.method, url, headers=headers, content=body, extensions={"timeout": timeout}
        )
        try:
            return await self._client.send(outgoing, stream=True)
        except httpx.HTTPError as error:
            raise Refused(502, str(describe(error, self._upstream, self._timeout))) from None

    async def _pass_on(self, response: httpx.Response, send: Send, reply: Reply | None) -> None:
        """A response that fills `reply` gets no length, so it ends only once it is recorded."""
        dropped = {*_HOP_BY_HOP, b"date", *([b"content-length"] if reply else [])}
        headers = [(k, v) for k, v in response.headers.raw if k.lower() not in dropped]
        try:
            await send(
                {"type": "http.response.start", "status": response.status_code, "headers": headers}
            )
            if reply:
                reply.status = response.status_code
            async for data in response.aiter_raw():
                if reply:
                    reply.feed(data)
                await send({"type": "http.response.body", "body": data, "more_body": True})
            if reply:
                reply.end()
        except httpx.HTTPError as error:
            raise ConnectionError(str(describe(error, self._upstream, self._timeout))) from None
        finally:
            await response.aclose()


def _without_paths(shown: Json) -> Json:
    """`/api/show` names files on the server's disk, which have no place in a fixture."""
    kept = {key: shown[key] for key in _SHOWN if key in shown}
    details = {k: v for k, v in (shown.get("details") or {}).items() if k != "parent_model"}
    parsers = re.findall(r"^(?:PARSER|RENDERER) \S+", str(shown.get("modelfile")), re.M)
    return kept | {"details": details, "modelfile": "\n".join(parsers)}
