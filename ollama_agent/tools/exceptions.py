"""Read an exception from a user's function: what the model may hear, and whether to go on."""

import signal
import traceback

from .._util.secrets import Secrets
from .._util.text import one_line


def is_shutdown(error: BaseException) -> bool:
    """Whether this ends the program. A tool's own `sys.exit` does not; a signal handler's does."""
    if not isinstance(error, SystemExit):
        return not isinstance(error, Exception)
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def describe(error: BaseException, secrets: Secrets) -> str:
    """Return an error's type and message on one line, without secrets."""
    message = str(error)
    if not message and isinstance(error, TimeoutError):
        message = "the tool took too long"
    end, _ = secrets.span_around(message, 100_000)
    safe = one_line(secrets.hide_in_error(message[:end], error), 1000)
    return f"{type(error).__name__}: {safe}".removesuffix(": ")
