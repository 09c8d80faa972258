"""The tools of MCP servers as ordinary tools. Needs the extra `mcp`.

`config` reads a configuration file, `connection` talks to the servers, `names`
chooses and names their tools, `schemas` validates calls, and `content` reads results.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import backends
from .._util import extras
from .._util.jsonio import fields
from .._util.text import one_line
from ..errors import DefinitionError
from ..recording.fixture import Fixture
from ..recording.store import Location, load
from ..results import Json
from ..tools.tool import Tool
from . import names, schemas
from .config import ConfigSource, McpConfig
from .content import McpToolError
from .names import Listed, Selection

__all__ = ["McpToolError", "mcp_tools"]


@contextmanager
def mcp_tools(
    config: ConfigSource,
    *,
    include: Collection[str] = (),
    exclude: Collection[str] = (),
    read_only: Collection[str] = (),
    repeatable: Collection[str] = (),
    timeout: float | None = 60,
    replay: Location | None = None,
) -> Iterator[list[Tool[..., Any]]]:
    """Connect to the servers in an MCP configuration file or mapping, until the block ends.

    A pattern is "TOOL" or "SERVER/TOOL", and either part may have wildcards, as in "github/get_*".

    Args:
        include: Offer only the tools that match one of these patterns. By default, offer all.
        exclude: Leave out the tools that match.
        read_only: The tools that do not write. What a server claims of its tools is not trusted.
        repeatable: The tools that may be given the same call again in one run.
        timeout: Seconds that one call may take.
        replay: Take the tools from this fixture, and start no server.
    """
    selection = Selection(*map(names.patterns, (include, exclude, read_only, repeatable)))
    player = backends.active_scope and backends.active_scope.player()
    if fixture := load(replay) if replay else player and not player.run_tools and player.fixture:
        yield _recorded(fixture, config, selection)
        return
    extras.require("mcp")
    from .connection import connect

    if timeout is not None and timeout <= 0:
        raise DefinitionError(f"`timeout` must be above zero, not {timeout!r}.")
    document = McpConfig(config)
    needed = selection.servers(document.names)
    with connect([document.server(name) for name in needed]) as connections:
        listed = [Listed(server, name) for server in needed for name in connections[server].tools]
        enabled = (each for each in listed if connections[each.server].server.offers(each.name))
        offered = names.for_model(list(filter(selection.has, enabled)))
        tools = []
        selection.check(listed, offered.values(), set(document.names) - set(needed))
        for each, name in offered.items():
            connection = connections[each.server]
            listing = connection.tools[each.name]
            spec = {"server": each.server, "name": name, **selection.options(each, name)}
            try:
                handler = connection.handler(each.name, bool(spec["writes"]))
                tools.append(_tool(spec | _described(listing), handler, timeout))
                tools[-1].secrets = connection.credentials
                hints = fields(listing.get("annotations"))
                tools[-1].is_idempotent = True in map(hints.get, ("readOnlyHint", "idempotentHint"))
            except Exception as error:  # Whatever one schema holds, the other tools stay.
                warnings.warn(
                    f"The MCP tool {one_line(str(each))} is left out. {one_line(str(error))}",
                    stacklevel=3,
                )
        yield tools


def _described(listing: Json) -> Json:
    texts = (listing.get(key) for key in ("description", "title", "name"))
    return {
        "description": next((text for text in texts if isinstance(text, str) and text.strip()), ""),
        "parameters": schemas.modernised(listing.get("inputSchema")),
    }


def _tool(spec: Json, handler: Callable[..., Any], timeout: float | None) -> Tool[..., Any]:
    tool = Tool(
        handler,
        functools.partial(schemas.signature, spec["parameters"]),
        name=spec["name"],
        description=spec["description"],
        writes=spec["writes"],
        repeatable=spec["repeatable"],
        timeout=timeout,
    )
    tool.server = spec["server"]
    return tool


def _recorded(fixture: Fixture, config: ConfigSource, selection: Selection) -> list[Tool[..., Any]]:
    def absent(**arguments: Any) -> None:
        raise ConnectionError("no MCP server is connected during replay")

    specs = {spec["name"]: spec for part in fixture.parts for spec in part.record.remote_specs()}
    servers = [spec["server"] for spec in specs.values()]
    with suppress(DefinitionError):  # Replay does not need the configuration to exist.
        servers = McpConfig(config).names
    return [
        _tool(spec, absent, None)
        for spec in specs.values()
        if spec["server"] in servers and selection.had(Listed(spec["server"], spec["name"]))
    ]
