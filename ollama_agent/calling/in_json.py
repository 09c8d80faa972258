"""Call tools with no `tools` array: the system text lists them, and `format` allows only a call
or the answer.

The model then needs no training for tools, and neither a template nor a parser can lose a call.
Only requests take this form. A run's conversation is the same as in native mode.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._util import jsonio
from .._util.secrets import Secrets
from ..quirks.model import ModelInfo, calls_natively
from ..quirks.reasoning import split_reasoning
from ..results import Json
from ..tools.calls import CallState, shortened
from ..tools.schema import for_grammar, for_model, object_with
from ..tools.tool import Tool
from ..wire import messages as wire
from ..wire.messages import Message
from ..wire.reply import Reply
from . import example
from .native import REPEATS_A_CALL, NativeCalling, alternating, can_write, demanded_format
from .protocol import Draft, Expected, LastRound, ParsedReply, Situation, TextFilter, schemas_of
from .recovery import all_thinking

_INSTRUCTIONS = """\
These functions look up or change the user's data:
%s

Never guess an id: look it up first.
If no function is needed, write {"reply":%s}"""
_HOW_TO_CALL = '\nTo call a function, write {"function":NAME,"parameters":{...}}'
"""Stands in for the worked example."""
_PLACEHOLDER = "ANSWER"
"""Stands for the answer in the text above. A weak model copies it."""
_RESULT = "Result of {name}: "
BEFORE_QUESTION = "My request: "
"""Stands before the user's question wherever the loop repeats it."""
_NEXT: dict[LastRound, str] = {
    "usual": "If all of it is done, reply. Otherwise call the next function.",
    "failed": (
        "That call failed. Look up the right value with another function, "
        "or reply that there is none."
    ),
    "looked again": "Do not repeat the failed call. Use the id from this result in your next call.",
}
"""Follows a result and the repeated question. Only the latest result has an unusual one."""
_AROUND_RESULT = rf"(?s)Result of \S+: (.*)\n\n{BEFORE_QUESTION}"
"""Finds a result between the two texts above."""
_LONGEST_QUESTION = 500
_MOST_GRAMMAR = 16_000
"""Before 0.30, Ollama cuts a grammar off at as little as 32 kB, and its runner then crashes."""

_OPENING = r'\s*(?:```(?:json)?\s*)?\{\s*"%s"\s*:\s*'
_CLOSING = r"\s*\}\s*(?:```\s*)?\Z"
_WHOLE_CHARACTERS = r'(?i)(?:[^"\\]|\\[^u]|\\u(?!d[89ab])\w{4}|\\u\w{4}\\u\w{4})*+'


class JsonCalling(NativeCalling):
    """The `Calling` that needs no `tools` array. Where no tool is offered, it reads natively."""

    def expect(self, situation: Situation) -> Expected:
        expected = super().expect(situation)
        if not situation.offers_tools:
            return expected
        return expected._replace(
            tools=schemas_of(situation.toolbox),
            is_constrained=True,
            is_typed=situation.schema is not None,
            withholds_writes=situation.has_repeated and can_write(situation),
            shows_example=situation.wants_example,
        )

    def draft(self, situation: Situation) -> Draft:
        if not situation.offers_tools:  # The history may hold calls all the same.
            return Draft(as_plain_chat(situation, ""), format=demanded_format(situation))
        typed = None
        if situation.schema:
            typed = situation.schema.inlined or {"type": "object"}
        # The messages are the same in every phase, which keeps the prompt cache.
        messages = as_plain_chat(situation, instructions(situation, typed))
        tools, may_answer = _choices(situation)
        format = reply_format(tools, (typed or {"type": "string"}) if may_answer else None)
        adjustments = []
        if situation.is_automatic and not calls_natively(situation.info, situation.adapts):
            adjustments.append(why_json(situation.info))
        if situation.is_stuck and not tools:
            adjustments.append(REPEATS_A_CALL)
        return Draft(messages, format=format, adjustments=adjustments)

    def text_filter(self, expected: Expected) -> TextFilter:
        if expected.is_constrained:
            return AnswerStream(expected.is_typed)
        return super().text_filter(expected)

    def read(self, reply: Reply, expected: Expected) -> ParsedReply:
        leaked, text = split_reasoning(reply.text, expected.end_of_thinking)
        if reply.calls or not expected.is_constrained:
            return super().read(reply, expected)
        # A server that ignores `format` lets the model put words before its reply.
        words = re.match(r'[^{]*(?=\{\s*"reply")', text)
        answer, calls = read(text[words.end() :] if words else text, expected.is_typed)
        thinking = all_thinking(reply, leaked)
        if calls or answer not in (None, _PLACEHOLDER):
            return ParsedReply(answer or "", thinking, calls)
        # It also lets the model write calls in other ways, which the native reading knows.
        native = super().read(reply, expected)
        has_begun = re.match(_OPENING % "(?:function|reply)", text)
        if native.calls or not (has_begun or answer):
            return native
        return ParsedReply("", thinking, is_malformed=True)

    def recognise(self, request: Json) -> Expected | None:
        tools = _tools_in(jsonio.fields(request.get("format")))
        if tools is None:
            return None
        native = super().recognise(request)
        return Expected(tools or (native.tools if native else {}), is_constrained=True)

    def result_in(self, message: Json) -> str | None:
        found = re.match(_AROUND_RESULT, str(message.get("content")))
        return found[1] if found else None


def why_json(info: ModelInfo) -> str:
    """Say why a model whose agent leaves the choice to us calls in JSON."""
    return f"Tools are called as JSON, under a grammar: {info.obstacle}."


def _choices(situation: Situation) -> tuple[list[Tool[..., Any]], bool]:
    """Return the tools that the grammar allows, and whether it allows the answer."""
    if situation.phase.allows != "any":
        return situation.allowed, situation.phase.demands != "call"
    if situation.is_last_step:  # A final tool needs no step after it.
        return [tool for tool in situation.allowed if tool.final], True
    if situation.is_stuck:
        return [], True
    if situation.look_ups:
        return situation.look_ups, False
    if situation.has_repeated:  # A small model that has lost its way wanders into a write.
        return [tool for tool in situation.allowed if not tool.may_write], True
    return situation.allowed, True


def instructions(situation: Situation, answer: Json | None) -> str:
    """Return the text that lists the tools, and shows how to call and how to give `answer`."""
    # The grammar cannot go back to a property, so the list must have the server's order.
    in_order = _with_sorted_keys if situation.info.sorts_format else dict
    listed = (
        f"{tool.name}({_fields(in_order(tool.definition['parameters']))}): {tool.description}"
        for tool in situation.toolbox.values()
    )
    form = _PLACEHOLDER
    if answer:
        as_field = for_model({"properties": {"reply": in_order(answer)}})
        form = _described(as_field["properties"]["reply"])
    text = _INSTRUCTIONS % ("\n".join(listed), form)
    return text if situation.wants_example else text + _HOW_TO_CALL


def _with_sorted_keys(schema: Json) -> Json:
    return jsonio.fields(jsonio.decode(jsonio.canonical(schema)))


def _fields(schema: Json) -> str:
    return ", ".join(
        f"{name}{'' if name in schema.get('required', ()) else '?'}: {_described(each)}"
        for name, each in jsonio.fields(schema.get("properties")).items()
    )


def _described(schema: Json) -> str:
    description = schema.get("description")
    return f"{_type(schema)} ({description})" if description else _type(schema)


def _type(schema: Json) -> str:
    if "enum" in schema:
        return " | ".join(map(jsonio.compact, schema["enum"]))
    if schema.get("properties"):
        return f"{{{_fields(schema)}}}"
    if "anyOf" in schema:
        return " | ".join(map(_described, schema["anyOf"]))
    if items := jsonio.fields(schema.get("items")):
        return f"list[{_described(items)}]"
    kind = schema.get("type", "any")
    return kind if isinstance(kind, str) else " | ".join(kind)


def as_plain_chat(situation: Situation, listing: str) -> list[Message]:
    """Rewrite calls as the assistant's text and results as the user's, and add `listing`."""
    is_typed = bool(situation.schema and situation.schema.source)
    turns = [message for message in situation.messages if message["role"] != "system"]
    if listing and situation.wants_example:
        turns[:0] = example.MESSAGES
    grouped = wire.rounds(turns)
    chat: list[Message] = []
    question, is_this_run = "", False
    for at, (message, results) in enumerate(grouped):
        if message.get("tool_calls"):
            following = grouped[at + 1][0] if at + 1 < len(grouped) else None
            # If an earlier run stopped here, repeating its question would take it up again.
            is_abandoned = following and following["role"] == "user" and not is_this_run
            repeated = question if listing and not is_abandoned else ""
            ending: LastRound = "usual" if following else situation.last_round
            chat += _round_as_text(message, results, repeated, ending)
        elif message["role"] == "assistant":
            text = message.get("content") or ""
            if listing:
                text = _answer_as_text(text, is_typed and is_this_run)
            chat.append(wire.assistant(text))
        else:
            chat.append({**message, "role": "user"})
            if not is_this_run:  # Later user messages are our own corrections.
                question = quoted(message, situation.secrets)
                is_this_run = message is situation.question
    return _with_system_text(alternating(chat), situation, listing)


def _round_as_text(
    reply: Message, results: list[Message], question: str, ending: LastRound
) -> list[Message]:
    """Return each call as a turn of its own, and then its result with the `question`, if given."""
    calls = reply["tool_calls"]
    answered = sorted(wire.by_call(calls, results).items())[: len(calls)]
    chat: list[Message] = []
    for at, result in answered:
        function = calls[at]["function"]
        call = {"function": function["name"], "parameters": function.get("arguments") or {}}
        text = _RESULT.format(name=function["name"]) + result["content"]
        if question:
            advice = _NEXT[ending if at == len(calls) - 1 else "usual"]
            text += f"\n\n{BEFORE_QUESTION}{question}\n{advice}"
        told = wire.user(text)
        if images := result.get("images"):
            told["images"] = images
        chat += [wire.assistant(jsonio.compact(call)), told]
    if chat and (words := reply.get("content")):
        chat[0]["content"] = f"{words}\n{chat[0]['content']}"
    return chat


def _answer_as_text(answer: str, is_typed: bool) -> str:
    """Wrap an earlier answer as the model writes one. A typed answer is JSON already."""
    if not (is_typed and jsonio.is_json(answer)):
        answer = jsonio.compact(answer)
    return '{"reply":' + answer + "}"


def _with_system_text(chat: list[Message], situation: Situation, listing: str) -> list[Message]:
    """Put the system text first. If the template shows none, the first question carries it."""
    said = [message["content"] for message in situation.messages if message["role"] == "system"]
    if listing and not said:
        said = [situation.info.system]
    system = "\n\n".join(filter(None, [*said, listing]))
    if not system:
        return chat
    template = situation.info.template
    if not (situation.adapts and template and "system text" in template.lost):
        return [wire.system(system), *chat]
    at = next(at for at, message in enumerate(chat) if message["role"] == "user")
    chat[at] = wire.with_content(chat[at], f"{system}\n\n{chat[at]['content']}")
    return chat


def quoted(question: Message, secrets: Secrets) -> str:
    """Return as much of a question as is repeated to the model."""
    text = question.get("content") or ""
    if len(text) <= _LONGEST_QUESTION:
        return text
    # With a secret's name in it, the cut falls at the same place whatever today's value is.
    return shortened(secrets.hide(text), _LONGEST_QUESTION)


def reply_format(tools: Sequence[Tool[..., Any]], answer: Json | None) -> Json:
    """Return a `format` that allows a call to one of `tools`, or an answer with this schema."""
    schemas = [for_grammar(tool.inlined | {"type": "object"}) for tool in tools]
    if answer is not None:
        schemas.append(for_grammar(answer))
    # The largest are left open, as any value of their type. They are validated all the same.
    size = 0
    for own, at in sorted((_grammar_size(each), at) for at, each in enumerate(schemas)):
        size += own
        if size > _MOST_GRAMMAR:
            schemas[at] = for_grammar({"type": schemas[at].get("type", [])})
    # The keys are in alphabetical order, since some servers sort them.
    named = zip(tools, schemas, strict=False)
    forms = [object_with(function={"enum": [tool.name]}, parameters=each) for tool, each in named]
    if answer is not None:
        forms.append(object_with(reply=schemas[-1]))
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _grammar_size(schema: Json, path: int = 30) -> int:
    """Estimate a schema's bytes in the grammar, which names its rules after their paths."""
    inner = [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]
    parts = [*jsonio.fields(schema.get("properties")).items(), *(("item", each) for each in inner)]
    sizes = (
        8 * (path + len(name)) + _grammar_size(each, path + len(name) + 1) for name, each in parts
    )
    bounds = 500 * len(schema.keys() & {"minimum", "maximum"})
    return 2 * len(json.dumps(schema.get("enum", ""))) + bounds + sum(sizes)


def _tools_in(format: Json) -> dict[str, Json] | None:
    """Return the parameters of each tool that a `format` allows, if `reply_format` made it."""
    tools = {}
    for option in wire.objects(format.get("anyOf")) or [format]:
        match option.get("properties"):
            case {"function": {"enum": [str(name)]}, "parameters": dict(parameters)}:
                tools[name] = parameters
            case {"reply": _, **others} if not others:
                pass
            case _:
                return None
    return tools


def read(text: str, is_typed: bool) -> tuple[str | None, list[CallState]]:
    """Return a reply's answer, or its call. One that cannot be read has neither."""
    with suppress(ValueError):
        if found := re.match(rf"(?s){_OPENING % 'reply'}(.*\S){_CLOSING}", text):
            value = jsonio.decode(found[1])
            # A typed answer keeps the model's own spelling, since a float would round it.
            answer = value if isinstance(value, str) and not is_typed else found[1]
            return answer, []
        if not re.match(_OPENING % "function", text):  # Among words, a call may be only quoted.
            return None, []
        match jsonio.decode(text[text.index("{") : text.rindex("}") + 1]):
            case {"function": str(name), **rest} if rest.keys() <= {"parameters"}:
                return None, [CallState(name, rest.get("parameters", {}))]
    return None, []


class AnswerStream:
    """Takes a reply piece by piece, and gives the text of its answer as that arrives."""

    def __init__(self, is_typed: bool) -> None:
        self._is_typed = is_typed
        self._has_begun = False
        self._rest = ""

    def take(self, piece: str) -> str:
        """Return the new text. What is never returned is known once the reply has been read."""
        if len(self._rest) > 200 and not self._has_begun:
            return ""
        self._rest += piece
        if not self._has_begun:
            opening = re.match(
                _OPENING % "reply" + (r"(?=\S)" if self._is_typed else '"'), self._rest
            )
            if not opening:
                return ""
            self._has_begun, self._rest = True, self._rest[opening.end() :]
        ready = self._rest.rstrip("}` \t\r\n")
        if not self._is_typed:
            ready = re.match(_WHOLE_CHARACTERS, self._rest)[0]  # type: ignore[index]
        self._rest = self._rest[len(ready) :]
        try:
            return ready if self._is_typed else jsonio.decode(f'"{ready}"')
        except ValueError:  # Only a server that ignores `format` sends such a string.
            self._rest = '"'
            return ""
