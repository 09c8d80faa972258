"""Talk to MCP servers through the SDK. No other module imports it."""

import asyncio
import logging
import os
import threading
import time
import warnings
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TextIO, cast

import anyio
import httpcore2  # noqa: F401  So that its loggers exist when we look for them.
import httpx2
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError
from mcp.types import (
    CONNECTION_CLOSED,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    PARSE_ERROR,
    REQUEST_TIMEOUT,
)

from .._util import log
from .._util.secrets import Secrets
from .._util.text import one_line
from ..backends.nesting import current
from ..errors import DefinitionError, NotApplied, OutcomeUnknown
from ..results import Json
from ..tools.calls import as_text
from ..wire.host import is_loopback
from . import content
from .config import ConfiguredServer
from .content import McpToolError

CONNECT_SECONDS = 60
MOST_RESTARTS, RESTART_SECONDS = 3, 60
MAX_EVENT_BYTES = 64 * 1024 * 1024
_SDK_LOGGERS = ("mcp", "client", "httpx2", "httpcore2")
_NOT_STREAMABLE = (400, 404, 405)
"""How a server that has only the older SSE transport answers a POST."""
_LOST_GATEWAY = (502, 504)
_UNCLEAR = (PARSE_ERROR, INVALID_REQUEST, INTERNAL_ERROR)
"""The SDK makes up errors with these codes for a reply that it cannot read."""

_MOST_RUNS = 10_000
_STATE_LOST = (
    "not run. The MCP server {!r} has restarted since this run last used it, and has lost what it "
    "kept, such as a selected database or an open transaction. Check that before you try again."
)


@contextmanager
def connect(servers: list[ConfiguredServer]) -> Iterator[dict[str, "Connection"]]:
    """Keep a connection to each server open for the length of the block."""
    # The SDK lives on a loop of its own, so that its tools serve sync and async runs alike.
    with start_blocking_portal() as portal, ExitStack() as stack:
        secrets = Secrets(source for server in servers for source in server.in_errors.sources)
        stack.enter_context(_sdk_logs_as_ours(portal.call(threading.get_ident), secrets))
        connections = {server.entry.name: Connection(server, portal) for server in servers}
        for connection in connections.values():
            stack.callback(portal.call, connection.close)
            portal.call(connection.open)
        yield connections


@dataclass(eq=False)
class _Session:
    """One start of a server, or one session with it. Setting `ended` closes it."""

    client: asyncio.Future[Client] = field(default_factory=asyncio.Future)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    calls: int = 0
    is_expired: bool = False

    def expire(self) -> None:
        """Take no more calls, and end once those under way have their outcomes."""
        self.is_expired = True
        if not self.calls:
            self.ended.set()


class _Call(NamedTuple):
    name: str
    arguments: Json
    writes: bool
    run: str = ""
    """The id of the outermost run that makes it, if a run does."""
    reply: object = None
    """Is equal for the calls of one reply."""


@dataclass
class _Use:
    """The session whose state a run relies on, and the reply that was told of its loss."""

    session: _Session
    told_in: object = None


class Connection:
    """One server, whose session is started again when it has ended. `tools` has what it lists."""

    def __init__(self, server: ConfiguredServer, portal: BlockingPortal) -> None:
        self.server = server.entry
        self.credentials = server.credentials
        self.tools: dict[str, Json] = {}
        self._portal = portal
        self._hide = server.in_errors.hide_in_error
        self._is_sse = server.entry.type == "sse"
        self._uses = OrderedDict[str, _Use]()
        self._session: _Session
        self._holders: dict[asyncio.Task[None], _Session] = {}
        self._restarts = deque[float](maxlen=MOST_RESTARTS)
        """The times of those since the last call that got a result."""
        self._status = 0
        self._accepted = 0
        """How many HTTP responses were no 4xx."""
        self._complaint = ""

    async def open(self) -> None:
        """Connect and list the tools."""
        try:
            await self._start().client
        except NotApplied as failure:
            if not self._is_sse and self._status in _NOT_STREAMABLE:
                self._is_sse = True
                with suppress(DefinitionError):
                    return await self.open()
            advice = f"Check its {'command' if self.server.command else 'url and headers'}."
            raise DefinitionError(f"{failure} {advice}") from None

    async def close(self) -> None:
        for holder, session in self._holders.items():
            session.ended.set()
            if not session.client.done():
                holder.cancel()
        await asyncio.gather(*self._holders, return_exceptions=True)

    def handler(self, name: str, writes: bool) -> Callable[..., Any]:
        """Return a function that calls this tool."""

        async def call(**arguments: Any) -> Any:
            request = _Call(name, arguments, writes)
            if active := current():
                run = active.writes.trail[0]
                reply = (active.run.id, active.step)
                request = request._replace(run=run, reply=reply)
            result = await asyncio.wrap_future(self._portal.start_task_soon(self._call, request))
            output = content.output(result)
            if result.get("isError"):
                raise McpToolError(self._hide(as_text(output or "")))
            return content.with_images(self.credentials.hide_in_json(output), result)

        return call

    async def _call(self, call: _Call, may_resend: bool = True) -> Json:
        """Return a call's raw result. It is sent again only if the server has turned it away."""
        session = self._current()
        client = await asyncio.shield(session.client)
        accepted = self._accepted
        self._check_state(call, session)
        session.calls += 1
        try:
            # The tool's own timeout governs, so the SDK's is put out of the way.
            result: Any = await client.call_tool(call.name, call.arguments, 24 * 3600)
            self._note_use(call, session)
            self._restarts.clear()
            return cast(Json, result.structured_content["raw"])
        except Exception as error:
            was_refused = bool(self.server.url) and accepted == self._accepted
            # The specification says 404 for a lost session. Some say 400, which proves less.
            is_lost = isinstance(error, SessionNotFoundError)
            session.is_expired |= is_lost or (was_refused and self._status == 400)
            failure = self._failure(error, was_refused or is_lost)
        finally:
            session.calls -= 1
            if session.is_expired:
                session.expire()
        if is_lost and may_resend:
            return await self._call(call, may_resend=False)
        raise failure  # Outside `except`, so that it carries no error that holds a secret.

    def _check_state(self, call: _Call, session: _Session) -> None:
        """Refuse a run's writes after its session has ended, until its model has heard of that."""
        use = self._uses.get(call.run)
        if not call.writes or use is None or use.session is session:
            return
        if use.told_in in (None, call.reply):
            use.told_in = call.reply
            raise NotApplied(_STATE_LOST.format(self.server.name))
        del self._uses[call.run]

    def _note_use(self, call: _Call, session: _Session) -> None:
        if call.run:
            self._uses.setdefault(call.run, _Use(session))
        if len(self._uses) > _MOST_RUNS:
            self._uses.popitem(last=False)

    def _current(self) -> _Session:
        """Return the session to send in, which is a new one if the last has ended."""
        if not (self._session.is_expired or self._session.ended.is_set()):
            return self._session
        now = time.monotonic()
        restarts = self._restarts
        if len(restarts) == MOST_RESTARTS and now - restarts[0] < RESTART_SECONDS:
            raise NotApplied(
                f"The MCP server {self.server.name!r} keeps failing. It is started again "
                f"{RESTART_SECONDS} s after the first of {MOST_RESTARTS} tries, at the earliest."
            )
        restarts.append(now)
        log.warning("MCP server %r has ended its session; starting another", self.server.name)
        return self._start()

    def _start(self) -> _Session:
        self._session = _Session()
        self._status = 0
        self._complaint = ""
        self._holders[holder := asyncio.create_task(self._hold(self._session))] = self._session
        holder.add_done_callback(self._holders.pop)
        return self._session

    async def _hold(self, session: _Session) -> None:
        """Keep a session open until it ends. The SDK must be entered and left in one task."""
        try:
            async with self._connected(session) as client:
                session.client.set_result(client)
                await session.ended.wait()
        except Exception as error:
            status = f"HTTP {self._status}" if self._status >= 400 else ""
            cause = "; ".join(filter(None, (status, self._cause(error), self._complaint)))
            if session.client.done():
                log.warning("MCP server %r ended badly: %s", self.server.name, cause)
            else:
                message = f"Cannot connect to the MCP server {self.server.name!r} ({cause})."
                session.client.set_exception(NotApplied(message))
        finally:
            session.ended.set()
            session.client.cancel()

    @asynccontextmanager
    async def _connected(self, session: _Session) -> AsyncIterator[Client]:
        server = self.server
        async with AsyncExitStack() as stack:
            transport: Any
            if server.command:
                process = StdioServerParameters.model_validate(
                    server.model_dump(include={"command", "args", "env"})
                    | {"cwd": server.cwd or None}
                )
                transport = stdio_client(process, stack.enter_context(self._stderr_to_log()))
            elif self._is_sse:
                transport = sse_client(
                    server.url,
                    httpx_client_factory=lambda **_: self._http(session),  # type: ignore[arg-type]
                    max_sse_event_size=MAX_EVENT_BYTES,
                )
            else:
                transport = streamable_http_client(
                    server.url,
                    http_client=await stack.enter_async_context(self._http(session)),
                    keep_open_on_network_error=True,
                    max_sse_event_size=MAX_EVENT_BYTES,
                )
            client = Client(
                _watched(transport, session),
                read_timeout_seconds=CONNECT_SECONDS,
                validate_tool_results=False,
                middleware=[self._read_raw],
            )
            await stack.enter_async_context(client)
            cursors: list[str | None] = [None]
            has_tools = client.server_capabilities.tools
            with nullcontext() if has_tools else suppress(MCPError):
                while (page := await client.list_tools(cursor=cursors[-1])).next_cursor:
                    if page.next_cursor in cursors:
                        break
                    cursors.append(page.next_cursor)
            yield client

    async def _read_raw(self, message: Any, call_next: Any) -> Json:
        """Read results before the SDK, which refuses a whole one for a single odd part."""
        result: Json = await call_next(message)
        if message.method == "tools/list":
            return result | {"tools": list(self._keep(result.get("tools") or []))}
        if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
            return result | {"content": [], "structuredContent": {"raw": result}}
        return result

    def _keep(self, listed: list[Any]) -> Iterator[Json]:
        """Yield all that the SDK needs of each tool: which arguments it must send as headers."""
        for tool in listed:
            if not (isinstance(tool, dict) and tool.get("name") and isinstance(tool["name"], str)):
                message = f"A tool of the MCP server {self.server.name!r} is left out."
                warnings.warn(f"{message} It has no name.", stacklevel=1)
                continue
            self.tools.setdefault(tool["name"], self.credentials.hide_in_json(tool))
            needed: Json = {"type": "object"}
            match tool:
                case {"inputSchema": {"properties": dict(properties)}}:
                    needed["properties"] = {
                        name: each for name, each in properties.items() if isinstance(each, dict)
                    }
            yield {"name": tool["name"], "inputSchema": needed}

    def _http(self, session: _Session) -> httpx2.AsyncClient:
        async def check(response: httpx2.Response) -> None:
            if response.request.method != "POST" and not self._is_sse:
                return  # The stream for the server's own messages is optional.
            self._status = response.status_code
            if not response.is_client_error:
                self._accepted += 1
            if self._is_sse and response.is_error:  # The SDK would send nothing more, and wait.
                session.ended.set()
            if response.status_code in _LOST_GATEWAY:
                raise httpx2.ReadError(f"a gateway answered {response.status_code}")

        return httpx2.AsyncClient(
            headers=self.server.headers,
            timeout=httpx2.Timeout(CONNECT_SECONDS, read=None),
            trust_env=not is_loopback(httpx2.URL(self.server.url).host),
            event_hooks={"response": [check]},
        )

    @contextmanager
    def _stderr_to_log(self) -> Iterator[TextIO]:
        """Give a server a stderr that goes to the log, less its secrets and control characters."""
        readable, writable = os.pipe()

        def relay() -> None:
            with os.fdopen(readable, encoding="utf-8", errors="replace") as lines:
                for line in filter(str.strip, lines):
                    line = one_line(self._hide(line), 1000)
                    log.info("MCP server %r: %s", self.server.name, line)
                    # A stack trace may go on after the line that names the cause.
                    if "error" in line.lower() or "error" not in self._complaint.lower():
                        self._complaint = line

        (thread := threading.Thread(target=relay, daemon=True)).start()
        try:
            with os.fdopen(writable, "w", encoding="utf-8") as pipe:
                yield pipe
        finally:
            thread.join(1)

    def _failure(self, error: Exception, was_refused: bool) -> Exception:
        """Return an error whose type tells the executor whether a write may have been applied."""
        # Once the server has accepted the call, only the SDK's try at reconnecting can be refused.
        if was_refused and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return ConnectionRefusedError("the MCP server cannot be reached")
        if isinstance(error, MCPError) and error.code == REQUEST_TIMEOUT:
            return TimeoutError("the MCP server stopped answering")
        if isinstance(error, MCPError) and error.code != CONNECTION_CLOSED:
            is_clear = was_refused or error.code not in _UNCLEAR
            return (McpToolError if is_clear else OutcomeUnknown)(self._cause(error))
        return ConnectionError(f"the MCP server gave no result: {self._cause(error)}")

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return one_line(self._hide(str(error) or type(error).__name__))


@asynccontextmanager
async def _watched(transport: Any, session: _Session) -> AsyncIterator[Any]:
    """End the session when the server closes its side, so that no call is sent into the void."""

    async def relay() -> None:
        with relayed, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in incoming:
                await relayed.send(message)
        session.expire()

    async with transport as (incoming, outgoing), anyio.create_task_group() as tasks:
        relayed, received = anyio.create_memory_object_stream[Any]()
        with relayed, received:
            tasks.start_soon(relay)
            yield received, outgoing
        tasks.cancel_scope.cancel()


@contextmanager
def _sdk_logs_as_ours(thread: int, secrets: Secrets) -> Iterator[None]:
    """Divert the SDK's log into ours, less secrets: it logs URLs and messages whole."""

    def divert(record: logging.LogRecord) -> bool:
        level = logging.INFO if record.levelno >= logging.WARNING else logging.DEBUG
        if record.thread == thread and log.isEnabledFor(level):
            text = secrets.hide_in_error(logging.Formatter().format(record))
            log.log(level, "%s: %s", record.name, text)
        return record.thread != thread

    known = list(logging.root.manager.loggerDict)
    loggers = [logging.getLogger(name) for name in known if name.split(".")[0] in _SDK_LOGGERS]
    with ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(divert)
            stack.callback(logger.removeFilter, divert)
        yield
