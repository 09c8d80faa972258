"""See what the model sees, and check a server and model before a run."""

import copy
from collections.abc import Iterator
from contextlib import closing
from typing import Literal, NamedTuple

from .._util.effects import Effects, drive
from ..errors import OllamaError
from ..loop.config import Config, option
from ..loop.payload import base_fields
from ..quirks import model_info as known
from ..quirks import template
from ..quirks.model_info import ModelInfo
from ..quirks.probe import Probe, ProbeError, is_cloud
from ..results import Json
from ..tools.schema import dropped_keywords
from ..wire.host import resolve
from ..wire.http import Session
from ..wire.messages import messages_of, tool_names

_UPGRADE = "Upgrade Ollama: https://ollama.com/download"
_HANDLED = "Agents make up for this unless `adapt` is off. Hand-built payloads do not."


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    text: str
    fix: str = ""


class Explanation(NamedTuple):
    prompt: str
    losses: list[str]


def explain(settings: Config, payload: Json) -> Explanation:
    """The prompt that the server makes of `payload`, and what of the payload is not in it."""
    with closing(Session(resolve(settings.host, settings.headers))) as session:
        explanation: Explanation = next(
            drive(_explain(Probe(session, lambda: settings.timeout), payload))
        )
        return explanation


def examine(settings: Config) -> list[Finding]:
    with closing(Session(resolve(settings.host, settings.headers))) as session:
        return list(
            drive(_examine(Probe(session, lambda: settings.timeout), settings, session.host.url))
        )


def _explain(lookups: Probe, payload: Json) -> Effects[None]:
    if error := (yield from lookups.ask("/api/version")).get("error"):
        raise OllamaError(error)
    facts, _ = yield from lookups.basics(str(payload.get("model")))
    if not facts.can_render:
        raise OllamaError(
            f"Only a local model on Ollama 0.11.5 or later shows its prompt. {_UPGRADE}"
        )
    marked, calls = _with_marked_calls(payload)
    try:
        prompt = yield from lookups.render(payload)
        with_marks = (yield from lookups.render(marked)) if calls else ""
    except ProbeError as error:
        raise OllamaError(str(error)) from None
    losses = [*_tool_losses(payload, prompt), *_schema_losses(payload)]
    losses += [
        f"The call to {name} is hidden: the template does not show it."
        for mark, name in calls.items()
        if mark not in with_marks
    ]
    if payload.get("truncate") is not False:
        lost = prompt != (yield from lookups.render(payload | {"truncate": False}))
        losses += ["The oldest messages are dropped: they do not fit in the window."] * lost
    yield Explanation(prompt, losses)


def _with_marked_calls(payload: Json) -> tuple[Json, dict[str, str]]:
    """Give each call a name of its own, to tell it from the tool list and from other calls."""
    marked = copy.deepcopy(payload)
    calls: dict[str, str] = {}
    for message in messages_of(marked):
        for call in message.get("tool_calls") or ():
            if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
                mark = f"probe_{len(calls)}_call"
                calls[mark], function["name"] = str(function.get("name")), mark
    return marked, calls


def _tool_losses(payload: Json, prompt: str) -> Iterator[str]:
    names = tool_names(payload)
    if names and template.is_garbled(prompt, [payload]):
        if all(f'"name":"{name}","description"' in prompt for name in names):
            yield "The template garbles the tool list; each description holds its tool as JSON."
        else:
            yield "The tools are garbled: the template prints Go structs, not JSON."
    calls = [call for message in messages_of(payload) for call in message.get("tool_calls") or ()]
    for tool in payload["tools"] if names else ():
        name = (tool_names({"tools": [tool]}) or [""])[0]
        if not name:
            yield 'A tool has no "function" wrapper, so the model gets it without a name.'
            continue
        # The name alone proves nothing if calls to the tool could account for it.
        called = sum(name in tool_names({"tools": [call]}) for call in calls)
        description = str(tool["function"].get("description") or "").partition("\n")[0][:20]
        if template.mentions(prompt, [tool]) <= called and not (
            description and description in prompt
        ):
            yield f"The tool {name} is missing: the template does not show it here."


def _schema_losses(payload: Json) -> Iterator[str]:
    for tool in payload["tools"] if tool_names(payload) else ():
        function = tool.get("function") or {}
        for path, keyword, is_restated in dropped_keywords(
            function.get("parameters"), str(function.get("name"))
        ):
            restated = "; its description restates it" if is_restated else ""
            yield f"Ollama drops `{keyword}` from {path}{restated}."


def _examine(lookups: Probe, settings: Config, url: str) -> Effects[None]:
    model = settings.model
    if error := (yield from lookups.ask("/api/version")).get("error"):
        yield Finding("error", error)
        return
    facts, shown = yield from lookups.basics(model)
    yield Finding("ok", f"Ollama {facts.version} answers at {url}.")
    yield from _version_findings(facts)
    if error := shown.get("error"):
        yield Finding("error", error)
        return

    capabilities = shown.get("capabilities")
    if capabilities is not None and "tools" not in capabilities:
        yield Finding(
            "error", f"{model} cannot call tools.", "Choose one that can: ollama pull qwen2.5:7b"
        )
        return
    yield Finding(
        "ok", f"{model} has the capabilities: {', '.join(capabilities or ['not reported'])}."
    )
    if is_cloud(model, shown):
        yield Finding(
            "warning", f"{model} runs in the cloud.", "Use a local model to keep data here."
        )
    if facts.can_render:
        base = {"model": model, **base_fields(settings, facts)}
        try:
            found = yield from lookups.template(base)
        except ProbeError as unanswered:
            yield Finding("error", f"The template could not be rendered. {unanswered}")
        else:
            yield from template_findings(found)
    window = option(settings, "num_ctx") or facts.num_ctx or (yield from lookups.window(model))
    sizes = f"The window holds {window or '?'} tokens, of {facts.trained_length or '?'} trained."
    if window and facts.trained_length and window > facts.trained_length:
        yield Finding("warning", sizes, "Lower `num_ctx`: Ollama clamps it without a word.")
    else:
        yield Finding("ok", sizes)


def _version_findings(facts: ModelInfo) -> Iterator[Finding]:
    gaps = {
        known.RENDERS_SINCE: "cannot show its prompts, so template faults go unseen",
        known.KEEPS_CONTEXT_SINCE: "cuts long conversations silently, which agents must infer",
        known.LOGPROBS_SINCE: "cannot show raw tokens, so a call renamed by its parser goes unseen",
    }
    for release, gap in gaps.items():
        if facts.predates(release):
            yield Finding("warning", f"This version {gap}.", _UPGRADE)


def template_findings(found: template.Template) -> list[Finding]:
    faults = {
        "The template garbles the tools: it prints Go structs, not JSON.": found.tools == "garbled",
        "The template never shows the tools.": found.tools == "missing",
        "The template drops the tools after a tool result.": found.forgets_tools,
        "The template hides the calls of a turn that also has text.": found.hides_calls,
    }
    findings = [
        Finding("warning", fault, _HANDLED) for fault, is_found in faults.items() if is_found
    ]
    return findings or [Finding("ok", "The template shows tools and calls faithfully.")]
