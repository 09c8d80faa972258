"""Call tools as Ollama intends: with a `tools` array, whose calls the server's parser reads."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._util import jsonio
from ..quirks.model import adapt, tool_entries, unpacked
from ..quirks.reasoning import REASONING_TAGS
from ..results import Json
from ..tools.schema import for_grammar, object_with
from ..tools.tool import Tool
from ..wire import messages as wire
from ..wire.messages import Message
from ..wire.reply import Reply
from . import recovery
from .protocol import Draft, Expected, ParsedReply, Situation, TextFilter, schemas_of
from .text_calls import may_be_calls

ASK_FOR_ANSWER = "Answer in plain words, without calling a function."
REPEATS_A_CALL = "The model repeats a call, so it is asked to answer without tools."
_IMAGES = "These are the images in the results above, in order. Go on with my request."
_LONGEST_WRAPPING = 200


class NativeCalling:
    """The `Calling` that sends a `tools` array, with the model's template worked around."""

    def expect(self, situation: Situation) -> Expected:
        is_typed = situation.phase.demands == "typed answer"
        return Expected(
            {} if is_typed else schemas_of(situation.toolbox),
            is_typed=is_typed,
            withholds_writes=situation.is_stuck and can_write(situation),
            end_of_thinking=situation.info.end_of_thinking,
            has_parser=situation.info.has_parser,
        )

    def draft(self, situation: Situation) -> Draft:
        tools = list(situation.toolbox.values()) if _lists_tools(situation) else []
        must_stop_calling = situation.phase.allows == "any" and situation.toolbox and not tools
        messages = situation.messages
        if must_stop_calling:  # Leaving the tools out is not enough: a model imitates its calls.
            messages = [*messages, wire.user(ASK_FOR_ANSWER)]
        messages = _with_images_apart(messages)
        if situation.info.is_jinja:
            messages = alternating(messages, apart=situation.question)
        template = situation.info.template if situation.adapts else None
        adjustments: list[str] = []
        if template:
            messages, adjustments = adapt(template, messages, tools)
        if must_stop_calling:
            adjustments.append(REPEATS_A_CALL)
        entries = tool_entries(template, tools) or None
        return Draft(messages, entries, demanded_format(situation), adjustments)

    def text_filter(self, expected: Expected) -> TextFilter:
        return _HoldingFilter(expected.tools)

    def read(self, reply: Reply, expected: Expected) -> ParsedReply:
        is_stray = not (reply.calls or expected.is_constrained)
        return recovery.parse(reply, expected)._replace(is_stray=is_stray)

    def recognise(self, request: Json) -> Expected | None:
        functions = map(unpacked, wire.functions_of(request))
        tools = {str(each.get("name")): jsonio.fields(each.get("parameters")) for each in functions}
        return Expected(tools)

    def result_in(self, message: Json) -> str | None:
        if message.get("role") != "tool":
            return None
        # On a Jinja template, our own words have joined the result.
        content = str(message.get("content"))
        return content.removesuffix(f"\n\n{ASK_FOR_ANSWER}").removesuffix(f"\n\n{_IMAGES}")


def can_write(situation: Situation) -> bool:
    """Return whether a write could run now, if the model asked for one."""
    return any(tool.may_write for tool in situation.allowed)


def demanded_format(situation: Situation) -> Json | str | None:
    """Return the `format` that forces a native call or the typed answer, if the phase wants one."""
    if situation.phase.demands == "call":
        return _call_format(situation.allowed, situation.info.sorts_format)
    if situation.phase.demands == "typed answer" and situation.schema:
        return situation.schema.format
    return None


def _call_format(tools: Iterable[Tool[..., Any]], is_sorted: bool) -> Json:
    # The model must write the name first, also where the server sorts the properties.
    key = "parameters" if is_sorted else "arguments"
    calls = []
    for tool in tools:
        arguments = for_grammar(tool.inlined | {"type": "object"})
        calls.append(object_with(name={"enum": [tool.name]}, **{key: arguments}))
    return calls[0] if len(calls) == 1 else {"anyOf": calls}


def _lists_tools(situation: Situation) -> bool:
    rule, info = situation.phase.lists_tools, situation.info
    if rule == "if cached":
        # Where a template moves the tools to the end, they save no time and invite a call.
        moves_tools = situation.adapts and info.template and info.template.moves_tools
        return info.keeps_tools and situation.offers_tools and not moves_tools
    if rule == "unless stuck":
        return not situation.is_stuck
    return rule == "always"


def _with_images_apart(conversation: list[Message]) -> list[Message]:
    """Move results' images to a user message: some renderers show none in a `tool` message."""
    if not any("images" in message and message["role"] == "tool" for message in conversation):
        return conversation
    messages: list[Message] = []
    for message, results in wire.rounds(conversation):
        copies = [result.copy() for result in results]
        images = [image for result in copies for image in result.pop("images", None) or ()]
        messages += [message, *copies]
        if images:
            messages.append({"role": "user", "content": _IMAGES, "images": images})
    return messages


def alternating(conversation: list[Message], apart: Message | None = None) -> list[Message]:
    """Join each user message to a user message or result before it, except the one kept `apart`.

    Some Jinja templates refuse a conversation unless its user and assistant turns alternate.
    """
    messages: list[Message] = []
    for message in conversation:
        follows_input = messages and messages[-1]["role"] in ("user", "tool")
        if message["role"] != "user" or message is apart or not follows_input:
            messages.append(message)
            continue
        before = messages[-1]
        messages[-1] = wire.with_content(before, f"{before['content']}\n\n{message['content']}")
        if images := message.get("images"):
            messages[-1]["images"] = [*(before.get("images") or ()), *images]
    return messages


class _HoldingFilter:
    """Holds back text for as long as it may be a call or leaked reasoning."""

    def __init__(self, tools: Mapping[str, Json]) -> None:
        self._tools = tools
        self._held: str | None = ""
        """None while nothing is in doubt."""
        self._is_at_start = True

    def take(self, piece: str) -> str:
        shown = ""
        if self._held is None:
            if "<" not in piece:  # Past the start, only a tag can begin something to hold.
                return piece
            at = piece.index("<")
            shown = piece[:at]
            piece = piece[at:]
            self._held = ""
        if len(self._held) > _LONGEST_WRAPPING:  # It is held to the end.
            return ""
        self._held = held = self._held + piece
        if self._is_at_start and _may_open_reasoning(held.lstrip()):
            return ""
        if self._tools and may_be_calls(held, self._tools):
            return shown
        if self._is_at_start:
            held = held.lstrip("\r\n")
        self._held = None
        self._is_at_start = False
        return shown + held


def _may_open_reasoning(start: str) -> bool:
    return any(start.startswith(tag) or tag.startswith(start) for tag in REASONING_TAGS)
