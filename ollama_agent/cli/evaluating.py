"""Commands that measure a model: eval and rerun."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Unpack, cast

import click

from .. import examples
from .._util.text import fenced, one_line
from ..calling import CallingName
from ..evals import Evaluation, ModelScore, Trial, evaluate, load_cases
from ..evals import rerun as reruns
from ..evals.report import (
    comparison_lines,
    failure_lines,
    field_rows,
    markdown_table,
    score_rows,
    table,
)
from ..evals.run import run_trials
from ..recording.store import load
from . import options
from .loading import build_agent, build_client, named_object
from .options import PATH, AgentFlags, ServerFlags, option
from .terminal import note, out, out_json

_repeat = option("--repeat N", "Run each N times.", type=click.IntRange(1), default=1)


def _share(ctx: click.Context, param: click.Parameter, text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise click.BadParameter("write a share such as 0.9 or 90%.")
    return share


def _progress(total: int) -> Callable[[str, Trial], None]:
    """Return a function that prints a line for each trial."""
    count = itertools.count(1)

    def report(model: str, trial: Trial) -> None:
        outcome = "pass" if trial.passed else "FAIL"
        source = "replayed" if trial.replayed else f"{trial.seconds:.1f} s"
        note(f"[{next(count)}/{total}] {model} {one_line(trial.case)}: {outcome} ({source})")

    return report


@options.command("eval")
@click.argument("cases", metavar="CASES...", nargs=-1, required=True)
@option(
    "--model NAME",
    "A model to try; may be repeated [default: the agent's].",
    "models",
    multiple=True,
)
@option(
    "--calling MODE",
    "native, json or auto. Repeat it to compare modes.",
    "modes",
    multiple=True,
    type=options.CALLING,
)
@options.agent
@_repeat
@option("--record DIR", "Keep every run here, and replay those that it holds.", type=PATH)
@option("--baseline DIR", "Compare with this recorded evaluation.", type=PATH)
@option(
    "--min SHARE", "The share that must pass, such as 0.9.", "least", default="1", callback=_share
)
@option("--jobs N", "Run N cases at once.", type=click.IntRange(1, 256), default=1)
@option("--output SPEC", "The type of every answer, as file.py:name or module:name.")
@option("--check SPEC", "A function that judges every result; may be repeated.", multiple=True)
@option("--markdown", "Print Markdown for a pull-request comment.")
@options.as_json
def eval_(
    cases: tuple[str, ...],
    models: tuple[str, ...],
    modes: tuple[CallingName, ...],
    repeat: int,
    record: Path | None,
    baseline: Path | None,
    least: float,
    jobs: int,
    output: str | None,
    check: tuple[str, ...],
    markdown: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure how often an agent is right.

    CASES is a file with one JSON case a line, a fixture or a tree of fixtures, or `shop` or
    `helpdesk` for that example's cases. Reads run for real, and writes never do.
    """
    if markdown and as_json:
        raise click.UsageError("Choose either --markdown or --json.")
    paths = [name if Path(name).exists() else examples.CASES.get(name, name) for name in cases]
    listed = load_cases(*paths)
    agent = build_agent(cast(AgentFlags, flags | {"model": None, "calling": None}))
    report = _progress(len(listed) * repeat * max(1, len(set(models))) * max(1, len(set(modes))))
    with redirect_stdout(sys.stderr):  # Tools and checks may print.
        evaluation = evaluate(
            agent,
            listed,
            models=models,
            calling=modes,
            repeat=repeat,
            record=record,
            baseline=baseline,
            jobs=jobs,
            output=None if output is None else named_object(output),
            check=list(map(named_object, check)),
            on_trial=report,
        )
    if as_json:
        out_json(evaluation.model_dump())
    elif markdown:
        _print_markdown(evaluation)
    else:
        _print_evaluation(evaluation, record)
    sys.exit(0 if evaluation.passes(least) else 1)


# Here `--model` and `--calling` may be repeated, so the agent's own options give way.
eval_.params = [param for param in eval_.params if param.name not in ("model", "calling")]


def _print_evaluation(evaluation: Evaluation, record: Path | None) -> None:
    for score in evaluation.models:
        for title, *lines in _failures(score, record):
            out(title, "red")
            out("".join(f"{line}\n" for line in lines))
    out("\n\n".join(map(table, _tables(evaluation))))
    for lines in _comparisons(evaluation):
        out("\n".join(["", *lines]))


def _print_markdown(evaluation: Evaluation) -> None:
    out("\n\n".join(map(markdown_table, _tables(evaluation))))
    for lines in _comparisons(evaluation):
        out(fenced(lines))
    if failures := [
        line for s in evaluation.models for each in _failures(s, None) for line in each
    ]:
        out(f"\n<details><summary>Failed cases</summary>\n{fenced(failures)}\n\n</details>")


def _tables(evaluation: Evaluation) -> Iterator[list[list[object]]]:
    return filter(None, (score_rows(evaluation.models), field_rows(evaluation.models)))


def _failures(score: ModelScore, record: Path | None) -> Iterator[list[str]]:
    # One example of each failure is enough, however often the case was repeated.
    for trial in {t.case: t for t in score.trials if not t.passed}.values():
        recorded = [f"fixture   {record / trial.fixture}"] if record and trial.fixture else []
        title = f"{score.model}: {one_line(trial.case)} failed"
        yield [title, *(f"  {line}" for line in [*failure_lines(trial), *recorded])]


def _comparisons(evaluation: Evaluation) -> Iterator[list[str]]:
    for score in evaluation.models:
        if score.comparison:
            yield [f"{score.model}:", *comparison_lines(score, evaluation)]


@options.command()
@click.argument("fixtures", metavar="FIXTURE...", nargs=-1, required=True, type=PATH)
@option("--model NAME", "A model to try [default: the recorded ones].", "models", multiple=True)
@_repeat
@options.server
@options.as_json
def rerun(
    fixtures: tuple[Path, ...],
    models: tuple[str, ...],
    repeat: int,
    as_json: bool,
    **flags: Unpack[ServerFlags],
) -> None:
    """See whether a live model still makes the recorded calls.

    No tool runs. Rewording is not a difference; another tool or argument is.
    """
    plan = reruns.plan([load(path) for path in fixtures], models)
    attempt = functools.partial(reruns.attempt, build_client(flags))
    summaries = []
    report = _progress(sum(map(len, plan.values())) * repeat)
    try:
        for score in run_trials(plan, attempt, repeat, 1, report):
            summaries.append(reruns.summary(score))
    finally:
        # What was measured is worth having even if a later model is missing.
        if as_json:
            out_json({"models": summaries})
        elif summaries:
            out(reruns.as_text(summaries))
    sys.exit(1 if any(summary["differences"] for summary in summaries) else 0)
