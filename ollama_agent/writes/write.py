"""Whether a write is a repeat. All that is known about that is weighed here, and nowhere else.

There is one rule for a write that has been made or may have been. An automatic approval does not
run it again. A person is told what is known, and their yes runs it and settles the earlier attempt.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from .. import statuses
from .._util import jsonio, log
from .._util.effects import Effects
from ..tools.calls import CallState, Outcome, as_text, not_run, unknown
from ..tools.functions import bound_arguments
from . import keys, memory
from .approval import Repeat
from .identity import WriteIdentity
from .ledger import Ledger, is_attempt
from .memory import Attempt, UnknownWrite
from .progress import WriteProgress
from .shared import SharedWrite

Reconcile = Callable[["Write"], Effects[bool | None]]

_RECONCILED = Outcome(
    "ok", "The earlier attempt was applied, so it was not repeated.", is_note=True
)
_STILL_UNKNOWN = unknown("an earlier attempt may have been applied. Not repeated.")
_TAKEN = unknown("another run has just tried the same write.")

_APPLIED = Repeat(
    "An earlier attempt at the same write was applied, though that was not known at the time.",
    not_run("an earlier attempt at this write was applied, so it was not repeated."),
    "If `agent.unknown_writes` lists it, settle it there.",
)
_UNKNOWN = Repeat("An earlier attempt at the same write may have been applied.", _STILL_UNKNOWN)
_RUNNING = Repeat("An earlier attempt at the same write is still running.", _STILL_UNKNOWN)
_ANOTHERS = Repeat(
    "An identical write, perhaps for this user, may have been applied.",
    unknown(
        "an identical write may have been applied, perhaps for this user. This one waits until the "
        "application settles that, or tells its users apart with `caller`."
    ),
    "Settle it in `agent.unknown_writes`, and tell your users apart with `caller`.",
)
_IN_EARLIER_TURN = Repeat("The same write was made earlier in this conversation.", None)
_PERHAPS_IN_EARLIER_TURN = Repeat(
    "The same call is earlier in this conversation, whose history does not say whether it ran.",
    None,
)


class Write:
    """One call to a tool that writes. `in_round` are the calls before it in its reply."""

    def __init__(self, ledger: Ledger, call: CallState, in_round: Sequence[CallState]) -> None:
        self.call = call
        self.tool = ledger.toolbox[call.name]
        self._ledger = ledger
        path = (*ledger.shared.path, call.name)
        self._identity = WriteIdentity.of(
            self.tool, ledger.digests(call), path, ledger.caller, ledger.context
        )

        history, finished = ledger.past_calls()
        self._own_calls = [*finished, *in_round]
        self._by_other_runs = self._shared_attempts(ledger.shared.of_other_runs())
        tried = [*map(_as_call, self._by_other_runs), *filter(self._is_attempt, self._own_calls)]
        self._tries = len(tried)
        self._done = list(filter(_was_made, tried))

        self._history = history
        self._in_history = list(map(_as_call, self._shared_attempts(ledger.shared.in_history)))
        self._key_here = _unknown_key([*self._in_history, *tried])
        self._own, self._others = self._remembered_attempts()
        self._attempts = [*self._own, *(w for w in self._others if w.key == self._key_here)]
        self._was_applied = any(write.applied for write in self._attempts)
        self._id = jsonio.digest([ledger.state.id, self._identity.values, len(self._done)])

    @cached_property
    def earlier_key(self) -> str:
        """The idempotency key of the caller's unknown attempt, if there is one."""
        if self._own:
            return self._own[-1].key
        before_pause = keys.key_in(self.call.write.key) if self.call.write.approval else ""
        is_anothers = any(write.key == self._key_here for write in self._others)
        return before_pause if is_anothers else self._key_here or before_pause

    @cached_property
    def key(self) -> str:
        """The idempotency key for the tool: the earlier one for a retry, and else a new one."""
        if self._was_applied:
            return jsonio.digest([self._id, self.earlier_key])
        if self.earlier_key or self._ledger.state.writes.keys_by == "value":
            return self.earlier_key or self._id
        spelled = jsonio.digest([self.tool.name, self.tool.defaults | self.call.arguments])
        return jsonio.digest([self._ledger.state.id, spelled, len(self._done)])

    def stored_key(self, outcome: Outcome | None) -> str:
        """Return what the conversation keeps of the key: only an unknown write's, or a retry's."""
        key, was_applied = self.earlier_key, self._was_applied
        other_resume = memory.resumed.attempts.get(self._id)
        if outcome is None:
            was_applied = False
        elif outcome is _ANOTHERS.refusal and not self._own:
            return keys.NO_KEY
        elif other_resume and outcome is other_resume.outcome and outcome.status != "ok":
            if statuses.is_in_doubt(outcome.status):
                key = other_resume.key
            if not statuses.has_failed(outcome.status):
                # What another resume shares was held back only if it was found to be applied.
                was_applied = statuses.was_held_back(outcome.status)
        elif statuses.is_in_doubt(outcome.status):
            was_applied = False
            if outcome is not _STILL_UNKNOWN:
                key = self.key
        return keys.to_store(key, self._ledger.caller, was_applied)

    @property
    def is_done_in_run(self) -> bool:
        """Whether this run has made the write, and its tool does not allow that twice."""
        return bool(self._done) and not self._may_repeat

    @property
    def is_visibly_done_in_run(self) -> bool:
        """`is_done_in_run`, less what plain functions' agents did, which a replay may not see."""
        in_functions = [
            write
            for write in self._by_other_runs
            if write.status == "ok" and write.path
            if not self._ledger.shared.binding_at(write.path)
        ]
        return self.is_done_in_run and len(self._done) > len(in_functions)

    def find_repeat(self, reconcile: Reconcile) -> Effects[Repeat | Outcome | None]:
        """Return what is known of an earlier attempt, if there was one.

        An `Outcome` ends the call with no question: `reconcile` or another resume has supplied it.
        """
        has_open_attempt = bool(self._own) or self._key_here is not None
        if self.is_done_in_run and not has_open_attempt:
            return self._repeat_in_run()
        if outcome := self.outcome_of_other_resume():
            return outcome
        is_held = any(write._is_open for write in self._others)
        if is_held and not self._own:
            return _ANOTHERS
        is_running_elsewhere = any(write.is_running for write in self._by_other_runs)
        if is_running_elsewhere or any(write.is_running for write in self._attempts):
            return _RUNNING
        applied = False if self._is_known_unapplied() else (yield from reconcile(self))
        if applied:
            return self._close_earlier(_RECONCILED)
        if self._was_applied:
            return _APPLIED
        if is_held:
            return _ANOTHERS
        if applied is None:
            return _UNKNOWN
        if memory.has_too_many_unsettled(self._ledger.unknown_writes):
            log.error("no write runs until some of `agent.unknown_writes` are settled")
            return not_run("too many earlier writes wait for the application to settle them.")
        return self._repeat_in_run() if self.is_done_in_run else self._repeat_of_earlier_turn()

    def refuse(self, repeat: Repeat) -> Outcome:
        """Skip a repeat that no person has allowed, and list what the application has to settle."""
        assert repeat.refusal
        if repeat is _APPLIED and not any(write._is_open for write in self._attempts):
            self._close_earlier(repeat.refusal)  # The application has settled it.
        elif repeat is _APPLIED or repeat is _ANOTHERS:
            for write in (*self._own, *self._others):
                write._is_listed = write._is_open
        elif repeat is _UNKNOWN and not self._own:
            self.remember(self.earlier_key, is_from_history=True)
        if repeat.advice:
            log.warning("%s was not run. %s %s", self.tool.name, repeat.for_person, repeat.advice)
        return repeat.refusal

    def outcome_of_other_resume(self) -> Outcome | None:
        """Return what stands for this attempt if another resume is making it, or has made it."""
        attempt = memory.resumed.attempts.get(self._id)
        if attempt is None:
            return None
        if attempt.outcome is None:
            return _TAKEN
        is_final = attempt.outcome.status == "ok" or statuses.was_held_back(attempt.outcome.status)
        return attempt.outcome if is_final or attempt.number >= self._tries else None

    def announce(self) -> Outcome | None:
        """Tell the other runs of the write. If one has just begun it, return a refusal."""
        with memory.lock:
            attempts = self._shared_attempts(self._ledger.shared.of_other_runs())
            if len(attempts) > len(self._by_other_runs):
                return _TAKEN
            self._ledger.share(self.call, is_running=True)
        return None

    def begin(self) -> Outcome | None:
        """Take the right to make the write. If another run has it, return what stands instead."""
        with memory.lock:
            if outcome := self.outcome_of_other_resume():
                return outcome
            if not self._claim():
                return _TAKEN
            for write in self._others:  # If one is still open, a person has overruled it.
                write._is_open = False
            self._note_for_resumes(None)
        return None

    def end(self, outcome: Outcome) -> UnknownWrite | None:
        """Note how the write that has begun ended. An unknown one is returned, to be settled."""
        with memory.lock:
            self._note_for_resumes(outcome)
            return (
                self.remember(self.key, is_running=True)
                if statuses.is_in_doubt(outcome.status)
                else None
            )

    def remember(
        self, key: str, is_running: bool = False, is_from_history: bool = False
    ) -> UnknownWrite:
        """Let the agent's later runs know that this write may have been applied."""
        write = UnknownWrite(
            self.tool.name,
            self.call.snapshot().arguments,
            self._ledger.context,
            bound_arguments(self.tool.function),
            keys.key_in(key),
            self._identity,
            is_running,
            _is_from_history=is_from_history,
        )
        memory.remember(self._ledger.unknown_writes, write)
        return write

    @property
    def _may_repeat(self) -> bool:
        return self.tool.repeatable or self.tool.is_idempotent

    def _repeat_in_run(self) -> Repeat:
        """Describe a write that the run has made. Its result is given only if it still holds."""
        said = "The same write has already run in this turn."
        last = self._done[-1]
        if last.status != "ok":  # It only found that an earlier attempt had been applied.
            return Repeat(said, _APPLIED.refusal)
        if self._has_written_since(last):
            refusal = not_run(
                "this write was made earlier, and may be made only once. Other writes have run "
                "since, so its earlier result may no longer hold."
            )
        else:
            refusal = not_run(f"this write is already done. Its result: {as_text(last.output)}")
        return Repeat(said, refusal, "If it may run twice, give it repeatable=True.")

    def _has_written_since(self, attempt: CallState) -> bool:
        if attempt not in self._own_calls:
            return True  # Another run made it, and the order of two runs' writes is not kept.
        later_calls = self._own_calls[self._own_calls.index(attempt) + 1 :]
        for call in filter(is_attempt, later_calls):
            tool = self._ledger.toolbox.get(call.name)
            if tool is None or tool.may_write or call.calls:
                return True
        return False

    def _repeat_of_earlier_turn(self) -> Repeat | None:
        """Describe a write that the history has. The user may well want it made again."""
        if self._may_repeat:
            return None
        if any(map(_was_made, self._in_history)):
            return _IN_EARLIER_TURN
        if any(call.is_pending and self._has_same_values(call) for call in self._history):
            return _PERHAPS_IN_EARLIER_TURN
        return None

    def _has_same_values(self, call: CallState) -> bool:
        if call.name != self.tool.name:
            return False
        return self._ledger.digests(call)[0] == self._identity.values

    def _is_attempt(self, call: CallState) -> bool:
        """Return whether an earlier call was this caller's try at this write."""
        is_anothers = keys.is_anothers(call.write.key, self._ledger.caller)
        return is_attempt(call) and not is_anothers and self._has_same_values(call)

    def _shared_attempts(self, writes: Sequence[SharedWrite]) -> list[SharedWrite]:
        """Return the attempts at this write among those of other runs or earlier turns."""
        shared = self._ledger.shared
        return [
            write
            for write in writes
            if shared.is_same_tool(write, self.tool.name, self._identity.binding)
            and self._is_attempt(_as_call(write))
        ]

    def _remembered_attempts(self) -> tuple[list[UnknownWrite], list[UnknownWrite]]:
        """Return those of this caller, and those of whoever cannot be told from this caller."""
        own: list[UnknownWrite] = []
        others: list[UnknownWrite] = []
        for write in self._ledger.unknown_writes[:]:
            if not write._identity.is_like(self._identity) or self._is_of_other_agent(write):
                continue
            is_own = write._identity.has_same_caller(self._identity)
            if write._is_from_history and write.key != self._key_here:
                continue
            if write._is_from_history and is_own is None:
                is_own = bool(write.key)  # Whoever has its key has its conversation.
            if is_own:
                own.append(write)
            elif is_own is None:
                others.append(write)
        return own, others

    def _is_of_other_agent(self, write: UnknownWrite) -> bool:
        """Return whether a write was made with a different tool of one of this run's agents."""
        binding = write._identity.binding
        is_among_agents = binding == self._ledger.shared.binding_at(write._identity.path)
        return is_among_agents and binding != self._identity.binding

    def _is_known_unapplied(self) -> bool:
        """Return whether there is no earlier attempt that has not been settled as unapplied."""
        if self._attempts:
            return all(write.applied is False for write in self._attempts)
        return self._key_here is None

    def _close_earlier(self, outcome: Outcome) -> Outcome:
        """Forget the earlier attempts, since this call's outcome now tells of them."""
        with memory.lock:
            self._claim()
            self._note_for_resumes(outcome)
        return outcome

    def _claim(self) -> bool:
        """Forget the caller's earlier attempts, unless another run has acted on them since."""
        if self._remembered_attempts() != (self._own, self._others):
            return False
        for write in self._own:
            self._ledger.unknown_writes.remove(write)
        return True

    def _note_for_resumes(self, outcome: Outcome | None) -> None:
        if self._ledger.shared.is_resumed:
            memory.resumed.note(self._id, Attempt(self._tries, self.key, outcome))


def _as_call(write: SharedWrite) -> CallState:
    outcome = Outcome(write.status, write.output)
    return CallState(
        write.name, write.arguments, write=WriteProgress(key=write.id), outcome=outcome
    )


def _was_made(attempt: CallState) -> bool:
    return attempt.status == "ok" or keys.was_applied(attempt.write.key)


def _unknown_key(attempts: Sequence[CallState]) -> str | None:
    """Return the key of an attempt that no retry has cleared up: empty if lost, None if none is."""
    key = None
    for call in attempts:
        if statuses.is_in_doubt(call.status):
            key = keys.key_in(call.write.key)
        elif key in ("", keys.key_in(call.write.key)):
            key = None
    return key
