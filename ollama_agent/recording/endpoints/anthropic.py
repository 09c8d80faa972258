"""Anthropic's `/v1/messages`."""

from ...results import Json
from . import shapes


def request(payload: Json) -> Json:
    rest = dict(payload)
    system, thinking = rest.pop("system", None), rest.pop("thinking", None)
    said = [each for message in rest.pop("messages") for each in _messages(message)]
    return shapes.request(
        rest,
        [shapes.message("system", system), *said] if system else said,
        tools=[shapes.tool(tool, "input_schema") for tool in rest.pop("tools", None) or ()] or None,
        think=thinking["type"] != "disabled" if thinking else None,
    )


def _messages(message: Json) -> list[Json]:
    """Convert a message. Each of its tool results becomes a message of its own."""
    content = message["content"]
    if isinstance(content, str):
        return [shapes.message(message["role"], content)]
    results = [
        shapes.message("tool", block.get("content"), tool_call_id=block["tool_use_id"])
        for block in content
        if block["type"] == "tool_result"
    ]
    others = [block for block in content if block["type"] != "tool_result"]
    return [*results, _message(message["role"], others)] if others or not results else results


def _message(role: str, blocks: list[Json]) -> Json:
    return shapes.message(
        role,
        [block for block in blocks if block["type"] not in ("thinking", "tool_use")],
        thinking=shapes.joined(blocks, "thinking"),
        tool_calls=[
            shapes.call(block.get("id"), block["name"], block.get("input", {}))
            for block in blocks
            if block["type"] == "tool_use"
        ],
    )


def reply(chunks: list[Json]) -> Json:
    whole = chunks[0] if "content" in chunks[0] else _merged(chunks)
    said = _message("assistant", whole["content"] or [])
    return shapes.reply(whole.get("model"), said, whole.get("stop_reason"), whole.get("usage"))


def _merged(events: list[Json]) -> Json:
    whole: Json = {}
    blocks: dict[int, list[Json]] = {}
    for event in events:
        if event["type"] == "message_start":
            whole = event["message"]
        elif event["type"] == "content_block_start":
            blocks[event["index"]] = [event["content_block"]]
        elif event["type"] == "content_block_delta":
            blocks[event["index"]].append(event["delta"])
        elif event["type"] == "message_delta":
            whole |= event["delta"] | {"usage": whole.get("usage", {}) | event.get("usage", {})}
    return whole | {"content": [_block(parts) for parts in blocks.values()]}


def _block(parts: list[Json]) -> Json:
    keys = {"text": "text", "thinking": "thinking", "input": "partial_json"}
    return parts[0] | {
        ours: text for ours, key in keys.items() if (text := shapes.joined(parts, key))
    }
