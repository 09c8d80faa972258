"""How a front end wants writes to run. A run passes this on to the agents inside it."""

from typing import NamedTuple


class WritePolicy(NamedTuple):
    """The exceptions to the usual rules for writes."""

    outlast_cancelling: bool = False
    """An async write goes on when its run is cancelled, and settles its own outcome."""
    only_stand_ins: bool = False
    """No real write runs, as in an evaluation."""
