"""The rules for a conversation: the shape of its messages, and the order of calls and results."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from .._util.jsonio import fields
from ..formats.endpoints import CHAT, has_object_arguments
from ..results import Json
from ..wire.messages import OUR_KEYS, ROLES, objects
from .exchange import Exchange, Finding, folded, quoted

_READ = {"role", "content", "thinking", "images", "tool_calls", "tool_name", "tool_call_id"}
_KNOWN = _READ | OUR_KEYS | {"name", "id", "type", "refusal"}
_ARGUMENT_KEYS = ("args", "parameters", "input", "params")
_CONTROL_TOKEN = (
    r"<\|(?:im_start|im_end|eot_id|start_header_id|start_of_role|end_of_text|endoftext)\|>"
)
_SEND_REPLY_BACK = "Append the reply's whole `message`, with its `tool_calls`, before the results."


def message_shapes(exchange: Exchange) -> Iterator[Finding]:
    """Find the parts of a message that Ollama drops or refuses."""
    is_native = exchange.path == CHAT
    for at, given in enumerate(exchange.messages):
        message = given
        if not _KNOWN.issuperset(given):
            message = _as_written(given)
            yield from _stray_keys(message, at)
        role = message.get("role")
        content = message.get("content")
        if role not in ROLES and str(role).lower() not in ROLES:
            yield Finding(
                "unknown-role",
                f"Most chat templates skip messages[{at}], whose role is {quoted(role)}.",
                f"Use one of {', '.join(ROLES)}.",
                str(role),
            )
        if isinstance(content, str):
            if role == "tool" and "<|" in content and re.search(_CONTROL_TOKEN, content):
                yield Finding(
                    "control-token",
                    f"The result in messages[{at}] holds a chat template's control token. Ollama "
                    "does not escape it, so the result can pass for a turn of the user's.",
                    "Remove such tokens from results.",
                )
        elif content is not None and is_native:
            yield Finding(
                "content-not-text",
                f"The `content` of messages[{at}] is not a string, so Ollama answers 400.",
                "Give a result as JSON text, join text parts, and put pictures in `images`.",
                is_refused=True,
            )
        if "tool_calls" in message:
            for call in objects(message["tool_calls"]):
                yield from _call_shape(call, at, is_native)
    if exchange.path == "/v1/chat/completions" and has_object_arguments(exchange.payload):
        yield Finding(
            "arguments-not-text",
            f"A call's `arguments` are an object, so {exchange.path} answers 400.",
            "Give them as JSON text.",
            is_refused=True,
        )


def _as_written(message: Json) -> Json:
    """Return a message with the keys that converting it has set aside, as Ollama spells them."""
    written = {**fields(message.get("ignored")), **message}
    written.pop("ignored", None)
    return {key.lower() if key.lower() in _READ else key: item for key, item in written.items()}


def _stray_keys(message: Json, at: int) -> Iterator[Finding]:
    says_nothing = not any(map(message.get, ("content", "tool_calls", "images", "thinking")))
    for key, value in message.items():
        if key in _KNOWN or not value:
            continue
        ignored = f"Ollama ignores {quoted(key)} in messages[{at}]"
        if _holds_calls(value) and not message.get("tool_calls"):
            problem = f"{ignored}, so the model never sees that it made those calls."
            yield Finding("misnamed-calls", problem, "Give them as `tool_calls`.", key)
        elif says_nothing and isinstance(value, str | list | dict):
            problem = f"{ignored}, so the model gets an empty message."
            yield Finding("misnamed-content", problem, "Give the text as `content`.", key)


def _holds_calls(value: Any) -> bool:
    call = folded(value[0] if isinstance(value, list) and value else value)
    has_arguments = any(key in call for key in ("arguments", *_ARGUMENT_KEYS))
    return "function" in call or ("name" in call and has_arguments)


def _call_shape(call: Json, at: int, is_native: bool) -> Iterator[Finding]:
    function = call.get("function") or folded(call).get("function")
    if not isinstance(function, dict):
        yield Finding(
            "call-without-wrapper",
            f"A call in messages[{at}] has no `function` wrapper, so the model sees that it "
            "called a tool with no name.",
            'Write {"function": {"name": ..., "arguments": ...}}.',
        )
    elif isinstance(function.get("arguments"), str) and is_native:
        yield Finding(
            "arguments-as-text",
            f"The `arguments` of a call in messages[{at}] are a string, so Ollama answers 400.",
            "Give them as an object: only /v1 takes JSON text.",
            is_refused=True,
        )
    elif "arguments" not in function:
        for key in filter(function.get, _ARGUMENT_KEYS):
            problem = f"Ollama ignores a call's `{key}` in messages[{at}], so it has no arguments."
            yield Finding("misnamed-arguments", problem, "Give them as `arguments`.", key)


def message_order(exchange: Exchange) -> Iterator[Finding]:
    """Find results without calls, calls without results, and calls that merging loses."""
    messages = exchange.messages
    at = 0
    while at < len(messages):
        message = messages[at]
        has_calls = message.get("tool_calls")
        end = at + 1
        while end < len(messages) and messages[end].get("role") == "tool":
            end += 1
        if message.get("role") == "tool":  # Only the first message can be this.
            yield _result_without_call(at)
        elif has_calls:
            yield from _round(messages, at, end)
        elif end > at + 1 and not any(map(_holds_calls, _as_written(message).values())):
            yield _result_without_call(at + 1)
        at = end


def _round(messages: Sequence[Json], at: int, end: int) -> Iterator[Finding]:
    """Check the message at `at`, which makes calls, and its results, which go up to `end`."""
    calls = objects(messages[at]["tool_calls"])
    results = messages[at + 1 : end]
    if at > 0 and messages[at - 1].get("role") == "assistant":
        yield Finding(
            "merged-calls",
            f"messages[{at}] follows another of the assistant's. For most models Ollama merges "
            "the two, and drops the second one's calls.",
            "Send a reply's text and all its calls as one message.",
        )
        return
    # A result under a role such as `function` has a finding of its own.
    has_known_next = end == len(messages) or messages[end].get("role") in ROLES
    is_merged_next = not results and end < len(messages) and messages[end].get("tool_calls")
    if len(results) > len(calls):
        yield _result_without_call(at + 1 + len(calls))
    elif len(results) < len(calls) and has_known_next and not is_merged_next:
        yield Finding(
            "call-without-result",
            f"messages[{at}] makes more calls ({len(calls)}) than results follow it "
            f"({len(results)}), so the model may call again or make a result up.",
            "Follow it with one `tool` message for each call, in their order.",
        )
    elif len(calls) > 1:
        asked = [str(call.get("id")) for call in calls]
        answered = [str(result.get("tool_call_id")) for result in results]
        if asked != answered and sorted(asked) == sorted(answered):
            yield Finding(
                "results-out-of-order",
                f"The results after messages[{at}] are not in the order of its calls. Most "
                "templates ignore ids, so the model takes each for another call's.",
                "Send them in the order of the calls.",
            )


def _result_without_call(at: int) -> Finding:
    return Finding(
        "result-without-call",
        f"messages[{at}] is a tool's result with no call before it, so the model never sees "
        "that it called, and may call again.",
        _SEND_REPLY_BACK,
    )


RULES = (message_shapes, message_order)
