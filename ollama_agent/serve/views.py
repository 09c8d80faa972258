"""Fixtures, their differences and evaluations, as the JSON that the page draws."""

from collections.abc import Callable
from itertools import chain

from .._util.text import call_text, one_line, printable
from ..evals.report import Evaluation
from ..recording import compare
from ..recording.fixture import Fixture
from ..recording.timeline import timeline
from ..results import Json

_BAD_CALLS = {
    "invalid": "was invalid",
    "failed": "failed",
    "unknown": "has an unknown outcome",
    "denied": "was denied",
}


def run(fixture: Fixture) -> Json:
    """Return a timeline, with what went wrong in it and how it ended."""
    view = timeline(fixture)
    del view["path"]
    steps = view["steps"]
    messages = [message for step in steps for message in step["said"] + step["added"]]
    for call in chain(view["resumed_calls"], *(each["calls"] for each in steps + messages)):
        call["text"] = call_text(call["name"], call.pop("arguments"), limit=None)
    if view["paused"]:
        view |= {"outcome": "paused", "error": None}
    answer = steps[-1]["text"] if steps and steps[-1]["is_answer"] else None
    return view | {"problems": _problems(view), "answer": answer}


def run_summary(fixture: Fixture) -> Json:
    """Return what the list says of a fixture."""
    view = run(fixture)
    said = [each for step in view["steps"][:1] for each in step["said"] if each["role"] == "user"]
    return {
        "outcome": view["outcome"],
        "about": one_line(said[-1]["content"], 200) if said else "",
        "problems": len(view["problems"]),
    }


def comparison(a: Fixture, b: Fixture) -> Json:
    """Return both runs, and the changes between them."""
    sections = compare.compare(a, b)
    changes = [
        {
            "step": section.step,
            "part": section.part,
            "path": printable(change.where),
            "excerpts": change.excerpts(),
        }
        for section in sections
        for change in section.changes
    ]
    return {"verdict": compare.verdict(sections), "changes": changes, "runs": [run(a), run(b)]}


def evaluation(scores: Evaluation, name_of: Callable[[str], str | None]) -> Json:
    """Return the scores and trials. `name_of` names the fixture at a path, if it is served."""
    fields = scores.model_dump()
    for trial in (trial for model in fields["models"] for trial in model["trials"]):
        for key in ("fixture", "baseline_fixture"):
            trial[key] = trial[key] and name_of(trial[key])
        for key in ("calls", "expected"):
            trial[key] = trial[key] and [
                call_text(str(call.get("name")), call.get("arguments") or {}, limit=None)
                for call in trial[key]
            ]
    return fields


def evaluation_summary(scores: Evaluation) -> Json:
    """Return what the list says of an evaluation."""
    return {
        "outcome": "ok",
        "about": ", ".join(f"{each.model} {each.passed}/{each.total}" for each in scores.models),
        "failed": sum(each.total - each.passed for each in scores.models),
    }


def _problems(view: Json) -> list[Json]:
    """List what went wrong, beginning with what ended the run."""
    found: list[Json] = []
    for step in view["steps"]:
        texts = [text for text in dict.fromkeys([step["error"], step["run_error"]]) if text]
        texts += [
            f"{one_line(call['name'])} {_BAD_CALLS[call['status']]}. {one_line(call['result'])}"
            for call in step["calls"]
            if call["status"] in _BAD_CALLS and call["result"] is not None
        ]
        found += [{"step": step["step"], "text": text} for text in texts]
    if view["error"]:
        last = {"step": len(view["steps"]), "text": view["error"]}
        return [last, *(each for each in found if each != last)]
    return found
