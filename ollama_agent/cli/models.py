"""The rerun command."""

import sys
from pathlib import Path

import click

from ..errors import DefinitionError
from . import options
from .options import PATH
from .terminal import note, out_json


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


COMMANDS = [rerun]
