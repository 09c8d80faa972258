"""Call tools with no `tools` array: the system text lists them, and `format` allows only a call
or the answer.

The model then needs no training for tools, and neither a template nor a parser can lose a call.
Only requests take this form. A run's conversation is the same as in native mode.
"""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._util import jsonio
from .._util.secrets import Secrets
from ..results import Json
from ..tools.calls import CallState, shortened
from ..tools.schema import for_grammar, for_model
from ..wire import messages as wire
from ..wire.messages import Message

if TYPE_CHECKING:
    from ..tools.tool import Tool

_FORMS = """\
You know nothing about the user's data. You have these functions to look it up or change it:
%s

To call a function, write {"function": NAME, "parameters": {...}}
When you have the results, or no function fits, write {"reply": %s}
Never guess an id: look it up first."""
_RESULT = "Result of {name}: "
_NEXT = """

My request: {question}
If a part of it is not done, call the next function. Otherwise reply."""
_LONGEST_QUESTION = 500
_MOST_GRAMMAR = 16_000
"""Before 0.30, Ollama cuts a grammar off at as little as 32 kB, and its runner then crashes."""

_OPENING = r'\s*(?:```(?:json)?\s*)?\{\s*"%s"\s*:\s*'
_CLOSING = r"\s*\}\s*(?:```\s*)?\Z"
_WHOLE_CHARACTERS = r'(?i)(?:[^"\\]|\\[^u]|\\u(?!d[89ab])\w{4}|\\u\w{4}\\u\w{4})*+'


def instructions(tools: Iterable["Tool[..., Any]"], answer: Json | None) -> str:
    """Return the text that lists the tools, and shows how to call and how to give `answer`."""
    listed = (f"{t.name}({_fields(t.definition['parameters'])}): {t.description}" for t in tools)
    typed = answer and for_model({"properties": {"reply": answer}})["properties"]["reply"]
    return _FORMS % ("\n".join(listed), _described(typed) if typed else "ANSWER")


def _fields(schema: Json) -> str:
    return ", ".join(
        f"{name}{'' if name in schema.get('required', ()) else '?'}: {_described(each)}"
        for name, each in jsonio.fields(schema.get("properties")).items()
    )


def _described(schema: Json) -> str:
    description = schema.get("description")
    return f"{_type(schema)} /* {description} */" if description else _type(schema)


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


def as_plain_chat(
    messages: Sequence[Message],
    asked: Message,
    listing: str,
    is_typed: bool,
    has_system: bool,
    secrets: Secrets,
) -> list[Message]:
    """Rewrite calls as the assistant's text and results as the user's, and add `listing`.

    `asked` is the run's question: user messages after it are our own corrections. Without
    `has_system`, the template shows no system text, so the first question carries it.
    """
    said = [message["content"] for message in messages if message["role"] == "system"]
    chat, question, is_this_run = list[Message](), "", False
    for message, results in wire.rounds(m for m in messages if m["role"] != "system"):
        text = message.get("content") or ""
        if calls := message.get("tool_calls"):
            for at, result in sorted(wire.by_call(calls, results).items())[: len(calls)]:
                chat += _exchange(calls[at]["function"], result, question if listing else "")
        elif message["role"] == "assistant":
            answer = text if is_typed and is_this_run else json.dumps(text, ensure_ascii=False)
            chat.append(wire.assistant(f'{{"reply": {answer}}}' if listing else text))
        else:
            chat.append({**message, "role": "user"})
            question = question if is_this_run else quoted(message, secrets)
            is_this_run |= message is asked
    if system := "\n\n".join(filter(None, [*said, listing])):
        if has_system:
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


def _exchange(function: wire.Function, result: Message, question: str) -> list[Message]:
    call = {"function": function["name"], "parameters": function.get("arguments") or {}}
    text = _RESULT.format(name=function["name"]) + result["content"]
    told = wire.user(text + _NEXT.format(question=question) if question else text)
    if images := result.get("images"):
        told["images"] = images
    return [wire.assistant(json.dumps(call, ensure_ascii=False)), told]


def result_in(text: str) -> str | None:
    """Return the result that a user message of `as_plain_chat` carries, if it carries one."""
    before, after = (re.escape(each.partition("{")[0]) for each in (_RESULT, _NEXT))
    found = re.match(rf"(?s){before}\S+: (.*){after}", text)
    return found[1] if found else None


def reply_format(tools: Sequence["Tool[..., Any]"], answer: Json | None) -> Json:
    """Return a `format` that allows a call to one of `tools`, or an answer with this schema."""
    schemas = [for_grammar(tool.inlined | {"type": "object"}) for tool in tools]
    schemas += [] if answer is None else [for_grammar(answer)]
    # The largest are left open, as any value of their type. They are validated all the same.
    size = 0
    for own, at in sorted((_grammar_size(each), at) for at, each in enumerate(schemas)):
        if (size := size + own) > _MOST_GRAMMAR:
            schemas[at] = for_grammar({"type": schemas[at].get("type", [])})
    # The keys are in alphabetical order, since some servers sort them.
    named = zip(tools, schemas, strict=False)
    forms = [form(function={"enum": [tool.name]}, parameters=each) for tool, each in named]
    forms += [] if answer is None else [form(reply=schemas[-1])]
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


def form(**properties: Json) -> Json:
    """Return the schema of an object that has just these properties."""
    return {"type": "object", "properties": properties, "required": list(properties)}


def offered(request: Json) -> dict[str, Json] | None:
    """Return the parameters of each tool that a recorded request allows, if it is in this form."""
    format, tools = jsonio.fields(request.get("format")), {}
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
            return value if isinstance(value, str) and not is_typed else found[1], []
        match jsonio.decode(text[text.index("{") : text.rindex("}") + 1]):
            case {"function": str(name), **rest} if rest.keys() <= {"parameters"}:
                return None, [CallState(name, rest.get("parameters", {}))]
    return None, []


def is_begun(text: str) -> bool:
    """Whether a text begins as a call or an answer of this form does."""
    return bool(re.match(_OPENING % "(?:function|reply)", text))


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
