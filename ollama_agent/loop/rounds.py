"""Run the calls of one reply in their order, as far as a pause."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from .._util.effects import Effects, concurrently
from .._util.secrets import Secrets
from ..errors import DefinitionError
from ..events import ToolResult
from ..tools.arguments import stable
from ..tools.calls import CallState, Toolbox, not_run
from ..writes.approval import Decision, Defer, denial
from ..writes.progress import Approval

BeforeWrite = Callable[[], Effects[None]]
"""Performed just before a write starts, so that a recording can put the intent on disk."""


class Runner(Protocol):
    """Where results come from: the tools, or a fixture."""

    def run(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None = None
    ) -> Effects[None]:
        """End a valid call, or leave a write pending with its `approval`.

        For a write, `earlier` are the calls before it in its reply.
        """


def apply_decisions(
    calls: Sequence[CallState],
    decisions: Mapping[str, Decision],
    toolbox: Toolbox,
    secrets: Secrets,
) -> None:
    """Validate paused calls again, since the tools may have changed, and apply the decisions."""
    for call in calls:
        approved = call.arguments
        decision = decisions.get(call.id, Defer())
        if call.write.approval and call.write.approval.inner:
            _pass_down(call, call.write.approval, decisions, toolbox)
            continue
        call.validate(toolbox, secrets)
        schema = toolbox[call.name].inlined if call.name in toolbox else {}
        if stable(call.arguments, schema) != stable(approved, schema):
            call.arguments = approved
            call.refuse(not_run("its arguments are not the ones that were approved."))
        elif not (decision is True or isinstance(decision, Defer)):
            call.refuse(denial(decision))
        elif decision is True and call.write.approval:
            call.write.approval.is_granted = True


def _pass_down(
    call: CallState, pause: Approval, decisions: Mapping[str, Decision], toolbox: Toolbox
) -> None:
    """Let a paused inner agent go on, with the decisions on its writes."""
    if not (call.name in toolbox and toolbox[call.name].agent):
        raise DefinitionError(
            f"This state paused inside {call.name}, which is not an `as_tool` of this agent. "
            "Resume it with the agent that paused."
        )
    own = {each.id for each in pause.waiting} & decisions.keys()
    call.write.decisions = {id.removeprefix(f"{call.id}/"): decisions[id] for id in own}
    pause.is_granted = True


def run_round(
    runner: Runner, due: Sequence[CallState], calls: Sequence[CallState], secrets: Secrets
) -> Effects[None]:
    """Take the `due` ones among a reply's `calls` to their results, or as far as a pause.

    Reads run together. A write or an agent waits for the calls before it, and later ones for it.
    """
    is_held = False
    for are_writes, group in itertools.groupby(due, _is_write):
        if not are_writes:
            free = (call for call in group if call.is_refused or not is_held)
            yield from concurrently([_run_call(runner, call, (), secrets) for call in free])
            continue
        for call in group:
            # A held write is still put to the approver, so that one pause asks about all.
            if not (
                call.write.awaits_decision or (is_held and (call.write.approval or not call.writes))
            ):
                yield from _run_call(runner, call, calls[: call.index], secrets)
            is_held |= call.is_pending


def _is_write(call: CallState) -> bool:
    return call.is_pending and (call.is_ordered or call.write.approval is not None)


def _run_call(
    runner: Runner, call: CallState, earlier: Sequence[CallState], secrets: Secrets
) -> Effects[None]:
    if not call.is_refused:
        yield from runner.run(call, earlier)
    secrets.log.info("call to %r: %s, %.3f s", call.name[:128], call.status, call.seconds)
    secrets.log.debug("call to %r with %r gave %r", call.name, call.arguments, call.output)
    if not call.is_pending:
        yield [ToolResult(call.snapshot(), call.seconds, images=call.images)]
