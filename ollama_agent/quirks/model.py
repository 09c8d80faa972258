"""What is known about a server's model and its chat template, and how a request adapts to that."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from .._util.jsonio import compact, decode
from ..results import Json
from ..tools.schema import as_served
from ..wire import messages as wire
from ..wire.messages import Message

Style = Literal["go_json", "go_struct", "as_sent"]

# Ollama's fields, in the order in which Go prints them.
_PARAMETERS = ("type", "$defs", "items", "required", "properties")
_PROPERTY = ("anyOf", "type", "items", "description", "enum", "properties", "required")
_GO_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"}

PromptPart = Literal["tools", "system text", "calls", "results"]

DEFAULT_WINDOW = 4096

RENDERS_SINCE = (0, 11, 5)
KEEPS_CONTEXT_SINCE = (0, 12, 6)
LOGPROBS_SINCE = (0, 12, 11)
LLAMA_SERVER_SINCE = (0, 30, 0)


@dataclass(frozen=True)
class Listing:
    """The text around and between the tools of a prompt, and how each tool is printed."""

    style: Style
    head: str
    separator: str
    tail: str

    def fill(self, functions: list[Json]) -> str:
        """Write the list with these tools in it."""
        return self.head + self.separator.join(map(_PRINTERS[self.style], functions)) + self.tail


def find_listing(text: str, functions: list[Json]) -> Listing | None:
    """Return the listing that gives exactly `text` for these tools, if there is one."""
    for style, print_tool in _PRINTERS.items():
        first, *others = map(print_tool, functions)
        head, _, rest = text.partition(first)
        separator = rest.partition(others[0])[0] if others else ""
        tail = rest.rpartition(others[-1])[2] if others else rest
        if (listing := Listing(style, head, separator, tail)).fill(functions) == text:
            return listing
    return None


def _go_json(function: Json) -> str:
    parameters = _go_struct(function.get("parameters") or {}, _PARAMETERS)
    parameters["properties"] = dict(sorted(parameters.get("properties", {}).items()))
    printed = {"name": function["name"], "description": function.get("description", "")}
    return compact(printed | {"parameters": parameters}).translate(_GO_ESCAPES)


def _go_struct(schema: Json, fields: tuple[str, ...] = _PROPERTY) -> Json:
    kept = {field: schema[field] for field in fields if schema.get(field) not in (None, "", [])}
    if "anyOf" in kept:
        kept["anyOf"] = list(map(_go_struct, kept["anyOf"]))
    if "properties" in kept:
        kept["properties"] = {name: _go_struct(each) for name, each in kept["properties"].items()}
    return kept | {field: _go_map(kept[field]) for field in ("$defs", "items") if field in kept}


def _go_map(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))


_PRINTERS: dict[Style, Callable[[Json], str]] = {
    "go_json": _go_json,
    "go_struct": lambda function: f"{function['name']} {function.get('description', '')}",
    "as_sent": json.dumps,
}


class Described(Protocol):
    """A tool as far as a prompt is concerned. See `Tool`."""

    definition: Json
    schema: Json


@dataclass(frozen=True)
class Template:
    """A template's defects. Recordings keep this, so a value must always give the same requests."""

    tools: Literal["readable", "garbled", "missing"] = "readable"
    hides_calls: bool = False
    """Text in an assistant turn hides that turn's calls."""
    forgets_tools: bool = False
    """The tools vanish after a tool result."""
    forgets_system: bool = False
    """The system text vanishes after a tool result."""
    listing: Listing | None = None
    """The form of the tool list that vanishes, if it can be put back where it stood."""
    forgotten: str = ""
    """In place of `listing`, in format 1: the very text, for the recorded agent's tools."""
    forgotten_by: Literal["system", "user"] = "system"
    """The message that carries what is put back."""
    default_system: str = ""
    """What the model is told when we send no system message, which ours would displace."""
    lost: tuple[PromptPart, ...] = ()
    """What no work-around brings into the prompt after a tool result."""

    @property
    def moves_tools(self) -> bool:
        """Whether the tool list follows the last question, and does not stay at the start."""
        return self.forgets_tools and not (self.listing and self.forgotten_by == "system")


def is_garbled(prompt: str, sent: object) -> bool:
    """Go prints a struct's empty fields as <nil>."""
    return prompt.count("<nil>") > compact(sent).count("<nil>")


def tool_entries(template: Template | None, tools: Sequence[Described]) -> list[Json]:
    """Return a request's `tools`, in a form that the template prints readably."""
    if template and template.tools == "garbled":
        return [{"type": "function", "function": _packed(tool.definition)} for tool in tools]
    return [tool.schema for tool in tools]


def adapt(
    template: Template, messages: list[Message], tools: Sequence[Described]
) -> tuple[list[Message], list[str]]:
    """Return the messages to send with these tools, and what was changed and why."""
    notes = []
    if template.hides_calls and any(m.get("tool_calls") and m.get("content") for m in messages):
        messages = [wire.with_content(m, "") if m.get("tool_calls") else m for m in messages]
        notes.append("Text beside calls is left out, since this template would hide the calls.")
    if tools and template.tools == "garbled":
        notes.append(
            "Each tool is given as JSON in its description: this template garbles the rest."
        )

    follows_result = messages[-1]["role"] == "tool"
    loses_tools = template.tools == "missing" or (template.forgets_tools and follows_result)
    if tools and loses_tools and "tools" not in template.lost:
        text, note = _tool_list(template, tools)
        messages = _with_text(template, messages, text)
        notes.append(note)
    if template.forgets_system and follows_result and "system text" not in template.lost:
        said = "\n\n".join(m["content"] for m in messages if m["role"] == "system")
        if text := said or template.default_system:
            messages = _with_text(template, messages, f"{text}\n\n")
            notes.append("The system text is put back after a result: this template drops it.")
    notes += [f"This template drops the {part}, with no work-around." for part in template.lost]
    return messages, notes


def _tool_list(template: Template, tools: Sequence[Described]) -> tuple[str, str]:
    """Return the text that restates the tools, and the note that says so."""
    # Put back where it stood, the text leaves the prompt, and so its cache, unchanged.
    text = template.forgotten
    if template.listing:
        text = template.listing.fill([e["function"] for e in tool_entries(template, tools)])
    if text:
        return text, "The tools are put back after a result: this template drops them there."
    listed = "\n".join(["Function definitions:", *(compact(as_shown(t.definition)) for t in tools)])
    carrier = template.forgotten_by
    return (
        f"\n\n{listed}" if carrier == "system" else f"{listed}\n\n",
        f"The tools are given as JSON in the {carrier} message: this template loses them.",
    )


def _with_text(template: Template, messages: list[Message], text: str) -> list[Message]:
    """Insert `text` before the last question, or after the system text."""
    asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if template.forgotten_by == "user" and asked:
        at = asked[-1]
        question = wire.with_content(messages[at], text + messages[at]["content"])
        return [*messages[:at], question, *messages[at + 1 :]]
    if messages[0]["role"] == "system":
        return [wire.with_content(messages[0], messages[0]["content"] + text), *messages[1:]]
    return [wire.system((template.default_system + text).lstrip()), *messages]


def _packed(function: Json) -> Json:
    """Put a tool's whole definition in its description, which a garbling template prints intact.

    The server's parser needs only the name, and a garbled copy of `parameters` would cost tokens.
    """
    return {"name": function["name"], "description": compact(as_shown(function))}


def unpacked(function: Json) -> Json:
    """Return a recorded tool's definition, whether or not it was packed into its description."""
    with suppress(ValueError):
        inner = decode(str(function.get("description")))
        if isinstance(inner, dict) and inner.get("name") == function.get("name"):
            return inner
    return function


def as_shown(function: Json) -> Json:
    """Return a tool's definition, as much of it as a sound template shows."""
    return function | {"parameters": as_served(function["parameters"])}


@dataclass(frozen=True)
class ModelInfo:
    """Everything besides the agent that shapes a request. A recording keeps it for replay.

    The defaults suit a server that cannot be asked.
    """

    version: str | None = None
    trained_length: int | None = None
    num_ctx: int | None = None
    """The window that we ask for, once it has been grown or pinned."""
    logprobs: bool = True
    """Whether to ask for the model's raw tokens, to check the server's parser against them."""
    template: Template | None = None
    can_render: bool = False
    allows_shift: bool = False
    """`shift:false` would reload the model, so a reply's length is checked against the window."""
    sorts_format: bool = False
    """The server puts the properties of `format` in alphabetical order."""
    keeps_tools: bool = False
    """Whether a request for the final answer can list the tools, and so use the prompt cache."""
    has_fixed_window: bool = False
    """The cloud and MLX ignore `num_ctx`."""
    has_parser: bool = False
    """The model has one of Ollama's built-in parsers, in place of the generic one."""
    has_tools: bool = True
    has_vision: bool = True
    loses_calling: bool = False
    """`template.lost` is a reason to call in JSON. In a recording by 0.2.0, it was not."""
    end_of_thinking: str = "</think>"
    """The tag that the model ends its reasoning with, if it reasons."""
    thinks_first: bool = False
    """Unless `think` is false, the server applies `format` only once the model has thought."""
    system: str = ""
    """The Modelfile's `SYSTEM`, which a request's own system message displaces."""

    @property
    def is_jinja(self) -> bool:
        """Whether the model file's Jinja template is in use. Only that path sorts `format`."""
        return self.sorts_format

    @property
    def obstacle(self) -> str:
        """Why a `tools` array cannot work on this model, if it cannot."""
        if not self.has_tools:
            return "the model lacks the `tools` capability"
        lost = self.template.lost if self.template and self.loses_calling else ()
        return f"the template drops the {' and the '.join(lost)}" if lost else ""

    def predates(self, release: tuple[int, ...]) -> bool:
        """Whether the server is known to be older than `release`."""
        return any(self._number) and self._number < release

    def is_at_least(self, release: tuple[int, ...]) -> bool:
        """Whether the server is known to be `release` or later."""
        return self._number >= release

    @property
    def _number(self) -> tuple[int, ...]:
        # A build from source calls itself 0.0.0.
        return tuple(map(int, re.findall(r"\d{1,9}", self.version or "")[:3]))


def calls_natively(info: ModelInfo, adapts: bool) -> bool:
    """Return whether a `tools` array can work. Only a run that `adapts` judges the template."""
    return info.has_tools and not (adapts and info.loses_calling)
