"""Run a valid call: a read at once, a write only past approval and its guards."""

import contextvars
import copy
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._util import jsonio
from .._util.effects import Effects
from .._util.log import log
from ..results import Call
from . import failures
from .approval import Approver, Defer, denial
from .callers import caller_of
from .calls import (
    INTERRUPTED,
    Approval,
    IntentHook,
    Outcome,
    PendingCall,
    as_text,
    not_run,
    unknown,
)
from .fingerprint import fingerprint
from .injection import Source, injected_parameters, values_for
from .invoke import Invocation
from .resumes import TAKEN, resumed
from .tool import Tool
from .wrappers import bound_arguments
from .writes import UnknownWrite, UnknownWrites, identity

is_nested = contextvars.ContextVar("is_nested", default=False)
"""Set while a tool runs. What it asks of Ollama may not be asked again on replay."""

is_evaluated = contextvars.ContextVar("is_evaluated", default=False)
"""Set by an evaluation, so that an agent which a tool runs makes no write either."""

finishes_writes = contextvars.ContextVar("finishes_writes", default=False)
"""Set by a server, so that an async write outlasts a cancelled run and settles its own outcome."""

_APPLIED = Outcome("ok", "The earlier attempt was applied, so it was not repeated.")
_STILL_UNKNOWN = unknown("an earlier attempt may have been applied. Not repeated.")
_STATE_CHANGED = not_run("the state it depends on changed after approval.")
_OUT_OF_TIME = not_run("the run is out of time.")


class _UnreadableState(Exception):
    pass


@dataclass
class Executor:
    """Runs the calls of one run."""

    run_id: str
    context: Any
    approve: Approver | None
    unknown_writes: UnknownWrites
    unknown_before: set[str]
    """Writes that `history` left unknown. Anyone may have written it, so it binds no other run."""
    is_resumed: bool
    default_timeout: float | None
    deadline: float | None

    def execute(self, pending: PendingCall, on_intent: IntentHook) -> Effects[Outcome]:
        """Run a call, or say why it does not run."""
        if pending.tool.writes:
            try:
                return (yield from _Write(self, pending).run(on_intent))
            except _UnreadableState as error:
                return Outcome("failed", f"Not run: its state is unreadable: {error}")
        if self.is_out_of_time():
            return _OUT_OF_TIME
        key = jsonio.digest([self.run_id, identity(pending.tool, pending.call.arguments)])
        read = pending.tool.bind(pending.arguments, self.context, key)
        return (yield from _attempt(pending.tool, self.timed(read, pending.tool)))

    def add_unknown(self, tool: Tool[..., Any], call: Call, **known: Any) -> UnknownWrite:
        """Note a write that may have been applied, with any fields of it that are `known`."""
        known.setdefault("caller", caller_of(tool, self.context))
        bound = bound_arguments(tool.function)
        write = UnknownWrite(tool.name, call.arguments, self.context, bound, **known)
        self.unknown_writes.add(identity(tool, call.arguments), write)
        return write

    def timed(self, function: Callable[[], Any], tool: Tool[..., Any]) -> Invocation:
        """A call of `function` under the tool's timeout and the run's deadline."""
        time_left = self.deadline and max(0.001, self.deadline - time.monotonic())
        return Invocation(function, tool.timeout or self.default_timeout, time_left)

    def is_out_of_time(self) -> bool:
        """Whether `max_seconds` has passed."""
        return bool(self.deadline and time.monotonic() >= self.deadline)


class _Write:
    """One call of a write, and the checks that stand before it."""

    def __init__(self, executor: Executor, pending: PendingCall) -> None:
        self._executor, self._pending = executor, pending
        self._tool = tool = pending.tool
        self._identity = identity(tool, pending.call.arguments)
        self._caller = caller_of(tool, executor.context)  # Now, before the write can change it.
        self._tried = [
            call
            for call in pending.earlier
            if call.name == tool.name
            and call.status != "denied"
            and identity(tool, call.arguments) == self._identity
        ]
        self._done = [call for call in self._tried if call.status == "ok"]
        self._id = jsonio.digest([executor.run_id, self._identity, len(self._done)])
        self._attempts = executor.unknown_writes.find(self._identity, self._caller)
        # A retry keeps the idempotency key of an unknown attempt, even one from another run.
        self._earlier_key = self._attempts.key or (pending.approval or Approval()).key
        self._key = self._earlier_key or self._id

    def run(self, on_intent: IntentHook) -> Effects[Outcome]:
        approval = self._pending.approval
        if is_evaluated.get() and is_nested.get():
            return not_run("writes do not run in an evaluation.")
        if not (self._executor.approve or approval):
            return not_run("this tool needs approval, and nobody can give it.")
        if outcome := (yield from self._earlier_outcome()):
            return outcome
        if approval is None:
            reading = yield from self._read_state()
            decision = yield from self._ask()
            if decision is not True and not isinstance(decision, Defer):
                return Outcome("denied", denial(decision))
            approval = Approval(decision is True, reading, self._earlier_key)
        if self._pending.must_wait or not approval.is_granted:
            return Outcome("pending", approval=approval)
        if (yield from self._read_state()) != approval.reading:
            return self._outcome_of_other_resume() or _STATE_CHANGED
        if self._executor.is_out_of_time():
            return _OUT_OF_TIME
        yield from on_intent()
        writing = self._start()
        if self._executor.is_resumed:
            writing = resumed.once(self._id, len(self._tried), writing)
        return (yield from writing)

    def _earlier_outcome(self) -> Effects[Outcome | None]:
        """What to say in place of a write that has been made, or may have been."""
        if self._done and not self._tool.repeatable:
            result = as_text(self._done[-1].output)
            return not_run(f"this write is already done. Its result: {result}")
        if outcome := self._outcome_of_other_resume():
            return outcome
        if applied := (yield from self._was_applied()):
            self._claim()
            return _APPLIED
        return _STILL_UNKNOWN if applied is None else None

    def _outcome_of_other_resume(self) -> Outcome | None:
        return resumed.outcome(self._id, len(self._tried))

    def _was_applied(self) -> Effects[bool | None]:
        """Whether an earlier attempt was applied. None if nobody can tell."""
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
        return (yield from self._reconcile())

    def _is_unknown_in_conversation(self) -> bool:
        statuses = [call.status for call in self._tried if call.status in ("ok", "unknown")]
        if statuses:
            return statuses[-1] == "unknown"
        return self._identity in self._executor.unknown_before

    def _reconcile(self) -> Effects[bool | None]:
        if not (reconcile := self._tool.reconcile):
            return None
        sources = {each.source for each in self._tool.injected_into(reconcile).values()}
        if Source.IDEMPOTENCY_KEY in sources and (self._attempts.unsure or not self._earlier_key):
            return None  # Under another key it would find nothing, and the write would be repeated.
        try:
            applied = yield from self._call_guard(reconcile)
        except Exception:
            log.exception("reconcile of %s raised, so its outcome stays unknown", self._tool.name)
            return None
        return applied if isinstance(applied, bool) else None

    def _ask(self) -> Effects[object]:
        approve = self._executor.approve
        assert approve
        injected = values_for(injected_parameters(approve), self._executor.context, self._key)
        call = copy.deepcopy(self._pending.call)  # So what the approver sees is what runs.
        return Invocation(functools.partial(approve, call, **injected)).call()

    def _read_state(self) -> Effects[str | None]:
        if not self._tool.state:
            return None
        try:
            return fingerprint((yield from self._call_guard(self._tool.state)))
        except Exception as error:
            log.exception("state of %s raised", self._tool.name)
            raise _UnreadableState(failures.describe(error)) from None

    def _call_guard(self, guard: Callable[..., Any]) -> Effects[Any]:
        injected = values_for(self._tool.injected_into(guard), self._executor.context, self._key)
        bound = functools.partial(guard, **self._pending.arguments | injected)
        return self._executor.timed(bound, self._tool).call()

    def _claim(self) -> bool:
        return self._executor.unknown_writes.claim(self._identity, self._caller, self._attempts)

    def _start(self) -> Effects[Outcome]:
        if not self._claim():
            return TAKEN
        executor, tool, outcome = self._executor, self._tool, INTERRUPTED
        bound = tool.bind(self._pending.arguments, executor.context, self._key)
        attempt = executor.timed(bound, tool)
        attempt.is_detached = finishes_writes.get()
        try:
            outcome = yield from _attempt(tool, attempt)
            return outcome
        finally:
            if outcome.status == "unknown":
                write = executor.add_unknown(
                    tool, self._pending.call, caller=self._caller, key=self._key, is_running=True
                )
                attempt.when_ended(functools.partial(_settle_late, write))


def _attempt(tool: Tool[..., Any], attempt: Invocation) -> Effects[Outcome]:
    started, was_nested = time.monotonic(), is_nested.get()
    is_nested.set(True)
    try:
        outcome = _returned(tool, (yield from attempt.call()))
    except BaseException as error:
        if failures.is_shutdown(error):
            raise
        log.exception("tool %s raised", tool.name)
        outcome = Outcome("failed", f"Error: {failures.describe(error)}")
        if tool.writes and failures.may_have_been_applied(error):
            cause = "timed out" if failures.is_timeout(error) else "lost its connection"
            outcome = unknown(f"the write {cause} and may have been applied. Do not repeat it.")
    finally:
        is_nested.set(was_nested)
    return outcome._replace(seconds=time.monotonic() - started)


def _returned(tool: Tool[..., Any], value: Any) -> Outcome:
    try:
        return Outcome(
            "ok", value if isinstance(value, str) else jsonio.decode(jsonio.compact(value))
        )
    except Exception:
        # A write has happened all the same, and a failure would invite the model to repeat it.
        told = f"The tool ran, but its result ({type(value).__name__}) has no JSON form."
        return Outcome("ok" if tool.writes else "failed", told)


def _settle_late(write: UnknownWrite, has_returned: bool, error: BaseException | None) -> None:
    is_clear = error and not (failures.is_shutdown(error) or failures.may_have_been_applied(error))
    if has_returned or is_clear:
        write.settle(applied=has_returned)
        log.info("write %s ended late: %s", write.name, "ok" if has_returned else "failed")
    write.is_running = False
