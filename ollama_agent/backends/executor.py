"""Call the real tools, and each write only past its approval and guards."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._util import jsonio, log
from .._util.effects import Clock, Effects
from ..errors import DefinitionError, Paused
from ..loop.rounds import BeforeWrite
from ..nesting import RunScope, current, holding_back
from ..tools.calls import (
    INTERRUPTED,
    Approval,
    CallState,
    Outcome,
    as_text,
    not_run,
    unknown,
)
from ..tools.exceptions import describe, is_shutdown
from ..tools.functions import Source, values_for
from ..tools.invoke import Invocation
from ..tools.tool import Tool
from ..writes import failures
from ..writes.approval import Approver, Defer, Ladder, denial, fingerprint
from ..writes.ledger import Ledger, UnknownWrite, Write, settle_late

_STATE_CHANGED = not_run("the state it depends on changed after approval.")
_OUT_OF_TIME = not_run("the run is out of time.")


class _UnreadableState(Exception):
    pass


@dataclass(eq=False, repr=False)
class Executor:
    """The `Runner` that calls the real tools."""

    ledger: Ledger
    approve: Approver | None
    clock: Clock
    default_timeout: float | None
    scope: RunScope

    def run(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None = None
    ) -> Effects[None]:
        running = self._write(call, earlier, before_write) if call.writes else self._read(call)
        try:
            outcome = yield from running
        except _UnreadableState as error:
            outcome = Outcome("failed", f"Not run: its state is unreadable: {error}")
        if outcome:
            call.end(outcome)

    def _read(self, call: CallState) -> Effects[Outcome]:
        if self.clock.is_up:
            return _OUT_OF_TIME
        tool = self.ledger.toolbox[call.name]
        key = jsonio.digest([self.ledger.state.id, call.name, call.arguments])
        function = tool.bind(call.values, self.ledger.context, key)
        return (yield from self._attempt(call, self._timed(function, tool)))

    def _write(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None
    ) -> Effects[Outcome | None]:
        """Make a write if every check lets it. None: it waits, for a decision or for its turn."""
        if self.scope.policy.only_stand_ins and not self.ledger.toolbox[call.name].is_stand_in:
            return not_run("writes do not run in an evaluation.")
        if not (self.approve or call.approval):
            return not_run("this tool needs approval, and nobody can give it.")
        write = Write(self.ledger, call, earlier)
        call.key, call.is_repeat = write.stored_key(INTERRUPTED), write.is_repeat
        outcome = yield from self._guarded(write, earlier, before_write)
        call.key = write.stored_key(outcome)
        return outcome

    def _guarded(
        self, write: Write, earlier: Sequence[CallState], before_write: BeforeWrite | None
    ) -> Effects[Outcome | None]:
        call, ladder = write.call, Ladder.of(self.approve)
        if write.is_repeat and (call.approval or not ladder.person):
            return write.refuse_repeat()
        if outcome := (yield from write.earlier_outcome(self._reconcile)):
            return outcome

        if call.approval is None:
            reading = yield from self._read_state(write)
            with self.clock.stopped():
                decision = yield from ladder.decide(
                    call.snapshot(), self.ledger.context, write.key, write.is_repeat
                )
            if decision is None and write.is_repeat:
                return write.refuse_repeat()
            if decision is not True and not isinstance(decision, Defer):
                return denial(decision)
            call.approval = Approval(decision is True, reading)
        if call.awaits_decision or any(each.status == "pending" for each in earlier):
            return None

        if (yield from self._read_state(write)) != call.approval.reading:
            return write.outcome_of_other_resume() or _STATE_CHANGED
        if self.clock.is_up:
            return _OUT_OF_TIME
        if any(outer.is_abandoned for outer in self.scope.calls_around()):
            return not_run("the call that this agent runs in has been given up.")
        self.scope.note_write()
        if before_write:
            yield from before_write()
        taken_by_other_run = write.begin()
        return taken_by_other_run or (yield from self._make(write))

    def _make(self, write: Write) -> Effects[Outcome]:
        tool, call = write.tool, write.call
        attempt = self._timed(tool.bind(call.values, self.ledger.context, write.key), tool)
        attempt.is_detached, outcome = self.scope.policy.outlast_cancelling, INTERRUPTED
        call.end(outcome)  # This stands if the run is interrupted from here on.
        try:
            outcome = yield from self._attempt(call, attempt)
            return outcome
        finally:
            if unsettled := write.end(outcome):
                attempt.when_ended(functools.partial(_ended_late, unsettled, call, tool.package))

    def _attempt(self, call: CallState, attempt: Invocation) -> Effects[Outcome]:
        """Call the tool, and turn what it returns or raises into an outcome."""
        started, handled = time.monotonic(), sys.exception()
        try:
            value = yield from holding_back(attempt.call())
            return _returned(call, value, self.ledger.state.model_info.has_vision)
        except BaseException as error:
            if is_shutdown(error):
                raise
            log.exception("tool %s raised", call.name)
            _refuse_pause(call, error)
            package = self.ledger.toolbox[call.name].package
            if call.writes and failures.may_have_been_applied(error, package, handled):
                cause = failures.cause_of_doubt(error, handled)
                return unknown(f"the write {cause} and may have been applied. Do not repeat it.")
            return Outcome("failed", f"Error: {describe(error)}")
        finally:
            call.seconds = time.monotonic() - started

    def _reconcile(self, write: Write) -> Effects[bool | None]:
        """Ask the tool's `reconcile` whether an unknown attempt was applied."""
        if not (reconcile := write.tool.reconcile):
            return None
        sources = {each.source for each in write.tool.injected_into(reconcile).values()}
        if Source.IDEMPOTENCY_KEY in sources and not write.earlier_key:
            return None  # Under another key it would find nothing, and the write would be repeated.
        try:
            applied = yield from self._call_guard(reconcile, write)
        except Exception:
            log.exception("reconcile of %s raised, so its outcome stays unknown", write.tool.name)
            return None
        return applied if isinstance(applied, bool) else None

    def _read_state(self, write: Write) -> Effects[str | None]:
        """Return a digest of what the write depends on, if its tool has a `state` function."""
        if not write.tool.state:
            return None
        try:
            return fingerprint((yield from self._call_guard(write.tool.state, write)))
        except Exception as error:
            log.exception("state of %s raised", write.tool.name)
            raise _UnreadableState(describe(error)) from None

    def _call_guard(self, guard: Callable[..., Any], write: Write) -> Effects[Any]:
        injected = values_for(write.tool.injected_into(guard), self.ledger.context, write.key)
        bound = functools.partial(guard, **write.call.values | injected)
        return self._timed(bound, write.tool).call()

    def _timed(self, function: Callable[[], Any], tool: Tool[..., Any]) -> Invocation:
        return Invocation(function, tool.timeout or self.default_timeout, self.clock.left)


def _refuse_pause(call: CallState, error: BaseException) -> None:
    """End the run if a pause has come out of a function. Else it would be lost as `failed`."""
    paused = BaseExceptionGroup("", [error]).subgroup(Paused)
    if paused and (inside := current()):
        inside.error = DefinitionError(
            f"An agent inside {call.name} paused, and a function cannot be resumed. "
            "Give that agent to the outer one with `as_tool`, or catch `Paused` in the function."
        )
        inside.error.__cause__ = error


def _returned(call: CallState, value: Any, can_see: bool) -> Outcome:
    try:
        return Outcome.of(value, can_see)
    except Exception:
        # A write has happened all the same, and a failure would invite the model to repeat it.
        told = f"The tool ran, but its result ({type(value).__name__}) has no JSON form."
        return Outcome("ok" if call.writes else "failed", told, is_note=call.writes)


def _ended_late(
    write: UnknownWrite, call: CallState, package: str, has_returned: bool, value: Any
) -> None:
    if has_returned:
        settle_late(write, True, as_text(_returned(call, value, can_see=False).output))
    elif isinstance(value, Exception) and not failures.may_have_been_applied(value, package):
        settle_late(write, False, f"Error: {describe(value)}")
    else:
        settle_late(write, None)
