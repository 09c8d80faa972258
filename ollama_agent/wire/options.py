"""The parts of a request that Ollama would ignore without a word."""

from collections.abc import Mapping
from typing import Any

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
    return [
        f"Ollama ignores the {kind} {name!r}: {_INSTEAD.get(name, 'check its spelling')}."
        for kind, name in ignored
    ]
