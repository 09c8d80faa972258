"""A call on its way from the model's proposal to its result."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import statuses
from .._util import jsonio
from .._util.secrets import Secrets
from .._util.text import one_line
from ..images import Image
from ..results import Call
from ..statuses import Status
from ..wire import messages as wire
from ..wire.messages import Message
from ..writes.progress import WriteProgress
from .arguments import ArgumentError, stable

if TYPE_CHECKING:
    from .tool import Tool

MAX_RESULT = 16_000
Toolbox = Mapping[str, "Tool[..., Any]"]
_LEFT_OUT = " was left out: this model cannot see images."
_CUT = re.compile(r"\n\[\.\.\. [\d,]+ characters cut \.\.\.\]\n")


class Outcome(NamedTuple):
    """How a call ended. `output` is its result as JSON values, or what the model is told."""

    status: Status
    output: Any = None
    value: Any = None
    """The result as the tool returned it, if the tool has run in this process."""
    images: tuple[str, ...] = ()
    is_note: bool = False
    """The call is `ok`, and `output` is our own words in place of its result."""

    @classmethod
    def of(cls, value: Any, can_see: bool = True) -> "Outcome":
        """Make a result into JSON values, with a label for each image. It may raise anything."""
        images: list[str] = []

        def label(image: Any) -> str:
            if not isinstance(image, Image):
                raise TypeError
            images.append(image.encoded)
            return f"{image}{'' if can_see else _LEFT_OUT}"

        output = value if isinstance(value, str) else jsonio.decode(jsonio.compact(value, label))
        return cls("ok", output, value, tuple(images))


def not_run(reason: str) -> Outcome:
    """Return the outcome of a call that never reached its tool."""
    return Outcome("denied", f"Not run: {reason}")


def unknown(reason: str) -> Outcome:
    """Return the outcome of a write that may or may not have been applied."""
    return Outcome("unknown", f"Outcome unknown: {reason}")


_PENDING = Outcome("pending")
NOT_STARTED = not_run("the run was interrupted.")
INTERRUPTED = unknown("the write was interrupted and may have been applied. Do not repeat it.")


@dataclass(eq=False)
class CallState:
    """One call. It is read from a reply, validated, approved if it writes, and ended.

    Users get only the frozen `Call` that `snapshot` makes of it.
    """

    name: str
    arguments: Any
    """As the model wrote them, until `validate` puts the checked JSON values in their place."""
    id: str = ""
    recovered: bool = False
    flaw: str = ""
    """Why it must not run, whatever its arguments are."""
    index: int = 0
    """Its position among the calls of its reply."""
    proposed: Any = field(init=False)
    """The arguments as the model wrote them, which is how they go back to it."""
    values: dict[str, Any] = field(default_factory=dict)
    """The checked arguments as Python values, for the tool."""
    writes: bool = False
    is_ordered: bool = False
    """It is a write, or goes to an agent that may make one."""
    write: WriteProgress = field(default_factory=WriteProgress)
    outcome: Outcome = _PENDING
    is_refused: bool = False
    """The loop turned it down, so it reaches neither an approver nor its tool."""
    seconds: float = 0.0
    calls: list[Call] = field(default_factory=list)
    """The calls of the agents inside it."""
    told: str | None = None
    """In a replay, the result as it was cut when it was recorded, if it was."""

    def __post_init__(self) -> None:
        self.proposed = self.arguments

    @property
    def status(self) -> Status:
        return self.outcome.status

    @property
    def output(self) -> Any:
        return self.outcome.output

    @property
    def images(self) -> tuple[str, ...]:
        return self.outcome.images

    @property
    def is_pending(self) -> bool:
        return self.outcome.status == "pending"

    @property
    def waiting(self) -> list[Call]:
        """The writes that a pause asks about for this call."""
        approval = self.write.approval
        if approval is None or approval.is_granted:
            return []
        return approval.waiting or [self.snapshot()]

    def validate(self, toolbox: Toolbox, secrets: Secrets) -> None:
        """Check the call against its tool, or refuse it. Nothing runs that has not passed this."""
        if (tool := toolbox.get(self.name)) is None:
            known = f"The tools are: {', '.join(toolbox)}" if toolbox else "There are no tools"
            problem = f"there is no tool {one_line(self.name, 80)!r}. {known}"
            self.refuse(Outcome("invalid", f"Error: {problem}. If none fits, answer without one."))
            return
        try:
            if self.flaw:
                raise ArgumentError([self.flaw])
            as_json, self.values, _ = tool.validate(self.proposed, secrets)
        except ArgumentError as error:
            advice = "Call it again with corrected arguments."
            self.refuse(Outcome("invalid", f"Error: {self.name} did not run: {error}. {advice}"))
            return
        self.arguments = jsonio.decode(jsonio.compact(as_json))
        self.writes = tool.writes
        self.is_ordered = tool.may_write
        if self.values is not as_json:  # Else the tool gets lists, in the model's order.
            self.arguments = stable(self.arguments, tool.inlined)

    def refuse(self, outcome: Outcome) -> None:
        """End the call before it has reached an approver or its tool."""
        self.is_refused = True
        self.end(outcome)

    def end(self, outcome: Outcome) -> None:
        """Give the call its outcome."""
        if isinstance(outcome.output, str) and not outcome.output.isascii():
            # Lone surrogates, as in undecodable file names, have no UTF-8 form.
            text = outcome.output.encode(errors="backslashreplace").decode()
            outcome = outcome._replace(output=text)
        self.outcome = outcome
        self.write.approval = None

    def snapshot(self) -> Call:
        """Return the call as users see it."""
        arguments = jsonio.fields(self.arguments)
        return Call(
            self.name, arguments, self.status, self.output, self.id, self.recovered, self.calls
        )

    def result_text(self, limit: int, secrets: Secrets) -> str:
        """Return the result as the model gets it."""
        return self.told or shortened(as_text(self.output), limit, secrets)


def identify(calls: Sequence[CallState], position: int) -> None:
    """Number the calls of the message at `position`, and give each an id of its own.

    An id that has to be made up is not random, so that a replay sends the same one.
    """
    used = set()
    for index, call in enumerate(calls):
        call.index = index
        if not call.id or call.id in used:
            call.id = f"call_{position}_{index}"
        while call.id in used:  # One decision must never approve two writes.
            call.id += "_"
        used.add(call.id)


def append_round(
    messages: list[Message],
    text: str,
    thinking: str,
    calls: Sequence[CallState],
    results: Sequence[str],
    can_see: bool,
    marks_writes: bool,
) -> None:
    """Add a reply with its calls as the model made them, and the text of each one's result.

    Runs that get this history need some results' statuses. Those are stored from the first unknown
    write on, or with `marks_writes` from the first write.
    """
    made = [wire.call(call.id, call.name, call.proposed) for call in calls]
    messages.append(wire.assistant(text, thinking, made))
    has_status = any("status" in message for message in messages)
    for call, result in zip(calls, results, strict=True):
        message = wire.result(call.id, call.name, result)
        is_marked_write = marks_writes and (call.writes or call.write.has_inner_writes)
        if is_marked_write or statuses.is_in_doubt(call.status):
            has_status = True
        if has_status:
            message["status"] = call.status
        if call.images and can_see:
            message["images"] = list(call.images)
        if call.write.unknown_inside:
            message["unknown_writes"] = call.write.unknown_inside
        if call.write.made_inside and has_status:
            message["made_writes"] = call.write.made_inside
        if call.write.key:
            message["key"] = call.write.key
        messages.append(message)


def as_text(output: Any) -> str:
    """Return a result as the model reads it: text as it is, and anything else as JSON."""
    return output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)


def shortened(text: str, limit: int, secrets: Secrets | None = None) -> str:
    """Cut the middle out of a text that is over the limit. A secret that a cut meets goes too."""
    if len(text) <= limit:
        return text
    start, end = limit - limit // 4, len(text) - limit // 4
    if secrets:  # Half of a secret could not be found again, and would stay in a fixture.
        start, _ = secrets.span_around(text, start)
        _, end = secrets.span_around(text, end)
    return f"{text[:start]}\n[... {end - start:,} characters cut ...]\n{text[end:]}"


def is_shortened(sent: str, whole: str) -> bool:
    """Whether `sent` is `whole` under some limit."""
    return any(
        shortened(whole, len(sent) - len(mark)) == sent for mark in ["", *_CUT.findall(sent)]
    )
