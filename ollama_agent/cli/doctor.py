"""Commands that examine a server and its models: explain and doctor."""

import os.path
import sys
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any, Unpack

import click

from ..errors import DefinitionError
from . import options
from .options import AgentFlags
from .running import first_request
from .terminal import Spinner, note, out, out_json

if TYPE_CHECKING:
    from .._util.effects import Effects
    from ..agent import Agent
    from ..quirks.probe import Probe
    from ..results import Json

_COLORS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command()
@click.argument("subject", metavar="[PROMPT | FIXTURE | FILE | -]", required=False)
@click.option("--step", type=int, metavar="N", help="The step of the fixture [default: 1].")
@options.agent
@options.as_json
def explain(
    subject: str | None, step: int | None, as_json: bool, **flags: Unpack[AgentFlags]
) -> None:
    """Print the prompt as the server renders it, and what was lost.

    Give an agent and a prompt, a fixture, or a request: JSON, a curl command, a log line or a
    Python dict, in a file or on standard input. Nothing is generated.
    """
    from . import diagnose, explanation
    from .loading import build_agent

    agent = build_agent(flags)
    payload = _payload(agent, subject, step, flags)
    ((prompt, losses),) = _with_probe(agent, lambda probe: explanation.explain(probe, payload))
    found = agent.model_info.template if agent.model_info else None
    defects = diagnose.worked_around(found) if found else []
    if as_json:
        out_json({"prompt": prompt, "lost": losses, "worked_around": defects})
        return
    out(prompt)
    out("--- Lost on the way:" if losses else "--- Nothing is lost on the way.", "blue")
    for loss in losses:
        out(f"  {loss}", "yellow")
    if defects:
        out("\n  ".join(["--- This agent works around:", *defects]), "blue")


@click.command()
@options.agent
@options.as_json
def doctor(as_json: bool, **flags: Unpack[AgentFlags]) -> None:
    """Check the server, the model and the size of the tools, with a fix for each finding."""
    from .diagnose import examine
    from .loading import build_agent

    agent = build_agent(flags)
    findings = _with_probe(agent, lambda probe: examine(probe, agent))
    if as_json:
        out_json([finding._asdict() for finding in findings])
    for level, text, fix in () if as_json else findings:
        out(f"{level:<8} {text}", _COLORS[level])
        if fix:
            out(f"{'':<8} {fix}")
    sys.exit(1 if any(finding.level == "error" for finding in findings) else 0)


def _payload(agent: "Agent", subject: str | None, step: int | None, flags: AgentFlags) -> "Json":
    from .._util import jsonio
    from ..recording.store import load

    # Unlike pathlib, os.path does not fail on a prompt that is too long for a file's name.
    is_fixture = step or os.path.isdir(subject or "")  # noqa: PTH112
    if options.names_an_agent(flags) and not is_fixture:
        request: Json = jsonio.decode(first_request(agent.events(subject or "Hello")))
        return request
    if not subject:
        raise DefinitionError("Give a fixture, a file with a request, or an agent and a prompt.")
    request = load(subject).step(step or 1).request() if is_fixture else _lone_request(subject)
    return request | ({"model": agent.model} if flags["model"] else {})


def _lone_request(source: str) -> "Json":
    """Ollama turns a request to `/v1` into one to `/api/chat` before it renders it."""
    from ..payloads.load import load_payload
    from ..recording import endpoints, lone

    payload = load_payload(source)
    request, path = payload.request(), lone.endpoint(payload)
    if not path.startswith("/v1/"):
        return request
    note(f"Read as a request to {path}.")
    return endpoints.as_chat_request(path, request)


def _with_probe(agent: "Agent", work: "Callable[[Probe], Effects[None]]") -> list[Any]:
    """All that `work` yields."""
    from .._util.effects import drive
    from ..quirks.probe import Probe
    from ..wire.host import resolve
    from ..wire.http import Session

    spinner = Spinner()
    spinner.start("loading the model")
    try:
        with closing(Session(resolve(agent.host, agent.headers))) as session:
            return list(drive(work(Probe(session, lambda: agent.timeout))))
    finally:
        spinner.stop()


COMMANDS = [explain, doctor]
