"""Commands that measure a model: eval and rerun."""

import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from .._util.text import one_line
from ..errors import DefinitionError
from . import options
from .options import PATH, AgentFlags
from .terminal import note, out, out_json

if TYPE_CHECKING:
    from ..evals import Evaluation, Trial

_repeat = click.option(
    "--repeat", type=click.IntRange(1), default=1, metavar="N", help="Run each N times."
)


def _share(ctx: click.Context, param: click.Parameter, text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise click.BadParameter("write a share such as 0.9 or 90%.")
    return share


@click.command("eval")
@click.argument("cases", metavar="CASES...", nargs=-1, required=True)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="NAME",
    help="A model to try; may be repeated [default: the agent's].",
)
@options.agent
@_repeat
@click.option(
    "--record",
    type=PATH,
    metavar="DIR",
    help="Keep every run here, and replay those that it holds.",
)
@click.option("--baseline", type=PATH, metavar="DIR", help="Compare with this recorded evaluation.")
@click.option(
    "--min",
    "least",
    default="1",
    callback=_share,
    metavar="SHARE",
    help="The share that must pass, such as 0.9.",
)
@click.option(
    "--jobs", type=click.IntRange(1, 256), default=1, metavar="N", help="Run N cases at once."
)
@options.as_json
def eval_(
    cases: tuple[str, ...],
    models: tuple[str, ...],
    repeat: int,
    record: Path | None,
    baseline: Path | None,
    least: float,
    jobs: int,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure how often an agent is right.

    CASES is a file with one JSON case a line, a fixture or a tree of fixtures, or `shop` for the
    example's cases. Reads run for real, and writes never do.
    """
    from .. import examples
    from ..evals import evaluate, load_cases
    from .loading import build_agent

    paths = [
        examples.CASES if name == "shop" and not Path(name).exists() else name for name in cases
    ]
    listed = load_cases(*paths)
    agent = build_agent(cast(AgentFlags, flags | {"model": None}))
    count = itertools.count(1)
    total = len(listed) * repeat * max(1, len(set(models)))

    def report(model: str, trial: "Trial") -> None:
        outcome = "pass" if trial.passed else "FAIL"
        source = "replayed" if trial.replayed else f"{trial.seconds:.1f} s"
        note(f"[{next(count)}/{total}] {model} {one_line(trial.case)}: {outcome} ({source})")

    evaluation = evaluate(
        agent,
        listed,
        models=models,
        repeat=repeat,
        record=record,
        baseline=baseline,
        jobs=jobs,
        on_trial=report,
    )
    if as_json:
        out_json(evaluation.model_dump())
    else:
        _print_evaluation(evaluation, record)
    sys.exit(0 if evaluation.passes(least) else 1)


# Here `--model` may be repeated, so the agent's own option gives way.
eval_.params = [param for param in eval_.params if param.name != "model"]


def _print_evaluation(evaluation: "Evaluation", record: Path | None) -> None:
    from ..evals import tables

    for score in evaluation.models:
        # One example of each failure is enough, however often the case was repeated.
        for trial in {t.case: t for t in score.trials if not t.passed}.values():
            out(f"{score.model}: {one_line(trial.case)} failed", "red")
            recorded = [f"fixture   {record / trial.fixture}"] if record and trial.fixture else []
            out("".join(f"  {line}\n" for line in [*tables.failure_lines(trial), *recorded]))
    out(tables.score_table(evaluation.models))
    for score in evaluation.models:
        if score.comparison:
            out("\n".join(["", f"{score.model}:", *tables.comparison_lines(score.comparison)]))


@click.command()
@click.argument("fixtures", metavar="FIXTURE...", nargs=-1, required=True, type=PATH)
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="NAME",
    help="A model to try [default: the recorded ones].",
)
@_repeat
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
            out(rerun.as_text(summaries))
    sys.exit(1 if any(summary["differences"] for summary in summaries) else 0)


COMMANDS = [eval_, rerun]
