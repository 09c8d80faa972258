"""What became of a turn's calls, where its own run could not say.

A write may end after its run has stopped waiting. And a service that has restarted knows of a turn
only what the page saw of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .._util import jsonio
from .._util.text import call_text
from ..results import Call, Result
from ..tools import calls
from ..tools.calls import CallState, Outcome, as_text, shortened
from ..tools.ledger import UnknownWrite
from ..wire import messages as wire
from .guard import SeenCall

FindWrite = Callable[[str], UnknownWrite | None]
"""Returns the write that a message's `key` names."""

_LOST = "the service lost this turn, and this call may have been applied. Do not repeat it."
_NOT_STARTED = calls.not_run("the run was stopped.")


def with_late_outcome(message: Any, find: FindWrite) -> Any:
    """Return a message, with what its unknown write has turned out to be."""
    write = find(message.get("key") or "") if message.get("status") == "unknown" else None
    if write is None or write.applied is None:
        return message
    told = f"{write.name} ended later, and was {'' if write.applied else 'not '}applied."
    told += f" Its result: {write._late_result}" * bool(write._late_result)
    if message.get("tool_name") == write.name:
        return message | {"content": told, "status": "ok" if write.applied else "failed"}
    # The write was an inner agent's.
    return message | {"content": f"{str(message.get('content')).removesuffix(f' {told}')} {told}"}


def with_late_outcomes(result: Result, find: FindWrite, was_at_approval: bool) -> Result:
    """Return a run with those outcomes. Calls that were stopped at an approval say so."""
    made, messages = [*result.calls], [with_late_outcome(each, find) for each in result.messages]
    places = [at for at, message in enumerate(messages) if message["role"] == "tool"]
    for back, (call, at) in enumerate(zip(result.calls[::-1], places[::-1], strict=False), start=1):
        if was_at_approval and (call.status, call.output) == calls.NOT_STARTED[:2]:
            messages[at] = wire.with_content(messages[at], _NOT_STARTED.output)
        if (message := messages[at]) != result.messages[at]:
            status = message.get("status", call.status)
            made[-back] = replace(call, status=status, output=message["content"])
    return replace(result, calls=made, messages=messages)


def seen(call: Call, inside: list[str], may_write: bool, is_asked: bool = False) -> str:
    """Return what the page keeps of a call, as text that it never looks into."""
    result = "" if call.status == "pending" else shortened(as_text(call.output), calls.MAX_RESULT)
    fields = {"id": call.id, "name": call.name, "arguments": call.arguments, "status": call.status}
    flags = {"inside": inside, "may_write": may_write, "is_asked": is_asked}
    return jsonio.compact(fields | {"result": result} | flags)


def recovered(
    history: list[Any], prompt: str, events: Sequence[SeenCall], is_unapproved: bool
) -> Result:
    """Rebuild a turn from what the page saw. With `is_unapproved`, its last question got no yes."""
    known: list[SeenCall] = []
    waits_from, pending = None, dict[object, int]()
    for event in events:
        at = pending.pop(place := (*event.inside, event.id), len(known))
        known[at : at + 1] = [event]
        if event.status == "pending":
            pending[place] = at
        waits_from = at if event.is_asked and is_unapproved else None

    def outcome(at: int, call: SeenCall) -> Outcome:
        if call.status != "pending":
            return Outcome(call.status, call.result)
        is_held = waits_from is not None and at >= waits_from
        return calls.unknown(_LOST) if call.may_write and not is_held else _NOT_STARTED

    made: list[CallState] = []
    for at, call in enumerate(known):
        if not call.inside:
            made.append(CallState(call.name, call.arguments, call.id))
            made[-1].end(outcome(at, call))
        elif call.may_write:
            for outer in (each for each in made if each.id == call.inside[0]):
                if outer.status == "unknown":
                    told = f"{call_text(call.name, call.arguments)}: {outcome(at, call).status}."
                    outer.output += f"\nInside it, {told}"
    messages = [*history, wire.user(prompt)]
    calls.identify(made, len(messages))
    if made:
        calls.append_round(messages, "", "", made, [calls.MAX_RESULT] * len(made), can_see=False)
    return Result(calls=[call.snapshot() for call in made], messages=messages)
