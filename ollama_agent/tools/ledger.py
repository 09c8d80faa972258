"""Whether a write has been made. All that is known about that is weighed here, and nowhere else.

A write is known from its conversation, from the unknown writes of the agent's other runs, and
from other resumes of the same paused state in this process.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.effects import Effects
from ..results import Call, Json
from ..wire.messages import Message, answered_calls
from .arguments import ArgumentError
from .callers import Caller, caller_of, compare
from .calls import CallState, Outcome, Toolbox, as_text, not_run, unknown
from .functions import bound_arguments

SETTLED_SECONDS = 3600
"""For how long the same write counts as a retry of one that has been settled."""

Reconcile = Callable[["Write"], Effects[bool | None]]

_APPLIED = Outcome("ok", "The earlier attempt was applied, so it was not repeated.")
_STILL_UNKNOWN = unknown("an earlier attempt may have been applied. Not repeated.")
_TAKEN = unknown("another run has just tried the same write.")

_resumed: dict[str, tuple[int, Outcome | None]] = {}
"""By a write's id: the number of a resumed run's latest attempt, and its outcome once it ends."""
_resumed_lock = threading.Lock()


@dataclass(eq=False)
class UnknownWrite:
    """A write that timed out, lost its connection or was interrupted.

    `context` and `bound`, the arguments that a partial or a method had fixed, say whose it was.
    `key` is the idempotency key that it was made with.
    While `is_running`, its thread has not ended, and may yet settle it.
    """

    name: str
    arguments: Json
    context: Any = field(repr=False)
    bound: dict[str, Any] = field(repr=False)
    caller: Caller = field(repr=False)
    key: str = ""
    is_running: bool = False
    applied: bool | None = None
    retries: int = field(default=0, repr=False)
    expires: float = field(default=float("inf"), repr=False)

    def settle(self, applied: bool) -> None:
        """Say what happened. A retry is then told that it was applied, or may run if it was not."""
        self.applied, self.expires = applied, time.monotonic() + SETTLED_SECONDS


class Attempts(NamedTuple):
    """The earlier attempts at one write that concern one caller."""

    own: list[UnknownWrite]
    unsure: list[UnknownWrite]
    """Made for a caller who cannot be told from this one."""
    retries: int

    @property
    def key(self) -> str:
        """The idempotency key of the caller's last attempt, if there is one."""
        return self.own[-1].key if self.own else ""


class UnknownWrites:
    """The unknown writes of an agent and its copies, by `Tool.identity`."""

    def __init__(self) -> None:
        self._writes: dict[str, list[UnknownWrite]] = {}
        self._lock = threading.RLock()

    def unsettled(self) -> list[UnknownWrite]:
        with self._lock:
            return [w for writes in self._writes.values() for w in writes if w.applied is None]

    def add(self, key: str, write: UnknownWrite) -> None:
        with self._lock:
            self._writes[key] = [*self._current(key), write]

    def find(self, key: str, caller: Caller) -> Attempts:
        with self._lock:
            found = [(write, compare(write.caller, caller)) for write in self._current(key)]
            own = [write for write, likeness in found if likeness == "same"]
            unsure = [write for write, likeness in found if likeness == "unsure"]
            return Attempts(own, unsure, sum(write.retries for write in unsure))

    def claim(self, key: str, caller: Caller, seen: Attempts) -> bool:
        """Close the caller's earlier attempts, unless another run has acted on them since."""
        with self._lock:
            if self.find(key, caller) != seen:
                return False
            for write in seen.unsure:  # They may be someone else's, so they stay open.
                write.retries += 1
            self._writes[key] = [write for write in self._current(key) if write not in seen.own]
            if not self._writes[key]:
                del self._writes[key]
            return True

    def _current(self, key: str) -> list[UnknownWrite]:
        return [write for write in self._writes.get(key, ()) if write.expires > time.monotonic()]


@dataclass(eq=False, repr=False)
class Ledger:
    """One run's view of the writes that have been made."""

    run_id: str
    context: Any
    toolbox: Toolbox
    history: Sequence[Message]
    unknown_writes: UnknownWrites
    is_resumed: bool

    def add_unknown(self, call: Call, **known: Any) -> UnknownWrite:
        """Note a write that may have been applied, with any fields of it that are `known`."""
        tool = self.toolbox[call.name]
        known.setdefault("caller", caller_of(tool, self.context))
        bound = bound_arguments(tool.function)
        write = UnknownWrite(tool.name, call.arguments, self.context, bound, **known)
        self.unknown_writes.add(tool.identity(call.arguments), write)
        return write

    @cached_property
    def unknown_in_history(self) -> set[str]:
        """The writes that `history` left unknown. It may be forged, so it binds only this run."""
        identities: set[str] = set()
        for function, result in answered_calls(self.history):
            tool, status = self.toolbox.get(function["name"]), result.get("status")
            if tool and tool.writes and status in ("unknown", "ok"):
                with suppress(ArgumentError):
                    identity = tool.identity(tool.validate(function.get("arguments", {})).as_json)
                    (identities.add if status == "unknown" else identities.discard)(identity)
        return identities


class Write:
    """A ledger's entry for one call. `earlier` are the run's calls before it."""

    def __init__(self, ledger: Ledger, call: CallState, earlier: Sequence[Call]) -> None:
        self._ledger, self.call = ledger, call
        self.tool = tool = ledger.toolbox[call.name]
        self._identity = tool.identity(call.arguments)
        self._caller = caller_of(tool, ledger.context)  # Now, before the write can change it.
        self._tried = [
            each
            for each in earlier
            if each.name == tool.name
            and each.status != "denied"
            and tool.identity(each.arguments) == self._identity
        ]
        self._done = [each for each in self._tried if each.status == "ok"]
        self._id = jsonio.digest([ledger.run_id, self._identity, len(self._done)])
        self._attempts = ledger.unknown_writes.find(self._identity, self._caller)
        self.earlier_key = self._attempts.key or (call.approval.key if call.approval else "")
        """The idempotency key of an unknown attempt, even another run's. A retry keeps it."""
        self.key = self.earlier_key or self._id

    @property
    def has_key_of_every_attempt(self) -> bool:
        return bool(self.earlier_key) and not self._attempts.unsure

    def earlier_outcome(self, reconcile: Reconcile) -> Effects[Outcome | None]:
        """Return what stands for this write if it has been made, or may have been."""
        if self._done and not self.tool.repeatable:
            result = as_text(self._done[-1].output)
            return not_run(f"this write is already done. Its result: {result}")
        if outcome := self.outcome_of_other_resume():
            return outcome
        if applied := (yield from self._was_applied(reconcile)):
            self._claim()
            return _APPLIED
        return _STILL_UNKNOWN if applied is None else None

    def outcome_of_other_resume(self) -> Outcome | None:
        """Return what stands for this attempt if another resume is making it, or has made it."""
        if self._id not in _resumed:
            return None
        number, outcome = _resumed[self._id]
        if outcome is None:
            return _TAKEN
        return outcome if number >= len(self._tried) or outcome.status == "ok" else None

    def begin(self) -> Outcome | None:
        """Take the right to make the write. If another run has it, return what stands instead."""
        if self._ledger.is_resumed:
            with _resumed_lock:
                if outcome := self.outcome_of_other_resume():
                    return outcome
                self._note_for_resumes(None)
        if self._claim():
            return None
        self._note_for_resumes(_TAKEN)
        return _TAKEN

    def end(self, outcome: Outcome) -> UnknownWrite | None:
        """Note how the write that has begun ended. An unknown one is returned, to be settled."""
        write = None
        if outcome.status == "unknown":
            write = self._ledger.add_unknown(
                self.call.snapshot(), caller=self._caller, key=self.key, is_running=True
            )
        self._note_for_resumes(outcome)
        return write

    def _was_applied(self, reconcile: Reconcile) -> Effects[bool | None]:
        """Return whether an earlier attempt was applied, or None if nobody can tell."""
        own, unsure, _ = self._attempts
        attempts = [*own, *unsure]
        if any(write.applied for write in own):
            return True
        if not attempts and not self._is_unknown_in_conversation():
            return False
        if attempts and all(write.applied is False for write in attempts):
            return False
        if any(write.is_running for write in attempts):
            return None
        return (yield from reconcile(self))

    def _is_unknown_in_conversation(self) -> bool:
        statuses = [call.status for call in self._tried if call.status in ("ok", "unknown")]
        if statuses:
            return statuses[-1] == "unknown"
        return self._identity in self._ledger.unknown_in_history

    def _claim(self) -> bool:
        return self._ledger.unknown_writes.claim(self._identity, self._caller, self._attempts)

    def _note_for_resumes(self, outcome: Outcome | None) -> None:
        if self._ledger.is_resumed:
            _resumed[self._id] = len(self._tried), outcome
