"""What an agent is, and what it is asked to do in one run."""

import base64
import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from .._util import jsonio
from ..errors import DefinitionError
from ..results import Json
from ..tools.calls import MAX_RESULT
from ..tools.executor import Approver
from ..tools.tool import Tool
from ..wire.options import ignored_settings
from . import output as formats

DEFAULT_MODEL = "qwen2.5:7b"
Image = bytes | str | os.PathLike[str]

_LIMITS = ("max_steps", "max_repeats", "max_context", "max_result", "timeout")
_OPTIONAL_LIMITS = ("max_total_tokens", "max_seconds", "tool_timeout")


@dataclass(frozen=True, eq=False)
class Settings:
    model: str = DEFAULT_MODEL
    tools: Sequence[Callable[..., Any]] = ()
    _: KW_ONLY
    system: str | None = None
    host: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    options: Mapping[str, Any] | None = None
    format: Json | str | None = None
    """The form of the final answer: "json" or a JSON Schema."""
    think: bool | str | None = None
    keep_alive: float | str | None = None
    approve: Approver | None = None
    """Given each write's validated call. Only `True` lets it run."""
    single_round: bool = False
    """Allow one round of tools, then ask for the answer."""
    adapt: bool = True
    """Make up for what the model's template loses."""
    drop_old_turns: bool = False
    """When the window can grow no more, drop whole turns of `history` instead of raising."""
    max_steps: int = 10
    max_total_tokens: int | None = None
    max_seconds: float | None = None
    max_repeats: int = 4
    """How often one call may give the same result while no call gives a new one."""
    max_context: int = 32_768
    """The cap on growing `num_ctx`."""
    max_result: int = MAX_RESULT
    """Characters of a tool's result that the model gets."""
    timeout: float = 600.0
    """Seconds that the server may stay silent, loading the model included."""
    tool_timeout: float | None = None
    """For tools that have none of their own."""
    retries: int = 3
    toolbox: Mapping[str, Tool[..., Any]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        toolbox: dict[str, Tool[..., Any]] = {}
        for function in self.tools:
            tool = function if isinstance(function, Tool) else Tool(function)
            if tool.name in toolbox:
                raise DefinitionError(f"Two tools are named {tool.name!r}. Rename one of them.")
            toolbox[tool.name] = tool
        for name in [*_LIMITS, *(n for n in _OPTIONAL_LIMITS if getattr(self, n) is not None)]:
            if not (isinstance(limit := getattr(self, name), int | float) and 0 < limit < 2**31):
                raise DefinitionError(f"`{name}` must be above zero and finite, not {limit!r}.")
        try:
            jsonio.compact([self.model, self.system, dict(self.options or {}), self.format])
        except ValueError as error:
            raise DefinitionError(
                f"The agent's settings must be UTF-8 JSON values: {error}."
            ) from None
        for message in ignored_settings({"options": self.options}):
            warnings.warn(message, stacklevel=4)
        # Copies, so that nothing the caller still holds can change the agent.
        frozen = {
            "tools": tuple(toolbox.values()),
            "toolbox": MappingProxyType(toolbox),
            "headers": MappingProxyType(dict(self.headers or {})),
            "options": MappingProxyType(copy.deepcopy(dict(self.options or {}))),
            "format": copy.deepcopy(self.format),
        }
        for name, value in frozen.items():
            object.__setattr__(self, name, value)

    def option(self, name: str) -> Any:
        return (self.options or {}).get(name)

    def base_payload(self, num_ctx: int | None) -> Json:
        """The fields shared by all requests. Any change among them could reload the model."""
        options = ({"num_ctx": num_ctx} if num_ctx else {}) | dict(self.options or {})
        fields = {
            "options": options or None,
            "think": self.think,
            "truncate": False,
            "shift": False,
        }
        return {name: value for name, value in fields.items() if value is not None}


class Task(NamedTuple):
    history: list[Json]
    question: Json
    shape: formats.Shape | None
    tool_choice: str
    streamed: bool


def make_task(
    settings: Settings,
    prompt: str,
    streamed: bool,
    history: Sequence[Json] | None = None,
    images: Sequence[Image] = (),
    output: Any = None,
    tool_choice: str | None = None,
) -> Task:
    if not isinstance(prompt, str) or not (prompt.strip() or images):
        raise DefinitionError("The prompt is empty or not a string. Give the model some text.")
    question: Json = {"role": "user", "content": prompt}
    if images:
        question["images"] = [_encode_image(image) for image in images]
    try:
        *earlier, question = jsonio.decode(jsonio.compact([*(history or ()), question]))
    except ValueError as error:
        raise DefinitionError(
            f"The prompt and history must be UTF-8 JSON values: {error}."
        ) from None
    for at, message in enumerate(earlier):
        if not _is_message(message):
            raise DefinitionError(f"history[{at}] is not a message. Pass a result's `messages`.")

    choices = ["auto", "none", *(["required", *settings.toolbox] if settings.toolbox else [])]
    if (tool_choice or "auto") not in choices:
        raise DefinitionError(f"`tool_choice` must be one of: {', '.join(choices)}.")
    shape = None
    if output is not None:
        shape = formats.shape_of_type(output)
    elif settings.format:
        shape = formats.shape_of_format(settings.format)
    return Task(earlier, question, shape, tool_choice or "auto", streamed)


def _is_message(message: Any) -> bool:
    match message:
        case {"role": "assistant", "tool_calls": list(calls)}:
            return isinstance(message.get("content") or "", str) and all(map(_is_call, calls))
        case {"role": str(), "content": str()}:
            return not message.get("tool_calls") and isinstance(message.get("images") or [], list)
    return False


def _is_call(call: Any) -> bool:
    match call:
        case {"function": {"name": str()} as function}:
            return isinstance(function.get("arguments", {}), dict)
    return False


def _encode_image(image: Image) -> str:
    try:
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
    except OSError as error:
        raise DefinitionError(
            f"Cannot read the image {str(image)[:200]}: {error.strerror}. Pass a path or bytes."
        ) from None
    return base64.b64encode(data).decode()
