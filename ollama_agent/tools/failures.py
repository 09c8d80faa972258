"""What a tool's exception means, and how much of it the model may hear."""

import signal
import traceback
from collections.abc import Iterator

from .._util.text import one_line, without_url_secrets

# HTTP and database libraries share no base class, so their errors are known by name.
_NOT_SENT = {
    *("ConnectError", "ConnectTimeout", "ConnectTimeoutError", "ConnectionTimeoutError"),
    *("PoolTimeout", "ConnectionRefusedError", "NewConnectionError", "ClientConnectorError"),
    *("EndpointConnectionError", "gaierror"),
}
_LOST = {
    *("ReadError", "WriteError", "RemoteProtocolError", "ProtocolError", "DecodingError"),
    *("ReadTimeout", "ReadTimeoutError", "WriteTimeout", "ChunkedEncodingError", "SSLEOFError"),
    *("ConnectionResetError", "ConnectionAbortedError", "BrokenPipeError", "IncompleteRead"),
    *("IncompleteReadError", "BadStatusLine", "ServerDisconnectedError", "ClientPayloadError"),
    *("SMTPServerDisconnected", "ConnectionClosed", "ConnectionClosedError"),
    "ConnectionDoesNotExistError",
}
_LOST_GATEWAY = (502, 504)


def may_have_been_applied(error: BaseException) -> bool:
    """Whether a write that raised this may have reached its destination all the same."""
    chain = list(_chain(error))
    kinds = [{cls.__name__ for cls in type(each).__mro__} for each in chain]
    unsent = {name for names in kinds if names & _NOT_SENT for name in names}
    others = {name for names in kinds if not names & _NOT_SENT for name in names}
    if others & _LOST or any(_status(each) in _LOST_GATEWAY for each in chain):
        return True
    # A general error says nothing more than the one that it wraps, or that wraps it.
    return any(
        any(word in name for name in others) and not any(excuse in name for name in unsent)
        for word, excuse in (("Timeout", "Timeout"), ("ConnectionError", ""))
    )


def is_timeout(error: BaseException) -> bool:
    return any("Timeout" in cls.__name__ for each in _chain(error) for cls in type(each).__mro__)


def is_shutdown(error: BaseException) -> bool:
    """Whether this ends the program. A tool's own `sys.exit` does not; a signal handler's does."""
    if not isinstance(error, SystemExit):
        return not isinstance(error, Exception)
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def describe(error: BaseException) -> str:
    message = str(error) or ("the tool took too long" if isinstance(error, TimeoutError) else "")
    safe = one_line(without_url_secrets(message[:8000]), 1000)
    return f"{type(error).__name__}: {safe}".removesuffix(": ")


def _chain(error: object, depth: int = 0) -> Iterator[BaseException]:
    if isinstance(error, BaseException) and depth < 10:
        yield error
        inner = [
            error.__cause__ or error.__context__,
            *error.args,
            *getattr(error, "exceptions", ()),
        ]
        for each in {id(each): each for each in inner}.values():
            yield from _chain(each, depth + 1)


def _status(error: BaseException) -> object:
    response = getattr(error, "response", None)
    return (
        getattr(response, "status_code", None)
        or vars(error).get("status")
        or vars(error).get("code")
    )
