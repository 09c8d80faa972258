"""Read an exception from a user's function: what the model may hear, and whether to go on."""

import signal
import sys
import traceback

from .._util import secrets
from .._util.text import one_line


def package_in_use(function: object) -> str:
    """Return a function's package if that is running now, as the code that defines a tool is."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    running = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(sys._getframe()))
    return package if any(name.partition(".")[0] == package for name in running) else ""


def is_shutdown(error: BaseException) -> bool:
    """Whether this ends the program. A tool's own `sys.exit` does not; a signal handler's does."""
    if not isinstance(error, SystemExit):
        return not isinstance(error, Exception)
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def describe(error: BaseException) -> str:
    message = str(error) or ("the tool took too long" if isinstance(error, TimeoutError) else "")
    safe = one_line(secrets.hide_in_error(message[:100_000], error), 1000)
    return f"{type(error).__name__}: {safe}".removesuffix(": ")
