"""The rules for a reply that comes with status 200, and that another client takes for an answer."""

import re
from collections.abc import Iterator
from typing import Any

from .._util import jsonio
from ..results import Json
from ..wire.reply import Reply
from .exchange import Exchange, Finding, quoted
from .fields import asks_for_call_as_text

_FEWEST_CALL_TOKENS = 5
_EXACT_INTEGERS = 2**53
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int, float),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_WITH_SOME_TOOL = {"tools": [{"function": {"name": "some_tool"}}]}
"""The parser takes a text for a call only if the request has offered a tool."""
_ASK_AGAIN = "Ask again at a low temperature, or use an `Agent`, which recovers from this."
_VALIDATE = "Check each call before it runs, and send what is wrong back as its result."


def unfinished(exchange: Exchange) -> Iterator[Finding]:
    """Find a reply that ended before the model did."""
    reply = exchange.reply
    if exchange.is_ours or reply is None or reply.status != 200:
        return
    if reply.refusal(""):
        problem = "The reply has status 200 and ends in an error, so it is no answer."
        yield Finding("late-error", problem, "Look for `error` in every line of a stream.")
    elif reply.fault():
        yield Finding(
            "not-done",
            "The reply has status 200 and never says that it is done. Ollama ends one like that "
            "when the model keeps repeating a token.",
            "Treat such a reply as a failure, and ask again with another prompt or temperature.",
        )
    elif reply.is_cut_off and not reply.calls and (loss := _loss_by_cut(exchange, reply)):
        limit = "the limit on its tokens" if exchange.is_openai else "`num_predict`"
        yield Finding(
            "cut-off",
            f"The reply was cut off by {limit} or by the window, {loss}.",
            "Raise that limit, and treat a reply that ends by `length` as a failure.",
        )


def _loss_by_cut(exchange: Exchange, reply: Reply) -> str | None:
    """Say what a cut has cost, unless it only shortened a text, as its client may have meant."""
    if exchange.tools:
        return "and Ollama drops a call that is not complete"
    if exchange.request.get("format"):
        return "so its JSON is not complete"
    if reply.thinking and not reply.text.strip():
        return "while the model was still thinking"
    return None


def lost_call(exchange: Exchange) -> Iterator[Finding]:
    """Find a call that the server swallowed, returned as text, or read as another."""
    reply = _whole_reply(exchange)
    # A response on its own has an empty request, which may have offered any tool.
    may_call = exchange.request.get("tools") or not exchange.payload
    if reply is None or not may_call or asks_for_call_as_text(exchange):
        return
    tokens = reply.usage.output_tokens
    if not (reply.calls or reply.text.strip()):
        if tokens >= _FEWEST_CALL_TOKENS or not tokens:
            cost = f", though the model wrote {tokens:,} tokens" if tokens else ""
            yield Finding(
                "swallowed-call",
                f"The reply is empty{cost}. Ollama swallows a call that names an unknown tool "
                "or has broken JSON.",
                "Check that the prompt names only tools that are offered. `logprobs: true` shows "
                "what the model wrote.",
            )
    elif reply.logprobs or (not reply.calls and re.search(r"[<\[{(]", reply.text)):
        yield from _misread(exchange, reply)


def _misread(exchange: Exchange, reply: Reply) -> Iterator[Finding]:
    """Compare what the server made of a reply with what an agent would."""
    # Imported here, since a `Client` seldom needs the parser, and starts faster without it.
    from ..calling.modes import read_recorded

    read = read_recorded(exchange.request if exchange.tools else _WITH_SOME_TOOL, reply)
    served = [call["function"]["name"] for call in reply.calls]
    if not read.is_malformed and [call.name for call in read.calls] == served:
        return
    was_only_in_tokens = reply.logprobs and read.text.strip() == reply.text.strip() and read.calls
    if exchange.request.get("format") and not (served or read.calls):
        return  # The grammar may have made it write that.
    if served or was_only_in_tokens:
        problem = "The model's tokens show other calls than Ollama's parser has returned."
        yield Finding("misread-call", problem, _ASK_AGAIN)
    else:
        what = f"a call to {quoted(read.calls[0].name)}" if read.calls else "an attempt at a call"
        yield Finding(
            "call-as-text",
            f"The reply holds {what} as text, and has no `tool_calls`, so a program takes it "
            "for the answer.",
            f"See with `explain` whether the model gets the tools. {_ASK_AGAIN}",
        )


def invalid_calls(exchange: Exchange) -> Iterator[Finding]:
    """Find the calls that do not fit their tools. Ollama does not check them."""
    reply = _whole_reply(exchange)
    if reply is None or not exchange.tools:
        return
    for call in reply.calls:
        name = call["function"]["name"]
        arguments = jsonio.fields(call["function"].get("arguments"))
        if name not in exchange.tools:
            problem = f"The model calls {quoted(name)}, which the request does not offer."
            yield Finding("unknown-tool", problem, _VALIDATE, name)
        elif flaw := _flaw(arguments, jsonio.fields(exchange.tools[name].get("parameters"))):
            problem = f"The call to {quoted(name)} {flaw}. Ollama does not enforce a tool's schema."
            yield Finding("invalid-arguments", problem, _VALIDATE, name)
        if _has_huge_integer(arguments):
            yield Finding(
                "rounded-number",
                f"The call to {quoted(name)} has an integer of 2^53 or more, which Ollama's "
                "parser may have rounded.",
                "Declare long ids as strings.",
                name,
            )


def _flaw(arguments: Json, parameters: Json) -> str | None:
    properties = jsonio.fields(parameters.get("properties"))
    required = parameters.get("required")
    if isinstance(required, list) and (missing := [n for n in required if str(n) not in arguments]):
        return f"lacks the required argument {quoted(missing[0])}"
    for name, value in arguments.items():
        schema = jsonio.fields(properties.get(name))
        if properties and name not in properties and not parameters.get("additionalProperties"):
            return f"has the argument {quoted(name)}, which is not declared"
        kind = str(schema.get("type"))
        if value is not None and not isinstance(value, _TYPES.get(kind, object)):
            return f"has a value for {quoted(name)} that is not of the type {kind}"
        choices = schema.get("enum")
        if value is not None and isinstance(choices, list) and value not in choices:
            return f"has a value for {quoted(name)} that is not among its choices"
    return None


def _has_huge_integer(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_huge_integer, value.values()))
    if isinstance(value, list):
        return any(map(_has_huge_integer, value))
    return isinstance(value, int) and abs(value) >= _EXACT_INTEGERS


def broken_format(exchange: Exchange) -> Iterator[Finding]:
    """Find a reply that `format` did not govern, or whose number its grammar ended."""
    reply = _whole_reply(exchange)
    if reply is None or not exchange.request.get("format"):
        return
    if exchange.tools or not reply.text.strip():  # The parser may have taken a part of the text.
        return
    try:
        jsonio.decode(reply.text)
    except ValueError:
        yield Finding(
            "ignored-format",
            "The reply is not JSON, though the request has a format. The cloud and MLX ignore "
            "it, and so do some thinking models with `think: false`.",
            "Leave `think` out or use a local GGUF model, and validate the reply.",
        )
        return
    if re.search(r"[:,\[]\s*-?\d{16}\s*[,\]}]", re.sub(r'"(?:[^"\\]|\\.)*"', "", reply.text)):
        problem = "The reply has an integer of 16 digits, where the grammar ends a longer one."
        yield Finding("cut-number", problem, "Declare long ids as strings.")


def _whole_reply(exchange: Exchange) -> Reply | None:
    """Return another client's reply, if the model ended it by itself."""
    reply = exchange.answer
    if exchange.is_ours or reply is None or reply.last.get("done_reason", "stop") != "stop":
        return None
    return reply


RULES = (unfinished, lost_call, invalid_calls, broken_format)
