"""The endpoints that run a model, each read as the `/api/chat` exchange that says the same.

The conversion is for reading and comparing. What is stored, matched and served is the true bytes.
A request field with no counterpart keeps its name. One that Ollama does not read is left out.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .._util import jsonio
from ..images import short_digest
from ..results import Json
from ..wire.messages import (
    EMBED_FIELDS,
    FIELDS,
    functions_of,
    messages_of,
    objects,
)
from ..wire.messages import is_streamed as is_native_streamed
from ..wire.reply import Reply
from . import conversions

CHAT = "/api/chat"

_TRANSCRIPTIONS = "/v1/audio/transcriptions"
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)


class _Conversion(NamedTuple):
    request: Callable[[Json], Json]
    reply: Callable[[list[Json]], Json]


_CONVERSIONS = {
    "/api/generate": _Conversion(conversions.prompt_request, conversions.generate_reply),
    "/api/embed": _Conversion(conversions.media_request, conversions.embeddings_reply),
    "/api/embeddings": _Conversion(conversions.media_request, conversions.embeddings_reply),
    "/v1/chat/completions": _Conversion(conversions.chat_request, conversions.completions_reply),
    "/v1/completions": _Conversion(conversions.text_request, conversions.completions_reply),
    "/v1/embeddings": _Conversion(conversions.media_request, conversions.embeddings_reply),
    "/v1/responses": _Conversion(conversions.responses_request, conversions.responses_reply),
    "/v1/messages": _Conversion(conversions.anthropic_request, conversions.anthropic_reply),
    "/v1/images/generations": _Conversion(conversions.media_request, conversions.images_reply),
    "/v1/images/edits": _Conversion(conversions.media_request, conversions.images_reply),
    _TRANSCRIPTIONS: _Conversion(conversions.media_request, conversions.transcription_reply),
}
PATHS = (CHAT, *_CONVERSIONS)

_SAMPLING = "temperature top_p max_tokens seed stop frequency_penalty presence_penalty logprobs"
_READ = {
    CHAT: " ".join(FIELDS),
    "/api/generate": "prompt suffix system template context raw images format options think "
    "keep_alive truncate shift logprobs top_logprobs width height steps",
    "/api/embed": " ".join(EMBED_FIELDS),
    "/api/embeddings": "prompt options keep_alive",
    "/v1/chat/completions": f"{_SAMPLING} messages tools stream_options response_format "
    "reasoning reasoning_effort top_logprobs",
    "/v1/completions": f"{_SAMPLING} prompt suffix stream_options",
    "/v1/embeddings": "input dimensions encoding_format",
    "/v1/responses": "input instructions tools max_output_tokens temperature top_p text reasoning",
    "/v1/messages": "messages system tools max_tokens temperature top_p top_k stop_sequences "
    "thinking output_config",
}
"""The fields that Ollama acts on, besides `model` and `stream`. It drops any other in silence."""
SAMPLING_DEFAULTS = {
    "/v1/chat/completions": ("temperature", "top_p"),
    "/v1/completions": ("temperature", "top_p"),
    "/v1/responses": ("temperature",),
}
"""The settings that are 1.0 where a request leaves them out. Elsewhere the model's own apply."""


def endpoint_of(url_path: str) -> str | None:
    """Return the endpoint that a URL's path ends in. A gateway may put a prefix before it."""
    return next((path for path in PATHS if url_path.endswith(path)), None)


def endpoint_in(url: str) -> str | None:
    """Return the endpoint that a path ends in, even under a base that lacks OpenAI's `/v1`."""
    under_any_base = (p for p in PATHS if p.startswith("/v1/") and url.endswith(p[len("/v1") :]))
    return endpoint_of(url) or next(under_any_base, None)


def ignored_fields(path: str, payload: Json) -> Json:
    """Return the fields of a request that Ollama does not act on at this endpoint."""
    if path not in _READ:
        return {}
    read = {"model", "stream", "_debug_render_only", *_READ[path].split()}
    match path, payload.get("text"):
        case "/v1/responses", {"format": {"type": "json_object"}}:
            read.remove("text")
    # Go reads a struct's keys in any case.
    return {name: value for name, value in payload.items() if name.lower() not in read}


def is_unset(name: object, value: Any) -> bool:
    """Whether a field under `/v1` asks for nothing that leaving it out would not."""
    return value is None or (name == "tool_choice" and value in ("auto", {"type": "auto"}))


def is_streamed(path: str, payload: Json) -> bool:
    """Whether a request asks for a stream. That is the default, except under `/v1`."""
    if path in (CHAT, "/api/generate"):
        return is_native_streamed(payload)
    return path.startswith("/v1/") and payload.get("stream") is True


def request_suffix(path: str) -> str:
    """Return the extension of the file that a request is stored in."""
    return "form" if path == _TRANSCRIPTIONS else "json"


def response_suffix(path: str, streamed: bool) -> str:
    """Return the extension of the file that a response is stored in."""
    if not streamed:
        return "json"
    return "sse" if path.startswith("/v1/") else "ndjson"


def decode_request(path: str, body: bytes) -> Json:
    """Return a request's fields, as the client wrote them. Raises ValueError if it has none."""
    payload: Any = form_fields(body) if path == _TRANSCRIPTIONS else jsonio.decode(body)
    if not isinstance(payload, dict):
        raise ValueError("it is not an object")
    return payload


def as_chat_request(path: str, payload: Json) -> Json:
    """Return the request in the shape of `/api/chat`. A malformed one is returned as it is."""
    if path != CHAT:
        ignored = ignored_fields(path, payload)
        read = {name: value for name, value in payload.items() if name not in ignored}
        with suppress(*_MALFORMED):
            return _CONVERSIONS[path].request(read) | {"stream": is_streamed(path, payload)}
    return payload


def read_reply(path: str, body: bytes, status: int = 200, streamed: bool = False) -> Reply:
    """Read a response, whole or streamed, as an `/api/chat` reply that keeps its own `body`."""
    if path == CHAT:
        return Reply.parse(body, status, streamed)
    converted = body
    with suppress(*_MALFORMED):
        is_text = path == _TRANSCRIPTIONS and status == 200 and not body.startswith(b'{"')
        chunks = [{"text": body.decode()}] if is_text else _chunks(body)
        good = [chunk for chunk in chunks if not _error(chunk)]
        errors = [{"error": message} for message in map(_error, chunks) if message]
        whole = [_CONVERSIONS[path].reply(good)] if good and status == 200 else []
        if whole or errors or status == 200:
            converted = b"".join(map(jsonio.encode, [*whole, *errors]))
    reply = Reply.parse(converted, status)
    reply.parts = [body]
    reply.streamed = streamed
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


def guess_path(request: Json, response: bytes = b"") -> str:
    """Tell the endpoint from the response's shape, or else from the request's.

    A top-level `temperature` is no sign of `/v1`: sending it to `/api/chat` is a common mistake.
    """
    with suppress(ValueError, IndexError):
        if path := _by_reply(_chunks(response)[0]):
            return path
    return _by_request(request)


def _by_reply(chunk: Any) -> str | None:
    match chunk:
        case {"object": "text_completion"}:
            return "/v1/completions"
        case {"choices": _}:
            return "/v1/chat/completions"
        case {"object": "response"} | {"response": {"object": "response"}}:
            return "/v1/responses"
        case {"type": "message" | "message_start"}:
            return "/v1/messages"
        case {"data": [{"embedding": _}, *_]}:
            return "/v1/embeddings"
        case {"embeddings": _}:
            return "/api/embed"
        case {"embedding": _}:
            return "/api/embeddings"
        case {"response": str()}:
            return "/api/generate"
        case {"message": _}:
            return "/api/chat"
    return None


def _by_request(request: Json) -> str:
    if "messages" not in request and "model" in request:
        if "input" in request:
            return "/v1/responses"
        if "prompt" in request:
            return "/api/generate"
    messages = messages_of(request)
    parts = [part for message in messages for part in objects(message.get("content"))]
    if any("input_schema" in tool for tool in objects(request.get("tools"))) or any(
        part.get("type") in ("tool_use", "tool_result") for part in parts
    ):
        return "/v1/messages"
    if "stream_options" in request:
        return "/v1/chat/completions"
    if request.keys() & {"options", "format", "think", "keep_alive"}:
        return CHAT
    # Arguments as text are also a common mistake, so only calls that are all OpenAI's count.
    calls = [call for message in messages for call in objects(message.get("tool_calls"))]
    has_their_calls = all(call.keys() >= {"id", "type"} for call in calls)
    if parts or (has_text_arguments(request) and has_their_calls):
        return "/v1/chat/completions"
    return CHAT


def has_text_arguments(request: Json) -> bool:
    """Whether a call's arguments are JSON text, which `/v1` needs and `/api/chat` refuses."""
    return any(isinstance(arguments, str) for arguments in _arguments_in(request))


def has_object_arguments(request: Json) -> bool:
    """Whether a call's arguments are an object, which `/api/chat` needs and `/v1` refuses."""
    return any(isinstance(arguments, dict) for arguments in _arguments_in(request))


def _arguments_in(request: Json) -> Iterator[Any]:
    for message in messages_of(request):
        if "tool_calls" in message:
            yield from (call.get("arguments") for call in functions_of(message, "tool_calls"))


def _chunks(body: bytes) -> list[Any]:
    """Return the JSON values of a whole reply, a stream of lines, or server-sent events."""
    if not is_event_stream(body):
        with suppress(ValueError):
            return jsonio.decode_all(body)
        texts = [line for line in body.splitlines() if line.strip()]
    else:
        texts = [data for data in _event_data(body) if data not in (b"", b"[DONE]")]
    values = [jsonio.decode(text) for text in texts[:-1]]
    try:
        return values + [jsonio.decode(text) for text in texts[-1:]]
    except ValueError:
        if not values:
            raise
        return values  # The stream broke off inside its last chunk.


def parse_body(body: bytes) -> Any:
    """Return one JSON value, the list of a stream's values, or else the text."""
    try:
        values = jsonio.decode_all(body)
    except ValueError:
        return body.decode(errors="replace")
    return values[0] if len(values) == 1 else values


def merge_body(body: bytes) -> Any:
    """Call `parse_body`, and merge a streamed `/api/chat` reply into one object."""
    value = parse_body(body)
    is_stream = isinstance(value, list) and body.lstrip().startswith(b"{")
    if is_stream and all(
        isinstance(each, dict) and each.keys() & {"done", "error"} for each in value
    ):
        return Reply.parse(body).merged()
    return value


def is_event_stream(body: bytes) -> bool:
    """Return whether a body begins as server-sent events do."""
    return body.lstrip().startswith((b"data:", b"event:", b"id:", b"retry:", b":"))


def _event_data(body: bytes) -> list[bytes]:
    events: list[list[bytes]] = [[]]
    for line in body.splitlines():  # Bytes split only at CR and LF, as the standard asks.
        if not line:
            events.append([])
        elif line.startswith(b"data:"):
            events[-1].append(line.removeprefix(b"data:").strip())
    return [b"\n".join(lines) for lines in events]


def form_fields(body: bytes) -> Json:
    """Return a multipart form's fields, whatever its boundary. A file is given by its digest."""
    from email.parser import BytesHeaderParser

    boundary = body.partition(b"\r\n")[0]
    if not boundary.startswith(b"--"):
        raise ValueError("it is not a multipart form")
    fields: Json = {}
    for part in (b"\r\n" + body).split(b"\r\n" + boundary)[1:-1]:
        head, _, value = part.lstrip().partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(head)
        name = str(headers.get_param("name", header="content-disposition"))
        is_file = headers.get_filename() is not None
        text = f"{len(value):,} bytes ({short_digest(value)})" if is_file else value.decode()
        fields[name] = f"{fields[name]}, {text}" if name in fields else text
    return fields
