"""Talk to MCP servers through the SDK. No other module imports it."""

import asyncio
import functools
import logging
import os
import threading
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, TextIO

import httpcore2  # noqa: F401  So that its loggers exist when we look for them.
import httpx2
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import (
    CONNECTION_CLOSED,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    PARSE_ERROR,
    REQUEST_TIMEOUT,
)

from .._util import log, secrets
from .._util.text import one_line
from ..errors import DefinitionError, OutcomeUnknown
from ..results import Json
from ..tools.calls import as_text
from ..wire.host import is_loopback
from . import content
from .config import ServerEntry
from .content import McpToolError

CONNECT_SECONDS = 60
_SDK_LOGGERS = ("mcp", "client", "httpx2", "httpcore2")
_NOT_STREAMABLE = (400, 404, 405)
"""How a server that has only the older SSE transport answers a POST."""
_LOST_GATEWAY = (502, 504)
_UNCLEAR = (PARSE_ERROR, INVALID_REQUEST, INTERNAL_ERROR)
"""The SDK makes up errors with these codes for a reply that it cannot read."""

Hide = Callable[[str], str]
"""Takes the secrets out of an error's text."""


@contextmanager
def connect(servers: list[ServerEntry], hide: Hide) -> Iterator[dict[str, "Connection"]]:
    # The SDK lives on a loop of its own, so that its tools serve sync and async runs alike.
    with start_blocking_portal() as portal, ExitStack() as stack:
        stack.enter_context(_sdk_logs_as_ours(portal.call(threading.get_ident), hide))
        connections = {server.name: Connection(server, portal, hide) for server in servers}
        for connection in connections.values():
            connection.open(stack)
        yield connections


class Connection:
    """One server. `tools` holds what it lists, by name."""

    def __init__(self, server: ServerEntry, portal: BlockingPortal, hide: Hide) -> None:
        self.server = server
        self.tools: dict[str, Json] = {}
        self._portal = portal
        self._hide = hide
        self._client: Client
        self._status = 0
        self._accepted = 0
        """How many HTTP responses were no 4xx."""
        self._complaint = ""

    def open(self, stack: ExitStack) -> None:
        """Connect and list the tools. `stack` disconnects."""
        failure = self._try(stack, is_sse=self.server.type == "sse")
        is_in_doubt = self.server.type != "sse" and self._status in _NOT_STREAMABLE
        if failure and (not is_in_doubt or self._try(stack, is_sse=True)):
            raise DefinitionError(
                f"Cannot connect to the MCP server {self.server.name!r} ({failure}). "
                f"Check its {'command' if self.server.command else 'url and headers'}."
            )

    def handler(self, name: str) -> Callable[..., Any]:
        """Return a function that calls this tool."""

        async def call(**arguments: Any) -> Any:
            accepted = self._accepted
            try:
                # The tool's own timeout governs, so the SDK's is put out of the way.
                started = self._portal.start_task_soon(
                    self._client.call_tool, name, arguments, 24 * 3600
                )
                result = await asyncio.wrap_future(started)
            except Exception as error:
                failure = self._failure(error, bool(self.server.url) and accepted == self._accepted)
            else:
                output = content.output(raw := result.structured_content["raw"])
                if not result.is_error:
                    return content.with_images(_without_secrets(output), raw)
                failure = McpToolError(self._hide(as_text(output or "")))
            raise failure  # Outside `except`, so that it carries no error that holds a secret.

        return call

    def _try(self, stack: ExitStack, is_sse: bool) -> str:
        """Return why it failed, if it did."""
        session = self._portal.wrap_async_context_manager(self._session(is_sse))
        try:
            self._client = session.__enter__()
        except Exception as error:
            status = f"HTTP {self._status}" if self._status >= 400 else ""
            return "; ".join(filter(None, (status, self._cause(error), self._complaint)))

        @stack.callback
        def close() -> None:
            # Our caller's errors must not pass through the SDK, which would wrap them in groups.
            try:
                session.__exit__(None, None, None)
            except Exception as error:
                log.warning("MCP server %r ended badly: %s", self.server.name, self._cause(error))

        return ""

    @asynccontextmanager
    async def _session(self, is_sse: bool) -> AsyncIterator[Client]:
        server = self.server
        async with AsyncExitStack() as stack:
            transport: Any
            if server.command:
                process = StdioServerParameters.model_validate(
                    server.model_dump(include={"command", "args", "env"})
                    | {"cwd": server.cwd or None}
                )
                transport = stdio_client(process, stack.enter_context(self._stderr_to_log()))
            elif is_sse:
                transport = sse_client(server.url, httpx_client_factory=self._http)
            else:
                http = await stack.enter_async_context(self._http())
                transport = streamable_http_client(
                    server.url, http_client=http, keep_open_on_network_error=True
                )
            client = Client(
                transport,
                read_timeout_seconds=CONNECT_SECONDS,
                validate_tool_results=False,
                middleware=[self._read_raw],
            )
            await stack.enter_async_context(client)
            cursors: list[str | None] = [None]
            with suppress(*([] if client.server_capabilities.tools else [MCPError])):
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
            self.tools.setdefault(tool["name"], _without_secrets(tool))
            needed: Json = {"type": "object"}
            match tool:
                case {"inputSchema": {"properties": dict(properties)}}:
                    needed["properties"] = {
                        name: each for name, each in properties.items() if isinstance(each, dict)
                    }
            yield {"name": tool["name"], "inputSchema": needed}

    def _http(self, *defaults: Any, **more_defaults: Any) -> httpx2.AsyncClient:
        async def check(response: httpx2.Response) -> None:
            self._status = response.status_code
            self._accepted += not response.is_client_error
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
        if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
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


def _without_secrets(value: Any) -> Any:
    return content.map_strings(value, functools.partial(secrets.hide, names=secrets.known()))


@contextmanager
def _sdk_logs_as_ours(thread: int, hide: Hide) -> Iterator[None]:
    """Divert the SDK's log into ours, less secrets: it logs URLs and messages whole."""

    def divert(record: logging.LogRecord) -> bool:
        level = logging.INFO if record.levelno >= logging.WARNING else logging.DEBUG
        if record.thread == thread and log.isEnabledFor(level):
            log.log(level, "%s: %s", record.name, hide(logging.Formatter().format(record)))
        return record.thread != thread

    known = list(logging.root.manager.loggerDict)
    loggers = [logging.getLogger(name) for name in known if name.split(".")[0] in _SDK_LOGGERS]
    with ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(divert)
            stack.callback(logger.removeFilter, divert)
        yield
