"""The commands that look at a model with no generation: doctor and explain."""

import copy
import os.path
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Literal, NamedTuple, TypeVar, Unpack

import click

from .._util import jsonio
from .._util.effects import Effects, complete
from .._util.jsonio import compact
from .._util.text import plural
from ..agent import Agent
from ..calling.in_json import why_json
from ..calling.modes import usual_mode
from ..diffing import standalone
from ..errors import DefinitionError, OllamaError
from ..formats import endpoints
from ..formats.payloads import load_payload
from ..loop.config import Config
from ..loop.request import base_fields
from ..quirks.model import (
    KEEPS_CONTEXT_SINCE,
    LOGPROBS_SINCE,
    RENDERS_SINCE,
    ModelInfo,
    Template,
    as_shown,
    is_garbled,
)
from ..quirks.probe import Probe, configured_window
from ..recording.store import load
from ..results import Json
from ..tools.schema import dropped_keywords
from ..wire.http import Server
from ..wire.messages import functions_of, ignored_settings, messages_of, objects, tool_names
from . import options
from .loading import build_agent
from .options import AgentFlags, option
from .running import first_request
from .terminal import Spinner, note, out, out_json

T = TypeVar("T")

_COLORS = {"ok": "green", "warning": "yellow", "error": "red"}
_UPGRADE = "Upgrade Ollama: https://ollama.com/download"
_WORKED_AROUND = "Agents work around this unless `adapt` is off. Hand-built payloads do not."
_BYTES_PER_TOKEN = 3.5


# The `doctor` command: check a server, a model and an agent's tools before a run.


class Finding(NamedTuple):
    """One line of the doctor's report, with what to do about it."""

    level: Literal["ok", "warning", "error"]
    text: str
    fix: str = ""


@options.command()
@options.agent
@options.as_json
def doctor(as_json: bool, **flags: Unpack[AgentFlags]) -> None:
    """Check the server, the model and the size of the tools, with a fix for each finding."""
    agent = build_agent(flags)
    findings = with_probe(agent, lambda probe: _examine(probe, agent))
    if as_json:
        out_json([finding._asdict() for finding in findings])
    else:
        for level, text, fix in findings:
            out(f"{level:<8} {text}", _COLORS[level])
            if fix:
                out(f"{'':<8} {fix}")
    sys.exit(1 if any(finding.level == "error" for finding in findings) else 0)


def with_probe(agent: Agent, work: Callable[[Probe], Effects[T]]) -> T:
    """Do `work` on the agent's server, with a spinner while the model loads."""
    spinner = Spinner()
    spinner.start("loading the model")
    try:
        with closing(Server(agent.host, agent.headers, agent.timeout, agent.transport)) as server:
            return complete(work(Probe(server)))
    finally:
        spinner.stop()


def _examine(probe: Probe, config: Config) -> Effects[list[Finding]]:
    model = config.model
    if error := (yield from probe.ask("/api/version")).get("error"):
        return [Finding("error", error)]
    info, shown = yield from probe.basics(model)
    found = [Finding("ok", f"Ollama {info.version} answers at {probe.url}.")]
    found += _version_findings(info)
    if probe.is_cloud(model, shown):
        leaving = f"{model} runs in the cloud: prompts and tool results leave this machine."
        found.append(Finding("warning", leaving, "Use a local model to keep them here."))
    if error := shown.get("error"):
        return [*found, Finding("error", error)]

    capabilities = shown.get("capabilities")
    if capabilities and not {"completion", "tools"} & set(capabilities):
        fix = "Choose one that can: ollama pull qwen2.5:7b"
        return [*found, Finding("error", f"{model} cannot chat.", fix)]
    listed = ", ".join(capabilities or ["not reported"])
    found.append(Finding("ok", f"{model} has the capabilities: {listed}."))
    if info.can_render:
        try:
            base = {"model": model, **base_fields(config, info)}
            info = yield from probe.with_template(info, base)
        except OllamaError as error:
            found.append(Finding("error", f"The template could not be rendered. {error}"))
    found += _calling_findings(config, info)

    window, trained = info.trained_length, info.trained_length
    if not info.has_fixed_window:
        asked = (config.options or {}).get("num_ctx") or info.num_ctx
        window = asked or (yield from probe.window(model)) or configured_window(shown)
    found.append(_window_finding(window, trained))
    if config.toolbox:
        found.append(_tools_finding(config, info, window and min(window, trained or window)))
    return found


def worked_around(found: Template) -> list[str]:
    """List the template's defects that agents work around."""
    keeps_tools = "tools" not in found.lost
    keeps_system = "system text" not in found.lost
    defects = {
        "garbles the tools: it prints Go structs, not JSON": found.tools == "garbled",
        "never shows the tools": found.tools == "missing" and keeps_tools,
        "drops the tools after a tool result": found.forgets_tools and keeps_tools,
        "drops the system text after a tool result": found.forgets_system and keeps_system,
        "hides the calls of a turn that also has text": found.hides_calls,
    }
    return [f"The template {defect}." for defect, is_found in defects.items() if is_found]


def _calling_findings(config: Config, info: ModelInfo) -> list[Finding]:
    if cause := info.obstacle:
        if config.calling == "native" or (info.has_tools and not config.adapt):
            fix = 'Use calling="json", or --calling json.'
            return [Finding("error", f"Native calls do not work on this model: {cause}.", fix)]
        return [Finding("warning", why_json(info), "Hand-built payloads cannot rely on `tools`.")]
    if not info.template:
        return []
    findings = [Finding("warning", each, _WORKED_AROUND) for each in worked_around(info.template)]
    return findings or [Finding("ok", "The template shows tools, system text, calls and results.")]


def _version_findings(info: ModelInfo) -> Iterator[Finding]:
    gaps = {
        RENDERS_SINCE: "cannot show its prompts, so template bugs go unseen",
        KEEPS_CONTEXT_SINCE: "cuts long conversations silently, which agents must infer",
        LOGPROBS_SINCE: "cannot show raw tokens, so a renamed call goes unseen",
    }
    for release, gap in gaps.items():
        if info.predates(release):
            yield Finding("warning", f"This version {gap}.", _UPGRADE)


def _window_finding(window: int | None, trained: int | None) -> Finding:
    if window is None:
        most = f" The model was trained for {trained} tokens." if trained else ""
        unknown = f"The size of the context window is not known: the server does not say.{most}"
        return Finding("warning", unknown, "For a local model, set `num_ctx` to choose it.")
    sizes = f"The window holds {window} tokens{f', of {trained} trained' if trained else ''}."
    if trained and window > trained:
        return Finding("warning", sizes, "Lower `num_ctx`: Ollama silently uses the trained size.")
    return Finding("ok", sizes)


def _tools_finding(config: Config, info: ModelInfo, window: int | None) -> Finding:
    """Estimate the tools' size. Ollama counts tokens only by evaluating them, which is slow."""
    sizes = {
        name: len(compact(as_shown(tool.definition)).encode())
        for name, tool in config.toolbox.items()
    }
    tokens = round(sum(sizes.values()) / _BYTES_PER_TOKEN)
    share = f", {tokens / window:.0%} of the window" if window else ""
    text = (
        f"The agent's tool list ({plural(len(sizes), 'tool')}) takes about {tokens} tokens{share}."
    )
    if not window or tokens < window / 2:
        return Finding("ok", text)
    can_grow = not (info.has_fixed_window or (config.options or {}).get("num_ctx"))
    ceiling = min(config.max_context, info.trained_length or config.max_context) if can_grow else 0
    largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
    fix = f"Offer fewer tools (see --mcp-include), or raise `num_ctx`. The largest are: {largest}."
    return Finding("error" if tokens >= max(window, ceiling) else "warning", text, fix)


# The `explain` command: the prompt that the server makes of a payload, and what it lost.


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
    info = agent.model_info or ModelInfo()
    defects = worked_around(info.template) if info.template else []
    if usual_mode(agent.calling, bool(agent.toolbox), info, agent.adapt) == "json":
        defects = [why_json(info)] if info.obstacle else []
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
    request = payload.request()
    path = standalone.endpoint(payload)
    if not path.startswith("/v1/"):
        return request
    note(" ".join([f"Read as a request to {path}.", *endpoints.remarks(path, request)]))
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
    marked = copy.deepcopy(payload)
    losses = dict[str, str]()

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
        role = message.get("role")
        text = message.get("content")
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
