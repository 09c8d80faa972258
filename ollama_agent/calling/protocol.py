"""What a way of calling tools has to do: build a request, stream and read its reply, and know
its own requests again in a recording.

In every mode, a run that has gone wrong goes on in JSON: see `modes.choose`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from .._util.secrets import Secrets
from ..quirks.model import ModelInfo
from ..results import Json
from ..tools.calls import CallState, Toolbox
from ..tools.output import OutputSchema
from ..tools.tool import Tool
from ..wire.messages import Message
from ..wire.reply import Reply

LastRound = Literal["usual", "failed", "looked again"]
"""Whether a run's latest call has failed, or was the look-up that follows that."""


class Phase(NamedTuple):
    """What a request asks for. `loop/phases.py` has those that a run goes through."""

    allows: Literal["any", "required", "none"]
    """The tools whose calls may run."""
    lists_tools: Literal["always", "unless stuck", "if cached", "never"]
    """When a `tools` array is sent. It has all tools or none, since they begin the cached prompt.

    "unless stuck": until the model keeps repeating a call. "if cached": only to keep that cache.
    """
    demands: Literal["call", "typed answer"] | None
    """What `format` must force the reply to be, if anything."""


class Situation(NamedTuple):
    """Where a run stands before a request. It has all that a `Calling` may build that from."""

    messages: list[Message]
    """The conversation with the agent's examples. A mode rewrites its native calls as it needs."""
    question: Message
    """The one of `messages` that began this run. Later user messages are the loop's own."""
    toolbox: Toolbox
    allowed: list[Tool[..., Any]]
    """The tools whose calls may run now."""
    phase: Phase
    offers_tools: bool
    """False if the run's `tool_choice` is "none"."""
    last_round: LastRound
    look_ups: list[Tool[..., Any]]
    """After a run's first failed call, the reads among which the model should choose."""
    wants_example: bool
    """The agent has no examples, and no reply of this run has drawn on ours."""
    has_repeated: bool
    """The last reply only repeated calls, and got nothing new."""
    is_stuck: bool
    """The model keeps repeating a call, and should answer now."""
    is_last_step: bool
    """Calls have been made, and `max_steps` allows no request after this one."""
    schema: OutputSchema | None
    """The form of the final answer, if it is typed."""
    info: ModelInfo
    adapts: bool
    """The agent works around the template's defects."""
    is_automatic: bool
    """The agent's `calling` is "auto"."""
    secrets: Secrets


class Expected(NamedTuple):
    """What a reply may be, by its request and its model."""

    tools: Mapping[str, Json]
    """The parameters of each tool, by its name. With none, text is never taken for a call."""
    is_constrained: bool = False
    """`format` allows only a well-formed call or the answer, in the mode's own syntax."""
    is_typed: bool = False
    """An answer in this reply must fit the run's schema."""
    withholds_writes: bool = False
    """The agent has writes, and the request offers none because the model repeats itself."""
    shows_example: bool = False
    """The request has our worked example, of which nothing may turn up in the reply."""
    end_of_thinking: str = "</think>"
    has_parser: bool = False


class Draft(NamedTuple):
    """The fields of a request that depend on how tools are called."""

    messages: list[Message]
    tools: list[Json] | None = None
    format: Json | str | None = None
    adjustments: Sequence[str] = ()
    """How the request differs from the plain one, in sentences for the user."""


class ParsedReply(NamedTuple):
    """What a reply turned out to be: calls, an answer, or neither."""

    text: str
    thinking: str = ""
    calls: Sequence[CallState] = ()
    is_malformed: bool = False
    """It has surely failed, as a call that cannot be read or a made-up result has."""
    breaks_off: bool = False
    """It ends where a call would follow."""
    has_raw_call: bool = False
    """Its text has a call that may be only quoted."""
    is_stray: bool = False
    """Its calls were not in the form that the request asked for."""

    @property
    def is_doubtful(self) -> bool:
        """Whether it may be an answer, or may have been meant to make a call."""
        return self.breaks_off or self.has_raw_call


class TextFilter(Protocol):
    """Takes a reply's text piece by piece, and holds back what is not part of the answer."""

    def take(self, piece: str) -> str:
        """Return the text that may be shown now. The loop shows the rest once `read` knows it."""


class Calling(Protocol):
    """A way of calling tools. It keeps no state, and the loop does not know which one it has."""

    def expect(self, situation: Situation) -> Expected:
        """Say what the next reply may be."""

    def draft(self, situation: Situation) -> Draft:
        """Build the next request. That may be done again, say for a larger window."""

    def text_filter(self, expected: Expected) -> TextFilter:
        """Return the filter for one streamed reply."""

    def read(self, reply: Reply, expected: Expected) -> ParsedReply:
        """Read a complete reply."""

    def recognise(self, request: Json) -> Expected | None:
        """Say what a recorded request's reply may be, or return None if it is in another mode."""

    def result_in(self, message: Json) -> str | None:
        """Return the tool's result that a recorded request's message carries, if it has one."""


def schemas_of(toolbox: Toolbox) -> dict[str, Json]:
    """Return the parameters of each tool, as `Expected.tools` has them."""
    return {name: tool.inlined for name, tool in toolbox.items()}
