"""Check what a run is given: a prompt with its options, or a paused state with decisions."""

import functools
from collections.abc import Mapping
from typing import Any

from .._util.effects import Effects
from ..errors import DefinitionError
from ..images import Image
from ..results import Json
from ..run_settings import settings_in
from ..tools.functions import injected_parameters, values_for
from ..tools.invoke import Invocation
from ..tools.output import OutputSchema, schema_of
from ..wire import messages as wire
from ..wire.messages import Message
from ..writes.approval import Decision, Defer, Deny
from .config import Config
from .history import checked
from .state import Resume, RunInput, RunState, restore

Decisions = Mapping[str, Decision]


def prompt_input(config: Config, prompt: str, output: Any, options: Mapping[str, Any]) -> RunInput:
    """Check a prompt and its options, and choose the phase that the run begins in."""
    images = options.get("images", ())
    history = options.get("history")
    if not isinstance(prompt, str) or not (prompt.strip() or images):
        raise DefinitionError("The prompt is empty or not a string. Give the model some text.")
    question = wire.user(_text(prompt, "The prompt"))
    if images:
        question["images"] = [Image(image).encoded for image in images]
    earlier = checked(history) if history else []
    if earlier:
        _warn_of_mistakes(earlier, question)

    choice = options.get("tool_choice") or "auto"
    names = list(config.toolbox)
    choices = ["auto", "none", "required", *names] if names else ["auto", "none"]
    if choice not in choices:
        raise DefinitionError(f"`tool_choice` must be one of: {', '.join(choices)}.")
    state = RunState([*earlier, question], len(earlier), settings=settings_in(options))
    schema = _output_schema(state, output, config.format)
    if not names or choice == "none":
        state.phase = "must format" if schema else "must answer"
        if schema:
            state.messages[-1] = wire.with_content(question, f"{prompt}\n\n{schema.instruction}")
    elif choice != "auto":
        state.phase = "must call"
        state.required = names if choice == "required" else [choice]
    return RunInput(state, schema, options.get("context"), earlier, question)


def _warn_of_mistakes(history: list[Message], question: Message) -> None:
    from .. import findings  # A run with no history starts faster without.

    request = findings.Exchange("/api/chat", {"messages": [*history, question]})
    found = [
        each._replace(problem=f"In `history`: {each.problem}")
        for each in findings.of_request(request)
    ]
    findings.warn_of(found, stacklevel=5)


def resume_input(
    saved: str, decisions: Decisions, output: Any, options: Mapping[str, Any]
) -> RunInput:
    """Check a paused state, and the decisions on its calls."""
    state, reply = restore(saved)
    waiting = [each.id for call in reply.calls for each in call.waiting]
    if not isinstance(decisions, Mapping):
        raise DefinitionError("The decisions must map each call's id to its decision.")
    for id, decision in decisions.items():
        if id not in waiting:
            raise DefinitionError(f"No call {id!r} waits in this state. Use: {', '.join(waiting)}.")
        if not isinstance(decision, bool | Deny | Defer):
            raise DefinitionError(f"The decision on {id!r} must be True, False, Deny() or Defer().")
    schema = _output_schema(state, output, state.output_schema)
    if model_options := options.get("options"):
        state.settings["options"] = {**(state.settings.get("options") or {}), **model_options}
    *earlier, question = state.messages[: state.question_at + 1]
    resume = Resume(state.pause_id(reply.calls), reply, dict(decisions))
    return RunInput(state, schema, options.get("context"), earlier, question, resume)


def _output_schema(state: RunState, output: Any, format: Json | str | None) -> OutputSchema | None:
    """Return the form of the answer if it is typed, and keep that in the state for a pause."""
    if output is None and not format:
        return None
    schema = schema_of(output, format)
    state.output_schema = schema.source
    return schema


def add_system(config: Config, given: RunInput) -> Effects[None]:
    """Put the system prompt first. A run that resumes has it already."""
    text = None if given.resume else config.system
    if callable(text):
        injected = values_for(injected_parameters(text), given.context)
        returned = yield from Invocation(functools.partial(text, **injected)).call()
        text = _text(returned, "What `system` returns")
    if text:
        given.state.set_system(text)


def _text(value: Any, name: str) -> str:
    try:
        return str.encode(value).decode()
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"{name} must be text that has a UTF-8 form: {error}.") from None
