"""Tell the endpoint from the bodies alone, for files that come with no manifest."""

from contextlib import suppress
from typing import Any

from ...results import Json
from ...wire.messages import functions_of, messages_of, objects
from . import bodies


def guess_path(request: Json, response: bytes = b"") -> str:
    """Tell the endpoint from the response's shape, or else from the request's.

    A top-level `temperature` is no sign of `/v1`: sending it to `/api/chat` is a common mistake.
    """
    with suppress(ValueError, IndexError):
        if path := _by_reply(bodies.chunks(response)[0]):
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
    calls = [call for message in messages for call in functions_of(message, "tool_calls")]
    has_text_arguments = any(isinstance(call.get("arguments"), str) for call in calls)
    if parts or has_text_arguments or "stream_options" in request:
        return "/v1/chat/completions"
    return "/api/chat"
