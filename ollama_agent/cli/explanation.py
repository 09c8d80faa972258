"""See the prompt that the server makes of a payload, and what of the payload is not in it."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._util.effects import Effects
from ..errors import DefinitionError, OllamaError
from ..quirks import template
from ..quirks.probe import Probe, ProbeError
from ..results import Json
from ..tools.schema import dropped_keywords
from ..wire.messages import functions_of, messages_of, objects, tool_names
from ..wire.options import ignored_settings


class Explanation(NamedTuple):
    prompt: str
    losses: list[str]


def explain(probe: Probe, payload: Json) -> Effects[None]:
    """Yields one `Explanation`."""
    if not (messages_of(payload) and isinstance(model := payload.get("model"), str)):
        raise DefinitionError("This is not an /api/chat request: it needs `model` and `messages`.")
    if error := (yield from probe.ask("/api/version")).get("error"):
        raise OllamaError(error)
    info, shown = yield from probe.basics(model)
    if probe.is_cloud(model, shown):
        raise OllamaError(f"{model} runs in the cloud, which does not show its prompts.")
    if not info.can_render:
        raise OllamaError(f"Ollama {info.version} cannot show prompts. Upgrade to 0.11.5 or later.")

    whole = payload | {"truncate": False}
    marked, loss_by_mark = _with_marks(whole)
    try:
        prompt = yield from probe.render(payload)
        marked_prompt = yield from probe.render(marked)
        is_truncated = payload != whole and prompt != (yield from probe.render(whole))
    except ProbeError as error:
        raise OllamaError(str(error)) from None
    losses = [
        *ignored_settings(payload),
        *_tool_losses(payload, prompt),
        *(loss for mark, loss in loss_by_mark.items() if mark not in marked_prompt),
    ]
    if is_truncated:
        losses.append("The oldest messages are dropped: they do not fit in the window.")
    yield Explanation(prompt, losses)


def _with_marks(payload: Json) -> tuple[Json, dict[str, str]]:
    """Give each part of a payload a unique mark, and say what it means if that is not shown.

    Their own words prove nothing: they may stand elsewhere too, or be rewritten by the server.
    """
    marked, losses = copy.deepcopy(payload), dict[str, str]()

    def mark(loss: str) -> str:
        losses[name := f"probe_{len(losses)}_mark"] = loss
        return name

    messages = messages_of(marked)
    asked = [str(m.get("content")) for m in messages if m.get("role") in ("system", "user")]
    restated = set(re.findall(r'"name": ?"([^"]+)", ?"description"', "\n".join(asked)))
    for function in functions_of(marked):
        if (name := str(function.get("name"))) not in restated:
            function["name"] = mark(
                f"The tool {name} is missing: the template does not show it here."
            )
            _mark_parameters(function, name, mark)
    for at, message in enumerate(messages):
        for function in functions_of(message, "tool_calls"):
            loss = f"The call to {function.get('name')} is hidden: the template does not show it."
            function["name"] = mark(loss)
        role, text = message.get("role"), message.get("content")
        is_restated = role == "system" and any(each.startswith(f"{text}\n\n") for each in asked)
        if text and isinstance(text, str) and not is_restated:
            message["content"] += mark(f"The text of messages[{at}] ({role}) is not in the prompt.")
    return marked, losses


def _mark_parameters(function: Json, name: str, mark: Callable[[str], str]) -> None:
    """Some templates, such as gpt-oss's, show only a parameter's type and description."""
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    for key, schema in properties.items() if isinstance(properties, dict) else ():
        match schema:
            case {"enum": list(choices)}:
                choices.append(mark(f"The choices of {name}.{key} are not in the prompt."))
            case {"properties": dict(fields)} | {"items": {"properties": dict(fields)}}:
                loss = f"The fields of {name}.{key} are not in the prompt."
                fields[mark(loss)] = {"type": "string"}


def _tool_losses(payload: Json, prompt: str) -> Iterator[str]:
    names = tool_names(payload)
    if names and template.is_garbled(prompt, payload):
        if all(f'"name":"{name}","description"' in prompt for name in names):
            yield "The template garbles the tool list; each description holds its tool as JSON."
        else:
            yield "The tools are garbled: the template prints Go structs, not JSON."
    if len(names) < len(objects(payload.get("tools"))):
        yield 'A tool has no "function" wrapper, so the model gets it without a name.'
    for name, function in zip(names, functions_of(payload), strict=True):
        for path, keyword, is_restated in dropped_keywords(function.get("parameters"), name):
            restated = "; its description restates it" if is_restated else ""
            yield f"Ollama drops `{keyword}` from {path}{restated}."
