"""What resumed runs have written in this process, so that a second resume does not write again."""

import threading
from typing import NamedTuple

from .._util.effects import Effects
from .calls import INTERRUPTED, Outcome, unknown

TAKEN = unknown("another run has just tried the same write.")


class _Attempt(NamedTuple):
    number: int
    """How many attempts at this write came before it in its run."""
    outcome: Outcome | None = None
    """None while it runs."""


class ResumedWrites:
    """The latest attempt at each write, by an id that every resume of one state gives it."""

    def __init__(self) -> None:
        self._latest: dict[str, _Attempt] = {}
        self._lock = threading.Lock()

    def outcome(self, id: str, number: int) -> Outcome | None:
        """What stands for this attempt, if another resume made it, is writing or has succeeded."""
        if (latest := self._latest.get(id)) is None:
            return None
        if latest.outcome is None:
            return TAKEN
        return latest.outcome if latest.number >= number or latest.outcome.status == "ok" else None

    def once(self, id: str, number: int, writing: Effects[Outcome]) -> Effects[Outcome]:
        """Make the write, unless another resume has got there first."""
        with self._lock:
            if taken := self.outcome(id, number):
                return taken
            self._latest[id] = _Attempt(number)
        outcome = INTERRUPTED
        try:
            outcome = yield from writing
            return outcome
        finally:
            self._latest[id] = _Attempt(number, outcome._replace(seconds=0.0))


resumed = ResumedWrites()
