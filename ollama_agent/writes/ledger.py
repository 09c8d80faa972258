"""Whether a write has been made. All that is known about that is weighed here, and nowhere else.

A write is known from its conversation, from the runs around and inside its own, from the unknown
writes of the agent's other runs, and from other resumes of the same paused state in this process.
"""

import math
import re
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from .._util import jsonio, log
from .._util.effects import Effects
from ..results import Call, Json
from ..tools.calls import (
    MAX_RESULT,
    CallState,
    Outcome,
    Toolbox,
    as_text,
    not_run,
    shortened,
    unknown,
)
from ..tools.functions import bound_arguments, layers
from ..wire.messages import Message, answered_calls

SETTLED_SECONDS = 3600
"""For how long the same write counts as a retry of one that has been settled."""
MOST_UNSETTLED = 10_000
MOST_RESUMED = 50_000
MOST_RESULTS = 100

Reconcile = Callable[["Write"], Effects[bool | None]]

_APPLIED = Outcome("ok", "The earlier attempt was applied, so it was not repeated.", is_note=True)
_STILL_UNKNOWN = unknown("an earlier attempt may have been applied. Not repeated.")
_TAKEN = unknown("another run has just tried the same write.")
_HELD = unknown(
    "an identical write may have been applied, perhaps for this user. This one waits until the "
    "application settles that, or tells its users apart with `caller`."
)
_NO_KEY = "-"
"""Stored in place of a key, for a write that was only held back by someone else's."""
_STORED_KEY = re.compile(r"([0-9a-f]{32})(\.[0-9a-f]{32})?")
"""A key, and a mark of its caller if that was stated."""

_lock = threading.RLock()


@dataclass(eq=False)
class UnknownWrite:
    """A write that may have been applied: it timed out, was interrupted or met an unclear error.

    `context` and `bound`, the arguments that a partial or a method had fixed, say whose it was.
    `key` is the idempotency key that it was made with.
    While `is_running`, its thread has not ended, and may yet settle it.
    """

    name: str
    arguments: Json
    context: Any = field(repr=False)
    bound: dict[str, Any] = field(repr=False)
    key: str
    _write: "_Sameness" = field(repr=False)
    is_running: bool = False
    applied: bool | None = None
    _holds_others: bool = field(default=True, repr=False)
    _is_from_history: bool = field(default=False, repr=False)
    """A history may be forged, so this binds only the runs that have it."""
    _late_result: str = field(default="", repr=False)
    _expires: float = field(default=math.inf, repr=False)

    def settle(self, applied: bool) -> None:
        """Say what happened. A retry is then told that it was applied, or may run if it was not."""
        self._expires = time.monotonic() + SETTLED_SECONDS
        self.applied, self._holds_others = applied, False


class _Sameness(NamedTuple):
    """What tells one write from another, and its caller from others."""

    identity: str
    spelling: str
    """A validator may make two values of one spelling, as with a time or a new id."""
    caller: str | None
    given: object

    def is_of_caller(self, other: "_Sameness") -> bool | None:
        """Whether both are for one caller, or None if nobody has said."""
        if self.caller and other.caller:
            return self.caller == other.caller
        with suppress(Exception):  # An array's `==` has no truth value.
            return self.given == other.given or None
        return None


class _Attempt(NamedTuple):
    number: int
    key: str
    outcome: Outcome | None
    """None until it ends."""


class _Resumed:
    """The latest attempt that a resumed run made at each write, by the write's id.

    The oldest results are forgotten first, and much later the attempts themselves.
    """

    def __init__(self) -> None:
        self.attempts = OrderedDict[str, _Attempt]()
        self._with_results = deque[str]()

    def note(self, id: str, attempt: _Attempt) -> None:
        self.attempts[id] = attempt
        if attempt.outcome:
            self._with_results.append(id)
        if len(self._with_results) > MOST_RESULTS:
            old = self.attempts.get(oldest := self._with_results.popleft())
            if old and old.outcome:
                told = "An earlier resume of this run made this call. Its result is not kept."
                self.attempts[oldest] = old._replace(
                    outcome=Outcome(old.outcome.status, told, is_note=True)
                )
        if len(self.attempts) > MOST_RESUMED:
            self.attempts.popitem(last=False)


_resumed = _Resumed()


def settle_late(write: UnknownWrite, applied: bool | None, result: str = "") -> None:
    """Note how a write ended after its run stopped waiting for it, if that is clear."""
    with _lock:
        if applied is not None:
            write._late_result = shortened(result, MAX_RESULT)
            write.settle(applied)
            write._holds_others = applied  # Nobody has told its user, who may be among them.
            log.info("write %s ended late: %s", write.name, "ok" if applied else "failed")
        write.is_running = False


class RunView(Protocol):
    """What a ledger reads of a `RunState`."""

    id: str
    keys_by: str
    messages: list[Message]
    calls: list[Call]
    question_at: int
    related: list[Call]
    model_info: Any


@dataclass(eq=False, repr=False)
class Ledger:
    """One run's view of the writes that have been made."""

    state: RunView
    context: Any
    caller: str | None
    """A digest of who the application says that the caller is, if it says."""
    toolbox: Toolbox
    unknown_writes: list[UnknownWrite]
    """Shared with the agent's other runs, and with those of its copies."""
    is_resumed: bool
    _identities: dict[str, str] = field(default_factory=dict)

    def identity(self, call: CallState) -> str:
        if (spelling := _spelling(call)) not in self._identities:
            self._identities[spelling] = self.toolbox[call.name].identity(call.proposed)
        return self._identities[spelling]


def past_calls(state: RunView) -> tuple[list[CallState], list[CallState]]:
    """Return the calls of the history, and those of the run's finished rounds."""
    past = [
        CallState(
            function["name"],
            function.get("arguments", {}),
            status=result.get("status"),  # type: ignore[arg-type]
            key=result.get("key") or "",
        )
        for function, result in answered_calls(state.messages)
    ]
    split = max(0, len(past) - len(state.calls))
    for call, ended in zip(past[split:], state.calls, strict=False):
        call.status, call.output = ended.status, ended.output
    return past[:split], past[split:]


def inner_writes_in_history(state: RunView) -> list[Call]:
    """Return the writes that the history says its inner agents may have made."""
    history = state.messages[: state.question_at]
    listed = (write for message in history for write in message.get("unknown_writes") or ())
    return [Call(each["name"], each["arguments"], "unknown", id=each["key"]) for each in listed]


def writes_made(state: RunView, toolbox: Toolbox, in_round: Sequence[CallState] = ()) -> list[Call]:
    """Return a run's writes that were applied or may have been, as its model wrote them.

    In these and in a run's `related`, `id` is the write's key.
    """
    return [
        Call(call.name, jsonio.fields(call.proposed), call.status, call.output, call.key)
        for call in (*past_calls(state)[1], *in_round)
        if call.status in ("ok", "unknown") and _has_run(call)
        if call.name in toolbox and toolbox[call.name].writes
    ]


class Write:
    """A ledger's entry for one call. `in_round` are the calls before it in its reply."""

    def __init__(self, ledger: Ledger, call: CallState, in_round: Sequence[CallState]) -> None:
        self._ledger, self.call = ledger, call
        self.tool = tool = ledger.toolbox[call.name]
        # With a copy of the context's fields, since a program may reuse one object for everyone.
        fields = dict(jsonio.fields(ledger.context) or getattr(ledger.context, "__dict__", {}))
        *_, function = layers(tool.function)
        given = ledger.context, fields, function, bound_arguments(tool.function)
        self._same = _Sameness(ledger.identity(call), _spelling(call), ledger.caller, given)

        history, run = past_calls(ledger.state)
        related = [
            CallState(
                each.name, each.arguments, status=each.status, output=each.output, key=each.id
            )
            for each in (*inner_writes_in_history(ledger.state), *ledger.state.related)
        ]
        self._run = [*related, *run, *in_round]
        self._tried = list(filter(self._is_attempt, self._run))
        self._done = [each for each in self._tried if each.status == "ok"]
        self._id = jsonio.digest([ledger.state.id, self._same.identity, len(self._done)])
        self._key_here = _unknown_key([*filter(self._is_attempt, history), *self._tried])
        self._own, self._others = self._unknown_attempts()

    @cached_property
    def earlier_key(self) -> str:
        """The idempotency key of the caller's unknown attempt, if any. A retry keeps it."""
        if self._own:
            return self._own[-1].key
        is_anothers = any(write.key == self._key_here for write in self._others)
        before_pause = _key_in(self.call.key) if self.call.approval else ""
        return before_pause if is_anothers else self._key_here or before_pause

    @cached_property
    def key(self) -> str:
        """The idempotency key that the tool gets."""
        if self.earlier_key or self._ledger.state.keys_by == "value":
            return self.earlier_key or self._id
        spelled = jsonio.digest([self.tool.name, self.tool.defaults | self.call.arguments])
        return jsonio.digest([self._ledger.state.id, spelled, len(self._done)])

    def stored_key(self, outcome: Outcome | None) -> str:
        """Return what the conversation keeps of the key: only an unknown write's, or a retry's."""
        if outcome is _HELD and not self._own:
            return _NO_KEY
        if (other := _resumed.attempts.get(self._id)) and outcome and outcome is other.outcome:
            return self._marked(other.key if outcome.status == "unknown" else self.earlier_key)
        is_new = outcome and outcome.status == "unknown" and outcome is not _STILL_UNKNOWN
        return self._marked(self.key if is_new else self.earlier_key)

    @property
    def is_repeat(self) -> bool:
        """Whether this run has made the write, and its tool does not allow that twice."""
        return bool(self._done) and not (self.tool.repeatable or self.tool.is_idempotent)

    def refuse_repeat(self) -> Outcome:
        """Tell the model so, with the old result only if no write can have outdated that."""
        log.warning("%s was not run again. If it may be, give it repeatable=True", self.tool.name)
        since = self._run[self._run.index(self._done[-1]) + 1 :]
        tools = (self._ledger.toolbox.get(each.name) for each in since if _has_run(each))
        if any(tool is None or tool.may_write for tool in tools):
            return not_run(
                "this write was made earlier, and may be made only once. Other writes have run "
                "since, so its earlier result may no longer hold."
            )
        return not_run(f"this write is already done. Its result: {as_text(self._done[-1].output)}")

    def earlier_outcome(self, reconcile: Reconcile) -> Effects[Outcome | None]:
        """Return what stands for this write if another attempt has made it, or may have."""
        if outcome := self.outcome_of_other_resume():
            return outcome
        is_held = any(write._holds_others for write in self._others)
        applied = None if is_held and not self._own else (yield from self._was_applied(reconcile))
        if applied:
            with _lock:
                self._claim()
                self._note_for_resumes(_APPLIED)
            return _APPLIED
        if is_held:
            log.warning("%s was not run. %s", self.tool.name, _HELD.output)
            return _HELD
        if applied is None:
            if not self._own:  # It is listed, so that the application can settle it.
                listed = self.add_unknown(self.earlier_key)
                listed._is_from_history, listed._expires = True, time.monotonic() + SETTLED_SECONDS
            return _STILL_UNKNOWN
        unsettled = sum(write._expires == math.inf for write in self._ledger.unknown_writes)
        if unsettled >= MOST_UNSETTLED:
            log.error("no write runs until some of `agent.unknown_writes` are settled")
            return not_run("too many earlier writes wait for the application to settle them.")
        return None

    def outcome_of_other_resume(self) -> Outcome | None:
        """Return what stands for this attempt if another resume is making it, or has made it."""
        if (known := _resumed.attempts.get(self._id)) is None:
            return None
        number, _, outcome = known
        if outcome is None:
            return _TAKEN
        return outcome if number >= len(self._tried) or outcome.status == "ok" else None

    def begin(self) -> Outcome | None:
        """Take the right to make the write. If another run has it, return what stands instead."""
        with _lock:
            if outcome := self.outcome_of_other_resume() or (None if self._claim() else _TAKEN):
                return outcome
            self._note_for_resumes(None)
        return None

    def end(self, outcome: Outcome) -> UnknownWrite | None:
        """Note how the write that has begun ended. An unknown one is returned, to be settled."""
        with _lock:
            self._note_for_resumes(outcome)
            return self.add_unknown(self.key, True) if outcome.status == "unknown" else None

    def add_unknown(self, key: str, is_running: bool = False) -> UnknownWrite:
        """Let the agent's later runs know that this write may have been applied."""
        ledger, arguments = self._ledger, self.call.snapshot().arguments
        whose = ledger.context, bound_arguments(self.tool.function)
        write = UnknownWrite(
            self.tool.name, arguments, *whose, _key_in(key), self._same, is_running
        )
        with _lock:
            ledger.unknown_writes.append(write)
        return write

    def _marked(self, key: str) -> str:
        caller = self._ledger.caller
        return f"{key}.{jsonio.digest([key, caller])}" if key and caller else key

    def _is_attempt(self, call: CallState) -> bool:
        """Whether an earlier call of the conversation was this caller's try at this write."""
        if call.name != self.tool.name or not _has_run(call):
            return False
        if self._ledger.caller and "." in call.key and call.key != self._marked(_key_in(call.key)):
            return False
        return self._ledger.identity(call) == self._same.identity

    def _unknown_attempts(self) -> tuple[list[UnknownWrite], list[UnknownWrite]]:
        """Return those of this caller, and those of whoever cannot be told from this caller."""
        own, others, now = list[UnknownWrite](), list[UnknownWrite](), time.monotonic()
        with _lock:
            writes = [write for write in self._ledger.unknown_writes if write._expires > now]
            self._ledger.unknown_writes[:] = writes
        for write in writes:
            same = write._write
            if same.identity != self._same.identity and same.spelling != self._same.spelling:
                continue
            is_own = same.is_of_caller(self._same)
            if write._is_from_history and write.key != self._key_here:
                continue
            if write._is_from_history and is_own is None:
                is_own = bool(write.key)  # Whoever has its key has its conversation.
            if is_own is not False:
                (own if is_own else others).append(write)
        return own, others

    def _was_applied(self, reconcile: Reconcile) -> Effects[bool | None]:
        """Return whether an earlier attempt was applied, or None if nobody can tell."""
        attempts = [*self._own, *(w for w in self._others if w.key == self._key_here)]
        if any(write.applied for write in attempts):
            return True
        if all(w.applied is False for w in attempts) and (attempts or self._key_here is None):
            return False
        if any(write.is_running for write in attempts):
            return None
        return (yield from reconcile(self))

    def _claim(self) -> bool:
        """Close the caller's earlier attempts, unless another run has acted on them since."""
        with _lock:
            if self._unknown_attempts() != (self._own, self._others):
                return False
            for write in self._own:
                self._ledger.unknown_writes.remove(write)
            return True

    def _note_for_resumes(self, outcome: Outcome | None) -> None:
        if self._ledger.is_resumed:
            _resumed.note(self._id, _Attempt(len(self._tried), self.key, outcome))


def _has_run(call: CallState) -> bool:
    return call.status in ("ok", "failed", "unknown") and call.key != _NO_KEY


def _spelling(call: CallState) -> str:
    return jsonio.digest([call.name, call.proposed])


def _key_in(stored: str) -> str:
    """Return a stored key without its mark. A history may be forged, so other text is no key."""
    return found[1] if (found := _STORED_KEY.fullmatch(stored)) else ""


def _unknown_key(attempts: Sequence[CallState]) -> str | None:
    """Return the key of an attempt that no retry has cleared up: empty if lost, None if none is."""
    key = None
    for call in attempts:
        if call.status == "unknown":
            key = _key_in(call.key)
        elif key in ("", _key_in(call.key)):
            key = None
    return key
