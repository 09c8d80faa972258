"""Learn what a model's template loses by having the server render it, and make up for that."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from .._util.effects import Steps
from .._util.jsonio import compact, decode
from ..results import Json
from ..tools.schema import as_served

Render = Callable[[list[Json], list[Json]], Steps[str]]
"""Messages and tools in, the prompt out."""

_SYSTEM, _USER, _TEXT, _CALL = "PROBE_SYSTEM", "PROBE_USER", "PROBE_TEXT", "probe_call"
_QUESTION = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": _USER}]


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


def learn(render: Render, tools: list[Json]) -> Steps[Template]:
    asking = yield from render(_QUESTION, tools)
    template = Template()
    if is_garbled(asking, tools):
        template, tools = Template("garbled"), _packed(tools)
        asking = yield from render(_QUESTION, tools)
    elif not mentions(asking, tools):
        template = Template("missing")

    answering = yield from render(_round(_TEXT), tools)
    if _CALL not in answering:
        template = replace(template, hides_calls=_CALL in (yield from render(_round(""), tools)))
    if mentions(answering, tools) < mentions(asking, tools):
        template = _with_forgotten(template, _between(asking), _between(answering))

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


def _round(text: str) -> list[Json]:
    call = {"id": "probe0001", "function": {"name": _CALL, "arguments": {}}}
    return [
        *_QUESTION,
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "content": "PROBE_RESULT", "tool_call_id": call["id"]},
    ]


def _between(prompt: str) -> str:
    return prompt.partition(_SYSTEM)[2].partition(_USER)[0]


def _with_forgotten(template: Template, whole: str, rest: str) -> Template:
    template = replace(template, forgets_tools=True)
    if whole.endswith(rest):
        return replace(template, forgotten=whole.removesuffix(rest))
    if whole.startswith(rest):
        return replace(template, forgotten=whole.removeprefix(rest), forgotten_by="user")
    return template


def adapt(
    template: Template, messages: list[Json], tools: list[Json], may_restore: bool
) -> tuple[list[Json], list[Json], list[str]]:
    """Return the messages and tools to send, and what was changed and why."""
    changes = []
    if template.hides_calls and any(m.get("tool_calls") and m.get("content") for m in messages):
        messages = [m | {"content": ""} if m.get("tool_calls") else m for m in messages]
        changes.append("Text beside calls is left out, since this template would hide the calls.")
    if not tools:
        return messages, tools, changes

    is_forgotten = template.forgets_tools and may_restore and messages[-1]["role"] == "tool"
    if template.tools == "missing" or (is_forgotten and not template.forgotten):
        listed = "\n".join(compact(_as_shown(tool["function"])) for tool in tools)
        messages = _extend_system(template, messages, f"\n\nFunction definitions:\n{listed}")
        changes.append(
            "The tools are given as JSON in the system message: this template loses them."
        )
    if template.tools == "garbled":
        tools = _packed(tools)
        changes.append(
            "Each tool is given as JSON in its description: this template garbles the rest."
        )
    if is_forgotten and template.forgotten:
        # Put back where it stood, the text leaves the prompt, and so its cache, unchanged.
        asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
        if template.forgotten_by == "user" and asked:
            messages, question = list(messages), messages[asked[-1]]
            messages[asked[-1]] = question | {"content": template.forgotten + question["content"]}
        else:
            messages = _extend_system(template, messages, template.forgotten)
        changes.append("The tools are put back after a result: this template drops them there.")
    return messages, tools, changes


def _packed(tools: list[Json]) -> list[Json]:
    """A garbling template prints descriptions intact, and the server's parser needs only names.

    Leaving `parameters` out keeps the garbled copy from being paid for as well.
    """
    functions = (tool["function"] for tool in tools)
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


def _as_shown(function: Json) -> Json:
    return function | {"parameters": as_served(function["parameters"])}


def _extend_system(template: Template, messages: list[Json], text: str) -> list[Json]:
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": messages[0]["content"] + text}, *messages[1:]]
    return [{"role": "system", "content": (template.default_system + text).lstrip()}, *messages]
