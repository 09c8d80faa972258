"""The endpoints that run a model, each read as the `/api/chat` exchange that says the same.

The conversion is for reading and comparing. What is stored, matched and served is the true bytes.
A request field with no counterpart keeps its name, so that a diff still shows it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ..._util import jsonio
from ...results import Json
from ...wire.messages import is_streamed as is_native_streamed
from ...wire.reply import Reply
from . import anthropic, bodies, completions, media, responses
from .guess import guess_path

__all__ = [
    "CHAT",
    "PATHS",
    "as_chat_request",
    "decode_request",
    "endpoint_of",
    "guess_path",
    "is_streamed",
    "read_reply",
    "request_suffix",
    "response_suffix",
]

CHAT = "/api/chat"

_TRANSCRIPTIONS = "/v1/audio/transcriptions"
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)


class _Conversion(NamedTuple):
    request: Callable[[Json], Json]
    reply: Callable[[list[Json]], Json]


_CONVERSIONS = {
    "/api/generate": _Conversion(completions.prompt_request, completions.generate_reply),
    "/api/embed": _Conversion(media.request, media.embeddings_reply),
    "/api/embeddings": _Conversion(media.request, media.embeddings_reply),
    "/v1/chat/completions": _Conversion(completions.chat_request, completions.reply),
    "/v1/completions": _Conversion(completions.text_request, completions.reply),
    "/v1/embeddings": _Conversion(media.request, media.embeddings_reply),
    "/v1/responses": _Conversion(responses.request, responses.reply),
    "/v1/messages": _Conversion(anthropic.request, anthropic.reply),
    "/v1/images/generations": _Conversion(media.request, media.images_reply),
    "/v1/images/edits": _Conversion(media.request, media.images_reply),
    _TRANSCRIPTIONS: _Conversion(media.request, media.transcription_reply),
}
PATHS = (CHAT, *_CONVERSIONS)


def endpoint_of(url_path: str) -> str | None:
    """Return the endpoint that a URL's path ends in. A gateway may put a prefix before it."""
    return next((path for path in PATHS if url_path.endswith(path)), None)


def is_streamed(path: str, payload: Json) -> bool:
    """Whether a request asks for a stream. That is the default, except under `/v1`."""
    if path in (CHAT, "/api/generate"):
        return is_native_streamed(payload)
    return path.startswith("/v1/") and payload.get("stream") is True


def request_suffix(path: str) -> str:
    return "form" if path == _TRANSCRIPTIONS else "json"


def response_suffix(path: str, streamed: bool) -> str:
    return "json" if not streamed else "sse" if path.startswith("/v1/") else "ndjson"


def decode_request(path: str, body: bytes) -> Json:
    """Return a request's fields, as the client wrote them. Raises ValueError if it has none."""
    payload: Any = bodies.form_fields(body) if path == _TRANSCRIPTIONS else jsonio.decode(body)
    if not isinstance(payload, dict):
        raise ValueError("it is not an object")
    return payload


def as_chat_request(path: str, payload: Json) -> Json:
    """Return the request in the shape of `/api/chat`. A malformed one is returned as it is."""
    if path != CHAT:
        with suppress(*_MALFORMED):
            return _CONVERSIONS[path].request(payload) | {"stream": is_streamed(path, payload)}
    return payload


def read_reply(path: str, body: bytes, status: int = 200, streamed: bool = False) -> Reply:
    """Read a response, whole or streamed, as an `/api/chat` reply that keeps its own `body`."""
    if path == CHAT:
        return Reply.parse(body, status, streamed)
    converted = body
    with suppress(*_MALFORMED):
        is_text = path == _TRANSCRIPTIONS and status == 200 and not body.startswith(b'{"')
        chunks = [{"text": body.decode()}] if is_text else bodies.chunks(body)
        good = [chunk for chunk in chunks if not _error(chunk)]
        errors = [{"error": message} for message in map(_error, chunks) if message]
        whole = [_CONVERSIONS[path].reply(good)] if good and status == 200 else []
        if whole or errors or status == 200:
            converted = b"".join(map(jsonio.encode, [*whole, *errors]))
    reply = Reply.parse(converted, status)
    reply.parts, reply.streamed = [body], streamed
    return reply


def _error(chunk: Json) -> Any:
    match chunk:
        case (
            {"error": {"message": message}}
            | {"response": {"error": {"message": message}}}
            | {"type": "error", "message": message}
            | {"error": message}
        ):
            return message
    return None
