"""All that a run needs from outside. The loop cannot tell a live backend from a replayed one."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from .._util.effects import Effects
from ..calling.protocol import ParsedReply
from ..quirks.model import ModelInfo
from ..tools.calls import CallState
from ..wire.http import Sender
from ..wire.reply import Reply
from .rounds import Runner

FirstRequest = Callable[[ModelInfo], bytes]
Outside = TypeVar("Outside", bound=Sender)
Job = Callable[[Outside], Effects[None]]
"""A client's request, which takes a `Sender`, or an agent's run, which takes a `Backend`."""


class Backend(Sender, Runner, Protocol):
    """Sends requests and runs calls, for one run."""

    def start(self, first_request: FirstRequest) -> Effects[ModelInfo]:
        """Return what is known of the model. A replay finds its run by the first request."""

    def note(self, reply: Reply, parsed: ParsedReply) -> None:
        """Hear how the loop read a reply."""

    def refused(self, call: CallState) -> None:
        """Hear that the loop has ended a call itself."""

    def window(self) -> Effects[int | None]:
        """Return the context size that the last request ran with."""

    def sleep(self, seconds: float) -> Effects[None]:
        """Wait before a request is sent again."""

    def remember(self, info: ModelInfo) -> None:
        """Let the agent's later runs start from what this one has learned."""
