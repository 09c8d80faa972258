"""Commands that examine a server and its models: explain, doctor and rerun."""

import os.path
import sys
from pathlib import Path
from typing import Unpack

import click

from ..errors import DefinitionError
from . import options
from .options import PATH, AgentFlags
from .running import first_request
from .terminal import note, out, out_json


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


@click.command()
@click.argument("fixtures", metavar="FIXTURE...", nargs=-1, required=True, type=PATH)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="NAME",
    help="A model to try [default: the recorded ones].",
)
@click.option(
    "--repeat", type=click.IntRange(1), default=1, metavar="N", help="Send each request N times."
)
@options.server
@options.as_json
def rerun(
    fixtures: tuple[Path, ...],
    models: tuple[str, ...],
    repeat: int,
    host: str | None,
    header: tuple[str, ...],
    timeout: float | None,
    as_json: bool,
) -> None:
    """See whether a live model still makes the recorded calls.

    No tool runs. Rewording is not a difference; another tool or argument is.
    """
    from ..evals import rerun
    from ..recording.store import load
    from .loading import build_client
    from .reports import print_reruns

    steps = rerun.comparable([load(path) for path in fixtures]) * repeat
    if not steps:
        raise DefinitionError(
            "These fixtures hold no complete reply to compare with. Record them again."
        )
    plan = dict.fromkeys(models, steps)
    for step in () if models else steps:
        plan.setdefault(str(step[1].request().get("model")), []).append(step)
    client, summaries = build_client(host, header, timeout), []
    try:
        for model, chosen in plan.items():
            trials = []
            for count, (fixture, exchange) in enumerate(chosen, start=1):
                trials.append(rerun.trial(client, fixture, exchange, model))
                where = f"[{count}/{len(chosen)}] {fixture.path} step {exchange.number}"
                note(f"{model} {where}: {'same' if trials[-1].agrees else 'DIFFERENT'}")
            summaries.append(rerun.summary(model, trials))
    finally:
        # What was measured is worth having even if a later model is missing.
        if as_json:
            out_json({"models": summaries})
        elif summaries:
            print_reruns(summaries)
    sys.exit(1 if any(summary["differences"] for summary in summaries) else 0)


COMMANDS = [rerun, explain, doctor]
