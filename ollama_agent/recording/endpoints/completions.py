"""OpenAI's chat and text completions, and Ollama's `/api/generate`."""

from ...results import Json
from . import shapes


def chat_request(payload: Json) -> Json:
    rest = dict(payload)
    return shapes.request(
        rest,
        [_message(message) for message in rest.pop("messages")],
        format=shapes.output_format(rest.pop("response_format", None)),
        think=shapes.think(rest.pop("reasoning", None), rest.pop("reasoning_effort", None)),
    )


def _message(given: Json) -> Json:
    rest = dict(given)
    role, content = rest.pop("role"), rest.pop("content", None)
    rest["thinking"] = rest.pop("reasoning", None)
    rest["tool_calls"] = [
        shapes.call(made.get("id"), made["function"]["name"], made["function"].get("arguments"))
        for made in rest.get("tool_calls") or ()
    ]
    return shapes.message(role, content, **rest)


def text_request(payload: Json) -> Json:
    rest = dict(payload)
    return shapes.request(rest, [shapes.message("user", rest.pop("prompt"))])


def reply(chunks: list[Json]) -> Json:
    # Ollama never gives more than one choice.
    choices = [choice for chunk in chunks for choice in (chunk["choices"] or ())[:1]]
    parts = [
        choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        for choice in choices
    ]
    said = shapes.message(
        "assistant",
        shapes.joined(parts, "content"),
        thinking=shapes.joined(parts, "reasoning"),
        tool_calls=_calls([piece for part in parts for piece in part.get("tool_calls") or ()]),
    )
    ending, usage = shapes.last(choices, "finish_reason"), shapes.last(chunks, "usage")
    return shapes.reply(shapes.last(chunks, "model"), said, ending, usage)


def _calls(pieces: list[Json]) -> list[Json]:
    """Join streamed pieces into calls. A name begins one: older servers give each the index 0."""
    calls: list[tuple[str | None, list[Json]]] = []
    at_index: dict[int | None, list[Json]] = {}
    for piece in pieces:
        function, index = piece.get("function") or {}, piece.get("index")
        if function.get("name"):
            at_index[index] = []
            calls.append((piece.get("id"), at_index[index]))
        at_index[index].append(function)
    return [
        shapes.call(id, parts[0]["name"], shapes.joined(parts, "arguments")) for id, parts in calls
    ]


def prompt_request(payload: Json) -> Json:
    rest = dict(payload)
    said = [
        shapes.message("system", rest.pop("system", None)),
        shapes.message("user", rest.pop("prompt", None), images=rest.pop("images", None)),
    ]
    return rest | {"messages": [each for each in said if each["content"] or "images" in each]}


def generate_reply(chunks: list[Json]) -> Json:
    said = shapes.message(
        "assistant",
        shapes.joined(chunks, "response") or "1 image" * ("image" in chunks[-1]),
        thinking=shapes.joined(chunks, "thinking"),
    )
    # `context` is the prompt and the reply again, as tokens.
    ending = {k: v for k, v in chunks[-1].items() if k not in ("response", "thinking", "context")}
    return ending | {"message": said}
