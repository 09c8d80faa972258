"""Learn about a server, a model and its template, with no generation."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from .._util import jsonio
from .._util.effects import Effects, sleep
from .._util.jsonio import compact
from ..errors import ModelNotFound, OllamaError
from ..results import Json
from ..wire import messages as wire
from ..wire.http import HttpRequest, Server, exchange
from ..wire.messages import Message, objects
from .model import (
    DEFAULT_WINDOW,
    KEEPS_CONTEXT_SINCE,
    LLAMA_SERVER_SINCE,
    LOGPROBS_SINCE,
    RENDERS_SINCE,
    ModelInfo,
    PromptPart,
    Template,
    adapt,
    find_listing,
    is_garbled,
    tool_entries,
)
from .reasoning import REASONING_TAGS

LOOKUP_SECONDS = 10.0
_MLX = "safetensors"

# Letters and underscores only: gpt-oss rewrites any other character in a tool's name.
_SYSTEM = "PROBE_SYSTEM"
_USER = "PROBE_USER"
_TEXT = "PROBE_TEXT"
_RESULT = "PROBE_RESULT"
_NAME, _CALL = "probe_tool", "probe_call"
_QUESTION = [wire.system(_SYSTEM), wire.user(_USER)]


class Probe:
    """Asks a server about itself and a model. A question that fails never fails a run."""

    def __init__(self, server: Server) -> None:
        self.may_know_more_later = False
        """A look-up failed because the server or the model was absent, not for good."""
        self.url = server.host.url
        self._server = server

    def basics(self, model: str) -> Effects[tuple[ModelInfo, Json]]:
        """Return what can be learned with no model loaded, and what `/api/show` said."""
        version = (yield from self.ask("/api/version")).get("version")
        if not isinstance(version, str):
            return ModelInfo(), {}
        shown = yield from self.ask("/api/show", {"model": model})
        info = jsonio.fields(shown.get("model_info"))
        known = ModelInfo(version)
        lengths = [
            value for key, value in info.items() if re.fullmatch(r"[^.]+\.context_length", key)
        ]
        trained = _size(
            info.get(f"{info.get('general.architecture')}.context_length", *lengths[:1])
        )
        pinned = None
        if known.predates(KEEPS_CONTEXT_SINCE):
            # Such a server cuts silently, which we can detect only in a window of known size.
            pinned = configured_window(shown) or DEFAULT_WINDOW
            pinned = min(pinned, trained or pinned)
        is_local = not self.is_cloud(model, shown)
        has_fixed_window = not is_local or jsonio.fields(shown.get("details")).get("format") == _MLX
        is_llama_server = known.is_at_least(LLAMA_SERVER_SINCE) and not has_fixed_window
        capabilities = shown.get("capabilities")
        if not isinstance(capabilities, list):
            capabilities = ["tools", "vision"]
        tags = [tag for tag in REASONING_TAGS.values() if tag in str(shown.get("template"))]
        return ModelInfo(
            version,
            trained,
            pinned,
            logprobs=not (_is_jinja(shown) or known.predates(LOGPROBS_SINCE)),
            can_render=is_local and not known.predates(RENDERS_SINCE),
            allows_shift=is_llama_server,
            sorts_format=is_llama_server and _is_jinja(shown),
            keeps_tools=is_local,
            has_fixed_window=has_fixed_window,
            has_parser=_has_own_parser(shown),
            has_tools="tools" in capabilities,
            has_vision="vision" in capabilities,
            end_of_thinking=next(iter(tags), "</think>" if "thinking" in capabilities else ""),
            thinks_first=is_local and "thinking" in capabilities,
            system=str(shown.get("system") or ""),
        ), shown

    def is_cloud(self, model: str, shown: Json) -> bool:
        """Whether the model runs in the cloud. Through a local server, only its tag may tell."""
        is_tagged = re.search(r":([^/:]*-)?cloud$", model.strip(), re.I)
        is_hosted = urlsplit(self.url).hostname == "ollama.com"
        return bool(is_tagged or is_hosted or shown.get("remote_host"))

    def window(self, model: str) -> Effects[int | None]:
        """Return the size of the window that the model is loaded with."""
        loaded = objects((yield from self.ask("/api/ps")).get("models"))
        names = (model.lower(), f"{model.lower()}:latest")
        ours = [entry for entry in loaded if str(entry.get("name")).lower() in names]
        if loaded and not ours:
            # Models that share weights are listed under the name that loaded them first.
            weights = _weights((yield from self.ask("/api/show", {"model": model})))
            ours = [entry for entry in loaded if _weights(entry) == weights]
        return _size(ours[0].get("context_length")) if len(ours) == 1 else None

    def with_template(self, info: ModelInfo, base: Json) -> Effects[ModelInfo]:
        """Add what the model's template loses, whichever tools it is given."""
        if info.has_tools:
            found = yield from TemplateProbe(lambda fields: self.render(base | fields)).learn()
        else:
            prompt = yield from self.render(base | {"messages": _QUESTION})
            found = Template(lost=() if _SYSTEM in prompt else ("system text",))
        return replace(info, template=found, loses_calling=bool(found.lost))

    def check_can_render(self, model: str) -> Effects[ModelInfo]:
        """Return a model's basics, or raise `OllamaError` if the server cannot show its prompts."""
        if error := (yield from self.ask("/api/version")).get("error"):
            raise OllamaError(error)
        info, shown = yield from self.basics(model)
        if self.is_cloud(model, shown):
            raise OllamaError(f"{model} runs in the cloud, which does not show its prompts.")
        if not info.can_render:
            raise OllamaError(
                f"Ollama {info.version} cannot show prompts. Upgrade to 0.11.5 or later."
            )
        return info

    def render(self, payload: Json) -> Effects[str]:
        """Return the prompt for `payload`. A server that cannot render would answer it instead."""
        request = payload | {"stream": False, "_debug_render_only": True}
        # Rendering loads the model, so it gets the long timeout.
        answer = yield from self.ask("/api/chat", request, self._server.timeout)
        prompt = jsonio.fields(answer.get("_debug_info")).get("rendered_template")
        if not isinstance(prompt, str):
            raise OllamaError(answer.get("error", "Ollama returned no prompt."))
        return prompt

    def ask(
        self, path: str, payload: Json | None = None, timeout: float = LOOKUP_SECONDS
    ) -> Effects[Json]:
        """Return the server's answer, or `{"error": ...}`."""
        body = jsonio.encode(payload) if payload else b""
        pauses = [0.5, 0.1]
        request = HttpRequest(body, path=path, lookup_seconds=timeout)
        while True:
            try:
                reply = yield from exchange(self._server, request, self._server.host.secrets)
                refusal = reply.refusal((payload or {}).get("model", ""))
                if isinstance(refusal, OllamaError):
                    raise refusal
                return reply.last
            except OllamaError as error:
                if not (error.transient and pauses):
                    self.may_know_more_later |= not _is_unsupported(error)
                    return {"error": str(error)}
            yield from sleep(pauses.pop())


def _is_unsupported(error: OllamaError) -> bool:
    """Whether asking again is of no use. A missing model is a 404 too, but may be pulled later."""
    return error.status in (400, 404, 405, 501) and not isinstance(error, ModelNotFound)


def _is_jinja(shown: Json) -> bool:
    """Whether the template in use is the model file's Jinja one, as it can be from 0.30."""
    return "{%" in str(shown.get("template"))


def _has_own_parser(shown: Json) -> bool:
    is_named = shown.get("parser") or re.search(r"^PARSER \S", str(shown.get("modelfile")), re.M)
    family = jsonio.fields(shown.get("details")).get("family")
    return bool(is_named) or family in ("gptoss", "gpt-oss")


def _weights(described: Json) -> list[object]:
    details = jsonio.fields(described.get("details"))
    return [details.get(key) for key in ("family", "parameter_size", "quantization_level")]


def configured_window(shown: Json) -> int | None:
    """Return the `num_ctx` that a model's Modelfile sets, from the reply of `/api/show`."""
    match = re.search(r"^num_ctx\s+(\d{1,9})", str(shown.get("parameters")), re.M)
    return int(match[1]) if match else None


def _size(value: Any) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


class _Tool:
    def __init__(self, name: str) -> None:
        parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
        self.definition: Json = {
            "name": name,
            "description": "Does nothing.",
            "parameters": parameters,
        }
        self.schema: Json = {"type": "function", "function": self.definition}


_TOOLS = (_Tool(_NAME),)


class TemplateProbe:
    """Learns what a model's template loses, by having the server render made-up conversations.

    They use tools of their own, so the result holds for every agent on that model. A work-around
    is kept only if the prompt that it gives has what was lost.
    """

    def __init__(self, render: Callable[[Json], Effects[str]]) -> None:
        self._render = render
        self._prompts: dict[str, str] = {}

    def learn(self) -> Effects[Template]:
        """Return the template's defects, with the work-arounds that its prompts bear out."""
        found = yield from self._tool_list()
        asking = yield from self._prompt(found, _QUESTION)
        answering = yield from self._prompt(found, _round(_TEXT))
        # gemma4 puts the text after the results, and ends the turn with it.
        is_harmful = _CALL not in answering or _TEXT in answering.partition(_RESULT)[2]
        hides_calls = is_harmful and _CALL in (yield from self._prompt(found, _round()))
        found = replace(
            found,
            hides_calls=hides_calls,
            forgets_tools=found.tools != "missing" and _mentions(answering) < _mentions(asking),
            forgets_system=_SYSTEM in asking and _SYSTEM not in answering,
        )
        checked = []
        for candidate in (yield from self._candidates(found, asking)):
            checked.append((yield from self._verified(candidate, answering)))
            if not checked[-1].lost:
                break
        return min(checked, key=lambda each: len(each.lost))

    def _tool_list(self) -> Effects[Template]:
        plain = yield from self._prompt(Template(), _QUESTION)
        if not is_garbled(plain, _QUESTION):
            return Template() if _mentions(plain) else Template("missing")
        packed = yield from self._prompt(Template("garbled"), _QUESTION)
        return Template("garbled" if f'"name":"{_NAME}"' in packed else "missing")

    def _candidates(self, found: Template, asking: str) -> Effects[list[Template]]:
        """List the ways to put back what is dropped, the best first."""
        if not (found.tools == "missing" or found.forgets_tools or found.forgets_system):
            return [found]
        before, _, after = asking.partition(_SYSTEM)
        unprompted = yield from self._prompt(found, _QUESTION[1:])
        if unprompted.startswith(before) and unprompted.endswith(after):
            default = unprompted[len(before) : len(unprompted) - len(after)]
            found = replace(found, default_system=default)
        in_user_turn = replace(found, forgotten_by="user")
        if found.forgets_system:
            return [in_user_turn]
        in_place = (yield from self._in_place(found)) if found.forgets_tools else []
        return [*in_place, found, in_user_turn]

    def _in_place(self, found: Template) -> Effects[list[Template]]:
        """Put the dropped text back where it stood, if a message that can carry it is beside it."""
        tools = [*_TOOLS, _Tool("probe_other")]
        whole = _between((yield from self._prompt(found, _QUESTION, tools)))
        rest = _between((yield from self._prompt(found, _round(_TEXT))))
        if whole.endswith(rest):
            dropped = whole.removesuffix(rest)
        elif whole.startswith(rest):
            dropped = whole.removeprefix(rest)
            found = replace(found, forgotten_by="user")
        else:
            return []
        listing = find_listing(dropped, [each["function"] for each in tool_entries(found, tools)])
        return [replace(found, listing=listing)] if listing else []

    def _verified(self, candidate: Template, unadapted: str) -> Effects[Template]:
        """Try a work-around, and return it with whatever is still absent from the prompt."""
        messages, _ = adapt(candidate, _round(_TEXT), _TOOLS)
        prompt = yield from self._prompt(candidate, messages)
        restates_tools = candidate.tools == "missing" or candidate.forgets_tools
        is_shown: dict[PromptPart, bool] = {
            "tools": not restates_tools or _mentions(prompt) > _mentions(unadapted),
            "system text": _SYSTEM in prompt,
            "calls": _CALL in prompt,
            "results": _RESULT in prompt,
        }
        return replace(candidate, lost=tuple(part for part in is_shown if not is_shown[part]))

    def _prompt(
        self, template: Template, messages: list[Message], tools: Sequence[_Tool] = _TOOLS
    ) -> Effects[str]:
        request = {"messages": messages, "tools": tool_entries(template, tools)}
        if (key := compact(request)) not in self._prompts:
            self._prompts[key] = yield from self._render(request)
        return self._prompts[key]


def _round(text: str = "") -> list[Message]:
    reply = wire.assistant(text, calls=[wire.call("probe0001", _CALL, {})])
    return [*_QUESTION, reply, wire.result("probe0001", "", _RESULT)]


def _mentions(prompt: str) -> int:
    return len(re.findall(rf"\b{_NAME}\b", prompt))


def _between(prompt: str) -> str:
    return prompt.partition(_SYSTEM)[2].partition(_USER)[0]
