"""A fixture as a timeline: what was said, called and returned at each step."""

from dataclasses import asdict

from .._util.jsonio import compact
from ..quirks import recovery
from ..quirks.template import offered_tools
from ..results import Call, Json, Usage
from ..wire.messages import messages_of, tool_names
from .store import Exchange, Fixture


def timeline(fixture: Fixture) -> Json:
    """Plain JSON values, for `show`, `replay` and the page."""
    steps: list[Json] = []
    earlier: list[Json] = []
    runs_seen: set[int | None] = {None}
    for exchange in fixture.exchanges:
        request, run = exchange.request(), exchange.entry.run
        messages = messages_of(request)
        said = _new_messages(earlier, messages) if run is None or run not in runs_seen else []
        steps.append(_step(fixture, exchange, request, said))
        runs_seen.add(run)
        earlier = messages

    runs = fixture.manifest.runs
    ends = {
        exchange.entry.run: step for exchange, step in zip(fixture.exchanges, steps, strict=True)
    }
    for exchange, step in zip(fixture.exchanges, steps, strict=True):
        run = exchange.entry.run
        is_last = run is None or (ends[run] is step and runs[run].outcome == "ok")
        step["is_answer"] = is_last and bool(step["text"]) and not (step["calls"] or step["error"])
    # Without runs, nothing but the last reply says how the conversation ended.
    error = runs[-1].error and runs[-1].error.message if runs else steps and steps[-1]["error"]
    return {
        "path": str(fixture.path),
        "outcome": "failed" if error and fixture.outcome == "ok" else fixture.outcome,
        "error": error or None,
        "server": next((run.model_info.version for run in runs), None),
        "models": list(dict.fromkeys(step["model"] for step in steps if step["model"])),
        "usage": asdict(sum((Usage(**step["usage"]) for step in steps), Usage())),
        "steps": steps,
    }


def _new_messages(earlier: list[Json], messages: list[Json]) -> list[Json]:
    same = 0
    while same < min(len(earlier), len(messages)) and earlier[same] == messages[same]:
        same += 1
    # The replies and results that a request carries back were told at the step before.
    is_continued = bool(earlier) and same == len(earlier)
    new = [
        m for m in messages[same:] if not (is_continued and m.get("role") in ("assistant", "tool"))
    ]
    contents = (m.get("content") or m.get("tool_calls") or "" for m in new)
    return [
        {
            "role": str(message.get("role")),
            "content": said if isinstance(said, str) else compact(said),
        }
        for message, said in zip(new, contents, strict=True)
        if said
    ]


def _step(fixture: Fixture, exchange: Exchange, request: Json, said: list[Json]) -> Json:
    reply, entry = exchange.reply(), exchange.entry
    model = str(request.get("model") or reply.last.get("model") or "")
    error = None
    if not exchange.is_finished:
        error = "The recording stops before this reply."
    elif entry.error:
        error = entry.error.message
    elif fault := reply.fault(model):
        error = str(fault)
    elif reply.is_cut_off:
        error = "The reply was cut off: it reached `num_predict` or filled the window."
    elif (
        not (reply.text.strip() or reply.calls or entry.calls)
        and reply.last.get("done_reason") == "stop"
    ):
        error = "The reply is empty."

    text, thinking, calls = reply.text, reply.thinking, recovery.served_calls(reply)
    if entry.run is not None and not error:
        parsed = recovery.parse(reply, offered_tools(request))
        text, thinking, calls = parsed.text, parsed.thinking, [call for call, _ in parsed.proposals]
    told = {index: _call(call, None) for index, call in enumerate(calls)}
    told |= {
        record.index: _call(record.as_call(), record.content)
        for record in fixture.results(exchange)
    }
    return {
        "step": exchange.number,
        "model": model,
        "tools": tool_names(request),
        "said": said,
        "notes": entry.notes + ["The reply is that of an earlier recording."] * entry.inherited,
        "thinking": thinking,
        "text": text,
        "calls": [told[index] for index in sorted(told)],
        "error": error,
        "usage": asdict(reply.usage),
        "load_seconds": reply.metric("load_duration") / 1e9,
    }


def _call(call: Call, result: str | None) -> Json:
    facts = {"name": call.name, "arguments": call.arguments, "recovered": call.recovered}
    return facts | {"status": call.status, "result": result}
