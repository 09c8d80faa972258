"""Who decides whether a write may run, what they may say, and how its state is remembered."""

import copy
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, cast

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from .._util import jsonio
from .._util.effects import Effects, complete
from ..results import Call
from ..tools.calls import Outcome
from ..tools.functions import injected_parameters, values_for
from ..tools.invoke import Invocation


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


class Repeat(NamedTuple):
    """What is known of an earlier attempt at the same write."""

    for_person: str
    refusal: Outcome | None
    """The call's outcome unless a person allows it. None: an automatic approval may run it too."""
    advice: str = ""
    """What the application can do about a refusal. If there is any, the refusal is logged."""


Person = Callable[[Call, Repeat | None], Decision | Awaitable[Decision | None] | None]
"""Asks the user of a front end about a write. It returns None if there is nobody to ask."""


class ApprovalChain:
    """Approves the `allowed` tools. For any other, it asks `approve`, and if that defers, `person`.

    A front end gives the agent's own approver, a way to ask its user, and its `--allow` list.
    """

    def __init__(
        self,
        approve: Approver | None,
        person: Person | None = None,
        allowed: Collection[str] = (),
    ) -> None:
        self.approve = approve
        self.person = person
        self._allowed = allowed

    @staticmethod
    def of(approve: Approver | None) -> "ApprovalChain":
        """Return the chain that an agent's `approve` stands for."""
        return approve if isinstance(approve, ApprovalChain) else ApprovalChain(approve)

    def inside(self, approve: Approver | None) -> "ApprovalChain":
        """Return the chain for an inner agent, whose own approver, if any, comes first."""
        return ApprovalChain(approve or self.approve, self.person, self._allowed)

    def decide(
        self, call: Call, context: Any = None, key: str = "", repeat: Repeat | None = None
    ) -> Effects[Decision | None]:
        """Return the decision. None: only a person may allow this repeat, and none was asked."""
        needs_person = bool(repeat and repeat.refusal)
        decision: Decision = True if call.name in self._allowed else Defer()
        if self.approve and decision is not True:
            injected = values_for(injected_parameters(self.approve), context, key)
            # It gets a copy, so that what it approves is what runs.
            asking = functools.partial(self.approve, copy.deepcopy(call), **injected)
            decision = yield from Invocation(asking).call()
        is_undecided = isinstance(decision, Defer) or (needs_person and decision is True)
        if not (self.person and is_undecided):
            return None if needs_person else decision
        answer: Decision | None
        answer = yield from Invocation(functools.partial(self.person, call, repeat)).call()
        return False if answer is None and not needs_person else answer

    def __call__(self, call: Call, repeat: Repeat | None = None) -> Decision:
        return cast(Decision, complete(self.decide(call, repeat=repeat)))


def denial(decision: object) -> Outcome:
    """Tell the model that it may not insist, though the user may ask again."""
    reason = decision.reason.strip() if isinstance(decision, Deny) else ""
    why = f" Reason: {reason}\n" if reason else " "
    told = f"Not run: approval was refused.{why}Call it again only if the user asks again."
    return Outcome("denied", told)


def as_json(decisions: Mapping[str, Decision]) -> dict[str, bool | str]:
    """Return decisions as they are recorded: a denial is its reason, and a deferral is left out."""
    made = {id: decision for id, decision in decisions.items() if not isinstance(decision, Defer)}
    return {id: each.reason if isinstance(each, Deny) else each for id, each in made.items()}


def fingerprint(value: Any) -> str:
    """Return a digest of what a `state` function returned, the same in every process."""
    return jsonio.digest(_plain(value))


def _plain(value: Any) -> Any:
    """Convert to JSON values, with sets and keys sorted: their order differs between processes."""
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | Set):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted(jsonio.canonical(_plain(item)) for item in items)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Enum):
        return [_plain(item) for item in value]
    return to_jsonable_python(value, bytes_mode="hex", fallback=_attributes)


def _attributes(value: object) -> Any:
    return _plain(value.__getstate__() or vars(value))  # Only the first has `__slots__`.
