"""OpenAI's `/v1/responses`."""

from ...results import Json
from . import shapes


def request(payload: Json) -> Json:
    rest = dict(payload)
    items, system = rest.pop("input", []), rest.pop("instructions", None)
    said = [shapes.message("user", items)] if isinstance(items, str) else _messages(items)
    return shapes.request(
        rest,
        [shapes.message("system", system), *said] if system else said,
        tools=[shapes.tool(tool, "parameters") for tool in rest.pop("tools", None) or ()] or None,
        format=shapes.output_format((rest.pop("text", None) or {}).get("format")),
        think=shapes.think(rest.pop("reasoning", None)),
    )


def _messages(items: list[Json]) -> list[Json]:
    """Convert items to messages. Adjacent reasoning, text and calls become one message."""
    messages: list[Json] = []
    turn: list[Json] = []
    for item in items:
        if item.get("type") in ("reasoning", "function_call") or item.get("role") == "assistant":
            turn.append(item)
            continue
        if turn:
            messages.append(_assistant(turn))
            turn = []
        if item.get("type") == "function_call_output":
            messages.append(shapes.message("tool", item["output"], tool_call_id=item["call_id"]))
        else:
            messages.append(shapes.message(item.get("role", "user"), item.get("content", [item])))
    return [*messages, _assistant(turn)] if turn else messages


def _assistant(items: list[Json]) -> Json:
    texts = [shapes.message("assistant", item.get("content")) for item in items if "role" in item]
    return shapes.message(
        "assistant",
        shapes.joined(texts, "content"),
        thinking="".join(shapes.joined(item.get("summary") or (), "text") for item in items),
        tool_calls=[
            shapes.call(item.get("call_id"), item["name"], item.get("arguments"))
            for item in items
            if item.get("type") == "function_call"
        ],
    )


def reply(chunks: list[Json]) -> Json:
    """Convert the response in the last event. A stream that broke off gives its text so far."""
    response = shapes.last(chunks, "response") or chunks[-1]
    if response["status"] in ("completed", "incomplete"):
        said, ending = _assistant(response["output"] or []), response["status"]
    else:
        deltas = [chunk for chunk in chunks if chunk.get("type") == "response.output_text.delta"]
        said, ending = shapes.message("assistant", shapes.joined(deltas, "delta")), None
    return shapes.reply(response.get("model"), said, ending, response.get("usage"))
