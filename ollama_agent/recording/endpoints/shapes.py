"""Build the parts of an `/api/chat` request or reply from those of another API."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..._util import jsonio
from ...results import Json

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


def request(fields: Json, messages: list[Json], **converted: Any) -> Json:
    """Build a request from its converted parts, and from the `fields` that are left."""
    rest = {name: value for name, value in fields.items() if value is not None}
    options = {ours: rest.pop(theirs) for theirs, ours in _OPTIONS.items() if theirs in rest}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    rest.pop("stream_options", None)
    if rest.get("tool_choice") in ("auto", {"type": "auto"}):
        del rest["tool_choice"]
    if "options" in rest:  # Ollama ignores it here, so it must not pass for the real options.
        rest["options (ignored)"] = rest.pop("options")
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


def message(role: str, content: Any, /, **fields: Any) -> Json:
    """Build a message from text, or from a list of text and image parts, less empty fields."""
    texts, images = [], []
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


def call(id: str | None, name: str, arguments: Any) -> Json:
    """Build a call. Arguments that are JSON text are decoded, and other text stays as it is."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = jsonio.decode(arguments or "{}")
    return ({"id": id} if id else {}) | {"function": {"name": name, "arguments": arguments}}


def tool(fields: Json, schema_key: str) -> Json:
    """Build a tool from a definition that has no `function` wrapper."""
    function = {
        "parameters" if key == schema_key else key: value
        for key, value in fields.items()
        if key != "type" and value is not None
    }
    return {"type": "function", "function": function} if "name" in fields else fields


def think(reasoning: Json | None, effort: str | None = None) -> bool | str | None:
    effort = (reasoning or {}).get("effort", effort)
    return False if effort == "none" else effort


def output_format(wanted: Json | None) -> Any:
    match wanted:
        case {"type": "json_object"}:
            return "json"
        case {"json_schema": {"schema": schema}} | {"schema": schema}:
            return schema
        case {"type": "text"}:
            return None
    return wanted


def reply(model: str | None, said: Json, ending: str | None, usage: Json | None) -> Json:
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


def joined(parts: Iterable[Json], key: str) -> str:
    return "".join(part.get(key) or "" for part in parts)


def last(parts: list[Json], key: str) -> Any:
    """Return the last value of `key` that is not empty."""
    return next((part[key] for part in reversed(parts) if part.get(key)), None)
