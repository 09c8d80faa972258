"""The tools of MCP servers as ordinary tools. Needs the extra `mcp`.

`config` and `variables` read a configuration file, `connection` talks to the servers, `names`
chooses and names their tools, `schemas` validates calls, and `content` reads results.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._util import extras
from .._util.text import one_line
from ..backends import select
from ..errors import DefinitionError
from ..recording.store import Fixture, Location, load
from ..results import Json
from ..tools.tool import Tool
from . import names, schemas
from .config import McpConfig, Source
from .content import McpToolError
from .names import Listed, Selection

__all__ = ["McpToolError", "mcp_tools"]


@contextmanager
def mcp_tools(
    config: Source,
    *,
    include: Collection[str] = (),
    exclude: Collection[str] = (),
    read_only: Collection[str] = (),
    timeout: float = 60,
    replay: Location | None = None,
) -> Iterator[list[Tool[..., Any]]]:
    """Connect to the servers in an MCP configuration file or mapping, until the block ends.

    A pattern is "TOOL" or "SERVER/TOOL", and either part may have wildcards, as in "github/get_*".

    Args:
        include: Offer only the tools that match one of these patterns. By default, offer all.
        exclude: Leave out the tools that match.
        read_only: The tools that do not write. What a server claims of its tools is not trusted.
        timeout: Seconds that one call may take.
        replay: Take the tools from this fixture, and start no server.
    """
    selection = Selection(*map(names.patterns, (include, exclude, read_only)))
    player = select.active_scope and select.active_scope.player
    if fixture := load(replay) if replay else player and not player.run_tools and player.fixture:
        yield _recorded(fixture, config, selection)
        return
    extras.require("mcp")
    from .connection import connect

    if not timeout > 0:
        raise DefinitionError(f"`timeout` must be above zero, not {timeout!r}.")
    document = McpConfig(config)
    needed = selection.servers(document.names)
    with connect([document.server(name) for name in needed], document.secrets) as connections:
        listed = {Listed(server, name) for server in needed for name in connections[server].tools}
        chosen = [
            each
            for server, connection in connections.items()
            for name in connection.tools
            if selection.has(each := Listed(server, name)) and connection.server.offers(name)
        ]
        offered, tools = names.for_model(chosen), []
        selection.check(listed, offered.values(), set(document.names) - set(needed))
        for each, name in offered.items():
            connection = connections[each.server]
            described = connection.tools[each.name]
            try:
                spec = {
                    "server": each.server,
                    "name": name,
                    "description": _description(described),
                    "parameters": schemas.modernised(described.get("inputSchema")),
                    "writes": not selection.is_read(each, name),
                }
                tools.append(_tool(spec, connection.handler(each.name), timeout))
            except (ValueError, RecursionError) as error:
                warnings.warn(
                    f"The MCP tool {one_line(str(each))} is left out. {one_line(str(error))}",
                    stacklevel=3,
                )
        yield tools


def _description(described: Json) -> str:
    texts = (described.get(key) for key in ("description", "title", "name"))
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


def _tool(spec: Json, handler: Callable[..., Any], timeout: float | None) -> Tool[..., Any]:
    tool = Tool(
        handler,
        functools.partial(schemas.signature, spec["parameters"]),
        name=spec["name"],
        description=spec["description"],
        writes=spec["writes"],
        timeout=timeout,
    )
    tool.server = spec["server"]
    return tool


def _recorded(fixture: Fixture, config: Source, selection: Selection) -> list[Tool[..., Any]]:
    def absent(**arguments: Any) -> None:
        raise ConnectionError("no MCP server is connected during replay")

    specs = {spec["name"]: spec for run in fixture.manifest.runs for spec in run.remote_specs()}
    servers = [spec["server"] for spec in specs.values()]
    with suppress(DefinitionError):  # Replay does not need the configuration to exist.
        servers = McpConfig(config).names
    return [
        _tool(spec, absent, None)
        for spec in specs.values()
        if spec["server"] in servers and selection.had(Listed(spec["server"], spec["name"]))
    ]
