"""The show command."""

from pathlib import Path

import click

from ..errors import FixtureError
from ..payloads import STDIN, load_payload
from ..payloads.curl import as_command
from ..recording import lone
from ..recording.endpoints import request_suffix
from ..recording.fixture import Step
from ..recording.store import load
from ..recording.timeline import request_timeline, timeline
from ..wire.host import resolve
from . import options
from .options import PATH, option
from .terminal import note, out_bytes, out_json
from .timeline_report import print_request, print_timeline


@options.command()
@click.argument("source", metavar="FIXTURE | PAYLOAD", type=PATH)
@option("--step N", "Only this step.", type=int)
@option("--full", "Do not shorten long texts.")
@option("--raw", "Print the exact requests and responses.")
@option("--curl", "Print the requests as curl commands.")
@option("--host URL", "The server that --curl names [default: OLLAMA_HOST].")
@options.as_json
def show(
    source: Path,
    step: int | None,
    full: bool,
    raw: bool,
    curl: bool,
    host: str | None,
    as_json: bool,
) -> None:
    """Print a fixture as a timeline, or print one request or response.

    PAYLOAD is a file, or - for standard input, with JSON, a curl command, a log line or a Python
    dict.
    """
    if curl and (raw or as_json):
        raise click.UsageError("--curl goes with neither --raw nor --json.")
    is_lone = source == STDIN or (source.exists() and not source.is_dir())
    fixture = lone.as_fixture(load_payload(source)) if is_lone else load(source)
    is_request = is_lone and not fixture.steps[0].is_finished
    chosen = fixture.steps if step is None else [fixture.step(step)]
    if curl:
        if is_lone and not is_request:
            raise FixtureError(f"{fixture.path} is a response. --curl needs a request.")
        _print_commands(chosen, host)
    elif raw:
        for each in chosen:
            if is_request or not is_lone:
                _print_body(f"step {each.number} request", each.request_body)
            if not is_request:
                _print_body(f"step {each.number} response", each.response_body)
    elif is_request:
        (out_json if as_json else print_request)(request_timeline(fixture))
    else:
        shown = timeline(fixture)
        shown["steps"] = [shown["steps"][each.number - 1] for each in chosen]
        if as_json:
            out_json(shown)
        else:
            print_timeline(shown, full=full)


def _print_body(title: str, body: bytes) -> None:
    note(title)
    out_bytes(body if body.endswith(b"\n") else body + b"\n")


def _print_commands(steps: list[Step], host: str | None) -> None:
    for each in steps:
        path = each.entry.path
        if request_suffix(path) != "json":
            raise FixtureError(f"Step {each.number} sent a form. Choose another with --step.")
        command = as_command(resolve(host).url + path, each.request_body)
        _print_body(f"step {each.number}", command.encode())
