"""The JSON that callers and the page get: of a run, a fixture, a diff and an evaluation."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import chain

from .._util import jsonio
from .._util.text import call_text, one_line, printable
from ..errors import AgentError, ContextOverflow, DefinitionError, OllamaError
from ..evals.report import Evaluation
from ..events import UNAVAILABLE, Event, Nested, ToolCall, ToolResult, as_json
from ..recording import compare
from ..recording.fixture import Fixture
from ..recording.timeline import answers, timeline
from ..results import Call, Json, Result
from ..tools.calls import as_text
from ..wire.messages import Message, with_content

FAILED = "The service failed. See its log."

_BAD_CALLS = {
    "invalid": "was invalid",
    "failed": "failed",
    "unknown": "has an unknown outcome",
    "denied": "was denied",
}


# A run as the JSON that callers get: its events, and how it ended.


def shown(call: Call) -> Json:
    """Describe a call in text for the page, since JavaScript would round a large integer."""
    return {
        "text": call_text(call.name, call.arguments, limit=None),
        "recovered": call.recovered,
        "status": call.status,
        "result": None if call.status == "pending" else as_text(call.output),
    }


def event(event: Event, with_causes: bool) -> Json:
    """Turn an event into JSON. Without causes, it says nothing of the server behind us."""
    fields = inner = as_json(event, payloads=True, causes=with_causes)
    while isinstance(event, Nested):
        event, inner = event.event, inner["event"]
    if isinstance(event, ToolCall | ToolResult):
        inner["shown"] = shown(event.call) | {"pictures": [*map(picture, inner.pop("images", ()))]}
    return fields


def picture(encoded: object) -> str:
    """Return an image as a `data:` URL. A browser tells its type from its first bytes."""
    return f"data:image/png;base64,{encoded}"


def approval(id: str, call: Call) -> Json:
    """Return the event that asks about a write. Nothing in it is shortened."""
    exact = printable(jsonio.encode(call.arguments).decode())
    return {"type": "approval", "id": id, "call": asdict(call), "arguments": exact}


def progress(result: Result) -> Json:
    """Describe what a run has done, whether or not it has an answer."""
    return {
        "tool_called": any(call.status in ("ok", "failed", "unknown") for call in result.calls),
        "calls": [asdict(call) for call in result.calls],
        "history": [
            _to_keep(message) for message in result.messages if message["role"] != "system"
        ],
        "usage": asdict(result.usage),
    }


def _to_keep(message: Message) -> Message:
    """Leave out a result's images, which would take the caller's next request past its limit."""
    if message["role"] != "tool" or "images" not in message:
        return message
    kept = with_content(message, f"{message['content']}\n[The images are no longer shown.]")
    del kept["images"]
    return kept


def answer(result: Result) -> Json:
    """Return the last event of a run that has an answer."""
    return {"type": "done", "result": result.text, "response": result.text, **progress(result)}


def failure(status: int, message: str, so_far: Result) -> Json:
    """Return the last event of a run with no answer. It has a history only if calls were made."""
    kept = progress(so_far) if so_far.calls else {}
    return {"type": "error", "status": status, "error": message, **kept}


def explain(error: BaseException, model: str, with_causes: bool) -> tuple[int, str]:
    """Return an HTTP status and a message for an error."""
    if not isinstance(error, AgentError):
        return 500, FAILED
    status, public = 502, str(error)
    if isinstance(error, DefinitionError):
        status = 400
    elif isinstance(error, ContextOverflow):
        status, public = 413, "The conversation exceeds the context window. Send less."
    elif isinstance(error, OllamaError):
        public = f"The model {model} is not installed." if error.status == 404 else UNAVAILABLE
    return status, str(error) if with_causes else public


def for_page(ending: Json, before: list[Json], so_far: Result) -> Json:
    """Add to a last event the history to send next, as text that the page never looks into."""
    after = ending.get("history", before)
    dropped = _dropped(before, after)
    return ending | {
        "history": jsonio.compact(after),
        "messages_dropped": dropped,
        "messages_added": len(after) - len(before) + dropped,
        "shown": [shown(call) for call in so_far.calls],
    }


def _dropped(before: list[Json], after: list[Json]) -> int:
    """Count the messages that left the start. A result that only lost its content has not left."""
    old, new = ([m["role"] == "tool" or m for m in each] for each in (before, after))
    return next(
        count
        for count in range(len(old) + 1)
        if len(old) - count <= len(new)
        and all(old[at] == new[at - count] for at in range(count, len(old)))
    )


# Fixtures, their differences and evaluations, as the JSON that the page draws.


def run(fixture: Fixture) -> Json:
    """Return a timeline, with what went wrong in it and how it ended."""
    view = timeline(fixture, picture)
    del view["path"]
    steps = view["steps"]
    messages = [message for step in steps for message in step["said"] + step["added"]]
    for call in chain(view["resumed_calls"], *(each["calls"] for each in steps + messages)):
        call["text"] = call_text(call["name"], call.pop("arguments"), limit=None)
    if view["paused"]:
        view |= {"outcome": "paused", "error": None}
    last = [step for step in steps if not step["nested"]][-1:]
    return view | {
        "problems": _problems(view),
        "answer": next(iter(answers({"steps": last})), None),
    }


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
    pairs = [*compare.step_pairs(*map(compare.outer_steps, (a, b)))]
    changes: dict[compare.StepPair, list[Json]] = {pair: [] for pair in [(None, None), *pairs]}
    for section in sections:
        for change in section.changes:
            hunks = [hunk._asdict() for hunk in change.hunks()]
            described = {"part": section.part, "path": printable(change.where), "hunks": hunks}
            changes[section.pair].append(described)
    return {
        "verdict": compare.verdict(sections),
        "changes": changes[None, None],
        "pairs": [
            {"steps": [step and step.number for step in pair], "changes": changes[pair]}
            for pair in pairs
        ],
        "runs": [run(a), run(b)],
    }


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
