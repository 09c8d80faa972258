"""What a request holds in each phase of a run."""

from typing import Literal

from ..quirks import template
from ..quirks.probe import Facts
from ..results import Json
from . import output as formats
from .config import Settings, Task

Phase = Literal["may call", "must call", "must answer", "must format"]


def first_phase(settings: Settings, task: Task) -> Phase:
    if not settings.toolbox or task.tool_choice == "none":
        return "must format" if task.shape else "must answer"
    return "may call" if task.tool_choice == "auto" else "must call"


def allowed_tools(settings: Settings, task: Task, phase: Phase) -> list[str]:
    if phase == "must call" and task.tool_choice != "required":
        return [task.tool_choice]
    return list(settings.toolbox) if phase in ("may call", "must call") else []


def compose(
    settings: Settings, task: Task, phase: Phase, facts: Facts, messages: list[Json], is_stuck: bool
) -> tuple[Json, list[str]]:
    """The payload, and how it was adjusted for the template."""
    allowed = allowed_tools(settings, task, phase)
    # All tools or none, since the list is at the start of the prompt that the server caches.
    tools = [tool.schema for tool in settings.toolbox.values()] if allowed else []
    adjustments: list[str] = []
    if settings.adapt and facts.template:
        # A model that repeats itself gets a forgetful template's own way to an answer: no tools.
        messages, tools, adjustments = template.adapt(facts.template, messages, tools, not is_stuck)
    format = task.shape.format if task.shape and phase == "must format" else None
    if phase == "must call":
        format = formats.call_format(settings.toolbox[name] for name in allowed)
    payload = {
        "model": settings.model,
        "messages": messages,
        "tools": tools or None,
        "format": format,
        "stream": task.streamed,
        **settings.base_payload(facts.num_ctx),
        "keep_alive": settings.keep_alive,
        "logprobs": True if tools and facts.logprobs else None,
    }
    return {name: value for name, value in payload.items() if value is not None}, adjustments
