"""The phases of a run. Each says what a request asks for, and which calls may run."""

from typing import Literal

from ..calling.protocol import Phase

PhaseName = Literal["may call", "must call", "should answer", "must answer", "must format"]

PHASES: dict[PhaseName, Phase] = {
    # A run begins in one of these two, and is in the first after each round of calls.
    "may call": Phase(allows="any", lists_tools="unless stuck", demands=None),
    "must call": Phase(allows="required", lists_tools="always", demands="call"),
    # After the one round of `single_round`.
    "should answer": Phase(allows="none", lists_tools="if cached", demands=None),
    # A run that may use no tool begins in one of these two. A native typed run ends in the last.
    "must answer": Phase(allows="none", lists_tools="never", demands=None),
    "must format": Phase(allows="none", lists_tools="if cached", demands="typed answer"),
}


def after_mistake(phase: PhaseName) -> PhaseName:
    """Return the phase that follows an unusable reply."""
    return "must answer" if phase == "should answer" else phase
