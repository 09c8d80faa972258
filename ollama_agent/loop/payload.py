"""Build the payload of a run's next request."""

from typing import NamedTuple

from ..quirks import template
from ..quirks.model_info import ModelInfo
from ..results import Json
from ..wire.messages import as_sent, user
from . import output
from .config import Config
from .state import RunState

ASK_FOR_ANSWER = "Answer in plain words, without calling a function."


class Payload(NamedTuple):
    fields: Json
    adjustments: list[str]
    """How it differs from the plain request, and why."""


def base_fields(config: Config, info: ModelInfo) -> Json:
    """The fields shared by all requests. Any change among them could reload the model."""
    options = ({"num_ctx": info.num_ctx} if info.num_ctx else {}) | dict(config.options or {})
    fields = {"options": options or None, "think": config.think, "truncate": False}
    return _present(fields | {"shift": None if info.allows_shift else False})


def allowed_tools(config: Config, state: RunState) -> list[str]:
    if state.phase == "must call":
        return state.required
    return list(config.toolbox) if state.phase == "may call" else []


def build(
    config: Config,
    state: RunState,
    info: ModelInfo,
    schema: output.OutputSchema | None = None,
    streamed: bool = False,
) -> Payload:
    # All tools or none, since the list is at the start of the prompt that the server caches.
    tools = list(config.toolbox.values()) if _lists_tools(config, state, info) else []
    messages = list(map(as_sent, state.messages))
    opening = next(at for at, message in enumerate(messages) if message["role"] != "system")
    messages[opening:opening] = config.example_messages
    if is_stuck := state.phase == "may call" and config.toolbox and not tools:
        # Leaving the tools out is not enough: a model also imitates its own earlier calls.
        messages.append(user(ASK_FOR_ANSWER))
    found, adjustments = info.template if config.adapt else None, list[str]()
    if found:
        messages, adjustments = template.adapt(found, messages, tools)
    if is_stuck:
        adjustments.append("The model repeats a call, so it is asked to answer without tools.")

    format = schema.format if schema and state.phase == "must format" else None
    if state.phase == "must call":
        format = output.call_format((config.toolbox[n] for n in state.required), info.sorts_format)
    fields = {
        "model": config.model,
        "messages": messages,
        "tools": template.tool_entries(found, tools) or None,
        "format": format,
        "stream": streamed,
        **base_fields(config, info),
        "keep_alive": config.keep_alive,
        "logprobs": True if tools and info.logprobs and state.phase != "must format" else None,
    }
    return Payload(_present(fields), adjustments)


def _lists_tools(config: Config, state: RunState, info: ModelInfo) -> bool:
    if state.phase in ("should answer", "must format"):
        # Beside the last question, the tools would invite a call, and save no time.
        moves_tools = config.adapt and info.template and info.template.moves_tools
        return info.keeps_tools and not moves_tools and state.tool_choice != "none"
    if state.phase == "may call":
        return not state.repeats.is_stuck(config, state.steps)
    return state.phase == "must call"


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
