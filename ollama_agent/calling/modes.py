"""The ways of calling by their names: which one a run takes, and which one a recording took."""

from dataclasses import dataclass, field

from .. import statuses
from ..quirks.model import ModelInfo, calls_natively
from ..results import Json
from ..tools.calls import CallState, Toolbox
from ..wire.reply import Reply
from . import CallingName
from .in_json import JsonCalling
from .native import NativeCalling
from .protocol import Calling, Expected, LastRound, ParsedReply

NATIVE = NativeCalling()
MODES: dict[CallingName, Calling] = {"json": JsonCalling(), "native": NATIVE}
"""The native one is last, since any recorded request can be read as that."""


@dataclass(eq=False, repr=False)
class CallingState:
    """What a run's unusable replies and failed calls have changed about its next requests."""

    is_under_grammar: bool = False
    """The run goes on in JSON. Going back would evict the prompt cache a second time."""
    skips_thinking: bool = False
    """A request with a `format` has `think` off, since the server waited for thinking in vain."""
    needs_thinking: bool = False
    """A request with a `format` has `think` on, since the server applied no grammar without."""
    hides_example: bool = False
    """A reply drew on our worked example, so that is left out."""
    was_doubtful: bool = False
    """The last reply may have been an answer, and was asked for once more."""
    last_round: LastRound = "usual"
    look_ups: list[str] = field(default_factory=list)
    """The reads among which the next reply should choose."""
    has_looked_again: bool = False
    """A call of this run has failed before. Only the first failure forces a look-up."""

    def note_round(self, last: CallState, toolbox: Toolbox) -> None:
        """Prepare for the request after a reply's last call. The first failure calls for a look.

        A small model often passes a name for an id, and gives up at the error.
        """
        has_looked = last.name in self.look_ups and last.status == "ok"
        self.was_doubtful = False
        self.last_round = "looked again" if has_looked else "usual"
        self.look_ups = []
        if not statuses.has_failed(last.status):
            return
        self.last_round = "failed"
        if not self.has_looked_again:
            self.has_looked_again = True
            # The result of a final tool would become the answer.
            reads = [tool.name for tool in toolbox.values() if not (tool.may_write or tool.final)]
            self.look_ups = [name for name in reads if name != last.name]

    def switch_thinking(self, is_on: bool, has_thought: bool, is_json: bool) -> bool:
        """Turn `think` the other way if a reply suggests that this disabled the grammar.

        Return whether it was turned. The server applies a grammar only after the thinking, so with
        none it applies no grammar. With some parsers, it applies none if `think` is false.
        """
        if self.needs_thinking:
            return False
        if is_on and not has_thought:
            self.skips_thinking = True
            return True
        if not is_on and not is_json:
            self.needs_thinking = True
            return True
        return False


def usual_mode(name: CallingName, has_tools: bool, info: ModelInfo, adapts: bool) -> CallingName:
    """Return the mode that an agent's requests take on this model, unless a reply has failed."""
    if not has_tools:
        return "native"
    if name == "auto":
        return "native" if calls_natively(info, adapts) else "json"
    return name


def choose(usual: CallingName, state: CallingState) -> Calling:
    """Return the way of calling for a run's next request."""
    return MODES["json" if state.is_under_grammar else usual]


def recognise(request: Json) -> tuple[Calling, Expected]:
    """Return the way of calling that a recorded request took, and what its reply may be."""
    guesses = ((mode, mode.recognise(request)) for mode in MODES.values())
    return next((mode, expected) for mode, expected in guesses if expected is not None)


def mode_name(request: Json) -> CallingName:
    """Return the name of the mode that a recorded request took."""
    taken, _ = recognise(request)
    return next(name for name, mode in MODES.items() if mode is taken)


def offered_tools(request: Json) -> dict[str, Json]:
    """Return the parameters of each tool that a recorded request offers, by its name."""
    _, expected = recognise(request)
    return dict(expected.tools)


def read_recorded(request: Json, reply: Reply) -> ParsedReply:
    """Read a reply as a run that had sent this request would."""
    mode, expected = recognise(request)
    return mode.read(reply, expected)


def result_in(message: Json) -> str | None:
    """Return the tool's result that a recorded request's message carries, in whichever mode."""
    results = (mode.result_in(message) for mode in reversed(MODES.values()))
    return next((result for result in results if result is not None), None)
