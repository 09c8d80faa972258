"""The `explain` command: the prompt that the server makes of a payload, and what it lost."""

import copy
import os.path
import re
from collections.abc import Callable, Iterator
from typing import Unpack

import click

from .._util import jsonio
from .._util.effects import Effects
from ..agent import Agent
from ..errors import DefinitionError
from ..payloads import load_payload
from ..quirks.model import is_garbled
from ..quirks.probe import Probe
from ..recording import endpoints, lone
from ..recording.store import load
from ..results import Json
from ..tools.schema import dropped_keywords
from ..wire.messages import functions_of, ignored_settings, messages_of, objects, tool_names
from . import options
from .doctor import with_probe, worked_around
from .loading import build_agent
from .options import AgentFlags, option
from .running import first_request
from .terminal import note, out, out_json


@options.command()
@click.argument("subject", metavar="[PROMPT | FIXTURE | FILE | -]", required=False)
@option("--step N", "The step of the fixture [default: 1].", type=int)
@options.agent
@options.as_json
def explain(
    subject: str | None, step: int | None, as_json: bool, **flags: Unpack[AgentFlags]
) -> None:
    """Print the prompt as the server renders it, and what was lost.

    Give an agent and a prompt, a fixture, or a request: JSON, a curl command, a log line or a
    Python dict, in a file or on standard input. Nothing is generated.
    """
    agent = build_agent(flags)
    payload = _payload(agent, subject, step, flags)
    prompt, losses = with_probe(agent, lambda probe: _explanation(probe, payload))
    found = agent.model_info.template if agent.model_info else None
    defects = worked_around(found) if found else []
    if as_json:
        out_json({"prompt": prompt, "lost": losses, "worked_around": defects})
        return
    out(prompt)
    out("--- Lost on the way:" if losses else "--- Nothing is lost on the way.", "blue")
    for loss in losses:
        out(f"  {loss}", "yellow")
    if defects:
        out("\n  ".join(["--- This agent works around:", *defects]), "blue")


def _payload(agent: Agent, subject: str | None, step: int | None, flags: AgentFlags) -> Json:
    # Unlike pathlib, os.path does not fail on a prompt that is too long for a file's name.
    is_fixture = step or os.path.isdir(subject or "")  # noqa: PTH112
    if options.names_an_agent(flags) and not is_fixture:
        request: Json = jsonio.decode(first_request(agent.events(subject or "Hello")))
        return request
    if not subject:
        raise DefinitionError("Give a fixture, a file with a request, or an agent and a prompt.")
    request = load(subject).step(step or 1).request() if is_fixture else _lone_request(subject)
    return request | ({"model": agent.model} if flags["model"] else {})


def _lone_request(source: str) -> Json:
    """Read a request. One to `/v1` becomes one to `/api/chat`, as in Ollama before it renders."""
    payload = load_payload(source)
    request, path = payload.request(), lone.endpoint(payload)
    if not path.startswith("/v1/"):
        return request
    note(f"Read as a request to {path}.")
    return endpoints.as_chat_request(path, request)


def _explanation(probe: Probe, payload: Json) -> Effects[tuple[str, list[str]]]:
    """Return a payload's prompt, and what of the payload is not in it."""
    if not (messages_of(payload) and isinstance(model := payload.get("model"), str)):
        raise DefinitionError("This is not an /api/chat request: it needs `model` and `messages`.")
    yield from probe.check_can_render(model)
    whole = payload | {"truncate": False}
    marked, loss_by_mark = _with_marks(whole)
    prompt = yield from probe.render(payload)
    marked_prompt = yield from probe.render(marked)
    is_truncated = payload != whole and prompt != (yield from probe.render(whole))
    losses = [
        *ignored_settings(payload),
        *_tool_losses(payload, prompt),
        *(loss for mark, loss in loss_by_mark.items() if mark not in marked_prompt),
    ]
    if is_truncated:
        losses.append("The oldest messages are dropped: they do not fit in the window.")
    return prompt, losses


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
    """Mark choices and nested fields, which some templates, such as gpt-oss's, leave out."""
    parameters = jsonio.fields(function.get("parameters"))
    for key, schema in jsonio.fields(parameters.get("properties")).items():
        match schema:
            case {"enum": list(choices)}:
                choices.append(mark(f"The choices of {name}.{key} are not in the prompt."))
            case {"properties": dict(fields)} | {"items": {"properties": dict(fields)}}:
                loss = f"The fields of {name}.{key} are not in the prompt."
                fields[mark(loss)] = {"type": "string"}


def _tool_losses(payload: Json, prompt: str) -> Iterator[str]:
    names = tool_names(payload)
    if names and is_garbled(prompt, payload):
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
