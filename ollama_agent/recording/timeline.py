"""A fixture as a timeline: what was said, called and returned at each step."""

from dataclasses import asdict
from itertools import dropwhile

from .._util.jsonio import canonical, compact
from ..results import Call, Json, Usage
from ..tools.calls import CallState
from ..wire.messages import functions_of, ignored_settings, messages_of, objects, tool_names
from .align import common_ends
from .fixture import Fixture, Step
from .prompt_cache import Delays

_NOT_SETTINGS = ("model", "messages", "tools")


def timeline(fixture: Fixture) -> Json:
    """Describe a fixture in plain JSON values, for `show`, `replay` and the page."""
    steps, delays, latest = list[Json](), Delays(), dict[bool, list[Json]]()
    for step in fixture.steps:
        request = step.request()
        messages, shown = messages_of(request), _step(step, request)
        earlier, latest[step.entry.nested] = latest.get(step.entry.nested, []), messages
        shown["delay"] = delays.of(step.number, request, step.reply)
        if step.part and earlier and step is not step.part.steps_since_question[0]:
            shown["added"] = list(map(_message, _added_messages(earlier, messages)))
        else:
            shown["said"] = list(map(_message, _new_messages(earlier, messages)))
        steps.append(shown)

    # Without runs, nothing but the last reply says how the conversation ended.
    failure = fixture.parts[-1].record.error if fixture.parts else None
    error = failure and failure.message if fixture.parts else steps and steps[-1]["error"]
    return {
        "path": str(fixture.path),
        "outcome": "failed" if error and fixture.outcome == "ok" else fixture.outcome,
        "error": error or None,
        "paused": any(part.turn.is_paused for part in fixture.parts),
        "server": fixture.server_version,
        "models": list(dict.fromkeys(step["model"] for step in steps if step["model"])),
        "usage": asdict(sum((step.reply.usage for step in fixture.steps), Usage())),
        "resumed_calls": [_call(r.as_call(), r.content, True) for r in fixture.resumed_calls],
        "steps": steps,
    }


def request_timeline(fixture: Fixture) -> Json:
    """Describe a request on its own, which has no reply to miss."""
    shown, request = timeline(fixture), fixture.steps[0].request()
    shown["steps"][0] |= {
        "error": None,
        "notes": ignored_settings(request) if fixture.steps[0].is_chat else [],
        "tool_definitions": objects(request.get("tools")),
    }
    return shown | {"outcome": "ok", "error": None}


def _new_messages(earlier: list[Json], messages: list[Json]) -> list[Json]:
    """Return what a request says that the step before it did not."""
    same, _ = common_ends(earlier, messages)
    new = messages[same:]
    if earlier and same == len(earlier) and new[:1] and new[0].get("role") == "assistant":
        # The reply and the results that a request carries back belong to the step before.
        return list(dropwhile(lambda message: message.get("role") == "tool", new[1:]))
    return new


def _added_messages(earlier: list[Json], messages: list[Json]) -> list[Json]:
    """Return what the loop itself wrote into a run's request, such as a correction."""
    if messages[: len(earlier)] == earlier:
        earlier, messages = [], messages[len(earlier) :]
    known = set(map(canonical, earlier))
    own = (message for message in messages if message.get("role") not in ("assistant", "tool"))
    return [message for message in own if canonical(message) not in known]


def _message(message: Json) -> Json:
    def as_text(value: object) -> str:
        return value if isinstance(value, str) else compact(value) if value else ""

    calls, images = functions_of(message, "tool_calls"), message.get("images")
    return {
        "role": str(message.get("role")),
        "content": as_text(message.get("content") or message.get("tool_calls")),
        "text": as_text(message.get("content")),
        "thinking": as_text(message.get("thinking")),
        "calls": [{"name": str(c.get("name")), "arguments": c.get("arguments", {})} for c in calls],
        "images": len(images) if isinstance(images, list) else 0,
    }


def _step(step: Step, request: Json) -> Json:
    entry, reply, read, part = step.entry, step.reply, step.reading, step.part
    model = str(request.get("model") or reply.last.get("model") or "")
    error = _error(step, model)
    paused = {record.index for record in entry.calls if record.status == "pending"}
    calls = {at: _call(call, None, False) for at, call in enumerate(read.calls)}
    calls |= {r.index: _call(r.as_call(), r.content, r.index in paused) for r in step.results}
    ended = part.record if part and step is part.steps[-1] else None
    is_last = part is None or bool(ended and ended.outcome == "ok")
    # The error of the last run is the whole timeline's.
    run_error = ended.error if ended and part is not step.fixture.parts[-1] else None
    return {
        "step": step.number,
        "endpoint": entry.path,
        "nested": entry.nested,
        "model": model,
        "settings": {name: value for name, value in request.items() if name not in _NOT_SETTINGS},
        "tools": tool_names(request),
        "said": [],
        "added": [],
        "notes": entry.notes + ["The reply is that of an earlier recording."] * entry.inherited,
        "thinking": read.thinking,
        "text": read.text,
        "is_answer": is_last and bool(read.text) and not (calls or error),
        "calls": [calls[index] for index in sorted(calls)],
        "error": error,
        "run_error": run_error and run_error.message,
        "usage": asdict(reply.usage),
        "load_seconds": reply.metric("load_duration") / 1e9,
    }


def _error(step: Step, model: str) -> str | None:
    reply = step.reply
    if not step.is_finished:
        return "The recording stops before this reply."
    if step.entry.error:
        return step.entry.error.message
    if fault := reply.fault(model):
        return str(fault)
    if reply.is_cut_off:
        return "The reply was cut off: it reached `num_predict` or filled the window."
    has_content = reply.text.strip() or reply.calls or step.entry.calls
    return None if has_content or reply.last.get("done_reason") != "stop" else "The reply is empty."


def _call(call: Call | CallState, result: str | None, paused: bool) -> Json:
    fields = {"name": call.name, "arguments": call.arguments, "recovered": call.recovered}
    return fields | {"status": call.status, "result": result, "paused": paused}
