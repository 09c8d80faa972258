"""What a run is given: a prompt or a paused state. All of it is checked before anything is sent."""

import base64
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._util.effects import Effects
from ..errors import DefinitionError
from ..tools.approval import Decision, Defer, Deny
from ..tools.injection import injected_parameters, values_for
from ..tools.invoke import Invocation
from ..wire import messages as wire
from ..wire.messages import Message
from . import output as outputs
from .config import Config
from .history import History, checked
from .output import OutputSchema
from .state import RunState

Image = bytes | str | os.PathLike[str]


class RunInput(NamedTuple):
    state: RunState
    schema: OutputSchema | None
    context: Any
    history: list[Message]
    question: Message
    """With `history`, what the caller asked, before the run added anything."""
    decisions: Mapping[str, Decision] | None = None
    """Set for a run that resumes."""


def for_prompt(
    config: Config,
    prompt: str,
    output: Any = None,
    context: Any = None,
    history: History | None = None,
    images: Sequence[Image] = (),
    tool_choice: str | None = None,
) -> RunInput:
    if not isinstance(prompt, str) or not (prompt.strip() or images):
        raise DefinitionError("The prompt is empty or not a string. Give the model some text.")
    question = wire.user(_text(prompt, "The prompt"))
    if images:
        question["images"] = [_encode_image(image) for image in images]
    earlier = checked(history) if history else []

    choice, names = tool_choice or "auto", list(config.toolbox)
    if choice not in (choices := ["auto", "none", *(["required", *names] if names else [])]):
        raise DefinitionError(f"`tool_choice` must be one of: {', '.join(choices)}.")
    schema = _schema(output, config.format)
    state = RunState([*earlier, question], len(earlier), tool_choice=choice)
    state.output_schema = schema.source if schema else None
    if not names or choice == "none":
        state.phase = "must format" if schema else "must answer"
        if schema:
            state.messages[-1] = wire.with_content(question, f"{prompt}\n\n{schema.instruction}")
    elif choice != "auto":
        state.phase, state.required = "must call", names if choice == "required" else [choice]
    return RunInput(state, schema, context, earlier, question)


def for_state(saved: str, decisions: Mapping[str, Decision], output: Any, context: Any) -> RunInput:
    state = RunState.from_json(saved)
    waiting = [call.id for call in state.round.waiting] if state.round else []
    if not isinstance(decisions, Mapping):
        raise DefinitionError("The decisions must map each call's id to its decision.")
    for id, decision in decisions.items():
        if id not in waiting:
            raise DefinitionError(f"No call {id!r} waits in this state. Use: {', '.join(waiting)}.")
        if not isinstance(decision, bool | Deny | Defer):
            raise DefinitionError(f"The decision on {id!r} must be True, False, Deny() or Defer().")
    schema = _schema(output, state.output_schema)
    state.output_schema = schema.source if schema else None
    *earlier, question = state.messages[: state.question_at + 1]
    return RunInput(state, schema, context, earlier, question, dict(decisions))


def add_system(config: Config, given: RunInput) -> Effects[None]:
    text = config.system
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


def _schema(output: Any, format: Any) -> OutputSchema | None:
    if output is not None:
        return outputs.of_type(output)
    return outputs.of_format(format) if format else None


def _encode_image(image: Image) -> str:
    try:
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
    except OSError as error:
        raise DefinitionError(
            f"Cannot read the image {str(image)[:200]}: {error.strerror}. Pass a path or bytes."
        ) from None
    return base64.b64encode(data).decode()
