"""What a run reports as it happens, to a stream and to `on_event`."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic_core import to_jsonable_python

from .results import Call, Json, Result, Usage


@dataclass(frozen=True, init=False, repr=False, eq=False)
class _Event:
    """What every event has."""

    run_id: str = field(default="", init=False, compare=False, repr=False)
    """Set where there is an `on_event`, to tell runs apart. It is the same after a pause."""
    invocation_id: str = field(default="", init=False, compare=False, repr=False)
    """Like `run_id`, but new with each resume."""
    parent_id: str = field(default="", init=False, compare=False, repr=False)
    """For an agent inside a tool, the `invocation_id` of the run around it."""


@dataclass(frozen=True)
class Request(_Event):
    """These bytes are about to be sent. `step` counts the run's requests from 1."""

    step: int
    body: bytes


@dataclass(frozen=True)
class Response(_Event):
    """The server's reply has ended."""

    step: int
    status: int
    body: bytes
    usage: Usage


@dataclass(frozen=True)
class Text(_Event):
    """A piece of the model's reply."""

    text: str


@dataclass(frozen=True)
class Thinking(_Event):
    """A piece of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class ToolCall(_Event):
    """The model has made a call. It is `pending` unless it was refused at once."""

    call: Call


@dataclass(frozen=True)
class ToolResult(_Event):
    """A call has its outcome. `seconds` is how long the tool ran."""

    call: Call
    seconds: float = field(default=0.0, compare=False)
    ended_at: float = field(default_factory=time.time, compare=False, repr=False)
    """Calls that run at once are reported in their order, so this may be a while ago."""
    images: tuple[str, ...] = field(default=(), repr=False)
    """Those that the tool returned, in base64."""


@dataclass(frozen=True)
class Adjusted(_Event):
    """Requests from here on differ from plain ones, for a template's bug or a model's limit."""

    reason: str


@dataclass(frozen=True)
class Retry(_Event):
    """The text since the last `Request` is not the answer. Usually the model is asked again.

    `is_server_error` says that `reason` quotes an error, which may name the server's address.
    """

    reason: str
    is_server_error: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Nested(_Event):
    """An event of an agent inside the call `call_id`. `on_event` gets that event itself."""

    call_id: str
    event: "Event"

    @property
    def innermost(self) -> "Event":
        """The event itself, however deep its agent is."""
        return self.event.innermost if isinstance(self.event, Nested) else self.event


@dataclass(frozen=True)
class RunStarted(_Event):
    """A run starts or resumes. Only `on_event` gets this."""

    model: str
    call: Call | None = None
    """The call that it runs inside, which began at `called_at`."""
    called_at: float = field(default=0.0, compare=False, repr=False)


@dataclass(frozen=True)
class RunEnded(_Event):
    """A run has answered, paused, failed or been interrupted. Only `on_event` gets this."""

    result: Result
    error: BaseException | None = None


Event = Request | Response | Text | Thinking | ToolCall | ToolResult | Adjusted | Retry | Nested
HookEvent = Event | RunStarted | RunEnded
EventHook = Callable[[HookEvent], object]

UNAVAILABLE = "The model server is not available."


def as_json(event: HookEvent, *, payloads: bool = False, causes: bool = False) -> Json:
    """Return an event as JSON values that are fit to send to a browser, with its `type`.

    Only with `payloads` does it have images and the bodies of requests and responses, which hold
    the system prompt. Only with `causes` does it quote errors, which may name the server's address.
    """
    fields = {name: value for name, value in vars(event).items() if name != "run_id"}
    match event:
        case Request() | Response():
            del fields["body"]
            is_hidden = isinstance(event, Response) and event.status != 200 and not causes
            if payloads:
                fields["body"] = "" if is_hidden else event.body.decode(errors="replace")
        case ToolResult() if not payloads:
            del fields["images"]
        case Retry(is_server_error=True) if not causes:
            fields["reason"] = f"{UNAVAILABLE} Trying again."
        case Nested():
            fields["event"] = as_json(event.event, payloads=payloads, causes=causes)
        case RunEnded(result, error):
            fields["result"] = {"text": result.text, "calls": result.calls, "usage": result.usage}
            if error:
                fields["error"] = str(error) if causes else type(error).__name__
    kind = re.sub(r"\B(?=[A-Z])", "_", type(event).__name__).lower()
    return {"type": kind, **to_jsonable_python(fields)}
