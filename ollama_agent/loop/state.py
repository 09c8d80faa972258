"""All that a run has done so far, the limits on that, and how a pause saves it."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from .._util import jsonio
from .._util.text import first_problem, one_line, plural
from ..calling.modes import CallingState
from ..calling.protocol import ParsedReply
from ..errors import DefinitionError, LimitReached
from ..quirks.model import ModelInfo
from ..results import Call, Json, Usage
from ..run_settings import RunSettings, settings_in
from ..tools.calls import CallState, Outcome, Toolbox
from ..tools.output import OutputSchema
from ..wire import messages as wire
from ..wire.messages import InnerWrite, Message
from ..writes.approval import Decision
from ..writes.progress import Approval, RunWrites, WriteProgress
from . import history
from .config import Config
from .phases import PhaseName

STATE_FORMAT = 1
_PARTS = ("settings", "calling", "writes")
"""A saved state has the fields of these among its own. Each reads back the ones that it knows."""

_DROPPED = "[This result was dropped to make room. Call the tool again if you need it.]"
_DROPPED_OF_WRITE = "[This result was dropped to make room. Do not call the tool again for it.]"
_WORTH_DROPPING = 4 * len(_DROPPED)
_IMAGE_SIZE = 3000
"""An image takes about as many tokens as this many characters."""


@dataclass
class Repeats:
    """How often each call has given its result since any call last gave a new one."""

    results: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    was_in_vain: bool = False
    """The last reply only repeated calls, and got the results that it already had."""

    def count(self, calls: Sequence[CallState], toolbox: Toolbox) -> None:
        """Count one reply's calls. Identical ones count once, as when six dice are rolled."""
        distinct = {_identity(call): call for call in calls}
        results = {key: jsonio.digest(call.output) for key, call in distinct.items()}
        self.was_in_vain = results.items() <= self.results.items()
        if not self.was_in_vain:
            self.counts.clear()
        self.results |= results
        for key, call in distinct.items():
            tool = toolbox.get(call.name)  # It may have been removed during a pause.
            if call.status == "ok" and tool and tool.repeatable:
                self.was_in_vain = False
            else:
                self.counts[key] = self.counts.get(key, 0) + 1

    def is_stuck(self, config: Config, steps: int) -> bool:
        """Whether to ask for the answer without tools, before a limit would end the run."""
        most = max(self.counts.values(), default=0)
        return most > 1 and (most >= config.max_repeats - 1 or steps >= config.max_steps)

    def limit(self, calls: Iterable[CallState], most: int) -> LimitReached | None:
        """Return the error for a call that has given the same result `most` times, if one has."""
        if max(self.counts.values(), default=0) < most:
            return None
        for call in calls:
            if self.counts.get(_identity(call), 0) >= most:
                return LimitReached(
                    f"Stopped because the model repeats one call: {one_line(call.name)} gave the "
                    f"same result {most} times. If that is meant, make the tool `repeatable`, "
                    "or raise `max_repeats`."
                )
        return None


@dataclass
class RunState:
    """A conversation, in which every call is followed by its result, and the run's counters."""

    messages: list[Message]
    question_at: int
    phase: PhaseName = "may call"
    required: list[str] = field(default_factory=list)
    """In the phase "must call", the tools that may be called."""
    settings: RunSettings = field(default_factory=RunSettings)
    """Those given for this run only."""
    output_schema: Json | str | None = None
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    calls: list[Call] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    steps: int = 0
    """Replies asked for. Sending a request again does not count."""
    corrections: int = 0
    seconds: float = 0.0
    repeats: Repeats = field(default_factory=Repeats)
    model_info: ModelInfo = field(default_factory=ModelInfo)
    adjustments: list[str] = field(default_factory=list)
    has_grown_for_reply: bool = False
    calling: CallingState = field(default_factory=CallingState)
    writes: RunWrites = field(default_factory=RunWrites)

    @property
    def offers_tools(self) -> bool:
        """Whether the run's `tool_choice` lets it use tools at all."""
        return self.settings.get("tool_choice") != "none"

    def limit(self, config: Config) -> LimitReached | None:
        """Return the limit that forbids another request, if one does."""
        if self.steps >= config.max_steps:
            spent = plural(self.steps, "step")
            name = "max_steps"
        elif config.max_total_tokens and self.usage.total_tokens >= config.max_total_tokens:
            spent = plural(self.usage.total_tokens, "token")
            name = "max_total_tokens"
        else:
            return None
        return LimitReached(f"Stopped after {spent} with no answer. Raise `{name}` to allow more.")

    def add_usage_of_call(self, usages: Iterable[Usage]) -> None:
        """Count what a call sent. It is rounded, since a replay adds it up in another order."""
        total = sum(usages, Usage())
        self.usage += replace(total, seconds=round(total.seconds, 9))

    def pause_id(self, calls: Iterable[CallState]) -> str:
        """Return the id of a pause among `calls`, which depends only on where the run stands."""
        ids = []
        for call in calls:
            approval = call.write.approval
            if approval and not approval.is_granted:
                ids.append(approval.reading if approval.inner else call.id)
        return jsonio.digest([self.id, self.steps, ids])

    def set_system(self, text: str) -> None:
        """Put the system prompt first, in place of one that the history has."""
        if self.messages[0]["role"] == "system":
            self.messages[0] = wire.system(text)
        else:
            self.messages.insert(0, wire.system(text))
            self.question_at += 1

    def drop_old_results(self, toolbox: Toolbox) -> int:
        """Drop the older half, by size, of the results that the model has already seen."""
        replies = [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]
        seen = self.messages[: max(replies, default=0)]
        sizes = {at: _size(each) for at, each in enumerate(seen) if each["role"] == "tool"}
        sizes = {at: size for at, size in sizes.items() if size > _WORTH_DROPPING}
        to_free = sum(sizes.values()) / 2
        count = 0
        run_agents = {call.name for call in self.calls if call.calls}
        for at, size in sizes.items():
            if to_free > 0:
                tool = toolbox.get(self.messages[at].get("tool_name", ""))
                may_write = tool and (tool.may_write or tool.name in run_agents)
                note = _DROPPED_OF_WRITE if may_write else _DROPPED
                self.messages[at] = wire.with_content(self.messages[at], note)
                self.messages[at].pop("images", None)
                to_free -= size
                count += 1
        return count

    def drop_old_turns(self) -> int:
        """Drop a quarter of the earlier turns, so that the next ones fit and keep the cache."""
        asked = [at for at in range(self.question_at + 1) if self.messages[at]["role"] == "user"]
        earlier_turns = len(asked) - 1
        count = math.ceil(earlier_turns / 4)
        del self.messages[asked[0] : asked[count]]
        self.question_at -= asked[count] - asked[0]
        return count


class Resume(NamedTuple):
    """The pause that a run goes on from: the reply whose calls wait, and the decisions on them."""

    pause_id: str
    reply: ParsedReply
    decisions: Mapping[str, Decision]


class RunInput(NamedTuple):
    """What a run is given. All of it has been checked."""

    state: RunState
    schema: OutputSchema | None
    context: Any
    history: list[Message]
    question: Message
    """With `history`, what the caller asked, before the run added anything."""
    resume: Resume | None = None


@dataclass(eq=False, repr=False)
class _SavedRound:
    """The calls of a paused reply, in the form that `Paused.state` has them."""

    text: str
    thinking: str
    proposed: list[Call]
    calls: list[Call]
    approvals: dict[int, Approval] = field(default_factory=dict)
    images: dict[int, tuple[str, ...]] = field(default_factory=dict)
    unknown_writes: dict[int, list[InnerWrite]] = field(default_factory=dict)
    made_writes: dict[int, list[InnerWrite]] = field(default_factory=dict)

    @classmethod
    def of(cls, reply: ParsedReply) -> "_SavedRound":
        saved = cls(reply.text, reply.thinking, proposed=[], calls=[])
        for call in reply.calls:
            as_proposed = CallState(call.name, call.proposed, call.id, call.recovered)
            saved.proposed.append(as_proposed.snapshot())
            saved.calls.append(call.snapshot())
            write = call.write
            if write.approval or write.key:
                saved.approvals[call.index] = replace(write.approval or Approval(), key=write.key)
            if call.images:
                saved.images[call.index] = call.images
            if write.unknown_inside:
                saved.unknown_writes[call.index] = write.unknown_inside
            if write.made_inside:
                saved.made_writes[call.index] = write.made_inside
        return saved

    def restored(self) -> ParsedReply:
        calls = []
        for at, (proposed, saved) in enumerate(zip(self.proposed, self.calls, strict=True)):
            call = CallState(saved.name, proposed.arguments, saved.id, saved.recovered, index=at)
            call.arguments = saved.arguments
            call.outcome = Outcome(saved.status, saved.output, images=self.images.get(at, ()))
            call.calls = saved.calls
            call.write = WriteProgress(
                approval=self.approvals.get(at) if call.is_pending else None,
                key=self.approvals.get(at, Approval()).key,
                made_inside=self.made_writes.get(at, []),
                unknown_inside=self.unknown_writes.get(at, []),
            )
            calls.append(call)
        if not any(call.write.awaits_decision for call in calls):
            raise ValueError("no write waits in it")
        return ParsedReply(self.text, self.thinking, calls)


def save(state: RunState, reply: ParsedReply) -> str:
    """Return `Paused.state` for a run that pauses among the calls of `reply`."""
    run = {name: value for name, value in vars(state).items() if name not in _PARTS}
    run |= {**state.settings, **vars(state.calling), **vars(state.writes)}
    run["round"] = _SavedRound.of(reply)
    return jsonio.compact({"format": STATE_FORMAT, "run": run})


def restore(text: str | bytes) -> tuple[RunState, ParsedReply]:
    """Return the run and the waiting reply in a `Paused.state`, or raise `DefinitionError`."""
    advice = "Pass the `state` of a `Paused` error, unchanged."
    try:
        saved = jsonio.decode(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if saved["format"] != STATE_FORMAT:
            raise DefinitionError(
                f"This state has format {saved['format']!r}, and this release reads "
                f"{STATE_FORMAT}. Resume it with the release that paused it, or upgrade."
            )
        run = {"keys_by": "spelling"} | saved["run"] | {"messages": []}
        parts = dict.fromkeys(_PARTS, run) | {"settings": settings_in(run)}
        state: RunState = history.adapter(RunState).validate_python(run | parts)
        state.messages = history.checked(saved["run"]["messages"], "state.messages")
        reply = history.adapter(_SavedRound).validate_python(saved["run"]["round"]).restored()
        if state.question_at < 0 or state.messages[state.question_at]["role"] != "user":
            raise ValueError("it has no prompt")
    except DefinitionError:
        raise
    except ValidationError as error:
        where = first_problem(error)[0] or "round"
        raise DefinitionError(f"The state is damaged at {where}. {advice}") from None
    except (ValueError, TypeError, LookupError) as error:
        raise DefinitionError(f"This is not a paused run's state ({error}). {advice}") from None
    return state, reply


def _size(result: Message) -> int:
    return len(result["content"]) + _IMAGE_SIZE * len(result.get("images") or ())


def _identity(call: CallState) -> str:
    return jsonio.digest([call.name, jsonio.fields(call.arguments)])
