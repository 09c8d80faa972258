"""Commands that talk to a model: run, chat, fork and send."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from ..errors import DefinitionError
from . import options
from .options import PATH, AgentFlags
from .terminal import note, out_bytes

if TYPE_CHECKING:
    from ..agent import Agent, RunOptions
    from ..events import Event
    from ..recording.manifest import RunRecord
    from ..results import Result
    from ..streams import Stream


@click.command()
@click.argument("prompt")
@options.agent
@options.record
@click.option("--dry-run", is_flag=True, help="Print the first payload and send nothing.")
@click.option("--image", multiple=True, type=PATH, metavar="FILE", help="Attach an image.")
@click.option(
    "--tool-choice", metavar="CHOICE", help="none, required or a tool, for the first step."
)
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
    from .loading import build_agent, with_terminal_approval
    from .progress import follow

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


def first_request(events: "Stream[Event, Result]") -> bytes:
    from ..events import Request

    with events:
        return next(event.body for event in events if isinstance(event, Request))


def _streams(flag: bool | None, as_json: bool) -> bool:
    return sys.stdout.isatty() and not as_json if flag is None else flag


@click.command()
@options.agent
@options.record
@click.option(
    "--continue",
    "earlier",
    type=PATH,
    metavar="DIR",
    help="Go on from this recording, and add to it unless --record names another.",
)
def chat(record: Path | None, earlier: Path | None, **flags: Unpack[AgentFlags]) -> None:
    """Hold a conversation.

    Ctrl-C stops a reply, /help lists the commands, and Ctrl-D ends the chat.
    """
    from ..recording.attempts import check_is_latest
    from ..recording.store import load
    from .chat import converse
    from .loading import build_agent, with_terminal_approval

    agent, fixture = with_terminal_approval(build_agent(flags), flags), None
    if earlier:
        check_is_latest(earlier)
        fixture = load(earlier)
        if fixture.top_level and not (flags["model"] or flags["agent"]):
            agent = agent.replace(model=str(fixture.top_level[-1].request().get("model")))
    converse(agent, record or earlier, fixture)


@click.command()
@click.argument("fixture", type=PATH)
@click.option(
    "--at",
    type=click.IntRange(0),
    metavar="N",
    help="The last step to replay [default: all that finished].",
)
@click.option("--prompt", metavar="TEXT", help="Ask this in place of the recorded prompt.")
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
    from ..recording.attempts import check_is_latest
    from ..recording.store import load
    from .loading import build_agent, with_terminal_approval
    from .progress import follow

    recorded = load(fixture)
    recorded.check_has_chat()
    if not options.names_an_agent(flags) and any(
        e.request().get("tools") for e in recorded.exchanges
    ):
        raise DefinitionError("A fixture holds no code. Name the agent to go on with: --agent SPEC")
    if at is None and recorded.outcome == "ok":
        check_is_latest(fixture)  # Or the advice below would lead past that attempt's writes.
        raise DefinitionError(f"{fixture} has finished. Say after which step to go live: --at N")
    agent = with_terminal_approval(build_agent(flags), flags)
    agent, question, asked = repeat_of(recorded.run_at(at), agent)
    start = agent.stream if _streams(stream, as_json) else agent.events
    asked |= {"fork": fixture, "at": at, "record": record, "run_tools": run_tools}
    follow(start(prompt or question, **asked), agent.model, as_json)


def repeat_of(recorded: "RunRecord", agent: "Agent") -> tuple["Agent", str, "RunOptions"]:
    """The agent, prompt and options that ask again what a recorded run asked."""
    import base64
    import json

    images = [base64.b64decode(image) for image in recorded.question.get("images") or ()]
    asked: RunOptions = {
        "history": recorded.history,
        "images": images,
        "tool_choice": recorded.tool_choice,
    }
    if recorded.format and not agent.format:
        agent = agent.replace(format=json.loads(recorded.format))
    return agent, recorded.question.get("content") or "", asked


@click.command()
@click.argument("payload", type=click.Path(path_type=Path, allow_dash=True))
@click.option("--model", metavar="NAME", help="Override the payload's.")
@options.server
@options.record
@options.as_json
def send(
    payload: Path,
    model: str | None,
    host: str | None,
    header: tuple[str, ...],
    timeout: float | None,
    record: Path | None,
    as_json: bool,
) -> None:
    """Post a payload as it is, and print the response.

    PAYLOAD is a file, or - for standard input, with JSON, a curl command, a log line or a Python
    dict. With --json, a streamed response is merged into one object.
    """
    from .._util import jsonio
    from ..payloads.load import load_payload
    from .loading import build_client

    given = load_payload(payload)
    if given.endpoint not in ("", "/api/chat"):
        raise DefinitionError(
            f"{given.name} is a request to {given.endpoint}, and `send` posts only to /api/chat."
        )
    if given.form:
        note(f"Sending the JSON from {given.form}. No address or header in it is used.")
    body = jsonio.encode(given.request() | {"model": model}) if model else given.body
    chunks = build_client(host, header, timeout).stream(body, record=record)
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


COMMANDS = [run, chat, fork, send]
