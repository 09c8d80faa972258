"""All that a run needs from outside. The loop cannot tell a live backend from a replayed one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from .._util.effects import Effects
from ..quirks.model_info import ModelInfo
from ..results import Call
from ..tools.calls import IntentHook, Outcome, PendingCall
from ..wire.http import ChatRequest, ResponseStream
from .config import Config
from .inputs import RunInput


class RunStart(NamedTuple):
    config: Config
    given: RunInput
    first_request: Callable[[ModelInfo], bytes]


class Backend(Protocol):
    def start(self, run: RunStart) -> Effects[ModelInfo]: ...

    def send(self, request: ChatRequest) -> Effects[ResponseStream]: ...

    def execute(self, pending: PendingCall, on_intent: IntentHook) -> Effects[Outcome]:
        """Give a valid call of the last reply its outcome."""

    def refused(self, index: int, call: Call) -> None:
        """The loop has given this call its outcome itself."""

    def window(self) -> Effects[int | None]:
        """The context size that the last request ran with."""

    def sleep(self, seconds: float) -> Effects[None]: ...

    def remember(self, info: ModelInfo) -> None:
        """Let the agent's later runs start from this."""


class BackendWrapper:
    """A backend that passes on whatever it does not do itself."""

    def __init__(self, inner: Backend) -> None:
        self._inner = inner

    def refused(self, index: int, call: Call) -> None:
        self._inner.refused(index, call)

    def window(self) -> Effects[int | None]:
        return self._inner.window()

    def sleep(self, seconds: float) -> Effects[None]:
        return self._inner.sleep(seconds)

    def remember(self, info: ModelInfo) -> None:
        self._inner.remember(info)
