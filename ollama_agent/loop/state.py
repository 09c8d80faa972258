"""All that a run has done so far, as one object that can be saved as JSON."""

import functools
import os
from dataclasses import dataclass, field
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from .._util import jsonio
from .._util.text import spell_path
from ..errors import DefinitionError
from ..quirks.model_info import ModelInfo
from ..results import Call, Json, Usage
from ..tools.calls import Approval, append_round
from ..wire import messages as wire
from ..wire.messages import Message
from . import history
from .limits import Repeats

STATE_FORMAT = 1
Phase = Literal["may call", "must call", "should answer", "must answer", "must format"]

_DROPPED = "[This result was dropped to make room. Call the tool again if you need it.]"
_WORTH_DROPPING = 4 * len(_DROPPED)


@dataclass
class Round:
    """The calls of one reply, while some have no result."""

    text: str
    thinking: str
    proposed: list[Call]
    """As the model made them."""
    calls: list[Call]
    """As validated, each with its outcome once it has one."""
    approvals: dict[int, Approval] = field(default_factory=dict)

    @property
    def waiting(self) -> list[Call]:
        """The writes that need a decision."""
        undecided = (at for at, approval in self.approvals.items() if not approval.is_granted)
        return [self.calls[at] for at in sorted(undecided)]

    @property
    def is_paused(self) -> bool:
        """Whether this is a round as a pause leaves it."""
        pending = {at for at, call in enumerate(self.calls) if call.status == "pending"}
        is_whole = len(self.calls) == len(self.proposed) and self.approvals.keys() <= pending
        return is_whole and bool(self.waiting)


@dataclass
class RunState:
    """A conversation, in which every call is followed by its result, and the run's counters."""

    messages: list[Message]
    question_at: int
    phase: Phase = "may call"
    required: list[str] = field(default_factory=list)
    """In the phase "must call", the tools that may be called."""
    tool_choice: str = "auto"
    output_schema: Json | str | None = None
    options: Json | None = None
    """Those given for this run only."""
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    calls: list[Call] = field(default_factory=list)
    round: Round | None = None
    usage: Usage = field(default_factory=Usage)
    steps: int = 0
    """Replies asked for. Sending a request again does not count."""
    corrections: int = 0
    seconds: float = 0.0
    repeats: Repeats = field(default_factory=Repeats)
    model_info: ModelInfo = field(default_factory=ModelInfo)
    adjustments: list[str] = field(default_factory=list)
    has_grown_for_reply: bool = False

    @property
    def pause_id(self) -> str:
        waiting = [call.id for call in self.round.waiting] if self.round else []
        return jsonio.digest([self.id, self.steps, waiting])

    def set_system(self, text: str) -> None:
        has_system = self.messages[0]["role"] == "system"
        self.messages[: int(has_system)] = [wire.system(text)]
        self.question_at += not has_system

    def add_text(self, text: str, thinking: str) -> None:
        self.messages.append(wire.assistant(text, thinking))

    def add_instruction(self, text: str) -> None:
        self.messages.append(wire.user(text))

    def call_ids(self, calls: list[Call]) -> list[str]:
        """Ids that are made up are not random, so that replay sends the same."""
        ids: dict[str, None] = {}
        for at, call in enumerate(calls):
            is_usable = call.id and call.id not in ids
            ids[call.id if is_usable else f"call_{len(self.messages)}_{at}"] = None
        return list(ids)

    def add_round(self, round: Round, limits: list[int]) -> None:
        append_round(self.messages, round.text, round.thinking, round.proposed, round.calls, limits)
        self.calls += round.calls

    def drop_old_results(self) -> int:
        """Drop the older half, by size, of the results that the model has already seen."""
        replies = [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]
        sizes = {
            at: len(message["content"])
            for at, message in enumerate(self.messages[: max(replies, default=0)])
            if message["role"] == "tool" and len(message["content"]) > _WORTH_DROPPING
        }
        to_free, count = sum(sizes.values()) / 2, 0
        for at, size in sizes.items():
            if to_free > 0:
                self.messages[at] = wire.with_content(self.messages[at], _DROPPED)
                to_free, count = to_free - size, count + 1
        return count

    def drop_old_turns(self) -> int:
        """Drop a quarter of them, so that the next turns fit too and keep the prompt cache."""
        asked = [at for at in range(self.question_at + 1) if self.messages[at]["role"] == "user"]
        count = (len(asked) + 2) // 4
        del self.messages[asked[0] : asked[count]]
        self.question_at -= asked[count] - asked[0]
        return count

    def to_json(self) -> str:
        return jsonio.compact({"format": STATE_FORMAT, "run": self})

    @staticmethod
    def from_json(text: str | bytes) -> "RunState":
        advice = "Pass the `state` of a `Paused` error, unchanged."
        try:
            saved = jsonio.decode(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            if saved["format"] != STATE_FORMAT:
                raise DefinitionError(
                    f"This state has format {saved['format']!r}, and this release reads "
                    f"{STATE_FORMAT}. Resume it with the release that paused it, or upgrade."
                )
            state = _adapter().validate_python(saved["run"] | {"messages": []})
            state.messages = history.checked(saved["run"]["messages"], "state.messages")
            if not (state.round and state.round.is_paused):
                raise ValueError("no write waits in it")
            if state.question_at < 0 or state.messages[state.question_at]["role"] != "user":
                raise ValueError("it has no prompt")
        except DefinitionError:
            raise
        except ValidationError as error:
            where = spell_path(error.errors()[0]["loc"])
            raise DefinitionError(f"The state is damaged at {where}. {advice}") from None
        except (ValueError, TypeError, LookupError) as error:
            raise DefinitionError(f"This is not a paused run's state ({error}). {advice}") from None
        return state


@functools.cache
def _adapter() -> TypeAdapter[RunState]:
    return TypeAdapter(RunState)
