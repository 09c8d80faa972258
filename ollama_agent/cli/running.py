"""Commands that talk to a model: run, fork and send."""

import sys
from pathlib import Path
from typing import Unpack

import click

from .._util import jsonio
from ..agent import Agent
from ..calling.modes import offered_tools
from ..errors import DefinitionError
from ..events import Event, Request
from ..formats.endpoints import CHAT, endpoint_in
from ..formats.payloads import load_payload
from ..recording.fixture import Turn
from ..recording.folder import check_is_latest
from ..recording.store import load
from ..results import Result
from ..runs import RunOptions, options_from, secrets_of
from ..streams import Stream
from . import options
from .console import follow
from .loading import build_agent, build_client, parse_options, with_terminal_approval
from .options import PATH, AgentFlags, ServerFlags, option
from .terminal import note, out_bytes


@options.command()
@click.argument("prompt")
@options.agent
@options.record
@option("--dry-run", "Print the first payload and send nothing.")
@option("--image FILE", "Attach an image.", multiple=True, type=PATH)
@option("--tool-choice CHOICE", "none, required or a tool, for the first step.")
@options.stream
@options.as_json
def run(
    prompt: str,
    record: Path | None,
    dry_run: bool,
    image: tuple[Path, ...],
    tool_choice: str | None,
    stream: bool | None,
    as_json: bool,
    **flags: Unpack[AgentFlags],
) -> None:
    """Ask an agent one question.

    PROMPT may be - for standard input.
    """
    agent = with_terminal_approval(build_agent(flags), flags)
    prompt = sys.stdin.read() if prompt == "-" else prompt
    asked: RunOptions = {
        "images": image,
        "tool_choice": tool_choice,
        "record": None if dry_run else record,
    }
    start = agent.stream if _streams(stream, as_json) else agent.events
    if dry_run:
        out_bytes(first_request(start(prompt, **asked)))
        if agent.adapt and agent.tools and not (agent.model_info and agent.model_info.template):
            note("The server could not be asked about the template, so this payload is unadjusted.")
        return
    follow(start(prompt, **asked), agent.model, as_json)
    if record:
        note(f"Recorded in {record}")


def first_request(events: Stream[Event, Result]) -> bytes:
    """Return the body of a run's first request, and stop the run before it is sent."""
    with events:
        return next(event.body for event in events if isinstance(event, Request))


def _streams(flag: bool | None, as_json: bool) -> bool:
    return sys.stdout.isatty() and not as_json if flag is None else flag


@options.command()
@click.argument("fixture", type=PATH)
@option("--at N", "The last step to replay [default: all that finished].", type=click.IntRange(0))
@option("--prompt TEXT", "Ask this in place of the recorded prompt.")
@options.agent
@options.record
@options.run_tools
@options.stream
@options.as_json
def fork(
    fixture: Path,
    at: int | None,
    prompt: str | None,
    record: Path | None,
    run_tools: bool,
    stream: bool | None,
    as_json: bool,
    **flags: Unpack[AgentFlags],
) -> None:
    """Replay up to a step, then go on live; or resume a killed run."""
    recorded = load(fixture)
    recorded.check_has_chat()
    if not options.names_an_agent(flags) and any(
        offered_tools(s.request()) for s in recorded.steps
    ):
        raise DefinitionError("A fixture holds no code. Name the agent to go on with: --agent SPEC")
    if at is None and recorded.outcome == "ok":
        check_is_latest(fixture)  # Or the advice below would lead past that attempt's writes.
        raise DefinitionError(f"{fixture} has finished. Say after which step to go live: --at N")
    agent = with_terminal_approval(build_agent(flags), flags)
    turn = load(fixture, secrets_of(agent)).turn_at(at)
    agent, asked = repeat_of(turn, agent, flags)
    start = agent.stream if _streams(stream, as_json) else agent.events
    asked |= {"fork": fixture, "at": at, "record": record, "run_tools": run_tools}
    follow(start(prompt or turn.prompt, **asked), agent.model, as_json)


def repeat_of(turn: Turn, agent: Agent, flags: AgentFlags) -> tuple[Agent, RunOptions]:
    """Return the agent and the options with which a recorded turn is asked again."""
    asked = turn.asked
    if turn.format and not agent.format:
        agent = agent.replace(format=turn.format)
    if asked.settings.get("drop_old_turns"):  # A chat sets this, whatever its agent says.
        agent = agent.replace(drop_old_turns=True)
    if not flags["calling"] and agent.calling == "auto":
        agent = agent.replace(calling=asked.settings.get("calling", "auto"))
    again = options_from(asked.run_settings)
    again |= {"history": asked.history, "images": turn.images}
    again["options"] = asked.options | parse_options(flags)
    return agent, again


@options.command()
@click.argument("payload", type=click.Path(path_type=Path, allow_dash=True))
@option("--model NAME", "Override the payload's.")
@options.server
@options.record
@options.as_json
def send(
    payload: Path,
    model: str | None,
    record: Path | None,
    as_json: bool,
    **flags: Unpack[ServerFlags],
) -> None:
    """Post a payload as it is, and print the response.

    PAYLOAD is a file, or - for standard input, with JSON, a curl command, a log line or a Python
    dict. With --json, a streamed response is merged into one object.
    """
    given = load_payload(payload)
    named = [endpoint_in(a) or a for a in given.addresses if endpoint_in(a) or "/api/" in a]
    if named and CHAT not in named:
        raise DefinitionError(
            f"{given.name} is a request to {named[0]}, and `send` posts only to {CHAT}."
        )
    if given.form:
        note(f"Sending the JSON from {given.form}. No address or header in it is used.")
    body = jsonio.encode(given.request() | {"model": model}) if model else given.body
    chunks = build_client(flags).stream(body, record=record)
    printed = 0
    try:
        with chunks:
            for _ in chunks:
                reply = chunks.so_far
                if reply.streamed and not as_json and len(reply.parts) > printed:
                    out_bytes(b"".join(reply.parts[printed:]))
                    printed = len(reply.parts)
    finally:
        reply = chunks.so_far
        if len(reply.parts) > printed:
            out_bytes(jsonio.encode(reply.merged()) if as_json else b"".join(reply.parts[printed:]))
    if reply.is_cut_off:
        note("warning: the reply was cut off (done_reason is length).", "yellow")
