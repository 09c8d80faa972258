"""The ways of calling by their names: which one a run takes, and which one a recording took."""

from dataclasses import dataclass

from ..quirks.model import ModelInfo, calls_natively
from ..results import Json
from ..wire.reply import Reply
from . import CallingName
from .in_json import JsonCalling
from .native import NativeCalling
from .protocol import Calling, Expected, ParsedReply

NATIVE = NativeCalling()
MODES: dict[CallingName, Calling] = {"json": JsonCalling(), "native": NATIVE}
"""The native one is last, since any recorded request can be read as that."""


@dataclass(eq=False, repr=False)
class CallingState:
    """What a run's unusable replies have changed about its next requests."""

    is_under_grammar: bool = False
    """A reply has failed, so the model is asked in JSON until one can be used."""
    skips_thinking: bool = False
    """A request with a `format` has `think` off, since the server waited for thinking in vain."""
    was_doubtful: bool = False
    """The last reply may have been an answer, and was asked for once more."""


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
