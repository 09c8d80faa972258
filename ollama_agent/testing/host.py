"""The server behind `ollama_host`: a proxy that records or replays the current test's fixture."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
from anyio.from_thread import start_blocking_portal
from starlette.types import ASGIApp, Receive, Send
from starlette.types import Scope as HttpScope

from .._util.asgi import Refused, bound, url
from ..errors import FixtureError
from ..formats.endpoints import CHAT
from ..proxy import like_ollama
from ..proxy.record import RecordingProxy
from ..proxy.replay import ReplayingProxy
from ..recording.manifest import Entry
from ..wire.host import resolve
from ..wire.http import SILENCE_SECONDS
from .scope import FixtureScope

_GRACE_SECONDS = 2.0
"""How long a request may go on after its test, as when the client has just hung up."""


class LoopbackServer:
    """Serves one test at a time, from a thread of its own. Starting one for each would be slow."""

    def __init__(self) -> None:
        self._test: _TestProxy | None = None
        self._stack = ExitStack()
        listener = self._stack.enter_context(bound("127.0.0.1", 0))
        self.url = url(listener)
        app = like_ollama(self._serve, is_local=True)
        # With no `log_config`, uvicorn leaves the suite's logging alone.
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._serving = self._portal.start_task_soon(self._server.serve, [listener])

    @contextmanager
    def serving(self, scope: FixtureScope, real_host: str) -> Iterator[None]:
        """Within the block, answer from this test's fixture, or record it from `real_host`."""
        self._test = test = _TestProxy(scope, real_host)
        try:
            yield
        finally:
            self._test = None
            self._portal.call(test.aclose)

    def close(self) -> None:
        """Stop the server and its thread."""
        with self._stack:
            self._server.should_exit = True
            self._serving.result()

    async def _serve(self, scope: HttpScope, receive: Receive, send: Send) -> None:
        if self._test is None:
            raise Refused(400, "No test that uses `ollama_host` is running. Ask for it.")
        await self._test(scope, receive, send)


class _TestProxy:
    """One test's proxy. It opens the fixture at the first request, as the test's agents do."""

    def __init__(self, scope: FixtureScope, real_host: str) -> None:
        self._scope = scope
        self._real_host = real_host
        self._app: ASGIApp | None = None
        self._requests: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: HttpScope, receive: Receive, send: Send) -> None:
        try:
            app = self._app = self._app or self._open()
        except FixtureError as error:
            raise Refused(400, str(error)) from None

        async def answer() -> None:
            try:
                await app(scope, receive, send)
            except Refused as refused:
                # A server that is down must not be recorded in place of a good fixture.
                if isinstance(app, RecordingProxy) and refused.response.status_code == 502:
                    self._scope.fail(str(refused))
                raise

        request = asyncio.create_task(answer())
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        await request

    async def aclose(self) -> None:
        """Let the requests end, so that the recording is whole before it is closed."""
        if self._requests:
            await asyncio.wait(self._requests, timeout=_GRACE_SECONDS)
        for request in self._requests:
            request.cancel()
        if self._requests:
            await asyncio.wait(self._requests)
        if isinstance(self._app, RecordingProxy):
            await self._app.aclose()

    def _open(self) -> ASGIApp:
        upstream = resolve(self._real_host)
        player = self._scope.player(upstream.secrets)
        if recorder := self._scope.recorder():
            recorder.add_secrets(upstream.secrets)
            return RecordingProxy(recorder, upstream, SILENCE_SECONDS, self._entry, player)
        assert player  # A scope that does not record replays.
        return ReplayingProxy(player, reuse=False)

    def _entry(self, endpoint: str) -> Entry:
        return Entry(path=endpoint, by_client=endpoint != CHAT, nested=self._scope.is_tearing_down)
