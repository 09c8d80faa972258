"""What a tool's exception means, and how much of it the model may hear.

A write has `failed` only on evidence. Whatever is not recognised here may have been applied.
"""

import inspect
import sys
import traceback
from pathlib import Path
from types import FrameType

import httpx

from .._util.secrets import chain_of
from ..errors import AgentError, NotApplied, OutcomeUnknown
from ..tools.exceptions import describe

_REFUSED_BY_SYSTEM = (
    *(ConnectionRefusedError, FileNotFoundError, FileExistsError, PermissionError),
    *(IsADirectoryError, NotADirectoryError),
)
# By their documentation, these mean that nothing was sent, or that it was turned down.
_EVIDENCE = {
    "socket": ("gaierror",),
    "httpx": ("ConnectError", "ConnectTimeout", "PoolTimeout"),
    "requests": ("ConnectTimeout",),
    "urllib3.exceptions": ("ConnectTimeoutError",),
    "aiohttp": ("ClientConnectorError", "ConnectionTimeoutError"),
    "redis": ("ResponseError",),
}
_REFUSING_SQLSTATES = ("22", "23", "42", "40001", "40P01", "P0001")
"""Bad data, a constraint, bad SQL or no access, a conflict of transactions, a trigger's error."""


def may_have_been_applied(
    error: BaseException, package: str, outside: BaseException | None = None
) -> bool:
    """Whether a write that raised this may have reached its destination all the same.

    Each error on the way to it needs evidence, since a tool may try twice. `package` is the tool's
    own, and `outside` is what the program was handling when it called the agent.
    """
    waiting, seen = [error], {id(outside)}
    while waiting:
        if id(error := waiting.pop()) in seen or isinstance(error, NotApplied):
            continue
        seen.add(id(error))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_raised_by_tool = not frames or _is_own(frames[-1].f_globals.get("__name__"), package)
        if isinstance(error, OutcomeUnknown) or (_status(error) or 0) >= 500:
            return True
        if _is_evidence(error) or any(map(_is_connecting, frames)):
            waiting += (e for e in chain_of(error, outside) if _is_earlier_try(e, error, package))
        elif _held(error) or (is_raised_by_tool and _is_tools_verdict(error, package)):
            waiting += filter(None, (*_held(error), error.__cause__, error.__context__))
        else:
            return True
    return False


def _is_own(module: str | None, package: str) -> bool:
    """Whether a module is the application's: in the tool's package, or not installed."""
    if (top := str(module).partition(".")[0]) in (package, "builtins", "ollama_agent"):
        return True
    folders = Path(getattr(sys.modules.get(str(module)), "__file__", None) or "").parents
    is_installed = (f.name == "dist-packages" or any(f.glob("*.dist-info")) for f in folders)
    return not (top in sys.stdlib_module_names or any(is_installed))


def _is_tools_verdict(error: BaseException, package: str) -> bool:
    """Whether an error that the tool's code raised is its own, and no library's or socket's."""
    kinds = (kind for kind in type(error).__mro__ if issubclass(kind, BaseException))
    is_unclear = isinstance(error, TimeoutError | ConnectionError | AgentError)
    is_own = all(_is_own(kind.__module__, package) for kind in kinds) and not is_unclear
    return (is_own and not getattr(error, "errno", None)) or _is_evidence(error.__cause__)


def _is_evidence(error: BaseException | None) -> bool:
    listed = ((sys.modules.get(m), name) for m, names in _EVIDENCE.items() for name in names)
    constraint = inspect.getmodule(type(error)), "IntegrityError"  # Every PEP 249 driver has it.
    kinds = (getattr(module, name, ()) for module, name in (*listed, constraint))
    return (
        isinstance(error, (*_REFUSED_BY_SYSTEM, *kinds))
        or str(getattr(error, "sqlstate", "")).startswith(_REFUSING_SQLSTATES)
        or getattr(error, "sqlite_errorname", "") in ("SQLITE_ERROR", "SQLITE_BUSY")
        or (_status(error) in range(400, 499) and _status(error) != 408)
    )


def _is_connecting(frame: FrameType) -> bool:
    """Whether this is a PEP 249 driver's `connect`, or redis before its first try at a command."""
    top = str(frame.f_globals.get("__name__")).partition(".")[0]
    if frame.f_code.co_name == "connect":
        return hasattr(sys.modules.get(top), "apilevel")
    return (top, frame.f_code.co_name) == ("redis", "get_connection")


def _is_earlier_try(inner: BaseException, error: BaseException, package: str) -> bool:
    if caught := inner.__traceback__:
        return _is_own(caught.tb_frame.f_globals.get("__name__"), package)
    return inner is not error.__cause__


def _status(error: BaseException | None) -> int | None:
    """Return an error's HTTP status. After a redirect, that is not the write's own."""
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    return status if isinstance(status, int) and not getattr(response, "history", ()) else None


def _held(error: BaseException) -> list[BaseException]:
    """Return the errors that this one only carries, as a group or `URLError` does."""
    parts = (
        *error.args,
        *vars(error).values(),
        *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()),
    )
    return [part for part in parts if isinstance(part, BaseException)]


def cause_of_doubt(error: BaseException, outside: BaseException | None) -> str:
    """Say what happened to a write whose outcome is not known."""
    chain = [each for link in chain_of(error, outside) for each in (link, *_held(link))]
    for each in () if isinstance(error, OutcomeUnknown) else reversed(chain):
        if isinstance(each, TimeoutError | httpx.TimeoutException):
            return "timed out"
        if isinstance(each, ConnectionError | httpx.NetworkError | httpx.RemoteProtocolError):
            return "lost its connection"
    return f"raised an error ({describe(error)})"
