"""Call the real tools, and each write only past its approval and guards."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._util import jsonio
from .._util.effects import Clock, Effects
from .._util.secrets import Secrets
from ..errors import DefinitionError, Paused
from ..loop.rounds import BeforeWrite
from ..tools.calls import (
    INTERRUPTED,
    MAX_RESULT,
    CallState,
    Outcome,
    as_text,
    not_run,
    shortened,
    unknown,
)
from ..tools.exceptions import describe, is_shutdown
from ..tools.functions import Source, values_for
from ..tools.invoke import Invocation
from ..tools.tool import Tool
from ..writes import failures
from ..writes.approval import ApprovalChain, Approver, Defer, denial, fingerprint
from ..writes.ledger import Ledger
from ..writes.memory import UnknownWrite, settle_late
from ..writes.progress import Approval
from ..writes.write import Write
from .nesting import ActiveCall

_STATE_CHANGED = not_run("the state it depends on changed after approval.")
_OUT_OF_TIME = not_run("the run is out of time.")


class _UnreadableState(Exception):
    pass


@dataclass(eq=False, repr=False)
class Executor:
    """Runs one call with its real tool."""

    ledger: Ledger
    approve: Approver | None
    clock: Clock
    default_timeout: float | None
    active: ActiveCall
    can_see: bool
    """Whether the model has vision."""

    def run(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None = None
    ) -> Effects[None]:
        """End the call, or leave a write pending with its `approval`."""
        running = self._write(call, earlier, before_write) if call.writes else self._read(call)
        try:
            if outcome := (yield from running):
                call.end(outcome)
        except _UnreadableState as error:
            call.end(Outcome("failed", f"Not run: its state is unreadable: {error}"))
        finally:
            if call.writes:
                self.ledger.share(call)

    @property
    def _secrets(self) -> Secrets:
        return self.active.run.secrets

    def _read(self, call: CallState) -> Effects[Outcome]:
        if self.clock.is_up:
            return _OUT_OF_TIME
        tool = self.ledger.toolbox[call.name]
        key = (
            jsonio.digest([self.ledger.state.id, call.name, call.arguments])
            if tool.injected
            else ""
        )
        function = tool.bind(call.values, self.ledger.context, key)
        return (yield from self._attempt(call, self._timed(function, tool)))

    def _write(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None
    ) -> Effects[Outcome | None]:
        """Make a write if every check lets it. None: it waits, for a decision or for its turn."""
        if self.active.run.policy.only_stand_ins and not self.ledger.toolbox[call.name].is_stand_in:
            return not_run("writes do not run in an evaluation.")
        if not (self.approve or call.write.approval):
            return not_run("this tool needs approval, and nobody can give it.")
        write = Write(self.ledger, call, earlier)
        call.write.key = write.stored_key(INTERRUPTED)
        call.write.is_repeat = write.is_visibly_done_in_run
        outcome = yield from self._seek_approval(write)
        must_wait = call.write.awaits_decision or any(each.is_pending for each in earlier)
        if outcome is None and not must_wait:
            outcome = yield from self._make_if_still_right(write, before_write)
        call.write.key = write.stored_key(outcome)
        return outcome

    def _seek_approval(self, write: Write) -> Effects[Outcome | None]:
        """Give the call its `approval`, granted or deferred, or return why it does not run."""
        call = write.call
        chain = ApprovalChain.of(self.approve)
        repeat = yield from write.find_repeat(self._reconcile)
        if isinstance(repeat, Outcome):
            return repeat
        # An approval from before a pause was given without knowing of the repeat.
        if repeat and repeat.refusal and (call.write.approval or not chain.person):
            return write.refuse(repeat)
        if call.write.approval:
            return None
        reading = yield from self._read_state(write)
        with self.clock.stopped():
            decision = yield from chain.decide(
                call.snapshot(), self.ledger.context, write.key, repeat
            )
        if decision is None and repeat and repeat.refusal:
            return write.refuse(repeat)
        if decision is not True and not isinstance(decision, Defer):
            return denial(decision)
        call.write.approval = Approval(decision is True, reading)
        return None

    def _make_if_still_right(
        self, write: Write, before_write: BeforeWrite | None
    ) -> Effects[Outcome]:
        """Make an approved write, unless something has changed since its approval."""
        assert write.call.write.approval
        if (yield from self._read_state(write)) != write.call.write.approval.reading:
            return write.outcome_of_other_resume() or _STATE_CHANGED
        if self.clock.is_up:
            return _OUT_OF_TIME
        if refusal := write.announce():
            return refusal
        # Checked after the announcement, so that a call which is given up now knows of the write.
        if any(outer.is_abandoned for outer in self.active.run.calls_around()):
            return not_run("the call that this agent runs in has been given up.")
        if before_write:
            yield from before_write()
        taken_by_other_run = write.begin()
        return taken_by_other_run or (yield from self._make(write))

    def _make(self, write: Write) -> Effects[Outcome]:
        tool, call = write.tool, write.call
        attempt = self._timed(tool.bind(call.values, self.ledger.context, write.key), tool)
        attempt.is_detached = self.active.run.policy.outlast_cancelling
        outcome = INTERRUPTED
        call.end(outcome)  # This stands if the run is interrupted from here on.
        try:
            outcome = yield from self._attempt(call, attempt)
            return outcome
        finally:
            if unsettled := write.end(outcome):
                attempt.when_ended(functools.partial(self._ended_late, unsettled, write))

    def _attempt(self, call: CallState, attempt: Invocation) -> Effects[Outcome]:
        """Call the tool, and turn what it returns or raises into an outcome."""
        started = time.monotonic()
        handled = sys.exception()
        try:
            value = yield from self.active.holding_back(attempt.call())
            return _returned(call, value, self.can_see)
        except BaseException as error:
            self.active.is_overdue = True
            attempt.when_ended(self._end_overdue)
            if is_shutdown(error):
                raise
            self._secrets.log.error("tool %s raised", call.name, exc_info=error)
            self._refuse_pause(error)
            package = self.ledger.toolbox[call.name].package
            if call.writes and failures.may_have_been_applied(error, package, handled):
                cause = failures.cause_of_doubt(error, handled, self._secrets)
                return unknown(f"the write {cause} and may have been applied. Do not repeat it.")
            return Outcome("failed", f"Error: {describe(error, self._secrets)}")
        finally:
            call.seconds = time.monotonic() - started

    def _end_overdue(self, has_returned: bool, value: Any) -> None:
        self.active.is_overdue = False

    def _ended_late(
        self, unsettled: UnknownWrite, write: Write, has_returned: bool, value: Any
    ) -> None:
        """Settle a write by what its function did after the run had stopped waiting for it."""
        package = write.tool.package
        if has_returned:
            result = as_text(_returned(write.call, value, can_see=False).output)
            settle_late(unsettled, True, shortened(result, MAX_RESULT, self._secrets))
        elif isinstance(value, Exception) and not failures.may_have_been_applied(value, package):
            settle_late(unsettled, False, f"Error: {describe(value, self._secrets)}")
        else:
            settle_late(unsettled, None)

    def _refuse_pause(self, error: BaseException) -> None:
        """End the run if a pause has come out of a function. Else it would be lost as `failed`."""
        if BaseExceptionGroup("", [error]).subgroup(Paused):
            self.active.error = DefinitionError(
                f"An agent inside {self.active.call.name} paused, and a function cannot be "
                "resumed. Give that agent to the outer one with `as_tool`, or catch `Paused` in "
                "the function."
            )
            self.active.error.__cause__ = error

    def _reconcile(self, write: Write) -> Effects[bool | None]:
        """Ask the tool's `reconcile` whether an unknown attempt was applied."""
        if not (reconcile := write.tool.reconcile):
            return None
        sources = {each.source for each in write.tool.injected_into(reconcile).values()}
        if Source.IDEMPOTENCY_KEY in sources and not write.earlier_key:
            return None  # Under another key it would find nothing, and the write would be repeated.
        try:
            applied = yield from self._call_guard(reconcile, write, write.earlier_key)
        except Exception as error:
            message = "reconcile of %s raised, so its outcome stays unknown"
            self._secrets.log.error(message, write.tool.name, exc_info=error)
            return None
        return applied if isinstance(applied, bool) else None

    def _read_state(self, write: Write) -> Effects[str | None]:
        """Return a digest of what the write depends on, if its tool has a `state` function."""
        if not write.tool.state:
            return None
        try:
            return fingerprint((yield from self._call_guard(write.tool.state, write, write.key)))
        except Exception as error:
            self._secrets.log.error("state of %s raised", write.tool.name, exc_info=error)
            raise _UnreadableState(describe(error, self._secrets)) from None

    def _call_guard(self, guard: Callable[..., Any], write: Write, key: str) -> Effects[Any]:
        injected = values_for(write.tool.injected_into(guard), self.ledger.context, key)
        bound = functools.partial(guard, **write.call.values | injected)
        return self._timed(bound, write.tool).call()

    def _timed(self, function: Callable[[], Any], tool: Tool[..., Any]) -> Invocation:
        return Invocation(function, tool.timeout or self.default_timeout, self.clock.left)


def _returned(call: CallState, value: Any, can_see: bool) -> Outcome:
    try:
        return Outcome.of(value, can_see)
    except Exception:
        # A write has happened all the same, and a failure would invite the model to repeat it.
        told = f"The tool ran, but its result ({type(value).__name__}) has no JSON form."
        return Outcome("ok" if call.writes else "failed", told, is_note=call.writes)
