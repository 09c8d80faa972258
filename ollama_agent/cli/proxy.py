"""Commands for other clients' traffic: proxy and import."""

import re
from pathlib import Path

import click

from .._util.text import plural
from ..errors import DefinitionError
from . import options
from .options import PATH
from .terminal import note


@click.command()
@click.option(
    "--record", type=PATH, metavar="DIR", help="Pass everything to Ollama, and record chats here."
)
@click.option(
    "--replay",
    type=PATH,
    metavar="DIR",
    help="Be an offline Ollama that answers from this fixture.",
)
@options.server
@options.listening(11435)
@options.ignoring
def proxy(
    record: Path | None,
    replay: Path | None,
    host: str | None,
    header: tuple[str, ...],
    timeout: float | None,
    bind: str,
    port: int,
    ignore: tuple[str, ...],
    ignore_pattern: list[re.Pattern[str]],
) -> None:
    """Record or replay for any Ollama client, in any language."""
    if (record is None) == (replay is None):
        raise click.UsageError("Give either --record DIR or --replay DIR.")
    from .._util import extras
    from ..loop.config import Config
    from ..wire.host import is_loopback, resolve
    from .loading import parse_headers

    extras.require("serve")
    from ..proxy.guard import like_ollama
    from ..proxy.record import recording
    from ..proxy.replay import create
    from ..serve import listen

    with listen.bound(bind, port) as socket:
        url = listen.url(socket)
        if replay:
            app = create(replay, [*ignore, *ignore_pattern])
            note(f"Replaying {replay}. Use OLLAMA_HOST={url}")
            listen.run(like_ollama(app, is_loopback(bind)), socket)
        elif record:
            upstream = resolve(host, parse_headers(header))
            if upstream.headers and not is_loopback(bind):
                raise DefinitionError(
                    f"On {bind}, the proxy would lend your credentials to anyone. "
                    "Have clients send their own."
                )
            if upstream.is_loopback and upstream.url.endswith(f":{socket.getsockname()[1]}"):
                raise DefinitionError(
                    "The proxy would call itself. Give the real Ollama with --host."
                )
            with recording(record, upstream, timeout or Config.timeout) as (app, recorder):
                note(f"Recording {upstream.url} into {record}. Use OLLAMA_HOST={url}")
                listen.run(like_ollama(app, is_loopback(bind)), socket)
            note(f"Recorded in {recorder.path}")


@click.command("import")
@click.argument("cassette", type=PATH)
@click.argument("fixture", type=PATH)
def import_(cassette: Path, fixture: Path) -> None:
    """Turn a vcrpy or Ruby VCR cassette into a fixture."""
    from .._util import extras

    extras.require("import")
    from ..recording.vcr import import_cassette

    imported, skipped = import_cassette(cassette, fixture)
    left_out = f", leaving out {plural(skipped, 'request')} to other paths" if skipped else ""
    note(f"Imported {plural(imported, 'exchange')} into {fixture}{left_out}.")


COMMANDS = [proxy, import_]
