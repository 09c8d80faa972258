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
    *("ConnectionDoesNotExistError", "ConnectionLost", "AutoReconnect"),
}
_LOST_GATEWAY = (502, 504)


def may_have_been_applied(error: BaseException) -> bool:
    """Whether a write that raised this may have reached its destination all the same."""
    chain = list(_chain(error))
    unsent = list(filter(_is_unsent, chain))
    others = [each for each in chain if not _is_unsent(each)]
    if any(_names(each) & _LOST or _status(each) in _LOST_GATEWAY for each in others):
        return True
    if not unsent and any(_is_named(each, "ConnectionError") for each in others):
        return True
    # A general timeout may be the cause or the wrapper of a timeout in connecting.
    explained = {id(e) for each in unsent if _is_named(each, "Timeout") for e in _chain(each)}
    return any(
        _is_named(each, "Timeout") and not (id(each) in explained or _is_unsent(each.__cause__))
        for each in others
    )


def is_timeout(error: BaseException) -> bool:
    return any(_is_named(each, "Timeout") for each in _chain(error))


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


def _names(error: object) -> set[str]:
    return {cls.__name__ for cls in type(error).__mro__}


def _is_named(error: BaseException, word: str) -> bool:
    return any(word in name for name in _names(error))


def _is_unsent(error: BaseException | None) -> bool:
    return bool(_names(error) & _NOT_SENT)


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
