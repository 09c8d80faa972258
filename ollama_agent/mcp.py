"""The tools of MCP servers as ordinary tools. Needs the extra `mcp`."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._util import extras, jsonio
from ._util.text import one_line
from .backends import select
from .errors import DefinitionError
from .recording.store import Fixture, Location, load
from .results import Json
from .tools.tool import Tool

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal
    from mcp import Client

CONNECT_SECONDS = 60


class McpToolError(Exception):
    """The server says that the tool failed."""


@contextmanager
def mcp_tools(
    config: Location | Mapping[str, Any],
    *,
    read_only: Collection[str] = (),
    timeout: float = 60,
    replay: Location | None = None,
) -> Iterator[list[Tool[..., Any]]]:
    """Connect to every server in an `mcpServers` file or mapping, until the block ends.

    A tool is a write unless `read_only` has its name or "SERVER/*": what a server claims of its
    own tools is not trusted. With `replay`, the tools come from that fixture and no server starts.
    """
    player = select.active_scope and select.active_scope.player
    if fixture := load(replay) if replay else player and not player.run_tools and player.fixture:
        yield _recorded(fixture, config)
        return
    extras.require("mcp")
    from anyio.from_thread import start_blocking_portal

    servers, tools = _expand(_servers(config)), []
    # The SDK lives on a loop of its own, so that its tools serve sync and async runs alike.
    with start_blocking_portal() as portal, ExitStack() as connections:
        for name, server in servers.items():
            try:
                connection = portal.wrap_async_context_manager(_connect(server))
                client, listed = connection.__enter__()
            except Exception as error:
                raise DefinitionError(
                    f"Cannot connect to the MCP server {name!r} ({_cause(error)}). "
                    "Check its command or url."
                ) from None
            # Our caller's errors must not pass through the SDK, which would wrap them in groups.
            connections.callback(connection.__exit__, None, None, None)
            for spec in listed:
                writes = _names(name, spec["name"]).isdisjoint(read_only)
                tools.append(
                    _tool(
                        spec | {"server": name},
                        _caller(portal, client, spec["name"]),
                        writes,
                        timeout,
                    )
                )
        if unknown := set(read_only) - {
            name for tool in tools for name in _names(tool.server, tool.name)
        }:
            raise DefinitionError(f"No MCP tool is named {min(unknown)!r}. Give TOOL or SERVER/*.")
        yield tools


def _names(server: str, tool: str) -> set[str]:
    return {tool, f"{server}/{tool}", f"{server}/*"}


def _servers(config: Location | Mapping[str, Any]) -> dict[str, Json]:
    document: Any = config
    if not isinstance(config, Mapping):
        try:
            document = jsonio.decode(jsonio.read(Path(config)))
        except ValueError as error:
            raise DefinitionError(jsonio.unreadable(Path(config), error)) from None
    servers = document.get("mcpServers") if isinstance(document, Mapping) else None
    if not isinstance(servers, Mapping) or not all(
        isinstance(server, Mapping) and server.keys() & {"command", "url"}
        for server in servers.values()
    ):
        raise DefinitionError(
            'The MCP configuration must look like {"mcpServers": {"name": {"command": "..."}}}, '
            'with a "command" or a "url" for each server.'
        )
    return {name: server for name, server in servers.items() if not server.get("disabled")}


def _expand(value: Any) -> Any:
    """Fill in ${NAME}, so that secrets can stay out of the file."""
    if isinstance(value, Mapping):
        return {key: _expand(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item) for item in value]
    try:
        return (
            re.sub(r"\$\{(\w+)\}", lambda m: os.environ[m[1]], value)
            if isinstance(value, str)
            else value
        )
    except KeyError as error:
        raise DefinitionError(
            f"The MCP configuration needs the variable {error}. Set it."
        ) from None


@asynccontextmanager
async def _connect(server: Json) -> AsyncIterator[tuple["Client", list[Json]]]:
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    from .wire.host import is_loopback

    async with AsyncExitStack() as stack:
        transport: Any
        if "command" in server:
            known = ("command", "args", "env", "cwd")
            transport = StdioServerParameters(
                **{key: server[key] for key in known if key in server}
            )
        elif server.get("type") == "sse":
            transport = sse_client(server["url"], headers=server.get("headers"))
        else:
            http = httpx2.AsyncClient(
                headers=server.get("headers"),
                timeout=httpx2.Timeout(CONNECT_SECONDS, read=None),
                trust_env=not is_loopback(httpx2.URL(server["url"]).host),
            )
            transport = streamable_http_client(
                server["url"], http_client=await stack.enter_async_context(http)
            )
        client = await stack.enter_async_context(
            Client(transport, read_timeout_seconds=CONNECT_SECONDS)
        )
        listed, cursor = [], None
        while True:
            page = await client.list_tools(cursor=cursor)
            listed += [
                {
                    "name": t.name,
                    "description": t.description or t.title or t.name,
                    "parameters": t.input_schema,
                }
                for t in page.tools
            ]
            if not (cursor := page.next_cursor):
                break
        yield client, listed


def _caller(portal: "BlockingPortal", client: "Client", name: str) -> Any:
    from mcp import MCPError
    from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

    async def call(**arguments: Any) -> Any:
        try:
            # The tool's own timeout governs, so the SDK's is put out of the way.
            started = portal.start_task_soon(client.call_tool, name, arguments, 24 * 3600)
            result = await asyncio.wrap_future(started)
        except MCPError as error:
            if error.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT):
                # As with any timeout, a write may have been applied.
                raise TimeoutError("the MCP server stopped answering") from error
            raise
        parts = [
            getattr(part, "text", f"[{part.type} content left out]") for part in result.content
        ]
        if result.is_error:
            raise McpToolError("\n".join(parts))
        return "\n".join(parts) if parts else result.structured_content

    return call


def _tool(spec: Json, handler: Any, writes: bool, timeout: float | None) -> Tool[..., Any]:
    tool = Tool.from_schema(spec, handler, writes=writes, timeout=timeout)
    tool.server = spec["server"]
    return tool


def _recorded(fixture: Fixture, config: Location | Mapping[str, Any]) -> list[Tool[..., Any]]:
    def absent(**arguments: Any) -> None:
        raise ConnectionError("no MCP server is connected during replay")

    specs = {spec["name"]: spec for run in fixture.manifest.runs for spec in run.remote_specs()}
    with suppress(DefinitionError):  # Replay does not need the configuration to exist.
        servers = _servers(config)
        specs = {name: spec for name, spec in specs.items() if spec["server"] in servers}
    return [_tool(spec, absent, spec["writes"], None) for spec in specs.values()]


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return one_line(str(error) or type(error).__name__)
