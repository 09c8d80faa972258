"""What a run reports as it happens, to a stream and to `on_event`."""

import time
from dataclasses import dataclass, field

from .results import Call, Result, Usage


@dataclass(frozen=True, init=False, repr=False, eq=False)
class _Event:
    """What every event has."""

    run_id: str = field(default="", init=False, compare=False, repr=False)
    """Set where there is an `on_event`, to tell runs apart. It is the same after a pause."""
    invocation_id: str = field(default="", init=False, compare=False, repr=False)
    """Like `run_id`, but new with each resume."""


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


@dataclass(frozen=True)
class Adjusted(_Event):
    """Requests from here on differ from plain ones, to work around a chat-template bug."""

    reason: str


@dataclass(frozen=True)
class Retry(_Event):
    """The text since the last `Request` is not the answer. Usually the model is asked again.

    `is_server_error` says that `reason` quotes an error, which may name the server's address.
    """

    reason: str
    is_server_error: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class RunStarted(_Event):
    """A run starts or resumes. Only `on_event` gets this."""

    model: str


@dataclass(frozen=True)
class RunEnded(_Event):
    """A run has answered, paused, failed or been interrupted. Only `on_event` gets this."""

    result: Result
    error: BaseException | None = None


Event = Request | Response | Text | Thinking | ToolCall | ToolResult | Adjusted | Retry
HookEvent = Event | RunStarted | RunEnded
