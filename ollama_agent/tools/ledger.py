"""Whether a write has been made. All that is known about that is weighed here, and nowhere else.

A write is known from its conversation, from the unknown writes of the agent's other runs, and
from other resumes of the same paused state in this process.
"""

import re
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from .._util import jsonio, log
from .._util.effects import Effects
from ..results import Call, Json
from ..wire.messages import Message, answered_calls
from .calls import CallState, Outcome, Toolbox, as_text, not_run, unknown
from .functions import bound_arguments, layers

SETTLED_SECONDS = 3600
"""For how long the same write counts as a retry of one that has been settled."""
MOST_UNSETTLED = 10_000
MOST_RESUMED = 50_000
MOST_RESULTS = 100

Reconcile = Callable[["Write"], Effects[bool | None]]

_APPLIED = Outcome("ok", "The earlier attempt was applied, so it was not repeated.")
_STILL_UNKNOWN = unknown("an earlier attempt may have been applied. Not repeated.")
_TAKEN = unknown("another run has just tried the same write.")
_HELD = (
    "an identical write may have been applied, perhaps for this user. This one waits until the "
    "application settles that, or tells its users apart with `caller`."
)
_NO_KEY = "-"
"""In place of a key, for a write that was only held back by someone else's."""
_STORED_KEY = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32})?")

_lock = threading.RLock()
_resumed = OrderedDict[str, tuple[int, Outcome | None]]()
"""By a write's id: the number of a resumed run's latest attempt, and its outcome once it ends."""
_with_results = deque[str]()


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
    _identity: str = field(repr=False)
    _caller: str | None = field(repr=False)
    _given: object = field(repr=False)
    is_running: bool = False
    applied: bool | None = None
    _holds_others: bool = field(default=True, repr=False)
    _expires: float = field(default=float("inf"), repr=False)

    def settle(self, applied: bool) -> None:
        """Say what happened. A retry is then told that it was applied, or may run if it was not."""
        self._expires = time.monotonic() + SETTLED_SECONDS
        self.applied, self._holds_others = applied, False


def settle_late(write: UnknownWrite, applied: bool | None) -> None:
    """Note how a write ended after its run stopped waiting for it, if that is clear."""
    with _lock:
        if applied is not None:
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

    def past_calls(self) -> tuple[list[CallState], list[CallState]]:
        """Return the calls of the history, and those of the run's finished rounds."""
        past = [
            CallState(
                function["name"],
                function.get("arguments", {}),
                status=result.get("status"),  # type: ignore[arg-type]
                key=result.get("key") or "",
            )
            for function, result in answered_calls(self.state.messages)
        ]
        split = max(0, len(past) - len(self.state.calls))
        for call, ended in zip(past[split:], self.state.calls, strict=False):
            call.status, call.output = ended.status, ended.output
        return past[:split], past[split:]

    def stored(self, key: str) -> str:
        """Return a key as a conversation keeps it: with a mark of its caller, if that is stated."""
        return f"{key}.{jsonio.digest([key, self.caller])}" if self.caller else key

    def is_anothers(self, stored_key: str) -> bool:
        key, has_mark, _ = stored_key.partition(".")
        return bool(has_mark and self.caller) and self.stored(key) != stored_key


class Write:
    """A ledger's entry for one call. `in_round` are the calls before it in its reply."""

    def __init__(self, ledger: Ledger, call: CallState, in_round: Sequence[CallState]) -> None:
        self._ledger, self.call = ledger, call
        self.tool = tool = ledger.toolbox[call.name]
        self._identity = tool.identity(call.proposed)
        # With a copy of the context's fields, since a program may reuse one object for everyone.
        fields = dict(jsonio.fields(ledger.context) or getattr(ledger.context, "__dict__", {}))
        *_, function = layers(tool.function)
        self._given = ledger.context, fields, function, bound_arguments(tool.function)

        history, run = ledger.past_calls()
        self._run = [*run, *in_round]
        self._tried = list(filter(self._is_attempt, self._run))
        self._done = [each for each in self._tried if each.status == "ok"]
        self._id = jsonio.digest([ledger.state.id, self._identity, len(self._done)])
        attempts = [*filter(self._is_attempt, history), *self._tried]
        ended = [each for each in attempts if each.status in ("ok", "unknown")]
        self._is_unknown_here = bool(ended) and ended[-1].status == "unknown"
        is_stored = self._is_unknown_here and _STORED_KEY.fullmatch(ended[-1].key)
        self._key_here = ended[-1].key[:32] if is_stored else ""
        self._own, self._others = self._unknown_attempts()

        is_anothers = any(write.key == self._key_here for write in self._others)
        keys = [*(w.key for w in self._own[-1:]), "" if is_anothers else self._key_here]
        self.earlier_key = next(filter(None, [*keys, call.key.partition(".")[0]]), "")
        """The idempotency key of an unknown attempt, even another run's. A retry keeps it."""
        spelled = jsonio.digest([tool.name, tool.defaults | jsonio.fields(call.arguments)])
        named_by = spelled if ledger.state.keys_by == "spelling" else self._identity
        self.key = self.earlier_key or jsonio.digest([ledger.state.id, named_by, len(self._done)])

    @property
    def is_repeat(self) -> bool:
        """Whether this run has made the write, and its tool does not allow that twice."""
        return bool(self._done) and not (self.tool.repeatable or self.tool.is_idempotent)

    def refuse_repeat(self) -> Outcome:
        """Tell the model so, with the old result only if no write can have outdated that."""
        log.warning("%s was not run again. If it may be, give it repeatable=True", self.tool.name)
        since = self._run[self._run.index(self._done[-1]) + 1 :]
        tools = (self._ledger.toolbox.get(each.name) for each in since if _has_run(each))
        if any(tool is None or tool.writes for tool in tools):
            return not_run(
                "this write was made earlier, and may be made only once. Other writes have run "
                "since, so its earlier result may no longer hold."
            )
        return not_run(f"this write is already done. Its result: {as_text(self._done[-1].output)}")

    def earlier_outcome(self, reconcile: Reconcile) -> Effects[Outcome | None]:
        """Return what stands for this write if another attempt has made it, or may have."""
        self.call.key = self._ledger.stored(self.key)
        if outcome := self.outcome_of_other_resume():
            return outcome
        is_held = any(write._holds_others for write in self._others)
        applied = None if is_held and not self._own else (yield from self._was_applied(reconcile))
        if applied:
            self._claim()
            return _APPLIED
        if is_held:
            log.warning("%s was not run: %s", self.tool.name, _HELD)
            self.call.key = self.call.key if self._own else _NO_KEY
            return unknown(_HELD)
        if applied is None:
            self.call.key = self.call.key if self.earlier_key else ""
            return _STILL_UNKNOWN
        if sum(write.applied is None for write in self._ledger.unknown_writes) >= MOST_UNSETTLED:
            log.error("no write runs until some of `agent.unknown_writes` are settled")
            return not_run("too many earlier writes wait for the application to settle them.")
        return None

    def outcome_of_other_resume(self) -> Outcome | None:
        """Return what stands for this attempt if another resume is making it, or has made it."""
        if (known := _resumed.get(self._id)) is None:
            return None
        number, outcome = known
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
        ledger, arguments, bound = self._ledger, self.call.snapshot().arguments, self._given[-1]
        whose = self._identity, ledger.caller, self._given
        write = UnknownWrite(
            self.tool.name, arguments, ledger.context, bound, key[:32], *whose, is_running
        )
        with _lock:
            ledger.unknown_writes.append(write)
        return write

    def _is_attempt(self, call: CallState) -> bool:
        is_ours = call.name == self.tool.name and not self._ledger.is_anothers(call.key)
        return is_ours and _has_run(call) and self.tool.identity(call.proposed) == self._identity

    def _unknown_attempts(self) -> tuple[list[UnknownWrite], list[UnknownWrite]]:
        """Return those of this caller, and those of whoever cannot be told from this caller."""
        own, others = list[UnknownWrite](), list[UnknownWrite]()
        now, caller = time.monotonic(), self._ledger.caller
        with _lock:
            writes = self._ledger.unknown_writes
            writes[:] = [write for write in writes if write._expires > now]
            same = [write for write in writes if write._identity == self._identity]
        for write in same:
            if caller and write._caller:
                own += [write] * (caller == write._caller)
            else:
                (own if _are_equal(write._given, self._given) else others).append(write)
        return own, others

    def _was_applied(self, reconcile: Reconcile) -> Effects[bool | None]:
        """Return whether an earlier attempt was applied, or None if nobody can tell."""
        attempts = [*self._own, *(w for w in self._others if w.key == self._key_here)]
        if any(write.applied for write in attempts):
            return True
        if all(w.applied is False for w in attempts) and (attempts or not self._is_unknown_here):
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
        """Remember an attempt. The oldest results go first, and much later the attempts."""
        if not self._ledger.is_resumed:
            return
        _resumed[self._id] = len(self._tried), outcome
        _with_results.extend([self._id] if outcome else [])
        if len(_with_results) > MOST_RESULTS:
            number, old = _resumed.get(oldest := _with_results.popleft(), (0, None))
            if old:
                told = "An earlier resume of this run made this call. Its result is not kept."
                _resumed[oldest] = number, Outcome(old.status, told)
        if len(_resumed) > MOST_RESUMED:
            _resumed.popitem(last=False)


def _has_run(call: CallState) -> bool:
    return call.status in ("ok", "failed", "unknown") and call.key != _NO_KEY


def _are_equal(a: object, b: object) -> bool:
    with suppress(Exception):  # An array's `==` has no truth value.
        return a == b
    return False
