"""The `doctor` command: check a server, a model and an agent's tools before a run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Literal, NamedTuple, TypeVar, Unpack

from .._util.effects import Effects, complete
from .._util.jsonio import compact
from .._util.text import plural
from ..agent import Agent
from ..errors import OllamaError
from ..loop.config import Config
from ..loop.request import base_fields
from ..quirks.model import (
    KEEPS_CONTEXT_SINCE,
    LOGPROBS_SINCE,
    RENDERS_SINCE,
    ModelInfo,
    PromptPart,
    Template,
    as_shown,
)
from ..quirks.probe import Probe, configured_window
from ..wire.http import Server
from . import options
from .loading import build_agent
from .options import AgentFlags
from .terminal import Spinner, out, out_json

T = TypeVar("T")

_COLORS = {"ok": "green", "warning": "yellow", "error": "red"}
_UPGRADE = "Upgrade Ollama: https://ollama.com/download"
_WORKED_AROUND = "Agents work around this unless `adapt` is off. Hand-built payloads do not."
_BYTES_PER_TOKEN = 3.5


class Finding(NamedTuple):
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
    for level, text, fix in () if as_json else findings:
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
    if capabilities is not None and "tools" not in capabilities:
        fix = "Choose one that can: ollama pull qwen2.5:7b"
        return [*found, Finding("error", f"{model} cannot call tools.", fix)]
    listed = ", ".join(capabilities or ["not reported"])
    found.append(Finding("ok", f"{model} has the capabilities: {listed}."))
    if info.can_render:
        try:
            template = yield from probe.template({"model": model, **base_fields(config, info)})
            found += _template_findings(template)
        except OllamaError as error:
            found.append(Finding("error", f"The template could not be rendered. {error}"))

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
    keeps_tools, keeps_system = "tools" not in found.lost, "system text" not in found.lost
    defects = {
        "garbles the tools: it prints Go structs, not JSON": found.tools == "garbled",
        "never shows the tools": found.tools == "missing" and keeps_tools,
        "drops the tools after a tool result": found.forgets_tools and keeps_tools,
        "drops the system text after a tool result": found.forgets_system and keeps_system,
        "hides the calls of a turn that also has text": found.hides_calls,
    }
    return [f"The template {defect}." for defect, is_found in defects.items() if is_found]


def _template_findings(found: Template) -> list[Finding]:
    findings = [Finding("warning", defect, _WORKED_AROUND) for defect in worked_around(found)]
    findings += map(_loss_finding, found.lost)
    return findings or [Finding("ok", "The template shows tools, system text, calls and results.")]


def _loss_finding(part: PromptPart) -> Finding:
    return Finding(
        "error" if part in ("tools", "results") else "warning",
        f"The template drops the {part}, and no work-around helps.",
        "Correct the TEMPLATE in a Modelfile, or choose another model.",
    )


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
