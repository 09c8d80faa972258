"""Every way in which a run can end without an answer, and what a write may raise."""

from collections.abc import Mapping, Sequence
from typing import Any

from .results import Call, Result


class AgentError(Exception):
    """The base of all our errors. `result` is the run so far."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.result: Result = Result()


class OllamaError(AgentError):
    """The server was unreachable, refused, or broke off.

    `status` is the HTTP status, if one came. A `transient` error may pass by itself.
    """

    def __init__(self, message: str, status: int | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.transient = transient


class ModelNotFound(OllamaError):
    """The server does not have the model."""


class LogprobsRefused(OllamaError):
    """The server does not allow `logprobs` in this request."""


class RunnerCrashed(OllamaError):
    """The process that runs the model has died. The server starts another for the next request."""


class MalformedCall(OllamaError):
    """The server's parser rejected a call that the model wrote. An agent asks the model again."""


class CallCutOff(MalformedCall):
    """The server rejected a call because the reply ended in the middle of it."""


class IncompleteReply(AgentError):
    """The reply was cut short, stayed empty, or never took the form that was asked for."""


class CutOff(IncompleteReply):
    """The reply reached `num_predict`, or filled the window."""


class InvalidAnswer(IncompleteReply):
    """The answer never fitted its schema. `errors` are the last try's, in pydantic's form."""

    def __init__(self, message: str, errors: Sequence[Mapping[str, Any]] = ()) -> None:
        super().__init__(message)
        self.errors = list(errors)


class ContextOverflow(AgentError):
    """The conversation exceeds the context window. Sizes are None unless the server gave them."""

    def __init__(
        self, message: str, prompt_tokens: int | None = None, window: int | None = None
    ) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.window = window


class WindowFull(CutOff, ContextOverflow):
    """The reply was cut short because it filled a window that cannot grow."""


class LimitReached(AgentError):
    """The run used up its steps, tokens or time, or kept repeating one call."""


class Paused(AgentError):
    """An approver returned `Defer()`. Store `state`, and go on later with `Agent.resume`.

    `calls` are the writes that wait for a decision. `id` names this pause, so that an application
    with several processes can claim it before it resumes. `state` is JSON that holds the
    conversation and is trusted on resume: keep it where users cannot change it.
    """

    def __init__(
        self, message: str, state: str = "", calls: Sequence[Call] = (), id: str = ""
    ) -> None:
        super().__init__(message)
        self.state = state
        self.calls = list(calls)
        self.id = id


class ReplayMismatch(AgentError):
    """Today's requests differ from the recorded ones."""


class FixtureError(AgentError):
    """A fixture is missing, damaged or too new, or cannot be written."""


class DefinitionError(AgentError, ValueError):
    """A tool, an agent or a run's arguments cannot be used as written."""


class SetupError(AgentError):
    """The machine is not ready: an extra is not installed, or a port is busy."""


class NotApplied(Exception):
    """Raise it in a write that has changed nothing. The call is `failed`, and may be made again."""


class OutcomeUnknown(Exception):
    """Raise it in a write that may have been applied. The call is `unknown`, and not repeated."""
