"""What an approver may say about a write."""

import functools
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..results import Call


@dataclass(frozen=True)
class Deny:
    """Refuse a write, and tell the model why."""

    reason: str = ""

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Defer:
    """Leave the decision for later. The run raises `Paused`."""

    def __bool__(self) -> bool:
        return False


Decision = bool | Deny | Defer
Approver = Callable[..., Decision | Awaitable[Decision]]
"""Gets a write's validated call, and the run's context if it has a `Context[T]` parameter."""


def allowing(names: Collection[str], otherwise: Approver) -> Approver:
    """Approve the named tools, and ask `otherwise` about the rest."""

    @functools.wraps(otherwise)  # So that it asks for the same context.
    def approve(call: Call, /, **injected: Any) -> Decision | Awaitable[Decision]:
        return call.name in names or otherwise(call, **injected)

    return approve


def denial(decision: object) -> str:
    """What the model is told. It may not insist, but the user may ask again."""
    reason = decision.reason.strip() if isinstance(decision, Deny) else ""
    why = f" Reason: {reason}\n" if reason else " "
    return f"Not run: approval was refused.{why}Call it again only if the user asks again."


def as_json(decisions: Mapping[str, Decision]) -> dict[str, bool | str]:
    """For a recording: a denial is its reason, and a deferral is left out."""
    made = {id: decision for id, decision in decisions.items() if not isinstance(decision, Defer)}
    return {id: each.reason if isinstance(each, Deny) else each for id, each in made.items()}
