"""Every way in which a run can end without an answer."""

from .results import Result


class AgentError(Exception):
    """The base of all our errors. `result` is the run so far."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.result = Result()


class OllamaError(AgentError):
    """The server was unreachable, refused, or broke off."""

    def __init__(self, message: str, status: int | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.transient = transient


class IncompleteReply(AgentError):
    """The reply was cut short, stayed empty, or never took the form that was asked for."""


class ContextOverflow(AgentError):
    """The conversation does not fit in the model's window."""


class WindowFull(IncompleteReply, ContextOverflow):
    """The reply was cut short because it filled a window that cannot grow."""


class LimitReached(AgentError):
    """The run used up its steps, tokens or time, or kept repeating one call."""


class ReplayMismatch(AgentError):
    """Today's requests differ from the recorded ones."""


class FixtureError(AgentError):
    """A fixture is missing, damaged or too new, or cannot be written."""


class DefinitionError(AgentError, ValueError):
    """A tool, an agent or a run's arguments cannot be used as written."""
