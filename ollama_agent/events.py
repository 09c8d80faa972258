"""What a streamed run reports as it happens."""

from dataclasses import dataclass

from .results import Call, Usage


@dataclass(slots=True)
class Request:
    """These bytes are about to be sent. `step` is their number in a recording of this run."""

    step: int
    body: bytes


@dataclass(slots=True)
class Response:
    """The server's reply has ended."""

    step: int
    status: int
    body: bytes
    usage: Usage


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Thinking:
    text: str


@dataclass(slots=True)
class ToolCall:
    call: Call


@dataclass(slots=True)
class ToolResult:
    call: Call


@dataclass(slots=True)
class Adjusted:
    """Requests from here on differ from plain ones, to make up for the server or the template."""

    reason: str


@dataclass(slots=True)
class Retry:
    """The model is asked again. Text since the last `Request` is not the answer."""

    reason: str


Event = Request | Response | Text | Thinking | ToolCall | ToolResult | Adjusted | Retry
