"""Whether a write that raised an error has failed, or may have been applied.

It has failed only if the tool says so, or the error is on a short list. When an entry of that list
proves wrong, take it out, and add no condition to it.
"""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

import httpx

from .._util.secrets import Secrets, chain_of
from ..errors import AgentError, NotApplied, OutcomeUnknown
from ..tools.exceptions import describe

_REFUSALS = {
    "builtins": (
        "ConnectionRefusedError",
        *("FileNotFoundError", "FileExistsError", "IsADirectoryError", "NotADirectoryError"),
    ),
    "socket": ("gaierror",),
    "httpx": ("ConnectError", "ConnectTimeout", "PoolTimeout"),
    "requests": ("ConnectTimeout",),
    "urllib3.exceptions": ("ConnectTimeoutError",),
    "aiohttp": ("ClientConnectorError", "ConnectionTimeoutError"),
}
"""By module, the errors which mean that nothing was sent or changed."""

_CONNECTING_PACKAGES = (
    *("httpx", "httpcore", "anyio", "asyncio", "socket", "contextlib"),
    *("requests", "urllib3", "aiohttp", "aiohappyeyeballs"),
    *("psycopg", "redis", "sqlalchemy"),
)
"""What these catch on the way to a refusal is a part of that refusal, and no earlier try."""


def may_have_been_applied(
    error: BaseException, package: str, outside: BaseException | None = None
) -> bool:
    """Return whether a write that raised this may have reached its destination all the same.

    The errors that led to it count too, since a tool may try twice. `package` is the tool's own,
    and `outside` is what the program was handling when it called the agent.
    """
    waiting = [error]
    seen = {id(outside)}
    while waiting:
        error = waiting.pop()
        if id(error) in seen or isinstance(error, NotApplied):
            continue
        seen.add(id(error))
        if isinstance(error, OutcomeUnknown):
            return True
        if _is_refusal(error):
            waiting += _earlier_tries(error, outside)
        elif _carried(error) or _is_tools_verdict(error, package):
            waiting += _carried(error)
            waiting += filter(None, (error.__cause__, error.__context__))
        else:
            return True
    return False


def cause_of_doubt(error: BaseException, outside: BaseException | None, secrets: Secrets) -> str:
    """Say what happened to a write whose outcome is not known."""
    if not isinstance(error, OutcomeUnknown):
        chain = [each for link in chain_of(error, outside) for each in (link, *_carried(link))]
        for each in reversed(chain):
            if isinstance(each, TimeoutError | httpx.TimeoutException):
                return "timed out"
            if isinstance(each, ConnectionError | httpx.NetworkError | httpx.RemoteProtocolError):
                return "lost its connection"
    return f"raised an error ({describe(error, secrets)})"


def _is_refusal(error: BaseException) -> bool:
    listed = [(module, name) for module, names in _REFUSALS.items() for name in names]
    listed.append((type(error).__module__, "IntegrityError"))  # Every PEP 249 driver has one.
    # A library that has not been imported cannot have raised anything.
    kinds = (getattr(sys.modules.get(module), name, ()) for module, name in listed)
    return isinstance(error, tuple(kinds)) or any(map(_is_connecting, _frames(error)))


def _is_connecting(frame: FrameType) -> bool:
    """Return whether a database driver was opening its connection. Its errors do not say so."""
    package = _package_of(frame)
    if package == "redis":
        return frame.f_code.co_name == "get_connection"
    is_pep_249_driver = hasattr(sys.modules.get(package), "apilevel")
    return is_pep_249_driver and frame.f_code.co_name == "connect"


def _earlier_tries(refusal: BaseException, outside: object) -> Iterator[BaseException]:
    """Yield the errors that were being handled when a refusal came, apart from its own parts."""
    later = refusal
    for error in list(chain_of(refusal, outside))[1:]:
        frames = _frames(error)
        was_caught_connecting = bool(frames) and _package_of(frames[0]) in _CONNECTING_PACKAGES
        if error is not later.__cause__ and not was_caught_connecting:
            yield error
        later = error


def _is_tools_verdict(error: BaseException, package: str) -> bool:
    """Return whether the tool's own package raised an error that is not about time or a connection.

    The error's class must be built in or the package's own, since C code leaves no frame.
    """
    own = (package, "builtins", "ollama_agent")
    frames = _frames(error)
    if frames and _package_of(frames[-1]) not in own:
        return False
    if error.__cause__ and _is_refusal(error.__cause__):
        return True
    is_from_system = isinstance(error, OSError) and error.errno is not None
    if is_from_system or isinstance(error, TimeoutError | ConnectionError | AgentError):
        return False
    classes = (each for each in type(error).__mro__ if issubclass(each, BaseException))
    return all(each.__module__.partition(".")[0] in own for each in classes)


def _frames(error: BaseException) -> list[FrameType]:
    """Return an error's frames, from where it was caught to where it was raised."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _carried(error: BaseException) -> list[BaseException]:
    """Return the errors that this one only carries, as a group or `URLError` does."""
    parts = [*error.args, *vars(error).values()]
    if isinstance(error, BaseExceptionGroup):
        parts += error.exceptions
    return [part for part in parts if isinstance(part, BaseException)]
