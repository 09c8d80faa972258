"""What became of a turn's calls, where its own run could not say.

A write may end after its run has stopped waiting. And a service that has restarted knows of a turn
only what the page saw of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .. import statuses
from .._util import jsonio
from .._util.secrets import Secrets
from .._util.text import call_text
from ..results import Call, Result
from ..statuses import may_be_applied
from ..tools import calls
from ..tools.calls import CallState, Outcome, as_text, shortened
from ..wire import messages as wire
from ..writes.memory import UnknownWrite
from .guard import SeenCall

FindWrite = Callable[[str], UnknownWrite | None]
"""Returns the write that a message's `key` names."""

_LOST = "the service lost this turn, and this call may have been applied. Do not repeat it."
_STOPPED = calls.not_run("the run was stopped.")


def keys_in(message: Any) -> list[str]:
    """Return the keys of the unknown writes that a result stands for."""
    inner = [write["key"] for write in message.get("unknown_writes") or ()]
    own = [message["key"]] if message.get("key") and message.get("status") == "unknown" else []
    return inner or own


def with_late_outcome(message: Any, find: FindWrite) -> Any:
    """Return a message, with what its unknown writes have turned out to be."""
    for key in keys_in(message):
        if (write := find(key)) is None or write.applied is None:
            continue
        told = f"{write.name} ended later, and was {'' if write.applied else 'not '}applied."
        if write._late_result:
            told += f" Its result: {write._late_result}"
        if inner := message.get("unknown_writes"):
            left = [each for each in inner if each["key"] != key]
            message = message | {
                "content": f"{message.get('content')}\n{told}",
                "unknown_writes": left,
            }
        else:
            message = message | {"content": told, "status": "ok" if write.applied else "failed"}
    return message


def with_late_outcomes(result: Result, find: FindWrite, was_at_approval: bool) -> Result:
    """Return a run with those outcomes. Calls that were stopped at an approval say so."""
    made = [*result.calls]
    messages = [with_late_outcome(each, find) for each in result.messages]
    places = [at for at, message in enumerate(messages) if message["role"] == "tool"]
    # The run's calls have the last results. Those before them are the history's.
    for back in range(1, min(len(made), len(places)) + 1):
        call = made[-back]
        at = places[-back]
        if was_at_approval and (call.status, call.output) == calls.NOT_STARTED[:2]:
            messages[at] = wire.with_content(messages[at], _STOPPED.output)
        if (message := messages[at]) != result.messages[at]:
            status = message.get("status", call.status)
            made[-back] = replace(call, status=status, output=message["content"])
    return replace(result, calls=made, messages=messages)


def seen(
    call: Call, inside: list[str], is_write: bool, is_agent: bool, is_asked: bool, secrets: Secrets
) -> str:
    """Return what the page keeps of a call, as text that it never looks into."""
    result = "" if call.status == "pending" else as_text(call.output)
    result = shortened(result, calls.MAX_RESULT, secrets)
    fields = {"id": call.id, "name": call.name, "arguments": call.arguments, "status": call.status}
    flags = {"is_write": is_write, "is_agent": is_agent}
    return jsonio.compact(
        fields | flags | {"result": result, "inside": inside, "is_asked": is_asked}
    )


def recovered(
    history: list[Any], prompt: str, events: Sequence[SeenCall], is_unapproved: bool
) -> Result:
    """Rebuild a turn from what the page saw. With `is_unapproved`, its last question got no yes."""
    known: list[SeenCall] = []
    waits_from = None
    pending = dict[object, int]()
    for event in events:
        place = (*event.inside, event.id)
        if place in pending:
            at = pending.pop(place)
            known[at] = event
        else:
            at = len(known)
            known.append(event)
        if event.status == "pending":
            pending[place] = at
        waits_from = at if event.is_asked and is_unapproved else None

    def outcome(at: int, call: SeenCall) -> Outcome:
        if call.status != "pending":
            return Outcome(call.status, call.result)
        is_held = waits_from is not None and at >= waits_from
        return calls.unknown(_LOST) if call.is_write and not is_held else _STOPPED

    made: list[CallState] = []
    ends = [(call, outcome(at, call)) for at, call in enumerate(known)]
    for at, (call, ending) in enumerate(ends):
        if call.inside:
            continue
        made.append(state := CallState(call.name, call.arguments, call.id, writes=call.is_write))
        inner = [
            (each, end.status)
            for each, end in ends[at:]
            if each.inside[:1] == [call.id] and each.is_write and may_be_applied(end.status)
        ]
        state.write.unknown_inside = [
            {"name": each.name, "arguments": each.arguments, "key": ""}
            for each, status in inner
            if statuses.is_in_doubt(status)
        ]
        state.write.made_inside = [
            {"name": each.name, "arguments": each.arguments, "key": ""}
            for each, status in inner
            if status == "ok"
        ]
        if call.status == "pending" and not call.is_write:
            # An agent may have made writes unseen, unless it was waiting for an approval.
            told = "".join(
                f"\n{call_text(each.name, each.arguments)}: {end}" for each, end in inner
            )
            is_harmless = not inner and (waits_from is not None or not call.is_agent)
            ending = _STOPPED if is_harmless else calls.unknown(f"{_LOST}{told}")
        state.end(ending)
    messages = [*history, wire.user(prompt)]
    calls.identify(made, len(messages))
    if made:
        results = [as_text(call.output) for call in made]  # `seen` has cut them.
        calls.append_round(messages, "", "", made, results, can_see=False, marks_writes=True)
    return Result(calls=[call.snapshot() for call in made], messages=messages)
