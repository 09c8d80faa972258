"""The rules for the prompt that the server renders from a request. They need the server."""

import copy
import re
from collections.abc import Iterator

from .._util import jsonio
from .._util.effects import Effects
from ..quirks.model import KEEPS_CONTEXT_SINCE, ModelInfo, is_garbled
from ..quirks.probe import Probe
from ..results import Json
from ..wire.messages import ROLES, functions_of, messages_of
from .exchange import Exchange, Finding, quoted
from .window import larger_window

_OR_AGENT = "or use an `Agent`, which works around this"


def of_prompt(probe: Probe, exchange: Exchange) -> Effects[tuple[str, list[Finding]]]:
    """Return a request's prompt, and what of the request is not in it."""
    request = exchange.request
    info = yield from probe.check_can_render(str(request.get("model")))
    whole = request | {"truncate": False}
    marked = _Marked(whole)
    prompt = yield from probe.render(request)
    marked_prompt = yield from probe.render(marked.request)
    found = [*_garbled_tools(exchange, prompt), *marked.losses(marked_prompt)]
    found += _limits_of_server(exchange, info)
    if request != whole and prompt != (yield from probe.render(whole)):
        problem = "The oldest messages are dropped: they do not fit in the window."
        found.append(Finding("lost-prompt", problem, larger_window(exchange)))
    return prompt, found


def _garbled_tools(exchange: Exchange, prompt: str) -> Iterator[Finding]:
    is_packed = all(f'"name":"{name}","description"' in prompt for name in exchange.tools)
    if is_garbled(prompt, exchange.request) and not is_packed:
        yield Finding(
            "garbled-tools",
            "The tools are garbled: the template prints Go structs, not JSON.",
            f"Write {{{{ json .Function }}}} in the model's template, {_OR_AGENT}.",
        )


def _limits_of_server(exchange: Exchange, info: ModelInfo) -> Iterator[Finding]:
    window = exchange.options.get("num_ctx")
    trained = info.trained_length
    if isinstance(window, int) and trained and window > trained:
        problem = f"`num_ctx` is {window:,}, and Ollama silently uses the trained {trained:,}."
        yield Finding("clamped-window", problem, "Lower it, so that a long prompt is not cut.")
    forbids_loss = False in (exchange.request.get("truncate"), exchange.request.get("shift"))
    if forbids_loss and info.predates(KEEPS_CONTEXT_SINCE) and not exchange.is_ours:
        problem = f"Ollama {info.version} ignores `truncate` and `shift`, and cuts in silence."
        yield Finding("old-server", problem, "Upgrade to 0.12.6 or later.")


class _Marked:
    """A copy of a request with a unique mark in each part, to see which parts a prompt has.

    Their own words prove nothing: they may stand elsewhere too, or be rewritten by the server.
    """

    def __init__(self, request: Json) -> None:
        self.request = copy.deepcopy(request)
        self._losses: dict[str, Finding] = {}
        messages = messages_of(self.request)
        asked = [str(m.get("content")) for m in messages if m.get("role") in ("system", "user")]
        restated = set(re.findall(r'"name": ?"([^"]+)", ?"description"', "\n".join(asked)))
        for function in functions_of(self.request):
            if str(function.get("name")) not in restated:
                self._mark_tool(function)
        for at, message in enumerate(messages):
            follows_reply = at > 0 and messages[at - 1].get("role") == "assistant"
            if not follows_reply:  # Those calls have a finding without the prompt.
                self._mark_calls(message, at)
            text = message.get("content")
            is_system = message.get("role") == "system"
            if not (is_system and any(each.startswith(f"{text}\n\n") for each in asked)):
                self._mark_text(message, at)

    def losses(self, prompt: str) -> list[Finding]:
        """Return a finding for each mark that the prompt of `request` lacks."""
        shown = set(re.findall(r"probe_\d+_mark", prompt))
        lost = [loss for mark, loss in self._losses.items() if mark not in shown]
        missing = {loss.subject for loss in lost if loss.rule == "missing-tool"}
        return [loss for loss in lost if not (loss.rule == "missing-part" and missing)]

    def _mark(self, loss: Finding) -> str:
        mark = f"probe_{len(self._losses)}_mark"
        self._losses[mark] = loss
        return mark

    def _mark_tool(self, function: Json) -> None:
        name = str(function.get("name"))
        problem = f"The tool {quoted(name)} is missing: the template does not show it here."
        fix = f"List the tools as JSON in the system text too, {_OR_AGENT}."
        function["name"] = self._mark(Finding("missing-tool", problem, fix, name))
        # Some templates, such as gpt-oss's, leave out choices and nested fields.
        parameters = jsonio.fields(function.get("parameters"))
        for key, schema in jsonio.fields(parameters.get("properties")).items():
            match schema:
                case {"enum": list(choices)}:
                    choices.append(self._mark_part("choices", f"{name}.{key}"))
                case {"properties": dict(fields)} | {"items": {"properties": dict(fields)}}:
                    fields[self._mark_part("fields", f"{name}.{key}")] = {"type": "string"}

    def _mark_part(self, kind: str, path: str) -> str:
        problem = f"The {kind} of {quoted(path)} are not in the prompt."
        return self._mark(Finding("missing-part", problem, "Name them in its `description`.", path))

    def _mark_calls(self, message: Json, at: int) -> None:
        fix = f"Choose a model whose template shows earlier calls, {_OR_AGENT}."
        if message.get("content"):
            fix = f"Send that message with an empty `content`, {_OR_AGENT}."
        for function in functions_of(message, "tool_calls"):
            problem = (
                f"The call to {quoted(function.get('name'))} in messages[{at}] is hidden: the "
                "template does not show it, so the model may call again."
            )
            function["name"] = self._mark(Finding("hidden-call", problem, fix))

    def _mark_text(self, message: Json, at: int) -> None:
        role = message.get("role")
        text = message.get("content")
        if text and isinstance(text, str) and str(role).lower() in ROLES:
            problem = f"The text of messages[{at}] ({role}) is not in the prompt."
            fix = "If the model needs it, put it in a user message."
            message["content"] += self._mark(Finding("missing-text", problem, fix, str(role)))
