"""The rules for a request's own fields and its options."""

from collections.abc import Iterator
from typing import Any

from .._util import jsonio
from ..formats import endpoints
from ..wire.messages import FIELDS
from .exchange import Exchange, Finding, quoted

_NUMBERS = (
    *("seed", "temperature", "top_k", "top_p", "min_p", "typical_p", "num_predict", "num_keep"),
    *("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty", "num_ctx"),
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "draft_num_predict"),
)
_OPTIONS = {
    **dict.fromkeys(_NUMBERS, "a number"),
    "stop": "a list of strings",
    "use_mmap": "true or false",
}
_OTHER_SPELLINGS = {
    "max_tokens": "Use the option `num_predict`.",
    "max_completion_tokens": "Use the option `num_predict`.",
    "response_format": "Use `format`, with the JSON Schema itself.",
    "reasoning_effort": "Use `think`.",
    "functions": 'Use `tools`, with each as {"type": "function", "function": {...}}.',
    "prompt": "Put it in `messages`, with the role `user`.",
    "system": "Put it first in `messages`, with the role `system`.",
    "images": "Put them in the message that they belong to.",
}
_IN_V1 = {
    "max_completion_tokens": "Use `max_tokens`.",
    "functions": "Use `tools`.",
    "format": "Use `response_format`, or `text.format` on /v1/responses.",
    "text": 'Give its `format` the type "json_schema", with a schema.',
    "think": "Use `reasoning_effort`, or `reasoning` on /v1/responses.",
    "options": "Give sampling settings beside `model`, and put `num_ctx` in a Modelfile.",
    "previous_response_id": "Send the whole conversation in `input`.",
    "truncation": "Use /api/chat with `truncate: false` to have a long prompt refused.",
}
_NO_CHOICE = (
    "Offer only the tools that the model may use, or let `Agent.run(tool_choice=...)` enforce it."
)
_BOOKKEEPING = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "include"}
"""Another service's fields that would not change the reply there either."""
_DEFAULTS = {"n": 1, "parallel_tool_calls": True, "background": False}


def ignored_fields(exchange: Exchange) -> Iterator[Finding]:
    """Find the fields that this endpoint drops."""
    for name, value in endpoints.ignored_fields(exchange.path, exchange.payload).items():
        is_idle = name in _BOOKKEEPING or (name in _DEFAULTS and value == _DEFAULTS[name])
        is_empty = value in ("", [], {}) or endpoints.is_unset(name, value)
        if not (is_idle or is_empty):
            place = "" if exchange.path == endpoints.CHAT else f" on {exchange.path}"
            problem = f"Ollama ignores the field {quoted(name)}{place}"
            yield Finding("ignored-field", problem, _instead_of_field(name, exchange), name)


def _instead_of_field(name: str, exchange: Exchange) -> str:
    if name == "tool_choice":
        return _NO_CHOICE
    if exchange.is_openai:
        is_native = name in _OPTIONS or name in FIELDS
        otherwise = "Only /api/chat reads it." if is_native else "Correct it, or leave it out."
        return _IN_V1.get(name, otherwise)
    if name in _OPTIONS:
        return "Put it inside `options`."
    if exchange.path == endpoints.CHAT and name in _OTHER_SPELLINGS:
        return _OTHER_SPELLINGS[name]
    if exchange.path == "/api/generate" and name in ("tools", "messages"):
        return "Only /api/chat reads it."
    return "Check its spelling, or leave it out."


def bad_options(exchange: Exchange) -> Iterator[Finding]:
    """Find the options that Ollama does not know, and those of the wrong type."""
    for name, value in exchange.options.items():
        if value is None:
            continue
        if name not in _OPTIONS:
            fix = "Put it outside `options`." if name in FIELDS else _OTHER_SPELLINGS.get(name)
            problem = f"Ollama ignores the option {quoted(name)}"
            fix = fix or "Check its spelling, or leave it out."
            yield Finding("ignored-option", problem, fix, name)
        elif _kind_of(value) != _OPTIONS[name]:
            problem = f"The option {quoted(name)} has the wrong type, so Ollama answers an error."
            yield Finding("option-type", problem, f"Give {_OPTIONS[name]}.", name, is_refused=True)
        elif name == "num_ctx" and value <= 0:
            problem = "A `num_ctx` of zero or less leaves almost no window, and not the default."
            yield Finding("empty-window", problem, "Leave it out, or give a size such as 8192.")


def _kind_of(value: Any) -> str:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        return "a list of strings"
    return "something else"


def format_beside_tools(exchange: Exchange) -> Iterator[Finding]:
    """Find a grammar that leaves no room for a call. Our agents send both only to end the calls."""
    has_both = exchange.request.get("format") and exchange.request.get("tools")
    if has_both and not (exchange.is_ours or asks_for_call_as_text(exchange)):
        field = "The response format" if exchange.is_openai else "`format`"
        yield Finding(
            "format-beside-tools",
            f"{field} governs the whole reply, so the model cannot call any of the `tools`.",
            "Send the tools without it, and ask for the format in a request after the calls.",
        )


def asks_for_call_as_text(exchange: Exchange) -> bool:
    """Return whether `format` describes a call, which is how a client forces one."""
    format = jsonio.fields(exchange.request.get("format"))
    match format.get("anyOf") or [format]:
        case [{"properties": {"name": {"enum": [str(name), *_]} | {"const": str(name)}}}, *_]:
            return name in exchange.tools
    return False


def other_sampling(exchange: Exchange, other: Exchange) -> Iterator[Finding]:
    """Find the settings that `/v1` fills in for one request, where the other has the model's."""
    path = exchange.path
    for name in endpoints.SAMPLING_DEFAULTS.get(path, ()):
        is_unset = exchange.options.get(name) is None and other.options.get(name) is None
        if is_unset and name not in endpoints.SAMPLING_DEFAULTS.get(other.path, ()):
            yield Finding(
                "sampling-default",
                f"With no `{name}`, {path} uses 1.0, and the other side uses the model's own.",
                f"Give both the same `{name}`.",
                name,
            )


RULES = (ignored_fields, bad_options, format_beside_tools)
