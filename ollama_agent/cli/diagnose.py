"""The commands that look at a model with no generation: doctor and explain."""

import os.path
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Literal, NamedTuple, TypeVar, Unpack

import click

from .. import findings
from .._util import jsonio
from .._util.effects import Effects, complete
from .._util.jsonio import compact
from .._util.text import plural
from ..agent import Agent
from ..calling.in_json import why_json
from ..calling.modes import usual_mode
from ..diffing import standalone
from ..errors import DefinitionError, OllamaError
from ..findings import Exchange
from ..findings.prompt import of_prompt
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
)
from ..quirks.probe import Probe, configured_window
from ..recording.fixture import Step
from ..recording.store import load
from ..wire.host import resolve
from ..wire.http import Server
from ..wire.messages import messages_of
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


class Check(NamedTuple):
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
    checks = with_probe(agent, lambda probe: _examine(probe, agent))
    has_error = any(check.level == "error" for check in checks)
    if as_json:
        out_json([check._asdict() for check in checks])
    else:
        for level, text, fix in checks:
            out(f"{level:<8} {text}", _COLORS[level])
            if fix:
                out(f"{'':<8} {fix}")
        if not has_error:
            out("\nTo see in which calling mode this model finishes more tasks, run:")
            out(f"  {_comparing_command(agent)}")
    sys.exit(1 if has_error else 0)


def _comparing_command(agent: Agent) -> str:
    words = ["ollama-agent", "eval", "helpdesk", "--agent", "helpdesk", "--model", agent.model]
    words += ["--calling", "native", "--calling", "json"]
    if agent.host:
        words += ["--host", resolve(agent.host).url]
    return shlex.join(words)


def with_probe(agent: Agent, work: Callable[[Probe], Effects[T]]) -> T:
    """Do `work` on the agent's server, with a spinner while the model loads."""
    spinner = Spinner()
    spinner.start("loading the model")
    try:
        with closing(Server(agent.host, agent.headers, agent.timeout, agent.transport)) as server:
            return complete(work(Probe(server)))
    finally:
        spinner.stop()


def _examine(probe: Probe, config: Config) -> Effects[list[Check]]:
    model = config.model
    if error := (yield from probe.ask("/api/version")).get("error"):
        return [Check("error", error)]
    info, shown = yield from probe.basics(model)
    found = [Check("ok", f"Ollama {info.version} answers at {probe.url}.")]
    found += _version_checks(info)
    if probe.is_cloud(model, shown):
        leaving = f"{model} runs in the cloud: prompts and tool results leave this machine."
        found.append(Check("warning", leaving, "Use a local model to keep them here."))
    if error := shown.get("error"):
        return [*found, Check("error", error)]

    capabilities = shown.get("capabilities")
    if capabilities and not {"completion", "tools"} & set(capabilities):
        fix = "Choose one that can: ollama pull qwen2.5:7b"
        return [*found, Check("error", f"{model} cannot chat.", fix)]
    listed = ", ".join(capabilities or ["not reported"])
    found.append(Check("ok", f"{model} has the capabilities: {listed}."))
    if info.can_render:
        try:
            base = {"model": model, **base_fields(config, info)}
            info = yield from probe.with_template(info, base)
        except OllamaError as error:
            found.append(Check("error", f"The template could not be rendered. {error}"))
    found += _calling_checks(config, info)

    window, trained = info.trained_length, info.trained_length
    if not info.has_fixed_window:
        asked = (config.options or {}).get("num_ctx") or info.num_ctx
        window = asked or (yield from probe.window(model)) or configured_window(shown)
    found.append(_window_check(window, trained))
    if config.toolbox:
        found.append(_tools_check(config, info, window and min(window, trained or window)))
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


def _calling_checks(config: Config, info: ModelInfo) -> list[Check]:
    if cause := info.obstacle:
        if config.calling == "native" or (info.has_tools and not config.adapt):
            fix = 'Use calling="json", or --calling json.'
            return [Check("error", f"Native calls do not work on this model: {cause}.", fix)]
        return [Check("warning", why_json(info), "Hand-built payloads cannot rely on `tools`.")]
    if not info.template:
        return []
    checks = [Check("warning", each, _WORKED_AROUND) for each in worked_around(info.template)]
    return checks or [Check("ok", "The template shows tools, system text, calls and results.")]


def _version_checks(info: ModelInfo) -> Iterator[Check]:
    gaps = {
        RENDERS_SINCE: "cannot show its prompts, so template bugs go unseen",
        KEEPS_CONTEXT_SINCE: "cuts long conversations silently, which agents must infer",
        LOGPROBS_SINCE: "cannot show raw tokens, so a renamed call goes unseen",
    }
    for release, gap in gaps.items():
        if info.predates(release):
            yield Check("warning", f"This version {gap}.", _UPGRADE)


def _window_check(window: int | None, trained: int | None) -> Check:
    if window is None:
        most = f" The model was trained for {trained} tokens." if trained else ""
        unknown = f"The size of the context window is not known: the server does not say.{most}"
        return Check("warning", unknown, "For a local model, set `num_ctx` to choose it.")
    sizes = f"The window holds {window} tokens{f', of {trained} trained' if trained else ''}."
    if trained and window > trained:
        return Check("warning", sizes, "Lower `num_ctx`: Ollama silently uses the trained size.")
    return Check("ok", sizes)


def _tools_check(config: Config, info: ModelInfo, window: int | None) -> Check:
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
        return Check("ok", text)
    can_grow = not (info.has_fixed_window or (config.options or {}).get("num_ctx"))
    ceiling = min(config.max_context, info.trained_length or config.max_context) if can_grow else 0
    largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
    fix = f"Offer fewer tools (see --mcp-include), or raise `num_ctx`. The largest are: {largest}."
    return Check("error" if tokens >= max(window, ceiling) else "warning", text, fix)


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
    exchange = _exchange(agent, subject, step, flags)
    if not (messages_of(exchange.request) and isinstance(exchange.request.get("model"), str)):
        _print_findings(findings.of_exchange(exchange), as_json)
        raise DefinitionError("This is not an /api/chat request: it needs `model` and `messages`.")
    try:
        prompt, in_prompt = with_probe(agent, lambda probe: of_prompt(probe, exchange))
    except OllamaError:
        _print_findings(findings.of_exchange(exchange), as_json)
        raise
    found = findings.Seen().new(
        [*findings.of_request(exchange), *in_prompt, *findings.of_reply(exchange)]
    )
    info = agent.model_info or ModelInfo()
    defects = worked_around(info.template) if info.template else []
    if usual_mode(agent.calling, bool(agent.toolbox), info, agent.adapt) == "json":
        defects = [why_json(info)] if info.obstacle else []
    if as_json:
        out_json(
            {
                "prompt": prompt,
                "findings": [each.as_json() for each in found],
                "lost": [each.text for each in found],
                "worked_around": defects,
            }
        )
        return
    out(prompt)
    _print_findings(found)
    if not found:
        out("--- Nothing is lost on the way.", "blue")
    if defects:
        out("\n  ".join(["--- This agent works around:", *defects]), "blue")


def _print_findings(found: list[findings.Finding], to_stderr: bool = False) -> None:
    write = note if to_stderr else out
    if found:
        write("--- Lost on the way:", "blue")
    for finding in found:
        write(f"  {finding.text}", "yellow")


def _exchange(agent: Agent, subject: str | None, step: int | None, flags: AgentFlags) -> Exchange:
    # Unlike pathlib, os.path does not fail on a prompt that is too long for a file's name.
    is_fixture = step or os.path.isdir(subject or "")  # noqa: PTH112
    if options.names_an_agent(flags) and not is_fixture:
        request = jsonio.decode(first_request(agent.events(subject or "Hello")))
        return Exchange(endpoints.CHAT, request, is_ours=True)
    if not subject:
        raise DefinitionError("Give a fixture, a file with a request, or an agent and a prompt.")
    given = _recorded(load(subject).step(step or 1)) if is_fixture else _lone_request(subject)
    if flags["model"]:  # The recorded reply is another model's.
        return Exchange(given.path, given.payload | {"model": agent.model}, is_ours=given.is_ours)
    return given


def _recorded(step: Step) -> Exchange:
    """Return a step with the cut results that its prompt has, in place of those that it led to."""
    exchange = step.exchange()
    steps = step.part.steps_since_question if step.part else []
    earlier = (each for each in steps if each.number < step.number)
    exchange.cut_results = [cut for each in earlier for cut in each.cut_results]
    return exchange


def _lone_request(source: str) -> Exchange:
    payload = load_payload(source)
    path = standalone.endpoint(payload)
    if not path.startswith("/v1/"):
        return Exchange(endpoints.CHAT, payload.request())
    note(f"Read as a request to {path}.")
    if doubt := standalone.doubt_about_endpoint(payload):
        note(doubt, "yellow")
    return Exchange(path, payload.request())
