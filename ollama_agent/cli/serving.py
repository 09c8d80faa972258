"""The commands that listen or take in other clients' traffic: serve, proxy and import."""

import os
import re
from collections import Counter
from pathlib import Path
from socket import socket
from typing import Unpack

import click

from .. import examples
from .._util import extras
from .._util.text import plural
from ..errors import DefinitionError
from ..recording.manifest import Entry
from ..recording.recorder import Recorder
from ..recording.rules import Rule
from ..wire.host import is_loopback, resolve
from ..wire.http import SILENCE_SECONDS
from . import loading, options
from .options import PATH, AgentFlags, ServerFlags, option, parse_headers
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
    from .._util import asgi
    from ..serve import create_app, guard

    is_local = is_loopback(bind)
    if origin and not re.fullmatch(r"https?://[^/]+/?", origin):
        raise DefinitionError("Write --origin like https://bots.example, with no path.")
    is_public = origin is not None or not is_local
    if is_public and not token:
        raise DefinitionError(
            f"Serving at {origin or bind} needs a token. Set OLLAMA_AGENT_TOKEN or --token."
        )
    if options.names_an_agent(flags) or flags["system"]:
        agents = {loading.name_of(flags["agent"] or "agent"): loading.build_agent(flags)}
    else:
        agents = {
            name: loading.customise(examples.example(name), flags) for name in examples.AGENTS
        }
        loading.check_allowed(flags, agents.values())
    prefix = f"/{os.environ.get('PATH_PREFIX', '').strip('/')}".rstrip("/")
    rate = guard.RateLimit.parse(rate_limit or ("30/hour" if is_public else "none"))
    app = create_app(
        agents, guard.Policy(is_local, token, origin, rate), flags["allow"], fixtures, prefix
    )
    asgi.log_to_stderr()
    with asgi.bound(bind, port) as socket:
        note(f"Serving {', '.join(agents)} at {asgi.url(socket)}{prefix}/")
        asgi.run(app, socket, is_proxied=origin is not None)


@options.command()
@option(
    "--record DIR",
    "Pass everything to Ollama, and record the requests that run a model here.",
    type=PATH,
)
@option("--replay DIR", "Be an offline Ollama that answers from this fixture.", type=PATH)
@options.server
@options.listening(11435)
@options.ignoring
def proxy(
    record: Path | None,
    replay: Path | None,
    bind: str,
    port: int,
    ignore: list[Rule],
    **flags: Unpack[ServerFlags],
) -> None:
    """Record or replay for any Ollama, OpenAI or Anthropic client, in any language."""
    if (record is None) == (replay is None):
        raise click.UsageError("Give either --record DIR or --replay DIR.")
    extras.require("serve")
    from .._util import asgi
    from ..proxy import like_ollama
    from ..proxy.replay import replaying

    with asgi.bound(bind, port) as listener:
        if replay:
            app = replaying(replay, ignore)
            note(f"Replaying {replay}. {_how_to_connect(asgi.url(listener))}")
            asgi.run(like_ollama(app, is_loopback(bind)), listener)
        elif record:
            _record(record, flags, bind, listener)


def _record(folder: Path, flags: ServerFlags, bind: str, listener: socket) -> None:
    from .._util import asgi
    from ..proxy import like_ollama
    from ..proxy.record import RecordingProxy

    upstream = resolve(flags["host"], parse_headers(flags["header"]))
    if upstream.headers and not is_loopback(bind):
        raise DefinitionError(
            f"On {bind}, the proxy would lend your credentials to anyone. "
            "Have clients send their own."
        )
    if upstream.is_loopback and upstream.url.endswith(f":{listener.getsockname()[1]}"):
        raise DefinitionError("The proxy would call itself. Give the real Ollama with --host.")
    with Recorder(folder, secrets=upstream.secrets) as recorder:
        app = RecordingProxy(recorder, upstream, flags["timeout"] or SILENCE_SECONDS)
        note(f"Recording {upstream.url} into {folder}. {_how_to_connect(asgi.url(listener))}")
        asgi.run(like_ollama(app, is_loopback(bind)), listener)
        # One good reply makes a good fixture: clients also ask for things that fail.
        recorder.close("ok" if app.answered else None)
    if total := app.recorded.total():
        note(f"Recorded {plural(total, 'exchange')} in {recorder.path}: {_counts(app.recorded)}.")
        _note_failures(total - app.answered)
        if app.reporter.count:
            note(f"{plural(app.reporter.count, 'finding')}: `show` lists them again.", "yellow")
        note("To check the prompt that the model got, give the folder and a --step to `explain`.")
    else:
        note("Recorded no exchange: no request that runs a model came.", "yellow")
    if app.unrecorded:
        note(f"Passed on, but not recorded: {_counts(app.unrecorded)}.", "yellow")
    _note_earlier_fixture(folder, recorder)


def _note_failures(count: int) -> None:
    if count:
        note(
            f"{count:,} of them got an error or no complete reply. `show` has the cause.", "yellow"
        )


def _note_earlier_fixture(folder: Path, recorder: Recorder) -> None:
    if recorder.path != folder.resolve():
        note(f"No request succeeded, so the earlier fixture in {folder} is untouched.", "yellow")
    elif recorder.is_unchanged:
        note("The earlier fixture says the same, so its files are untouched.")


def _how_to_connect(url: str) -> str:
    return f"Use the base URL {url}/v1, or OLLAMA_HOST={url}"


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} x {name}" for name, count in counts.most_common())


@options.command("import")
@click.argument("cassette", type=PATH)
@click.argument("fixture", type=PATH)
def import_(cassette: Path, fixture: Path) -> None:
    """Turn a vcrpy or Ruby VCR cassette, in YAML or JSON, into a fixture."""
    extras.require("import")
    from ..formats.cassettes import read_cassette

    exchanges, left_out = read_cassette(cassette)
    with Recorder(fixture) as recorder:
        for path, request, reply in exchanges:
            number = recorder.add_request(request, Entry(path=path))
            recorder.add_response(number, reply)
        recorder.close("ok")
    imported = Counter(exchange.path for exchange in exchanges)
    failed = len([exchange for exchange in exchanges if exchange.reply.fault()])
    others = f", leaving out {plural(left_out.total(), 'request')}" if left_out else ""
    total = plural(imported.total(), "exchange")
    note(f"Imported {total} into {fixture}{others}.\nKept: {_counts(imported)}.")
    _note_failures(failed)
    if left_out:
        note(f"Left out: {_counts(left_out)}.", "yellow")
