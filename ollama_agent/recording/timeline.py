"""A fixture as a timeline: what was said, called and returned at each step."""

from dataclasses import asdict
from itertools import dropwhile

from .._util.jsonio import canonical, compact
from ..quirks import recovery
from ..quirks.template import offered_tools
from ..results import Call, Json, Usage
from ..wire.messages import functions_of, messages_of, objects, tool_names
from ..wire.options import ignored_settings
from ..wire.reply import Reply
from .prompt_cache import Delays
from .store import Exchange, Fixture

_NOT_SETTINGS = ("model", "messages", "tools")


def timeline(fixture: Fixture) -> Json:
    """Plain JSON values, for `show`, `replay` and the page."""
    runs, steps, delays = fixture.manifest.runs, list[Json](), Delays()
    pauses = {run.paused for run in runs if run.paused}
    # A resumed run goes on with the question of the run that paused.
    asked: set[int | None] = {at for at, run in enumerate(runs) if run.resumes in pauses}
    latest: dict[bool, list[Json]] = {}
    for exchange in fixture.exchanges:
        request, reply, entry = exchange.request(), exchange.reply(), exchange.entry
        messages = messages_of(request)
        earlier, latest[entry.nested] = latest.get(entry.nested, []), messages
        step = _step(fixture, exchange, request, reply)
        step["delay"] = delays.of(exchange.number, request, reply)
        if entry.run is None or entry.run not in asked or not earlier:
            step["said"] = list(map(_message, _new_messages(earlier, messages)))
        else:
            step["added"] = list(map(_message, _added_messages(earlier, messages)))
        asked.add(entry.run)
        steps.append(step)
    _mark_endings(fixture, steps)

    # Without runs, nothing but the last reply says how the conversation ended.
    error = runs[-1].error and runs[-1].error.message if runs else steps and steps[-1]["error"]
    return {
        "path": str(fixture.path),
        "outcome": "failed" if error and fixture.outcome == "ok" else fixture.outcome,
        "error": error or None,
        "paused": bool(pauses - {run.resumes for run in runs}),
        "server": next((run.model_info.version for run in runs), None),
        "models": list(dict.fromkeys(step["model"] for step in steps if step["model"])),
        "usage": asdict(sum((Usage(**step["usage"]) for step in steps), Usage())),
        "resumed_calls": [_call(r.as_call(), r.content, True) for r in fixture.resumed_calls()],
        "steps": steps,
    }


def request_timeline(fixture: Fixture) -> Json:
    """The timeline of a request on its own, which has no reply to miss."""
    shown, exchange = timeline(fixture), fixture.exchanges[0]
    request = exchange.request()
    shown["steps"][0] |= {
        "error": None,
        "notes": ignored_settings(request) if exchange.is_chat else [],
        "tool_definitions": objects(request.get("tools")),
    }
    return shown | {"outcome": "ok", "error": None}


def _mark_endings(fixture: Fixture, steps: list[Json]) -> None:
    runs, pairs = fixture.manifest.runs, list(zip(fixture.exchanges, steps, strict=True))
    last_steps = {exchange.entry.run: step for exchange, step in pairs}
    for exchange, step in pairs:
        run = exchange.entry.run
        is_last = run is None or (last_steps[run] is step and runs[run].outcome == "ok")
        step["is_answer"] = is_last and bool(step["text"]) and not (step["calls"] or step["error"])
    for at, earlier in enumerate(runs[:-1]):
        if earlier.error and at in last_steps:
            last_steps[at]["run_error"] = earlier.error.message


def _new_messages(earlier: list[Json], messages: list[Json]) -> list[Json]:
    same = 0
    while same < min(len(earlier), len(messages)) and earlier[same] == messages[same]:
        same += 1
    new = messages[same:]
    if earlier and same == len(earlier) and new[:1] and new[0].get("role") == "assistant":
        # The reply and the results that a request carries back belong to the step before.
        return list(dropwhile(lambda message: message.get("role") == "tool", new[1:]))
    return new


def _added_messages(earlier: list[Json], messages: list[Json]) -> list[Json]:
    """What the loop itself wrote into a run's request, such as a correction."""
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


def _step(fixture: Fixture, exchange: Exchange, request: Json, reply: Reply) -> Json:
    entry = exchange.entry
    model = str(request.get("model") or reply.last.get("model") or "")
    error = _error(exchange, reply, model)
    text, thinking, calls = reply.text, reply.thinking, recovery.served_calls(reply)
    if entry.run is not None and not error:
        parsed = recovery.parse(reply, offered_tools(request))
        text, thinking, calls = parsed.text, parsed.thinking, [call for call, _ in parsed.proposals]
    paused = {record.index for record in entry.calls if record.status == "pending"}
    shown = {index: _call(call, None, False) for index, call in enumerate(calls)}
    shown |= {
        record.index: _call(record.as_call(), record.content, record.index in paused)
        for record in fixture.results(exchange)
    }
    return {
        "step": exchange.number,
        "endpoint": entry.path,
        "nested": entry.nested,
        "model": model,
        "settings": {name: value for name, value in request.items() if name not in _NOT_SETTINGS},
        "tools": tool_names(request),
        "said": [],
        "added": [],
        "notes": entry.notes + ["The reply is that of an earlier recording."] * entry.inherited,
        "thinking": thinking,
        "text": text,
        "calls": [shown[index] for index in sorted(shown)],
        "error": error,
        "run_error": None,
        "usage": asdict(reply.usage),
        "load_seconds": reply.metric("load_duration") / 1e9,
    }


def _error(exchange: Exchange, reply: Reply, model: str) -> str | None:
    if not exchange.is_finished:
        return "The recording stops before this reply."
    if exchange.entry.error:
        return exchange.entry.error.message
    if fault := reply.fault(model):
        return str(fault)
    if reply.is_cut_off:
        return "The reply was cut off: it reached `num_predict` or filled the window."
    has_content = reply.text.strip() or reply.calls or exchange.entry.calls
    return None if has_content or reply.last.get("done_reason") != "stop" else "The reply is empty."


def _call(call: Call, result: str | None, paused: bool) -> Json:
    fields = {"name": call.name, "arguments": call.arguments, "recovered": call.recovered}
    return fields | {"status": call.status, "result": result, "paused": paused}
