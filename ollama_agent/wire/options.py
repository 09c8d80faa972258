"""The parts of a request that Ollama would ignore without a word."""

from collections.abc import Mapping
from typing import Any

from .messages import ROLES, messages_of, objects

_FIELDS = {
    *("model", "messages", "tools", "stream", "format", "options", "keep_alive", "think"),
    *("truncate", "shift", "logprobs", "top_logprobs", "_debug_render_only"),
}
_OPTIONS = {
    *("seed", "temperature", "top_k", "top_p", "min_p", "typical_p", "stop", "num_predict"),
    *("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty", "num_keep"),
    *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"),
    "draft_num_predict",
}
_INSTEAD = {
    "max_tokens": "use the option `num_predict`",
    "tool_choice": "`Agent.run(tool_choice=...)` enforces it",
    **dict.fromkeys(_OPTIONS, "put it inside `options`"),
    **dict.fromkeys(_FIELDS, "put it outside `options`"),
}


def ignored_settings(payload: Mapping[str, Any]) -> list[str]:
    options = payload.get("options")
    ignored = [("field", name) for name in payload if name not in _FIELDS]
    if isinstance(options, Mapping):
        ignored += [("option", name) for name in options if name not in _OPTIONS]
    misplaced = [
        found for tool in objects(payload.get("tools")) if (found := misplaced_schema(tool))
    ]
    roles = {str(message.get("role")).lower() for message in messages_of(payload)}
    return [*misplaced, *map(skipped_role, sorted(roles - set(ROLES)))] + [
        f"Ollama ignores the {kind} {name!r}: {_INSTEAD.get(name, 'check its spelling')}."
        for kind, name in ignored
    ]


def misplaced_schema(tool: Mapping[str, Any]) -> str | None:
    """Say why the model would get this tool without its description or parameters, if it would."""
    function = tool.get("function", tool)
    if not isinstance(function, Mapping):
        return "A tool's `function` must be an object."
    for key in ("parameters", "description", "required"):
        if key in tool and function is not tool and key not in function:
            return f"Ollama ignores `{key}` beside `function`: move it inside."
    for key in ("input_schema", "inputSchema", "properties", "arguments", "params"):
        if key in function and "parameters" not in function:
            return f"Ollama ignores a tool's `{key}`: give its JSON Schema as `parameters`."
    return None


def skipped_role(role: str) -> str:
    return f"Most chat templates skip the role {role!r}: use one of {', '.join(ROLES)}."
