"""Fixtures, their differences and evaluations, as the JSON that the page draws.

Every verdict in them is the command line's own.
"""

from collections.abc import Callable
from itertools import chain

from .. import statuses
from .._util.text import call_text, one_line, printable
from ..diffing import compare
from ..diffing.timeline import answers, settings_text, timeline
from ..evals import report, rerun
from ..evals.report import Evaluation, ModelScore, Trial
from ..recording.fixture import Fixture
from ..recording.folder import is_recording
from ..results import Json
from ..tools.calls import INTERRUPTED
from .views import picture


def run(fixture: Fixture) -> Json:
    """Return a timeline, with what went wrong in it and how it ended."""
    view = timeline(fixture, picture)
    del view["path"]
    steps = view["steps"]
    messages = [message for step in steps for message in step["said"] + step["added"]]
    for call in chain(view["resumed_calls"], *(each["calls"] for each in steps + messages)):
        call["text"] = call_text(call["name"], call.pop("arguments"), limit=None)
    earlier: dict[object, Json] = {}
    for step in steps:
        step["settings"] = settings_text(step["settings"])
        sender = str(step["called_by"])
        setup = {name: step[name] for name in ("model", "settings")}
        step["new_setup"] = {k: v for k, v in setup.items() if v != earlier.get(sender, {}).get(k)}
        earlier[sender] = setup
    if view["outcome"] == "incomplete" and is_recording(fixture.path):
        _mark_unfinished(view, fixture)
    elif view["paused"]:
        view |= {"outcome": "paused", "error": None}
    last = [step for step in steps if not step["nested"]][-1:]
    return view | {
        "problems": _problems(view),
        "answer": next(iter(answers({"steps": last})), None),
    }


def _mark_unfinished(view: Json, fixture: Fixture) -> None:
    """Show what a run that is still being recorded has under way, which is no failure."""
    view |= {"outcome": "recording", "error": None}
    for step, shown in zip(fixture.steps, view["steps"], strict=True):
        if not step.is_finished:
            shown |= {"error": None, "notes": [*shown["notes"], "Waiting for this reply."]}
        for call in shown["calls"]:
            if call["result"] == INTERRUPTED.output:  # A write's intent.
                call |= {"status": "pending", "result": None}


def run_summary(fixture: Fixture) -> Json:
    """Return what the list says of a fixture, and the words that find it."""
    view = run(fixture)
    steps = [step for step in view["steps"] if not step["nested"]]
    asked = [[m["content"] for m in step["said"] if m["role"] == "user"] for step in steps]
    problems = [each["text"] for each in view["problems"]]
    texts = (one_line(text, 2000) for text in chain(view["models"], problems, *asked))
    return {
        "outcome": view["outcome"],
        "about": one_line(asked[0][-1], 200) if asked and asked[0] else "",
        "models": view["models"],
        "problems": len(problems),
        "words": " ".join(dict.fromkeys(" ".join(texts).split())),
    }


def edited(before: Fixture, after: Fixture) -> Json:
    """Compare the one step of each: a recorded request, and the same one edited and sent."""
    old, new = before.step(1), after.step(1)
    agrees = rerun.agreement(old, new.request(), new.reply).passed and old.is_complete
    verdict = "The reply differs from the recorded one."
    if agrees and old.reply.text == new.reply.text:
        verdict = "The reply is the same as the recorded one."
    elif agrees and old.reply.calls:
        verdict = "The reply makes the same calls as the recorded one, with other text."
    return comparison(before, after) | {"verdict": verdict}


def comparison(a: Fixture, b: Fixture) -> Json:
    """Return both runs, and the changes between them."""
    sections = compare.compare(a, b)
    places = list(compare.step_pairs(compare.outer_steps(a), compare.outer_steps(b)))
    whole = (None, None), False
    changes: dict[tuple[compare.StepPair, bool], list[Json]] = {
        each: [] for each in [whole, *places]
    }
    for section in sections:
        comes_later = section.part in ("results", "ending") and (section.pair, True) in changes
        for change in section.changes:
            hunks = [hunk._asdict() for hunk in change.hunks()]
            described = {"part": section.part, "path": printable(change.where), "hunks": hunks}
            changes[section.pair, comes_later].append(described)
    one_sided = compare.one_sided(compare.exchanges_of(a), compare.exchanges_of(b))
    return {
        "verdict": compare.verdict(sections),
        "findings": [{"side": side, **finding.as_json()} for side, finding in one_sided],
        "changes": changes[whole],
        "pairs": [
            {
                "steps": [step and step.number for step in pair],
                "changes": changes[pair, is_after_inner],
                "is_after_inner": is_after_inner,
            }
            for pair, is_after_inner in places
            if changes[pair, is_after_inner] or not is_after_inner
        ],
        "runs": [run(a), run(b)],
    }


def evaluation(scores: Evaluation, name_of: Callable[[str], str | None]) -> Json:
    """Return the scores and trials. `name_of` names the fixture at a path, if it is served."""

    def described(trial: Trial) -> Json:
        names = {key: getattr(trial, key) for key in ("fixture", "baseline_fixture")}
        # With repeats, a case that has got worse may still have runs that pass.
        is_cause = trial.passed == (trial.change == "fixed")
        return (
            trial.model_dump(include={"case", "repeat", "prompt", "passed", "answer"})
            | {key: path and name_of(path) for key, path in names.items()}
            | {"change": trial.change if is_cause else None, "failure": failure(trial)}
            | {"calls": report.calls_text(trial.calls) if trial.calls else ""}
        )

    def figures(score: ModelScore) -> list[str]:
        pairs = [*zip(*report.score_rows([score]), strict=True), *report.field_rows([score])[1:]]
        return [f"{name} {value}" for name, value in pairs[1:] if value != "-"]

    models = [
        score.model_dump(include={"model", "passed", "total"})
        | {"figures": figures(score), "comparison": [*report.comparison_lines(score, scores)]}
        | {"trials": list(map(described, score.trials))}
        for score in scores.models
    ]
    return {"baseline": scores.baseline, "models": models}


def failure(trial: Trial) -> list[list[str]]:
    """Return why a trial failed, as labels and texts."""
    if trial.passed:
        return []
    return [[label, text] for label, text in report.failure_reasons(trial)]


def evaluation_summary(scores: Evaluation) -> Json:
    """Return what the list says of an evaluation."""
    return {
        "outcome": "ok",
        "about": ", ".join(f"{each.model} {each.passed}/{each.total}" for each in scores.models),
        "failed": sum(each.total - each.passed for each in scores.models),
        "failures": {
            t.fixture: failure(t) for each in scores.models for t in each.trials if not t.passed
        },
    }


def _problems(view: Json) -> list[Json]:
    """List what went wrong, beginning with what ended the run."""
    found: list[Json] = []
    for step in view["steps"]:
        texts = [text for text in dict.fromkeys([step["error"], step["run_error"]]) if text]
        for call in step["calls"]:
            problem = statuses.problem(call["status"])
            if problem and call["result"] is not None:
                texts.append(f"{one_line(call['name'])} {problem}. {one_line(call['result'])}")
        texts += [finding["text"] for finding in step["findings"]]
        found += [{"step": step["step"], "text": text} for text in texts]
    if view["error"]:
        last = {"step": len(view["steps"]), "text": view["error"]}
        return [last, *(each for each in found if each != last)]
    return found
