"""The writes that may or may not have been applied."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._util import jsonio
from ..results import Json
from ..wire.messages import Message, answered_calls
from .callers import Caller, compare
from .calls import Toolbox
from .coerce import ArgumentError
from .tool import Tool

SETTLED_SECONDS = 3600
"""For how long the same write counts as a retry of one that has been settled."""


@dataclass(eq=False)
class UnknownWrite:
    """A write that timed out, lost its connection or was interrupted.

    `context` and `bound`, the arguments that a partial or a method had fixed, say whose it was.
    `key` is the idempotency key that it was made with.
    While `is_running`, its thread has not ended, and may yet settle it.
    """

    name: str
    arguments: Json
    context: Any = field(repr=False)
    bound: dict[str, Any] = field(repr=False)
    caller: Caller = field(repr=False)
    key: str = ""
    is_running: bool = False
    applied: bool | None = None
    retries: int = field(default=0, repr=False)
    expires: float = field(default=float("inf"), repr=False)

    def settle(self, applied: bool) -> None:
        """Say what happened. A retry is then told that it was applied, or may run if it was not."""
        self.applied, self.expires = applied, time.monotonic() + SETTLED_SECONDS


class Attempts(NamedTuple):
    """The earlier attempts at one write that concern one caller."""

    own: list[UnknownWrite]
    unsure: list[UnknownWrite]
    """Made for a caller who cannot be told from this one."""
    retries: int

    @property
    def key(self) -> str:
        """The idempotency key of the caller's last attempt, if there is one."""
        return self.own[-1].key if self.own else ""


class UnknownWrites:
    """Those of an agent and of all that are derived from it, by `identity`."""

    def __init__(self) -> None:
        self._writes: dict[str, list[UnknownWrite]] = {}
        self._lock = threading.RLock()

    def unsettled(self) -> list[UnknownWrite]:
        with self._lock:
            return [w for writes in self._writes.values() for w in writes if w.applied is None]

    def add(self, key: str, write: UnknownWrite) -> None:
        with self._lock:
            self._writes[key] = [*self._current(key), write]

    def find(self, key: str, caller: Caller) -> Attempts:
        with self._lock:
            found = [(write, compare(write.caller, caller)) for write in self._current(key)]
            own = [write for write, likeness in found if likeness == "same"]
            unsure = [write for write, likeness in found if likeness == "unsure"]
            return Attempts(own, unsure, sum(write.retries for write in unsure))

    def claim(self, key: str, caller: Caller, seen: Attempts) -> bool:
        """Close the caller's earlier attempts, unless another run has acted on them since."""
        with self._lock:
            if self.find(key, caller) != seen:
                return False
            for write in seen.unsure:  # They may be someone else's, so they stay open.
                write.retries += 1
            self._writes[key] = [write for write in self._current(key) if write not in seen.own]
            if not self._writes[key]:
                del self._writes[key]
            return True

    def _current(self, key: str) -> list[UnknownWrite]:
        return [write for write in self._writes.get(key, ()) if write.expires > time.monotonic()]


def identity(tool: Tool[..., Any], arguments: Json) -> str:
    # Spelling out a default does not make it another write.
    return jsonio.digest([tool.name, tool.defaults | arguments])


def unknown_in(history: Iterable[Message], toolbox: Toolbox) -> set[str]:
    """The writes that a conversation has left unknown."""
    keys: set[str] = set()
    for function, result in answered_calls(history):
        tool, status = toolbox.get(function["name"]), result.get("status")
        if tool and tool.writes and status in ("unknown", "ok"):
            with suppress(ArgumentError):
                key = identity(tool, tool.validate(function.get("arguments", {})).as_json)
                (keys.add if status == "unknown" else keys.discard)(key)
    return keys
