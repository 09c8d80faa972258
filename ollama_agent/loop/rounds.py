"""Take the calls of one reply to their results, or as far as a pause."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from .._util.effects import Effects, concurrently, ready
from .._util.log import log
from ..events import ToolResult
from ..quirks.recovery import ParsedReply
from ..results import Call
from ..tools import calls
from ..tools.approval import Decision, Defer, denial
from ..tools.calls import Outcome, PendingCall, Refusal, Toolbox, not_run
from .backend import Backend
from .state import Round, RunState

Checked = dict[int, PendingCall | Refusal]
"""A round's unfinished calls, by their position."""


def of_reply(reply: ParsedReply, state: RunState, toolbox: Toolbox) -> tuple[Round, Checked]:
    round, checked = Round(reply.text, reply.thinking, [], []), Checked()
    ids = state.call_ids([call for call, _ in reply.proposals])
    for at, (call, flaw) in enumerate(reply.proposals):
        call = replace(call, id=ids[at])
        checked[at] = each = calls.validate(at, call, toolbox, flaw)
        if not isinstance(call.arguments, dict):
            call = replace(call, arguments={})
        round.proposed.append(call)
        round.calls.append(each.call if isinstance(each, PendingCall) else call)
    return round, checked


def after_pause(round: Round, decisions: Mapping[str, Decision], toolbox: Toolbox) -> Checked:
    """Validate the unfinished calls again, as the tools may have changed, and apply decisions."""
    checked = Checked()
    for at, call in enumerate(round.calls):
        if call.status != "pending":
            continue
        checked[at] = again = calls.validate(at, round.proposed[at], toolbox)
        decision = decisions.get(call.id, Defer())
        if isinstance(again, PendingCall) and again.call.arguments != call.arguments:
            checked[at] = Refusal(not_run("its arguments are not the ones that were approved."))
        elif decision is True:
            round.approvals[at] = replace(round.approvals[at], is_granted=True)
        elif not isinstance(decision, Defer):
            checked[at] = Refusal(Outcome("denied", denial(decision)))
    return checked


def deny(checked: Checked, indexes: list[int], reason: str) -> None:
    for at in indexes:
        if isinstance(checked[at], PendingCall):
            checked[at] = Refusal(not_run(reason))


def closed(round: Round, is_paused: bool) -> Iterator[Call]:
    """The round's calls, each with a result, so that the messages can serve as history."""
    stop = not_run("the run was interrupted.")
    if is_paused:
        stop = Outcome("pending", not_run("it waits for approval.").output)
    return (stop.of(call) if call.status == "pending" else call for call in round.calls)


class RoundRunner:
    def __init__(self, state: RunState, round: Round, checked: Checked, backend: Backend) -> None:
        self._state = state
        self._round = round
        self._checked = checked
        self._backend = backend

    def refuse(self) -> None:
        for at, each in self._checked.items():
            if isinstance(each, Refusal):
                self._set(at, each.outcome)
                self._backend.refused(at, self._round.calls[at])

    def run(self) -> Effects[None]:
        """A write waits for the calls before it, and the calls after it wait for the write."""
        is_held = False
        for writes, group in itertools.groupby(self._checked, self._is_write):
            if writes:
                for at in group:
                    yield from self._call(at, is_held)
                    is_held |= self._round.calls[at].status == "pending"
            else:
                due = [at for at in group if not is_held or isinstance(self._checked[at], Refusal)]
                yield from concurrently([self._call(at) for at in due])

    def _is_write(self, at: int) -> bool:
        each = self._checked[at]
        return at in self._round.approvals or (isinstance(each, PendingCall) and each.tool.writes)

    def _call(self, at: int, is_held: bool = False) -> Effects[None]:
        round, pending, seconds = self._round, self._checked[at], 0.0
        if isinstance(pending, PendingCall):
            approval = round.approvals.get(at)
            if approval and (is_held or not approval.is_granted):
                return
            if pending.tool.writes:
                earlier = [*self._state.calls, *round.calls[:at]]
                pending = pending._replace(earlier=earlier, approval=approval, must_wait=is_held)
            outcome = yield from self._backend.execute(pending, lambda: self._on_intent(at))
            self._set(at, outcome)
            seconds = outcome.seconds
        call = round.calls[at]
        log.info("call to %r: %s, %.3f s", call.name[:128], call.status, seconds)
        log.debug("call to %r with %r gave %r", call.name, call.arguments, call.output)
        if call.status != "pending":
            yield ToolResult(call, seconds)

    def _on_intent(self, at: int) -> Effects[None]:
        self._set(at, calls.INTERRUPTED)
        return ready(None)

    def _set(self, at: int, outcome: Outcome) -> None:
        self._round.calls[at] = outcome.of(self._round.calls[at])
        self._round.approvals.pop(at, None)
        if outcome.approval:
            self._round.approvals[at] = outcome.approval
