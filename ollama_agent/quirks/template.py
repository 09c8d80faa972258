"""Learn what a model's template loses by having the server render it, and work around it."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from .._util.effects import Effects
from .._util.jsonio import compact, decode
from ..results import Json
from ..tools.schema import as_served
from ..tools.tool import Tool
from ..wire import messages as wire
from ..wire.messages import Message

Render = Callable[[list[Message], list[Json]], Effects[str]]
"""Messages and tools in, the prompt out."""

_SYSTEM, _USER, _TEXT, _CALL = "PROBE_SYSTEM", "PROBE_USER", "PROBE_TEXT", "probe_call"
_QUESTION = [wire.system(_SYSTEM), wire.user(_USER)]
_TOOL: Json = {
    "name": "probe_tool",
    "description": "Does nothing.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string"}}},
}


@dataclass(frozen=True)
class Template:
    tools: Literal["readable", "garbled", "missing"] = "readable"
    hides_calls: bool = False
    """Text in an assistant turn hides that turn's calls."""
    forgets_tools: bool = False
    """The tools vanish after a tool result."""
    forgotten: str = ""
    """The very text that vanishes, if it stands next to a message that can carry it."""
    forgotten_by: Literal["system", "user"] = "system"
    default_system: str = ""
    """What the model is told when we send no system message, which ours would displace."""


def learn(render: Render) -> Effects[Template]:
    tools = [{"type": "function", "function": _TOOL}]
    asking = yield from render(_QUESTION, tools)
    template = Template()
    if is_garbled(asking, tools):
        template, tools = Template("garbled"), _packed([_TOOL])
        asking = yield from render(_QUESTION, tools)
    elif not mentions(asking, tools):
        template = Template("missing")

    answering = yield from render(_round(_TEXT), tools)
    if _CALL not in answering:
        template = replace(template, hides_calls=_CALL in (yield from render(_round(""), tools)))
    if mentions(answering, tools) < mentions(asking, tools):
        template = replace(template, forgets_tools=True)

    if template.tools == "missing" or template.forgets_tools:
        before, _, after = asking.partition(_SYSTEM)
        unprompted = yield from render(_QUESTION[1:], tools)
        if unprompted.startswith(before) and unprompted.endswith(after):
            default = unprompted[len(before) : len(unprompted) - len(after)]
            template = replace(template, default_system=default)
    return template


def is_garbled(prompt: str, tools: list[Json]) -> bool:
    """Go prints a struct's empty fields as <nil>."""
    return prompt.count("<nil>") > compact(tools).count("<nil>")


def mentions(prompt: str, tools: list[Json]) -> int:
    names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
    return len(re.findall(rf"(?<!\w)(?:{names})(?!\w)", prompt))


def _round(text: str) -> list[Message]:
    reply = wire.assistant(text, calls=[wire.call("probe0001", _CALL, {})])
    return [*_QUESTION, reply, wire.result("probe0001", "", "PROBE_RESULT")]


def _between(prompt: str) -> str:
    return prompt.partition(_SYSTEM)[2].partition(_USER)[0]


def with_forgotten(render: Render, template: Template, tools: list[Json]) -> Effects[Template]:
    """`tools` are as they are sent."""
    whole = _between((yield from render(_QUESTION, tools)))
    rest = _between((yield from render(_round(_TEXT), tools)))
    if whole.endswith(rest):
        return replace(template, forgotten=whole.removesuffix(rest))
    if whole.startswith(rest):
        return replace(template, forgotten=whole.removeprefix(rest), forgotten_by="user")
    return template


def tool_entries(template: Template | None, tools: Sequence[Tool[..., Any]]) -> list[Json]:
    """A request's `tools`."""
    if template and template.tools == "garbled":
        return _packed([tool.definition for tool in tools])
    return [tool.schema for tool in tools]


def adapt(
    template: Template, messages: list[Message], tools: Sequence[Tool[..., Any]]
) -> tuple[list[Message], list[str]]:
    """Return the messages to send, and what was changed and why."""
    changes = []
    if template.hides_calls and any(m.get("tool_calls") and m.get("content") for m in messages):
        messages = [wire.with_content(m, "") if m.get("tool_calls") else m for m in messages]
        changes.append("Text beside calls is left out, since this template would hide the calls.")
    if not tools:
        return messages, changes

    is_forgotten = template.forgets_tools and messages[-1]["role"] == "tool"
    if template.tools == "missing" or (is_forgotten and not template.forgotten):
        listed = "\n".join(compact(_as_shown(tool.definition)) for tool in tools)
        messages = _extend_system(template, messages, f"\n\nFunction definitions:\n{listed}")
        changes.append(
            "The tools are given as JSON in the system message: this template loses them."
        )
    if template.tools == "garbled":
        changes.append(
            "Each tool is given as JSON in its description: this template garbles the rest."
        )
    if is_forgotten and template.forgotten:
        # Put back where it stood, the text leaves the prompt, and so its cache, unchanged.
        asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
        if template.forgotten_by == "user" and asked:
            messages, question = list(messages), messages[asked[-1]]
            messages[asked[-1]] = wire.with_content(
                question, template.forgotten + question["content"]
            )
        else:
            messages = _extend_system(template, messages, template.forgotten)
        changes.append("The tools are put back after a result: this template drops them there.")
    return messages, changes


def _packed(functions: list[Json]) -> list[Json]:
    """A garbling template prints descriptions intact, and the server's parser needs only names.

    Leaving `parameters` out keeps the garbled copy from being paid for as well.
    """
    return [
        {"type": "function", "function": {"name": f["name"], "description": compact(_as_shown(f))}}
        for f in functions
    ]


def unpacked(function: Json) -> Json:
    """A recorded tool's definition, whether or not it was packed into its description."""
    with suppress(ValueError):
        inner = decode(str(function.get("description")))
        if isinstance(inner, dict) and inner.get("name") == function.get("name"):
            return inner
    return function


def offered_tools(request: Json) -> dict[str, list[str]]:
    """The names of a recorded request's tools, each with the names of its parameters."""
    offered = {}
    for function in map(unpacked, wire.functions_of(request)):
        match function:
            case {"parameters": {"properties": dict(properties)}}:
                offered[str(function.get("name"))] = list(properties)
            case _:
                offered[str(function.get("name"))] = []
    return offered


def _as_shown(function: Json) -> Json:
    return function | {"parameters": as_served(function["parameters"])}


def _extend_system(template: Template, messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] == "system":
        return [wire.with_content(messages[0], messages[0]["content"] + text), *messages[1:]]
    return [wire.system((template.default_system + text).lstrip()), *messages]
