"""The `serve` command."""

import os
import re
from pathlib import Path
from typing import Unpack

import click

from .. import examples
from .._util import extras
from ..errors import DefinitionError
from ..wire.host import is_loopback
from . import loading, options
from .options import AgentFlags, option
from .terminal import note


@options.command()
@options.agent
@options.listening(8000)
@option("--token TEXT", "Require this bearer token.", envvar="OLLAMA_AGENT_TOKEN", show_envvar=True)
@option("--rate-limit N/UNIT", "For each client, such as 30/hour; or none.")
@option("--origin URL", "The public origin, behind a reverse proxy on this machine.")
@option(
    "--fixtures DIR",
    "Also browse the fixtures under this folder.",
    type=click.Path(path_type=Path, exists=True, file_okay=False),
)
def serve(
    bind: str,
    port: int,
    token: str | None,
    rate_limit: str | None,
    origin: str | None,
    fixtures: Path | None,
    **flags: Unpack[AgentFlags],
) -> None:
    """Serve an agent, or the examples, as a web page and an HTTP API.

    The variable PATH_PREFIX mounts everything under a prefix.
    """
    extras.require("serve")
    from ..serve import api, guard, listen

    is_local = is_loopback(bind)
    if origin and not re.fullmatch(r"https?://[^/]+/?", origin):
        raise DefinitionError("Write --origin like https://bots.example, with no path.")
    is_public = origin is not None or not is_local
    if is_public and not token:
        raise DefinitionError(
            f"Serving at {origin or bind} needs a token. Set OLLAMA_AGENT_TOKEN or --token."
        )
    if options.names_an_agent(flags) or flags["system"]:
        agents = {"agent": loading.build_agent(flags)}
    else:
        agents = {
            name: loading.customise(examples.example(name), flags) for name in examples.AGENTS
        }
        loading.check_allowed(flags, agents.values())
    prefix = f"/{os.environ.get('PATH_PREFIX', '').strip('/')}".rstrip("/")
    rate = guard.RateLimit.parse(rate_limit or ("30/hour" if is_public else "none"))
    app = api.create(
        agents, guard.Policy(is_local, token, origin, rate), flags["allow"], fixtures, prefix
    )
    listen.log_to_stderr()
    with listen.bound(bind, port) as socket:
        note(f"Serving {', '.join(agents)} at {listen.url(socket)}{prefix}/")
        listen.run(app, socket, is_proxied=origin is not None)
