"""The recording proxy: all passes through as it arrives, and requests to models are stored."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import httpx
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from .._util import jsonio
from .._util.asgi import Refused, log, read_body, while_connected
from .._util.text import one_line
from ..errors import AgentError, FixtureError
from ..findings import Exchange
from ..formats import endpoints
from ..recording.manifest import Entry, Failure
from ..recording.player import Player
from ..recording.recorder import Recorder
from ..results import Json
from ..wire.host import Host
from ..wire.http import CONNECT_SECONDS, connect, describe
from ..wire.reply import Reply
from . import lookups
from .report import Reporter

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_FORWARDED = {*_HOP_BY_HOP, b"host", b"accept-encoding"}


class RecordingProxy:
    """An ASGI app. It counts what it stored by endpoint, and what it did not by request line.

    Args:
        entry: Returns what the manifest says of a request to an endpoint.
        earlier: Answers in place of the server, until a request differs from its own.
    """

    def __init__(
        self,
        recorder: Recorder,
        upstream: Host,
        timeout: float,
        entry: Callable[[str], Entry] = lambda endpoint: Entry(path=endpoint),
        earlier: Player | None = None,
    ) -> None:
        self.reporter = Reporter()
        self.recorded: Counter[str] = Counter()
        self.unrecorded: Counter[str] = Counter()
        self.answered = 0
        """How many of the recorded requests got a complete reply."""
        self._recorder = recorder
        self._upstream = upstream
        self._timeout = timeout
        self._entry = entry
        self._earlier = earlier
        self._client = connect(httpx.AsyncClient, upstream)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        path = scope["path"]
        try:
            if request.method in ("GET", "POST") and (
                endpoints.endpoint_of(path) or lookups.is_stored(path)
            ):
                body = await read_body(request, jsonio.MAX_BYTES)
                await while_connected(receive, self._record(request, body, send))
            else:
                self._report(request)
                has_body = {"content-length", "transfer-encoding"} & set(request.headers)
                response = await self._forward(request, request.stream() if has_body else None)
                await while_connected(receive, self._pass_on(response, send))
            await send({"type": "http.response.body"})
        except FixtureError as error:
            log.error(error)
            raise Refused(500, "The proxy cannot write its recording. See its log.") from None
        except ConnectionError as error:
            log.warning(error)  # The response stays unfinished, so it breaks off as ours did.

    async def aclose(self) -> None:
        """Close the connections to the server."""
        await self._client.aclose()

    async def _record(self, request: Request, body: bytes, send: Send) -> None:
        path = request.scope["path"]
        payload = None
        endpoint = endpoints.endpoint_of(path)
        with suppress(ValueError):
            payload = endpoints.decode_request(endpoint or path, body)
        if endpoint and (payload is None or request.method != "POST"):
            self._report(request, "its body cannot be read")
            await self._pass_on(await self._forward(request, body), send)
        elif endpoint and payload is not None and not lookups.is_render(payload):
            await self._record_exchange(request, endpoint, body, payload, send)
        else:
            await self._record_lookup(request, body, payload, send)

    async def _record_exchange(
        self, request: Request, endpoint: str, body: bytes, payload: Json, send: Send
    ) -> None:
        number = self._recorder.add_request(body, self._entry(endpoint))
        received = Reply(streamed=endpoints.is_streamed(endpoint, payload))
        started = time.monotonic()
        failure = None
        try:
            response = self._played(endpoint, body)
            received.is_replayed = response is not None
            await self._pass_on(response or await self._forward(request, body), send, received)
        except (Refused, ConnectionError) as error:
            failure = Failure(type="OllamaError", message=str(error))
            raise
        finally:
            reply = self._recorder.add_response(number, received, started, failure)
            self.recorded[endpoint] += 1
            if not (failure or reply.fault()):
                self.answered += 1
            has_reply = not failure and (received.has_ended or reply.last.get("done"))
            exchange = Exchange(endpoint, payload, reply if has_reply else None)
            self.reporter.report(f"Step {number}", exchange)

    def _played(self, endpoint: str, body: bytes) -> httpx.Response | None:
        """Return the earlier recording's response, for as long as that recording matches."""
        player = self._earlier
        if player is None or player.misses:
            return None
        try:
            status, content, kind, _ = player.play(player.take(body, "proxy", endpoint), body)
        except AgentError:
            return None
        return httpx.Response(
            status or 502, headers={"content-type": kind}, stream=httpx.ByteStream(content)
        )

    async def _record_lookup(
        self, request: Request, body: bytes, payload: Json | None, send: Send
    ) -> None:
        received = Reply()
        lookup = None
        try:
            await self._pass_on(await self._forward(request, body), send, received)
            if received.status == 200:
                lookup = lookups.to_store(request.scope["path"], payload, received.body)
        finally:
            if lookup:
                self._recorder.add_lookup(lookup)
            else:
                self._report(request, "the look-up failed")

    def _report(self, request: Request, reason: str = "") -> None:
        """Warn once for each kind. The query is left out, since it may hold a key."""
        line = one_line(f"{request.method} {request.scope['path']}", 100)
        line += f" ({reason})" if reason else ""
        if line not in self.unrecorded:
            log.warning("Passed on, but not recorded: %s", line)
        self.unrecorded[line] += 1

    async def _forward(
        self, request: Request, body: bytes | AsyncIterator[bytes] | None
    ) -> httpx.Response:
        scope = request.scope
        base = httpx.URL(self._upstream.url)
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

    async def _pass_on(
        self, response: httpx.Response, send: Send, received: Reply | None = None
    ) -> None:
        """Relay a response. One that fills `received` gets no length, so it ends once recorded."""
        dropped = {*_HOP_BY_HOP, b"date"}
        if received:
            dropped.add(b"content-length")
        headers = [(k, v) for k, v in response.headers.raw if k.lower() not in dropped]
        try:
            await send(
                {"type": "http.response.start", "status": response.status_code, "headers": headers}
            )
            if received:
                received.status = response.status_code
            async for data in response.aiter_raw():
                if received:
                    received.parts.append(data)
                await send({"type": "http.response.body", "body": data, "more_body": True})
            if received:
                received.has_ended = True
        except httpx.HTTPError as error:
            raise ConnectionError(str(describe(error, self._upstream, self._timeout))) from None
        finally:
            await response.aclose()
