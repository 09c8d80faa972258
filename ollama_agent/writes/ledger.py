"""One run's view of the writes that have been made, in its conversation and by other runs."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol, cast, get_args

from .. import statuses
from .._util import jsonio
from ..results import Call
from ..statuses import Status
from ..tools.calls import CallState, Outcome, Toolbox
from ..wire.messages import InnerWrite, Message, answered_calls
from . import keys
from .identity import ToolBinding, binding_at
from .memory import UnknownWrite
from .progress import RunWrites
from .shared import SharedWrite, SharedWrites


class RunView(Protocol):
    """What a ledger reads of a `RunState`."""

    id: str
    messages: list[Message]
    calls: list[Call]
    steps: int
    question_at: int
    writes: RunWrites


class Ledger:
    """Knows a run's own calls, and shares its writes with the runs around and inside it.

    Args:
        caller: A digest of who the application says that the caller is, if it says.
        unknown_writes: Shared with the agent's other runs, and with those of its copies.
        around: The writes as the call that started this run sees them, if a call did.
        paused: If the run resumes, the calls of the reply that it paused in.
    """

    def __init__(
        self,
        state: RunView,
        toolbox: Toolbox,
        context: Any,
        caller: str | None,
        unknown_writes: list[UnknownWrite],
        around: SharedWrites | None,
        paused: Sequence[CallState],
    ) -> None:
        self.state = state
        self.toolbox = toolbox
        self.context = context
        self.caller = caller
        self.unknown_writes = unknown_writes
        around = around or SharedWrites(functools.partial(binding_at, toolbox, context))
        self.shared = around.for_run(state.id, _writes_in_history(state, around.path), bool(paused))
        self._digests: dict[str, str] = {}
        self._own_shared: dict[CallState, SharedWrite] = {}
        if paused:
            self._share_what_came_before_pause(paused)

    def digests(self, call: CallState) -> tuple[str, str]:
        """Return a digest of a call's validated values, and one of its arguments as written."""
        spelling = jsonio.digest([call.name, call.proposed])
        if spelling not in self._digests:
            self._digests[spelling] = self.toolbox[call.name].identity(call.proposed)
        return self._digests[spelling], spelling

    def past_calls(self) -> tuple[list[CallState], list[CallState]]:
        """Return the calls of the history, and those of the run's finished rounds."""
        past = []
        for function, result in answered_calls(self.state.messages):
            call = CallState(function["name"], function.get("arguments", {}))
            call.write.key = result.get("key") or ""
            call.outcome = Outcome(_status_in(result))
            past.append(call)
        split = max(0, len(past) - len(self.state.calls))
        for call, ended in zip(past[split:], self.state.calls, strict=False):
            call.outcome = Outcome(ended.status, ended.output)
            call.calls = ended.calls
        return past[:split], past[split:]

    def inside(self, call: CallState) -> SharedWrites:
        """Return the writes as one of this run's calls sees them."""
        return self.shared.for_call(call.snapshot(), f"{self.state.steps}.{call.index}")

    def share(self, call: CallState, is_running: bool = False) -> None:
        """Let the other runs know where one of this run's writes stands."""
        write = self._own_shared.get(call)
        if write is None:
            binding = ToolBinding.of(self.toolbox[call.name], self.context)
            write = self.shared.add(call.name, jsonio.fields(call.proposed), binding)
            self._own_shared[call] = write
        write.status = "unknown" if is_running else status_to_share(call.status, call.write.key)
        write.output = call.output
        write.id = call.write.key
        write.is_running = is_running

    def note_inner_writes(self, call: CallState, inside: SharedWrites) -> None:
        """Put the writes of the agents inside a call into its message and into the run's state."""
        writes = latest_attempts(inside.beneath())
        if not writes:
            return
        depth = len(self.shared.path)
        call.write.made_inside = [_as_stored(each, depth) for each in writes if each.status == "ok"]
        call.write.unknown_inside = [
            _as_stored(each, depth) for each in writes if each.status != "ok"
        ]
        # Those with no trail come from a state that release 0.3.0 paused.
        untraced = [each for each in self.state.writes.related if not each.trail]
        self.state.writes.related = [
            *untraced,
            *(each.to_store() for each in self.shared.beneath()),
        ]

    def _share_what_came_before_pause(self, paused: Sequence[CallState]) -> None:
        """Share the writes that the state tells of, unless the run around this one has them."""
        made = self.shared.made
        made += [write for write in self.state.writes.related if write not in made]
        if any(tuple(write.trail) == self.shared.trail for write in made):
            return
        for call in (*self.past_calls()[1], *paused):
            if call.name in self.toolbox and self.toolbox[call.name].writes:
                self.share(call)


def _writes_in_history(state: RunView, path: tuple[str, ...]) -> list[SharedWrite]:
    """Return the attempts that a run's history tells of, by its own tools and by inner agents."""
    writes = []
    for function, result in answered_calls(state.messages[: state.question_at]):
        for stored in result.get("made_writes") or ():
            writes.append(_from_stored(stored, "ok", path))
        for stored in result.get("unknown_writes") or ():
            writes.append(_from_stored(stored, "unknown", path))
        if "status" in result or "key" in result:
            name = function["name"]
            key = result.get("key") or ""
            status = status_to_share(_status_in(result), key)
            arguments = function.get("arguments", {})
            writes.append(SharedWrite(name, arguments, status, id=key, path=[*path, name]))
    return writes


def _status_in(result: Message) -> Status:
    """Return the status that a result in a history states. Most state none, and are `pending`."""
    status = result.get("status")
    return cast(Status, status) if status in get_args(Status) else "pending"


def _from_stored(stored: InnerWrite, status: Status, path: tuple[str, ...]) -> SharedWrite:
    whole_path = [*path, *stored["path"]] if stored.get("path") else []
    return SharedWrite(
        stored["name"], stored["arguments"], status, id=stored["key"], path=whole_path
    )


def is_attempt(call: CallState) -> bool:
    """Return whether a call reached its tool, or stands for an attempt that did."""
    if keys.was_applied(call.write.key):
        return True
    return statuses.has_run(call.status) and call.write.key != keys.NO_KEY


def status_to_share(status: Status, stored_key: str) -> Status:
    """Return what a call to a write tells other runs about that write."""
    if keys.was_applied(stored_key):
        return "ok"
    return "denied" if stored_key == keys.NO_KEY else status


def latest_attempts(writes: Sequence[SharedWrite]) -> list[SharedWrite]:
    """Return each write that was made or may have been. A later try clears up an earlier one."""
    counted = (write for write in writes if statuses.may_be_applied(write.status))
    latest = {jsonio.canonical([each.path, each.arguments]): each for each in counted}
    return list(latest.values())


def _as_stored(write: SharedWrite, depth: int) -> InnerWrite:
    path = write.path[depth:]
    return {"name": write.name, "arguments": write.arguments, "key": write.id, "path": path}
