"""All that a run needs from outside. Live, recording and replay each implement it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from .._util.effects import Steps
from ..quirks.probe import Facts
from ..results import Json
from ..tools.calls import Job
from ..wire.reply import Reply
from .config import Settings, Task


class Start(NamedTuple):
    settings: Settings
    task: Task
    first_request: Callable[[Facts], bytes]


class Post(NamedTuple):
    body: bytes
    reply: Reply
    """Filled in as the response arrives."""
    relay: Callable[[list[Json]], Iterable[object]]
    """Turns chunks into what the caller is given."""
    notes: Sequence[str] = ()
    """Why this request is not the plain one."""


class Link(Protocol):
    def begin(self, start: Start) -> Steps[Facts]: ...

    def post(self, post: Post) -> Steps[None]: ...

    def execute(self, jobs: Sequence[Job]) -> Steps[None]:
        """Settle the calls of the last reply."""

    def window(self) -> Steps[int | None]:
        """The context size that the last request ran with."""

    def pause(self, seconds: float) -> Steps[None]: ...

    def keep(self, facts: Facts) -> None:
        """Let the agent's later runs start from these facts."""

    def end(self, error: BaseException | None) -> None: ...
