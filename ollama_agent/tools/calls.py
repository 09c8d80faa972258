"""A call on its way from the model to a result: its validation, and its outcome."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.text import one_line
from ..results import Call, Status
from ..wire import messages as wire
from ..wire.messages import Message
from .coerce import ArgumentError
from .tool import Tool

MAX_RESULT = 16_000
Toolbox = Mapping[str, Tool[..., Any]]
_CUT = re.compile(r"\n\[\.\.\. [\d,]+ characters cut \.\.\.\]\n")


@dataclass(frozen=True)
class Approval:
    """Where a write that has not run yet stands with its approver."""

    is_granted: bool = False
    reading: str | None = None
    """A digest of what the tool's `state` function returned before the approver was asked."""
    key: str = ""
    """The idempotency key of the unknown write that this one tries again."""


class Outcome(NamedTuple):
    status: Status
    output: Any = None
    """JSON values."""
    approval: Approval | None = None
    """For a write that stays `pending`."""
    seconds: float = 0.0

    def of(self, call: Call) -> Call:
        # Lone surrogates, as in undecodable file names, have no UTF-8 form.
        is_text = isinstance(self.output, str)
        output = self.output.encode(errors="backslashreplace").decode() if is_text else self.output
        return replace(call, status=self.status, output=output)


def not_run(reason: str) -> Outcome:
    return Outcome("denied", f"Not run: {reason}")


def unknown(reason: str) -> Outcome:
    return Outcome("unknown", f"Outcome unknown: {reason}")


INTERRUPTED = unknown("the write was interrupted and may have been applied. Do not repeat it.")
IntentHook = Callable[[], Any]
"""Called just before a write starts. It returns effects, so that it can wait for the disk."""


class PendingCall(NamedTuple):
    """A valid call, with all that is needed to run it."""

    index: int  # type: ignore[assignment]
    call: Call
    tool: Tool[..., Any]
    arguments: dict[str, Any]
    """As Python values. `call.arguments` has them as JSON."""
    earlier: Sequence[Call] = ()
    """For a write, the run's calls before it."""
    approval: Approval | None = None
    """For a write, what was decided before a pause."""
    must_wait: bool = False
    """An earlier write waits for approval, so this one may be approved but not run."""


class Refusal(NamedTuple):
    outcome: Outcome
    error: ArgumentError | None = None


def validate(index: int, call: Call, toolbox: Toolbox, flaw: str = "") -> PendingCall | Refusal:
    """The one gate between what the model proposes and what may run."""
    if (tool := toolbox.get(call.name)) is None:
        known = f"The tools are: {', '.join(toolbox)}" if toolbox else "There are no tools"
        problem = f"there is no tool {one_line(call.name, 80)!r}. {known}"
        return Refusal(Outcome("invalid", f"Error: {problem}. If none fits, answer without one."))
    try:
        if flaw:
            raise ArgumentError([flaw])
        as_json, arguments = tool.validate(call.arguments)
    except ArgumentError as error:
        told = f"Error: {call.name} did not run: {error}. Call it again with corrected arguments."
        return Refusal(Outcome("invalid", told), error)
    checked = replace(call, arguments=jsonio.decode(jsonio.compact(as_json)))
    return PendingCall(index, checked, tool, arguments)


def append_round(
    messages: list[Message],
    text: str,
    thinking: str,
    proposed: list[Call],
    calls: list[Call],
    limits: list[int],
) -> None:
    """Add a reply with its calls as the model made them, and each one's result within its limit."""
    made = [wire.call(call.id, call.name, call.arguments) for call in proposed]
    messages.append(wire.assistant(text, thinking, made))
    has_unknown = any("status" in message for message in messages)
    for call, limit in zip(calls, limits, strict=True):
        message = wire.result(call.id, call.name, shortened(as_text(call.output), limit))
        if has_unknown := has_unknown or call.status == "unknown":
            message["status"] = call.status
        messages.append(message)


def as_text(output: Any) -> str:
    return output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)


def shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    head, tail = limit - limit // 4, limit // 4
    return (
        f"{text[:head]}\n[... {len(text) - limit:,} characters cut ...]\n{text[len(text) - tail :]}"
    )


def is_shortened(sent: str, whole: str) -> bool:
    """Whether `sent` is `whole` under some limit."""
    return any(
        shortened(whole, len(sent) - len(mark)) == sent for mark in ["", *_CUT.findall(sent)]
    )
