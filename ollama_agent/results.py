"""What a run gives back."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, cast

from typing_extensions import TypeVar

from .statuses import Status
from .wire.messages import Message

Json = dict[str, Any]
RunTools = bool | Literal["reads"]
Output = TypeVar("Output", default=Any)


@dataclass(frozen=True)
class Call:
    """One tool call. It is `pending` only while it waits for approval or its turn."""

    name: str
    arguments: Json
    """JSON values. Unless the call is `invalid`, they have been converted and validated."""
    status: Status = "pending"
    output: Any = None
    """All that the tool returned, as JSON values; unless `ok`, what the model was told."""
    id: str = ""
    recovered: bool = False
    """Read from the model's own text, because the server's parser lost or changed it."""
    calls: list["Call"] = field(default_factory=list, compare=False)
    """The calls of the agents that ran inside this call."""


@dataclass(frozen=True)
class Usage:
    """Totals as the server reports them. A run's include the agents and clients in its tools."""

    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0

    @property
    def total_tokens(self) -> int:
        """Prompt and output tokens together."""
        return self.prompt_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.output_tokens + other.output_tokens,
            self.seconds + other.seconds,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests - other.requests,
            self.prompt_tokens - other.prompt_tokens,
            self.output_tokens - other.output_tokens,
            self.seconds - other.seconds,
        )


@dataclass(frozen=True)
class Result(Generic[Output]):
    """A finished run or, on an error, the run so far."""

    text: str = ""
    """The answer."""
    thinking: str = ""
    """The reasoning that came with the answer."""
    calls: list[Call] = field(default_factory=list)
    """Every call that the model made in this run, whether or not it ran."""
    messages: list[Message] = field(default_factory=list)
    """The whole conversation. Pass it as `history` to go on."""
    usage: Usage = field(default_factory=Usage)
    output: Output = cast(Any, None)  # noqa: RUF009
    """The answer as the type given as `output` or `format`, or else a `final` tool's value."""
