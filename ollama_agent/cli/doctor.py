"""Commands that examine a server and its models: explain and doctor."""

import os.path
import sys
from typing import Unpack

import click

from ..errors import DefinitionError
from . import options
from .options import AgentFlags
from .running import first_request
from .terminal import out, out_json


@click.command()
@click.argument("subject", metavar="[PROMPT | FIXTURE]", required=False)
@click.option("--step", type=int, metavar="N", help="The step of the fixture [default: 1].")
@options.agent
@options.as_json
def explain(
    subject: str | None, step: int | None, as_json: bool, **flags: Unpack[AgentFlags]
) -> None:
    """Print the prompt as the server renders it, and what was lost.

    Give an agent and a prompt, or a fixture alone. Nothing is generated.
    """
    from .._util import jsonio
    from ..recording.store import load
    from . import diagnose
    from .loading import build_agent

    agent = build_agent(flags)
    if options.names_an_agent(flags) and not (step or (subject and os.path.isdir(subject))):  # noqa: PTH112
        payload = jsonio.decode(first_request(agent.events(subject or "Hello")))
    elif subject:
        payload = load(subject).step(step or 1).request() | (
            {"model": agent.model} if flags["model"] else {}
        )
    else:
        raise DefinitionError("Give a fixture, or an agent and a prompt.")
    prompt, losses = diagnose.explain(agent, payload)
    found = agent.model_info.template if agent.model_info else None
    faults = [f.text for f in diagnose.template_findings(found) if f.level != "ok"] if found else []
    if as_json:
        return out_json({"prompt": prompt, "lost": losses, "made_up_for": faults})
    out(prompt)
    out("--- Lost on the way:" if losses else "--- Nothing is lost on the way.", "blue")
    for loss in losses:
        out(f"  {loss}", "yellow")
    if faults:
        out(
            "\n".join(["--- This agent makes up for:", *(f"  {fault}" for fault in faults)]), "blue"
        )
    return None


@click.command()
@options.agent
@options.as_json
def doctor(as_json: bool, **flags: Unpack[AgentFlags]) -> None:
    """Check the server and the model, with a fix for each finding."""
    from .diagnose import examine
    from .loading import build_agent
    from .terminal import Spinner

    agent, spinner = build_agent(flags), Spinner()
    spinner.start(f"loading {agent.model}")
    try:
        findings = examine(agent)
    finally:
        spinner.stop()
    if as_json:
        out_json([finding._asdict() for finding in findings])
    for level, text, fix in () if as_json else findings:
        out(f"{level:<8} {text}", {"ok": "green", "warning": "yellow", "error": "red"}[level])
        if fix:
            out(f"{'':<8} {fix}")
    sys.exit(1 if any(finding.level == "error" for finding in findings) else 0)


COMMANDS = [explain, doctor]
