"""Run a valid call: a read at once, a write only past approval and its guards."""

import contextvars
import copy
import functools
import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._util import jsonio
from .._util.effects import Effects
from .._util.log import log
from ..results import Call
from . import failures, writes
from .approval import Approver, Defer, denial
from .callers import caller_of
from .calls import Approval, IntentHook, Outcome, PendingCall, as_text, not_run, unknown
from .fingerprint import fingerprint
from .injection import injected_parameters, values_for
from .invoke import Invocation
from .tool import Tool
from .wrappers import bound_arguments
from .writes import Attempts, UnknownWrite, UnknownWrites, identity

is_nested = contextvars.ContextVar("is_nested", default=False)
"""Set while a tool runs. What it asks of Ollama may not be asked again on replay."""

_APPLIED = Outcome("ok", "The earlier attempt was applied, so it was not repeated.")
_STILL_UNKNOWN = unknown("an earlier attempt may have been applied. Not repeated.")
_TAKEN = unknown("another run has just tried the same write.")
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
        if not pending.tool.writes:
            if self._is_out_of_time():
                return _OUT_OF_TIME
            return (yield from _attempt(pending.tool, self._invocation(pending)))
        try:
            return (yield from self._write(pending, on_intent))
        except _UnreadableState as error:
            return Outcome("failed", f"Not run: its state is unreadable: {error}")

    def add_unknown(self, tool: Tool[..., Any], call: Call) -> UnknownWrite:
        caller, bound = caller_of(tool, self.context), bound_arguments(tool.function)
        write = UnknownWrite(tool.name, call.arguments, self.context, bound, caller)
        self.unknown_writes.add(identity(tool, call.arguments), write)
        return write

    def _write(self, pending: PendingCall, on_intent: IntentHook) -> Effects[Outcome]:
        tool, approval = pending.tool, pending.approval
        if not (self.approve or approval):
            return not_run("this tool needs approval, and nobody can give it.")
        key, caller = identity(tool, pending.call.arguments), caller_of(tool, self.context)
        same = [
            c for c in pending.earlier if c.name == tool.name and identity(tool, c.arguments) == key
        ]
        done = [call for call in same if call.status == "ok"]
        if done and not tool.repeatable:
            return not_run(f"this write is already done. Its result: {as_text(done[-1].output)}")
        # Each attempt has one slot in the process, which the first resume of a state fills.
        slot = jsonio.digest([self.run_id, key, sum(call.status != "denied" for call in same)])
        if slot in writes.resumed:
            return writes.resumed[slot]

        attempts = self.unknown_writes.find(key, caller)
        last = [call.status for call in same if call.status in ("ok", "unknown")][-1:]
        is_unknown_here = last == ["unknown"] or (not last and key in self.unknown_before)
        applied = yield from self._was_applied(pending, attempts, is_unknown_here, len(done))
        if applied is None:
            return _STILL_UNKNOWN
        if applied:
            self.unknown_writes.claim(key, caller, attempts)
            return _APPLIED

        if approval is None:
            reading = yield from self._read_state(pending, len(done))
            decision = yield from self._ask(pending.call)
            if decision is not True and not isinstance(decision, Defer):
                return Outcome("denied", denial(decision))
            approval = Approval(decision is True, reading)
        if pending.must_wait or not approval.is_granted:
            return Outcome("pending", approval=approval)
        if (yield from self._read_state(pending, len(done))) != approval.reading:
            changed = not_run("the state it depends on changed after approval.")
            return writes.resumed.get(slot, changed)
        if self._is_out_of_time():
            return _OUT_OF_TIME

        in_flight = _TAKEN._replace()
        if self.is_resumed and writes.resumed.setdefault(slot, in_flight) is not in_flight:
            return writes.resumed[slot]
        outcome = _TAKEN
        if self.unknown_writes.claim(key, caller, attempts):
            try:
                yield from on_intent()
            except BaseException:
                writes.resumed.pop(slot, None)
                raise
            outcome = yield from self._start_write(pending, len(done))
        if self.is_resumed:
            writes.resumed[slot] = outcome
        return outcome

    def _start_write(self, pending: PendingCall, done: int) -> Effects[Outcome]:
        attempt, outcome = self._invocation(pending, done), None
        caller = caller_of(pending.tool, self.context)  # Before the write can change it.
        try:
            outcome = yield from _attempt(pending.tool, attempt)
            return outcome
        finally:
            if outcome is None or outcome.status == "unknown":
                write = self.add_unknown(pending.tool, pending.call)
                write.caller, write.is_running = caller, True
                attempt.when_ended(functools.partial(_settle_late, write))

    def _was_applied(
        self, pending: PendingCall, attempts: Attempts, is_unknown_here: bool, done: int
    ) -> Effects[bool | None]:
        """Whether an earlier attempt at this write was applied. None if nobody can tell."""
        everyones = [*attempts.own, *attempts.unsure]
        if any(write.applied for write in attempts.own):
            return True
        if all(write.applied is False for write in everyones) and (
            everyones or not is_unknown_here
        ):
            return False
        reconcile = pending.tool.reconcile
        if not reconcile or any(write.is_running for write in everyones):
            return None
        try:
            applied = yield from self._guard(reconcile, pending, done)
        except Exception:
            log.exception("reconcile of %s raised, so its outcome stays unknown", pending.tool.name)
            return None
        return applied if isinstance(applied, bool) else None

    def _ask(self, call: Call) -> Effects[object]:
        assert self.approve
        injected = values_for(injected_parameters(self.approve), self.context)
        # The approver gets a copy, so what it sees is what runs.
        return Invocation(functools.partial(self.approve, copy.deepcopy(call), **injected)).call()

    def _read_state(self, pending: PendingCall, done: int) -> Effects[str | None]:
        if not pending.tool.state:
            return None
        try:
            state = yield from self._guard(pending.tool.state, pending, done)
            return fingerprint(state)
        except Exception as error:
            log.exception("state of %s raised", pending.tool.name)
            raise _UnreadableState(failures.describe(error)) from None

    def _guard(self, guard: Callable[..., Any], pending: PendingCall, done: int) -> Effects[Any]:
        """Call `state` or `reconcile`. A lambda has no hints, so the tool's names count too."""
        listed = inspect.signature(guard).parameters
        shared = {name: each for name, each in pending.tool.injected.items() if name in listed}
        key = self._idempotency_key(pending, done)
        injected = values_for(shared | injected_parameters(guard), self.context, key)
        return self._timed(functools.partial(guard, **pending.arguments | injected), pending).call()

    def _invocation(self, pending: PendingCall, done: int = 0) -> Invocation:
        key = self._idempotency_key(pending, done) if pending.tool.injected else ""
        return self._timed(pending.tool.bind(pending.arguments, self.context, key), pending)

    def _idempotency_key(self, pending: PendingCall, done: int) -> str:
        """A retry keeps its key. Each success of a repeatable write leads to a new one."""
        return jsonio.digest([self.run_id, identity(pending.tool, pending.call.arguments), done])

    def _timed(self, function: Callable[[], Any], pending: PendingCall) -> Invocation:
        time_left = self.deadline and max(0.001, self.deadline - time.monotonic())
        return Invocation(function, pending.tool.timeout or self.default_timeout, time_left)

    def _is_out_of_time(self) -> bool:
        return bool(self.deadline and time.monotonic() >= self.deadline)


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
