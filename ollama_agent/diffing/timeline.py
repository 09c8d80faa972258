"""A fixture as a timeline: what was said, called and returned at each step, and what slowed it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import dropwhile
from typing import Any, NamedTuple

from .. import findings, images
from .._util import jsonio
from .._util.jsonio import canonical, compact
from ..calling import example
from ..calling.modes import offered_tools, result_in
from ..recording.fixture import Fixture, Step
from ..recording.manifest import CallRecord
from ..results import Json, Usage
from ..tools.calls import CallState
from ..wire.messages import functions_of, messages_of, objects
from ..wire.reply import Reply
from .align import common_ends
from .change import Change
from .jsondiff import CALL_IDS, Differ

_INHERITED = "The reply is that of an earlier recording."
_NOT_SETTINGS = ("model", "messages", "tools")

_RELOAD_SECONDS = 1.0
"""A busy server takes some tenths of a second even to find a loaded model."""
_NOTICEABLE_SECONDS = 0.25
_NOTICEABLE_SHARE = 0.25
_TEMPLATE_TOKENS = 16
"""About so many end every prompt, and are evaluated again."""
_LOADED_WITH = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap")

_DIFFER = Differ(CALL_IDS)


def timeline(fixture: Fixture, picture: Callable[[Any], str] = images.label) -> Json:
    """Describe a fixture in plain JSON values, for `show`, `replay` and the page.

    A call's `steps` are the numbers of those that it sent. `picture` describes an image.
    """
    steps = list[Json]()
    delays = Delays()
    latest = dict[object, list[Json]]()
    seen = findings.Seen()
    for step in fixture.steps:
        exchange = step.exchange()
        request = exchange.request
        messages = example.folded(messages_of(request))
        shown = _step(step, request, picture)
        sender = step.entry.nested, step.caller, step.entry.path
        earlier = latest.get(sender, [])
        latest[sender] = messages
        found = seen.new(findings.of_exchange(exchange))
        shown["findings"] = [{"step": step.number, **each.as_json()} for each in found]
        shown["delay"] = delays.of(step.number, request, step.reply)
        if step.part and earlier and step is not step.part.steps_since_question[0]:
            shown["added"] = [_message(m, picture) for m in _added_messages(earlier, messages)]
        else:
            shown["said"] = [_message(m, picture) for m in _new_messages(earlier, messages)]
        steps.append(shown)

    # Without runs, nothing but the last reply says how the conversation ended.
    runs = fixture.outer_parts
    before = fixture.calls_with_steps(0)
    failure = runs[-1].record.error if runs else None
    error = failure.message if failure else None
    if steps and not runs:
        error = steps[-1]["error"]
    return {
        "path": str(fixture.path),
        "outcome": "failed" if error and fixture.outcome == "ok" else fixture.outcome,
        "error": error or None,
        "paused": any(part.turn.is_paused for part in runs),
        "server": fixture.server_version,
        "secrets": sorted({each.name for each in fixture.secrets}),
        "models": list(dict.fromkeys(step["model"] for step in steps if step["model"])),
        "usage": asdict(sum((step.reply.usage for step in fixture.steps), Usage())),
        "resumed_calls": [
            _call(record, before.get(record.index, []), True, picture)
            for record in fixture.resumed_calls
        ],
        "findings": [finding for step in steps for finding in step["findings"]],
        "steps": steps,
    }


def answers(shown: Json) -> list[str]:
    """Return the answers in a timeline that the program got, and not a tool."""
    own = [step for step in shown["steps"] if not step["nested"]]
    parts = (each for step in own for each in (step, *step["calls"]) if each["is_answer"])
    return [each["result"] if "result" in each else each["text"] for each in parts]


def settings_text(settings: Json) -> str:
    """List a step's settings. `format` may be long, so it comes last."""
    listed = sorted(settings.items(), key=lambda setting: setting[0] == "format")
    return ", ".join(f"{name}={compact(value)}" for name, value in listed) or "none"


def request_timeline(fixture: Fixture) -> Json:
    """Describe a request on its own, which has no reply to miss."""
    shown = timeline(fixture)
    request = fixture.steps[0].request()
    shown["steps"][0] |= {
        "error": None,
        "tool_definitions": objects(request.get("tools")),
    }
    return shown | {"outcome": "ok", "error": None}


def _new_messages(earlier: list[Json], messages: list[Json]) -> list[Json]:
    """Return what a request says that the step before it did not."""
    same, _ = common_ends(earlier, messages)
    new = messages[same:]
    if earlier and same == len(earlier) and new[:1] and new[0].get("role") == "assistant":
        # The reply and the results that a request carries back belong to the step before.
        return list(dropwhile(_is_result, new[1:]))
    return new


def _added_messages(earlier: list[Json], messages: list[Json]) -> list[Json]:
    """Return what the loop itself wrote into a run's request, such as a correction."""
    if messages and earlier[:-1] == messages[:-1]:
        before, now = str(earlier[-1].get("content")), str(messages[-1].get("content"))
        if now.startswith(f"{before}\n\n"):  # Our words have joined the last message.
            return [{"role": "user", "content": now.removeprefix(before).strip()}]
    if messages[: len(earlier)] == earlier:
        earlier, messages = [], messages[len(earlier) :]
    known = set(map(canonical, earlier))
    own = (m for m in messages if m.get("role") != "assistant" and not _is_result(m))
    return [message for message in own if canonical(message) not in known]


def _is_result(message: Json) -> bool:
    return result_in(message) is not None


def _message(message: Json, picture: Callable[[Any], str]) -> Json:
    def as_text(value: object) -> str:
        if isinstance(value, str):
            return value
        return compact(value) if value else ""

    calls = functions_of(message, "tool_calls")
    given = message.get("images")
    pictures = list(map(picture, given)) if isinstance(given, list) else []
    return {
        "role": str(message.get("role")),
        "content": as_text(message.get("content") or message.get("tool_calls")),
        "text": as_text(message.get("content")),
        "thinking": as_text(message.get("thinking")),
        "calls": [{"name": str(c.get("name")), "arguments": c.get("arguments", {})} for c in calls],
        "images": len(pictures),
        "pictures": pictures,
    }


def _step(step: Step, request: Json, picture: Callable[[Any], str]) -> Json:
    entry = step.entry
    reply = step.reply
    read = step.reading
    part = step.part
    model = str(request.get("model") or reply.last.get("model") or "")
    error = _error(step, model)
    paused = {record.index for record in entry.calls if record.status == "pending"}
    sent = step.fixture.calls_with_steps(step.number)
    made = dict[int, CallState | CallRecord]()
    made |= dict(enumerate(read.calls)) | {record.index: record for record in step.results}
    calls = [_call(made[at], sent.get(at, []), at in paused, picture) for at in sorted(made)]
    ended = part.record if part and step is part.steps[-1] else None
    is_last = part is None or bool(ended and ended.outcome == "ok")
    # A run that ends well with a call has taken its result for the answer.
    if part and calls and step is part.turn.steps[-1] and part.turn.has_answer:
        calls[0] |= {"is_answer": True, "cut_result": None}
    # The error of the last run is the whole timeline's.
    run_error = ended.error if ended and [part] != step.fixture.outer_parts[-1:] else None
    return {
        "step": step.number,
        "endpoint": entry.path,
        "nested": entry.nested,
        "called_by": step.caller and step.caller._asdict(),
        "model": model,
        "settings": {name: value for name, value in request.items() if name not in _NOT_SETTINGS},
        "tools": list(offered_tools(request)),
        "said": [],
        "added": [],
        "notes": [*entry.notes, _INHERITED] if entry.inherited else [*entry.notes],
        "thinking": read.thinking,
        "text": read.text,
        "is_answer": is_last and bool(read.text) and not (calls or error),
        "calls": calls,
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


def _call(
    call: CallState | CallRecord, sent: list[Step], paused: bool, picture: Callable[[Any], str]
) -> Json:
    return {
        "name": call.name,
        "arguments": call.arguments,
        "recovered": call.recovered,
        "status": call.status,
        "result": call.content if isinstance(call, CallRecord) else None,
        "cut_result": call.sent
        if isinstance(call, CallRecord) and call.sent != call.content
        else None,
        "pictures": list(map(picture, call.images)),
        "paused": paused,
        "is_answer": False,
        "steps": [step.number for step in sent],
    }


class _Step(NamedTuple):
    number: int
    request: Json
    reply: Reply

    def seconds(self, phase: str) -> float:
        return self.reply.metric(f"{phase}_duration") / 1e9

    def seconds_per_token(self, phase: str) -> float:
        return self.seconds(phase) / max(1, self.reply.metric(f"{phase}_count"))


class Delays:
    """Finds the steps that lost time to a reload of the model, or to a miss of the prompt cache.

    It takes them in order, and judges each against its model's previous one. Ollama counts cached
    tokens in `prompt_eval_count` too, so only the durations tell. They are noisy: a miss is
    reported only where the requests or the model's own speed confirm it.
    """

    def __init__(self) -> None:
        self._latest: dict[str, _Step] = {}
        self._slowest: dict[str, float] = {}

    def of(self, number: int, request: Json, reply: Reply) -> Json | None:
        """Return the step's reload or cache miss, if it had one."""
        if not reply.usage.prompt_tokens:
            return None
        step = _Step(number, request, reply)
        model = str(request.get("model"))
        earlier = self._latest.get(model)
        slowest = self._slowest.get(model, 0.0)
        self._latest[model] = step
        self._slowest[model] = max(slowest, step.seconds_per_token("prompt_eval"))
        return (_reload(earlier, step) or _miss(earlier, step, slowest)) if earlier else None


def _reload(earlier: _Step, step: _Step) -> Json | None:
    old, new = _load_settings(earlier.request), _load_settings(step.request)
    change = next(_DIFFER.changes(old, new), None)
    seconds = step.seconds("load")
    if seconds < (_NOTICEABLE_SECONDS if change else _RELOAD_SECONDS):
        return None
    cause = (
        f"Since step {earlier.number}, {change.where} has changed."
        if change
        else "Its `keep_alive` may have run out, or another request displaced it."
    )
    return _delay("reload", f"The model was reloaded ({seconds:.1f} s). {cause}", seconds, change)


def _load_settings(request: Json) -> Json:
    options = jsonio.fields(request.get("options"))
    loaded_with = {name: options[name] for name in _LOADED_WITH if name in options}
    return {"options": loaded_with, "shift": request.get("shift", True)}


def _miss(earlier: _Step, step: _Step, slowest: float) -> Json | None:
    if (seconds := step.seconds("prompt_eval")) < _NOTICEABLE_SECONDS:
        return None
    missed = f"The prompt cache was missed ({seconds:.1f} s evaluating the prompt)."
    old, new = _prompt_parts(earlier.request), _prompt_parts(step.request)
    same, _ = common_ends(old, new)
    if same == len(old):
        if not _is_too_slow_for_a_hit(earlier, step):
            return None
        cause = (
            f"The request only adds to that of step {earlier.number}, so another client used "
            "the model, or the template rewrites earlier turns."
        )
        return _delay("miss", f"{missed} {cause}", seconds)
    # A server with several slots may have had this prompt cached from an even earlier request.
    share = _share_evaluated_again(old[same:], new[same:], sum(map(len, new)))
    if share < _NOTICEABLE_SHARE or step.seconds_per_token("prompt_eval") < slowest * share / 2:
        return None
    change = _first_change(earlier.request, step.request)
    where = change.where if change else "its messages"
    cause = f"The prompt first differs from that of step {earlier.number} at {where}."
    return _delay("miss", f"{missed} {cause}", seconds, change)


def _is_too_slow_for_a_hit(earlier: _Step, step: _Step) -> bool:
    """Whether the prompt took longer than generating its new tokens would have."""
    added = step.reply.usage.prompt_tokens - earlier.reply.usage.prompt_tokens
    generating = max(each.seconds_per_token("eval") for each in (earlier, step))
    most = 2 * generating * (added + _TEMPLATE_TOKENS)
    return 0 <= added < earlier.reply.usage.prompt_tokens and 0 < most < step.seconds("prompt_eval")


def _in_prompt_order(request: Json) -> list[Json]:
    """Split a request as most templates order it: system prompt, tools, turns."""
    messages = messages_of(request)
    system = [message for message in messages[:1] if message.get("role") == "system"]
    return [{"messages": system}, {"tools": request.get("tools") or []}, {"messages": messages}]


def _prompt_parts(request: Json) -> list[str]:
    system, tools, turns = _in_prompt_order(request)
    rest = turns["messages"][len(system["messages"]) :]
    texts = (
        f"{m.get('role')} {m.get('content')} {jsonio.canonical(functions_of(m, 'tool_calls'))}"
        for m in rest
    )
    prompt = "".join(str(message.get("content")) for message in system["messages"])
    return [prompt, jsonio.canonical(tools["tools"]), *texts]


def _share_evaluated_again(old: Sequence[str], new: Sequence[str], total: int) -> float:
    """Return the share of a prompt after its first difference, or 0 if it is all new."""
    head, tail = common_ends(old[0], new[0]) if new else (0, 0)
    is_repeated = tail > sum(map(len, new[:1])) / 2 or (set(old) & set(new)) - {"[]"}
    return (sum(map(len, new)) - head) / total if is_repeated else 0.0


def _first_change(old: Json, new: Json) -> Change | None:
    parts = zip(_in_prompt_order(old), _in_prompt_order(new), strict=True)
    return next((change for pair in parts for change in _DIFFER.changes(*pair)), None)


def _delay(kind: str, message: str, seconds: float, change: Change | None = None) -> Json:
    return {
        "kind": kind,
        "seconds": seconds,
        "message": message,
        "first_difference": change.where if change else None,
        "excerpts": ["".join(side[:1]) for side in change.hunks()[0][1:]] if change else [],
    }
