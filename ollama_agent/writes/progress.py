"""What a call's and a run's state hold for the sake of writes."""

from dataclasses import dataclass, field
from typing import Any

from ..results import Call, Json
from ..wire.messages import InnerWrite
from .shared import SharedWrite


@dataclass
class Approval:
    """Where a write that has not run yet stands with its approver."""

    is_granted: bool = False
    reading: str | None = None
    """A digest of what the tool's `state` function returned before the approver was asked."""
    key: str = ""
    """The call's `key`, in a saved state."""
    inner: Json | None = None
    """If the call is to an agent that has paused: its state. `reading` is then its pause's id."""
    waiting: list[Call] = field(default_factory=list)
    """The writes that this agent waits for."""


@dataclass(eq=False, repr=False)
class WriteProgress:
    """How far a call has got with its own write, or with those of the agents inside it."""

    approval: Approval | None = None
    decisions: dict[str, Any] = field(default_factory=dict)
    """When a run resumes, the decisions on the writes that this call's agent waits for."""
    key: str = ""
    """The idempotency key, in the form that `keys.py` describes."""
    is_repeat: bool = False
    """The run had made this write already, and its tool does not allow that twice."""
    made_inside: list[InnerWrite] = field(default_factory=list)
    unknown_inside: list[InnerWrite] = field(default_factory=list)

    @property
    def awaits_decision(self) -> bool:
        """Whether an approver has deferred it."""
        return self.approval is not None and not self.approval.is_granted

    @property
    def has_inner_writes(self) -> bool:
        """Whether an agent inside the call has made a write, or may have."""
        return bool(self.made_inside or self.unknown_inside)


@dataclass(eq=False, repr=False)
class RunWrites:
    """What a run keeps of writes, beyond its own conversation."""

    keys_by: str = "value"
    """What idempotency keys are made from. In a run that 0.2.0 paused, it stays "spelling"."""
    related: list[SharedWrite] = field(default_factory=list)
    """The writes of the runs inside this one."""
