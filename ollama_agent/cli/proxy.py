"""Commands for other clients' traffic: proxy and import."""

from collections import Counter
from pathlib import Path
from socket import socket
from typing import Unpack

import click

from .._util import extras
from .._util.text import plural
from ..errors import DefinitionError
from ..recording.jsondiff import Rule
from ..recording.recorder import Recorder
from ..wire.host import is_loopback, resolve
from ..wire.http import SILENCE_SECONDS
from . import options
from .options import PATH, ServerFlags, option, parse_headers
from .terminal import note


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
    from ..proxy.guard import like_ollama
    from ..proxy.replay import replaying
    from ..serve import listen

    with listen.bound(bind, port) as listener:
        if replay:
            app = replaying(replay, ignore)
            note(f"Replaying {replay}. {_how_to_connect(listen.url(listener))}")
            listen.run(like_ollama(app, is_loopback(bind)), listener)
        elif record:
            _record(record, flags, bind, listener)


def _record(folder: Path, flags: ServerFlags, bind: str, listener: socket) -> None:
    from ..proxy.guard import like_ollama
    from ..proxy.record import RecordingProxy
    from ..serve import listen

    upstream = resolve(flags["host"], parse_headers(flags["header"]))
    if upstream.headers and not is_loopback(bind):
        raise DefinitionError(
            f"On {bind}, the proxy would lend your credentials to anyone. "
            "Have clients send their own."
        )
    if upstream.is_loopback and upstream.url.endswith(f":{listener.getsockname()[1]}"):
        raise DefinitionError("The proxy would call itself. Give the real Ollama with --host.")
    with Recorder(folder) as recorder:
        app = RecordingProxy(recorder, upstream, flags["timeout"] or SILENCE_SECONDS)
        note(f"Recording {upstream.url} into {folder}. {_how_to_connect(listen.url(listener))}")
        listen.run(like_ollama(app, is_loopback(bind)), listener)
        # One good reply makes a good fixture: clients also ask for things that fail.
        recorder.close("ok" if app.answered else None)
    if total := app.recorded.total():
        note(f"Recorded {plural(total, 'exchange')} in {recorder.path}: {_counts(app.recorded)}.")
        _note_failures(total - app.answered)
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
    from ..recording.vcr import import_cassette

    imported, failed, left_out = import_cassette(cassette, fixture)
    others = f", leaving out {plural(left_out.total(), 'request')}" if left_out else ""
    total = plural(imported.total(), "exchange")
    note(f"Imported {total} into {fixture}{others}.\nKept: {_counts(imported)}.")
    _note_failures(failed)
    if left_out:
        note(f"Left out: {_counts(left_out)}.", "yellow")
