"""What outlives a run: an agent's unknown writes, and the writes that resumed runs have made."""

import threading
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._util import log
from ..results import Json
from ..tools.calls import Outcome
from .identity import WriteIdentity

MOST_UNSETTLED = 10_000
MOST_REMEMBERED = 10_000
"""The limit on settled writes, and apart from that on those that only a history tells of."""
MOST_RESUMED = 50_000
MOST_RESULTS = 100

lock = threading.RLock()
"""Held while a run checks what is known of a write and takes the right to make it."""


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
    _identity: WriteIdentity = field(repr=False)
    is_running: bool = False
    applied: bool | None = None
    _is_from_history: bool = field(default=False, repr=False)
    """A history may be forged, so this binds only the runs that have it."""
    _is_open: bool = field(default=True, repr=False)
    """Nobody has settled it, so it holds back the same write of anyone who may be its caller."""
    _is_listed: bool = field(default=True, repr=False)
    """It is in `Agent.unknown_writes`."""
    _late_result: str = field(default="", repr=False)

    def settle(self, applied: bool) -> None:
        """Say what happened. A retry is then told that it was applied, or may run if it was not."""
        self.applied = applied
        self._is_open = self._is_listed = False


def settle_late(write: UnknownWrite, applied: bool | None, result: str = "") -> None:
    """Note how a write ended after its run stopped waiting for it, if that is clear."""
    with lock:
        if applied is not None:
            write._late_result = result
            write.settle(applied)
            write._is_open = applied  # Its user may not know, and may ask for it again.
            log.info("write %s ended late: %s", write.name, "ok" if applied else "failed")
        write.is_running = False


def remember(writes: list[UnknownWrite], write: UnknownWrite) -> None:
    """Add a write to an agent's list. Past their limits, forget the oldest that may be."""
    with lock:
        writes.append(write)
        if len(writes) <= MOST_REMEMBERED:
            return
        from_histories = [each for each in writes if each._is_from_history]
        settled = [each for each in writes if not (each._is_from_history or each.applied is None)]
        for oldest in (*from_histories[:-MOST_REMEMBERED], *settled[:-MOST_REMEMBERED]):
            writes.remove(oldest)


def has_too_many_unsettled(writes: list[UnknownWrite]) -> bool:
    """Return whether an agent must make no more writes, since it could not remember them."""
    unsettled = [each for each in writes if each.applied is None and not each._is_from_history]
    return len(unsettled) >= MOST_UNSETTLED


class Attempt(NamedTuple):
    """A resumed run's attempt at a write."""

    number: int
    key: str
    outcome: Outcome | None
    """None until it ends."""


class ResumedWrites:
    """The latest attempt that a resumed run made at each write, by the write's id.

    The oldest results are forgotten first, and much later the attempts themselves.
    """

    def __init__(self) -> None:
        self.attempts = OrderedDict[str, Attempt]()
        self._with_results = deque[str]()

    def note(self, id: str, attempt: Attempt) -> None:
        """Keep an attempt, in place of any earlier one at the same write."""
        self.attempts[id] = attempt
        if attempt.outcome:
            self._with_results.append(id)
        if len(self._with_results) > MOST_RESULTS:
            self._forget_result(self._with_results.popleft())
        if len(self.attempts) > MOST_RESUMED:
            self.attempts.popitem(last=False)

    def _forget_result(self, id: str) -> None:
        attempt = self.attempts.get(id)
        if attempt and attempt.outcome:
            told = "An earlier resume of this run made this call. Its result is not kept."
            outcome = Outcome(attempt.outcome.status, told, is_note=True)
            self.attempts[id] = attempt._replace(outcome=outcome)


resumed = ResumedWrites()
"""One for the process, since a service may build a new agent for each resume of one state."""
