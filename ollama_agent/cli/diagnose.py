"""Check a server, a model and an agent's tools before a run."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from .._util.effects import Effects
from .._util.jsonio import compact
from .._util.text import plural
from ..loop.config import Config, option
from ..loop.payload import base_fields
from ..quirks import model_info
from ..quirks.model_info import ModelInfo
from ..quirks.probe import Probe, ProbeError, configured_window
from ..quirks.template import Part, Template, as_shown

_UPGRADE = "Upgrade Ollama: https://ollama.com/download"
_WORKED_AROUND = "Agents work around this unless `adapt` is off. Hand-built payloads do not."
_BYTES_PER_TOKEN = 3.5


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    text: str
    fix: str = ""


def examine(probe: Probe, config: Config) -> Effects[None]:
    """Yields each `Finding`."""
    model = config.model
    if error := (yield from probe.ask("/api/version")).get("error"):
        yield Finding("error", error)
        return
    info, shown = yield from probe.basics(model)
    yield Finding("ok", f"Ollama {info.version} answers at {probe.url}.")
    yield from _version_findings(info)
    if probe.is_cloud(model, shown):
        leaving = f"{model} runs in the cloud: prompts and tool results leave this machine."
        yield Finding("warning", leaving, "Use a local model to keep them here.")
    if error := shown.get("error"):
        yield Finding("error", error)
        return

    capabilities = shown.get("capabilities")
    if capabilities is not None and "tools" not in capabilities:
        fix = "Choose one that can: ollama pull qwen2.5:7b"
        yield Finding("error", f"{model} cannot call tools.", fix)
        return
    listed = ", ".join(capabilities or ["not reported"])
    yield Finding("ok", f"{model} has the capabilities: {listed}.")
    if info.can_render:
        try:
            found = yield from probe.template({"model": model, **base_fields(config, info)})
        except ProbeError as error:
            yield Finding("error", f"The template could not be rendered. {error}")
        else:
            yield from _template_findings(found)

    window = info.trained_length
    if not info.has_fixed_window:
        asked = option(config, "num_ctx") or info.num_ctx
        window = asked or (yield from probe.window(model)) or configured_window(shown)
    yield _window_finding(window, info.trained_length)
    if config.toolbox:
        yield _tools_finding(config, info, window and min(window, info.trained_length or window))


def worked_around(found: Template) -> list[str]:
    """The template's defects that agents work around."""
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


def _loss_finding(part: Part) -> Finding:
    return Finding(
        "error" if part in ("tools", "results") else "warning",
        f"The template drops the {part}, and no work-around helps.",
        "Correct the TEMPLATE in a Modelfile, or choose another model.",
    )


def _version_findings(info: ModelInfo) -> Iterator[Finding]:
    gaps = {
        model_info.RENDERS_SINCE: "cannot show its prompts, so template bugs go unseen",
        model_info.KEEPS_CONTEXT_SINCE: "cuts long conversations silently, which agents must infer",
        model_info.LOGPROBS_SINCE: "cannot show raw tokens, so a renamed call goes unseen",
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
    """An estimate: Ollama counts tokens only by evaluating them, which can take minutes."""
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
    can_grow = not (info.has_fixed_window or option(config, "num_ctx"))
    ceiling = min(config.max_context, info.trained_length or config.max_context) if can_grow else 0
    largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
    fix = f"Offer fewer tools (see --mcp-include), or raise `num_ctx`. The largest are: {largest}."
    return Finding("error" if tokens >= max(window, ceiling) else "warning", text, fix)
