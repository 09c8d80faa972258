"""Convert the requests and replies of Ollama's other APIs to the shape of `/api/chat`."""

import base64
from array import array
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._util import jsonio
from .._util.text import plural
from ..images import short_digest
from ..results import Json

_OPTIONS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "seed", "stop")},
    **{name: name for name in ("frequency_penalty", "presence_penalty")},
    "max_tokens": "num_predict",
    "max_output_tokens": "num_predict",
    "stop_sequences": "stop",
}
_DONE_REASONS: dict[str | None, str] = {
    **dict.fromkeys(("max_tokens", "incomplete"), "length"),
    **dict.fromkeys(("tool_calls", "tool_use", "end_turn", "stop_sequence", "completed"), "stop"),
}


# OpenAI's chat and text completions, and Ollama's `/api/generate`.


def chat_request(payload: Json) -> Json:
    """Read a request to OpenAI's chat completions as a chat."""
    rest = dict(payload)
    return _request(
        rest,
        [_chat_message(message) for message in rest.pop("messages")],
        format=_output_format(rest.pop("response_format", None)),
        think=_think(rest.pop("reasoning", None), rest.pop("reasoning_effort", None)),
    )


def _chat_message(given: Json) -> Json:
    rest = dict(given)
    role = rest.pop("role")
    content = rest.pop("content", None)
    read = {name: rest.pop(name, None) for name in ("name", "tool_call_id")}
    read["thinking"] = rest.pop("reasoning", None)
    read["tool_calls"] = [
        _call(made.get("id"), made["function"]["name"], made["function"].get("arguments"))
        for made in rest.pop("tool_calls", None) or ()
    ]
    return _message(role, content, **read, ignored={name: v for name, v in rest.items() if v})


def text_request(payload: Json) -> Json:
    """Read a request to OpenAI's text completions as a chat."""
    rest = dict(payload)
    return _request(rest, [_message("user", rest.pop("prompt"))])


def completions_reply(chunks: list[Json]) -> Json:
    """Read a reply of OpenAI's chat or text completions as a chat's."""
    # Ollama never gives more than one choice.
    choices = [choice for chunk in chunks for choice in (chunk["choices"] or ())[:1]]
    parts = [
        choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        for choice in choices
    ]
    said = _message(
        "assistant",
        _joined(parts, "content"),
        thinking=_joined(parts, "reasoning"),
        tool_calls=_joined_calls(
            [piece for part in parts for piece in part.get("tool_calls") or ()]
        ),
    )
    ending = _last(choices, "finish_reason")
    usage = _last(chunks, "usage")
    return _reply(_last(chunks, "model"), said, ending, usage)


def _joined_calls(pieces: list[Json]) -> list[Json]:
    """Join streamed pieces into calls. A name begins one: older servers give each the index 0."""
    calls: list[tuple[str | None, list[Json]]] = []
    at_index: dict[int | None, list[Json]] = {}
    for piece in pieces:
        function = piece.get("function") or {}
        index = piece.get("index")
        if function.get("name"):
            at_index[index] = []
            calls.append((piece.get("id"), at_index[index]))
        at_index[index].append(function)
    return [_call(id, parts[0]["name"], _joined(parts, "arguments")) for id, parts in calls]


def prompt_request(payload: Json) -> Json:
    """Read a request to `/api/generate` as a chat."""
    rest = dict(payload)
    said = [
        _message("system", rest.pop("system", None)),
        _message("user", rest.pop("prompt", None), images=rest.pop("images", None)),
    ]
    return rest | {"messages": [each for each in said if each["content"] or "images" in each]}


def generate_reply(chunks: list[Json]) -> Json:
    """Read a reply of `/api/generate` as a chat's."""
    text = _joined(chunks, "response")
    if not text and "image" in chunks[-1]:
        text = "1 image"
    said = _message("assistant", text, thinking=_joined(chunks, "thinking"))
    # `context` is the prompt and the reply again, as tokens.
    ending = {k: v for k, v in chunks[-1].items() if k not in ("response", "thinking", "context")}
    return ending | {"message": said}


# OpenAI's `/v1/responses`.


def responses_request(payload: Json) -> Json:
    """Read a request to OpenAI's Responses API as a chat."""
    rest = dict(payload)
    items = rest.pop("input", [])
    system = rest.pop("instructions", None)
    said = [_message("user", items)] if isinstance(items, str) else _item_messages(items)
    return _request(
        rest,
        [_message("system", system), *said] if system else said,
        tools=[_tool(tool, "parameters") for tool in rest.pop("tools", None) or ()] or None,
        format=_output_format((rest.pop("text", None) or {}).get("format")),
        think=_think(rest.pop("reasoning", None)),
    )


def _item_messages(items: list[Json]) -> list[Json]:
    """Convert items to messages. Adjacent reasoning, text and calls become one message."""
    messages: list[Json] = []
    turn: list[Json] = []
    for item in items:
        if item.get("type") in ("reasoning", "function_call") or item.get("role") == "assistant":
            turn.append(item)
            continue
        if turn:
            messages.append(_item_assistant(turn))
            turn = []
        if item.get("type") == "function_call_output":
            messages.append(_message("tool", item["output"], tool_call_id=item["call_id"]))
        else:
            messages.append(_message(item.get("role", "user"), item.get("content", [item])))
    return [*messages, _item_assistant(turn)] if turn else messages


def _item_assistant(items: list[Json]) -> Json:
    texts = [_message("assistant", item.get("content")) for item in items if "role" in item]
    return _message(
        "assistant",
        _joined(texts, "content"),
        thinking="".join(_joined(item.get("summary") or (), "text") for item in items),
        tool_calls=[
            _call(item.get("call_id"), item["name"], item.get("arguments"))
            for item in items
            if item.get("type") == "function_call"
        ],
    )


def responses_reply(chunks: list[Json]) -> Json:
    """Convert the response in the last event. A stream that broke off gives its text so far."""
    response = _last(chunks, "response") or chunks[-1]
    if response["status"] in ("completed", "incomplete"):
        said = _item_assistant(response["output"] or [])
        ending = response["status"]
    else:
        deltas = [chunk for chunk in chunks if chunk.get("type") == "response.output_text.delta"]
        said = _message("assistant", _joined(deltas, "delta"))
        ending = None
    return _reply(response.get("model"), said, ending, response.get("usage"))


# Anthropic's `/v1/messages`.


def anthropic_request(payload: Json) -> Json:
    """Read a request to Anthropic's Messages API as a chat."""
    rest = dict(payload)
    system = rest.pop("system", None)
    thinking = rest.pop("thinking", None)
    said = [each for message in rest.pop("messages") for each in _anthropic_messages(message)]
    return _request(
        rest,
        [_message("system", system), *said] if system else said,
        tools=[_tool(tool, "input_schema") for tool in rest.pop("tools", None) or ()] or None,
        think=thinking["type"] != "disabled" if thinking else None,
    )


def _anthropic_messages(message: Json) -> list[Json]:
    """Convert a message. Each of its tool results becomes a message of its own."""
    content = message["content"]
    if isinstance(content, str):
        return [_message(message["role"], content)]
    results = [
        _message("tool", block.get("content"), tool_call_id=block["tool_use_id"])
        for block in content
        if block["type"] == "tool_result"
    ]
    others = [block for block in content if block["type"] != "tool_result"]
    return (
        [*results, _anthropic_message(message["role"], others)]
        if others or not results
        else results
    )


def _anthropic_message(role: str, blocks: list[Json]) -> Json:
    return _message(
        role,
        [block for block in blocks if block["type"] not in ("thinking", "tool_use")],
        thinking=_joined(blocks, "thinking"),
        tool_calls=[
            _call(block.get("id"), block["name"], block.get("input", {}))
            for block in blocks
            if block["type"] == "tool_use"
        ],
    )


def anthropic_reply(chunks: list[Json]) -> Json:
    """Read a reply of Anthropic's Messages API as a chat's."""
    whole = chunks[0] if "content" in chunks[0] else _anthropic_whole(chunks)
    said = _anthropic_message("assistant", whole["content"] or [])
    return _reply(whole.get("model"), said, whole.get("stop_reason"), whole.get("usage"))


def _anthropic_whole(events: list[Json]) -> Json:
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
    return whole | {"content": [_anthropic_block(parts) for parts in blocks.values()]}


def _anthropic_block(parts: list[Json]) -> Json:
    keys = {"text": "text", "thinking": "thinking", "input": "partial_json"}
    return parts[0] | {ours: text for ours, key in keys.items() if (text := _joined(parts, key))}


# Embeddings, images and transcriptions. Vectors and pictures are read as a size and a digest.


def media_request(payload: Json) -> Json:
    """Read a request for embeddings, images or a transcription, with a message for each input."""
    rest = dict(payload)
    field = next((name for name in ("file", "input") if name in rest), "prompt")
    given = rest.pop(field)
    inputs = given if isinstance(given, list) else [given]
    return rest | {"messages": [_message("input", each) for each in inputs]}


def embeddings_reply(chunks: list[Json]) -> Json:
    """Describe the vectors of a reply, from any of the endpoints for embeddings."""
    (body,) = chunks
    if "data" in body:
        vectors = [item["embedding"] for item in body["data"] or ()]
    else:
        vectors = [body["embedding"]] if "embedding" in body else body["embeddings"]
    # As 32-bit floats, a vector is the same whether it came as numbers or as base64.
    packed = [array("f", base64.b64decode(v) if isinstance(v, str) else v or ()) for v in vectors]
    size = f" of {plural(len(packed[0]), 'dimension')}" if packed else ""
    return _media_reply(
        body, f"{plural(len(packed), 'embedding')}{size} ({short_digest(b''.join(packed))})"
    )


def images_reply(chunks: list[Json]) -> Json:
    """Describe a reply's generated images by their number and a digest."""
    images = chunks[-1]["data"] or []
    digest = short_digest(_joined(images, "b64_json").encode())
    return _media_reply(chunks[-1], f"{plural(len(images), 'image')} ({digest})")


def transcription_reply(chunks: list[Json]) -> Json:
    """Read a transcription as a chat's reply."""
    return _media_reply(chunks[-1], chunks[-1]["text"])


def _media_reply(body: Json, text: str) -> Json:
    usage = body.get("usage") or {"prompt_tokens": body.get("prompt_eval_count")}
    return _reply(body.get("model"), _message("assistant", text), "stop", usage)


# Build the parts of an `/api/chat` request or reply from those of another API.


def _request(fields: Json, messages: list[Json], **converted: Any) -> Json:
    """Build a request from its converted parts, and from the `fields` that are left."""
    rest = {name: value for name, value in fields.items() if value is not None}
    options = {ours: rest.pop(theirs) for theirs, ours in _OPTIONS.items() if theirs in rest}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    rest.pop("stream_options", None)
    converted["options"] = options or None
    present = {name: value for name, value in converted.items() if value is not None}
    return rest | {"messages": _with_tool_names(messages)} | present


def _with_tool_names(messages: list[Json]) -> list[Json]:
    """Name each result after the call that has its id, as Ollama does."""
    names: dict[str | None, str] = {}
    for each in messages:
        names |= {made.get("id"): made["function"]["name"] for made in each.get("tool_calls", ())}
        if each["role"] == "tool" and (
            name := each.pop("name", names.get(each.get("tool_call_id")))
        ):
            each["tool_name"] = name
    return messages


def _message(role: str, content: Any, /, **fields: Any) -> Json:
    """Build a message from text, or from a list of text and image parts, less empty fields."""
    texts = []
    images = []
    for part in content if isinstance(content, list) else [content or ""]:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case {"image_url": str(url) | {"url": str(url)}} | {"source": {"data": str(url)}}:
                images.append(url.rpartition(";base64,")[2])
            case _:
                texts.append(jsonio.compact(part))
    extras = {name: value for name, value in {"images": images, **fields}.items() if value}
    return {"role": role, "content": "\n\n".join(texts), **extras}


def _call(id: str | None, name: str, arguments: Any) -> Json:
    """Build a call. Arguments that are JSON text are decoded, and other text stays as it is."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = jsonio.decode(arguments or "{}")
    return ({"id": id} if id else {}) | {"function": {"name": name, "arguments": arguments}}


def _tool(fields: Json, schema_key: str) -> Json:
    """Build a tool from a definition that has no `function` wrapper."""
    function = {
        "parameters" if key == schema_key else key: value
        for key, value in fields.items()
        if key != "type" and value is not None
    }
    return {"type": "function", "function": function} if "name" in fields else fields


def _think(reasoning: Json | None, effort: str | None = None) -> bool | str | None:
    effort = (reasoning or {}).get("effort", effort)
    return False if effort == "none" else effort


def _output_format(wanted: Json | None) -> Any:
    match wanted:
        case {"type": "json_object"}:
            return "json"
        case {"json_schema": {"schema": schema}} | {"schema": schema}:
            return schema
        case {"type": "text"}:
            return None
    return wanted


def _reply(model: str | None, said: Json, ending: str | None, usage: Json | None) -> Json:
    """Build a reply. One with no `ending` is marked as not done."""
    for index, made in enumerate(said.get("tool_calls", ())):
        made["function"] = {"index": index, **made["function"]}
    usage = usage or {}
    fields = {
        "done_reason": _DONE_REASONS.get(ending, ending),
        "prompt_eval_count": usage.get("prompt_tokens", usage.get("input_tokens")),
        "eval_count": usage.get("completion_tokens", usage.get("output_tokens")),
    }
    present = {name: value for name, value in fields.items() if value}
    return {"model": model, "message": said, "done": bool(ending), **present}


def _joined(parts: Iterable[Json], key: str) -> str:
    return "".join(part.get(key) or "" for part in parts)


def _last(parts: list[Json], key: str) -> Any:
    """Return the last value of `key` that is not empty."""
    return next((part[key] for part in reversed(parts) if part.get(key)), None)
