"""What the server can tell us about itself and a model, with no generation."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._util import jsonio
from .._util.effects import Steps, sleep
from ..errors import OllamaError
from ..results import Json
from ..wire.http import Session
from ..wire.reply import Reply
from .template import Template, learn

DEFAULT_WINDOW = 4096
LOOKUP_SECONDS = 10.0

RENDERS_SINCE = (0, 11, 5)
KEEPS_CONTEXT_SINCE = (0, 12, 6)
LOGPROBS_SINCE = (0, 12, 11)


@dataclass(frozen=True)
class Facts:
    """Everything besides the agent that shapes a request. A recording keeps it for replay."""

    version: str | None = None
    trained_length: int | None = None
    num_ctx: int | None = None
    """The window that we ask for, once it has been grown or pinned."""
    logprobs: bool = True
    """Whether to ask for the model's raw tokens, to check the server's parser against them."""
    template: Template | None = None

    def predates(self, release: tuple[int, ...]) -> bool:
        number = tuple(map(int, re.findall(r"\d{1,9}", self.version or "")[:3]))
        return any(number) and number < release  # A build from source calls itself 0.0.0.


class Unanswered(Exception):
    """The server cannot be asked this."""


class Lookups:
    def __init__(self, session: Session, timeout: Callable[[], float]) -> None:
        self.may_know_more_later = False
        """A look-up failed because the server or the model was absent, not for good."""
        self._session = session
        self._timeout = timeout

    def basics(self, model: str) -> Steps[tuple[Facts, Json]]:
        """The facts that need no model loaded, and what `/api/show` said."""
        version = (yield from self.ask("/api/version")).get("version")
        if not isinstance(version, str):
            return Facts(), {}
        shown = yield from self.ask("/api/show", {"model": model})
        info, known = _section(shown, "model_info"), Facts(version)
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
        logprobs = uses_generic_parser(shown) and not known.predates(LOGPROBS_SINCE)
        return Facts(version, trained, pinned, logprobs), shown

    def window(self, model: str) -> Steps[int | None]:
        """The size that the model is loaded with."""
        loaded = (yield from self.ask("/api/ps")).get("models")
        entries = [e for e in loaded if isinstance(e, dict)] if isinstance(loaded, list) else []
        names = (model.lower(), f"{model.lower()}:latest")
        # Models that share weights are listed under the name that loaded them first.
        ours = [entry for entry in entries if str(entry.get("name")).lower() in names] or entries
        return _size(ours[0].get("context_length")) if len(ours) == 1 else None

    def template(self, base: Json, tools: list[Json]) -> Steps[Template]:
        return learn(
            lambda messages, tools: self.render(base | {"messages": messages, "tools": tools}),
            tools,
        )

    def render(self, payload: Json) -> Steps[str]:
        """The prompt for `payload`. Call this only if `can_render`: older servers would answer."""
        request = payload | {"stream": False, "_debug_render_only": True}
        # Rendering loads the model, so it gets the long timeout.
        answer = yield from self.ask("/api/chat", request, self._timeout())
        prompt = _section(answer, "_debug_info").get("rendered_template")
        if not isinstance(prompt, str):
            raise Unanswered(answer.get("error", "it returned no prompt"))
        return prompt

    def ask(
        self, path: str, payload: Json | None = None, timeout: float | None = None
    ) -> Steps[Json]:
        """The server's answer, or `{"error": ...}`. No look-up may fail a run."""
        pauses = [0.5, 0.1]
        while True:
            try:
                seconds = timeout or min(self._timeout(), LOOKUP_SECONDS)
                return (yield from self._fetch(path, payload, seconds))
            except OllamaError as error:
                if not (error.transient and pauses):
                    self.may_know_more_later |= not _is_unsupported(error)
                    return {"error": str(error)}
            yield from sleep(pauses.pop())

    def _fetch(self, path: str, payload: Json | None, timeout: float) -> Steps[Json]:
        body = None if payload is None else jsonio.encode(payload)
        status, _ = yield from self._session.send(path, body, timeout)
        reply = Reply(status)
        while reply.size <= jsonio.MAX_BYTES and (data := (yield from self._session.read())):
            reply.feed(data)
        reply.end()
        fault = reply.fault(payload["model"] if payload else "")
        if isinstance(fault, OllamaError):
            raise fault
        return reply.last


def _is_unsupported(error: OllamaError) -> bool:
    """A missing model is a 404 too, but it may be pulled later."""
    return error.status in (400, 404, 405, 501) and "ollama pull" not in str(error)


def can_render(facts: Facts, shown: Json) -> bool:
    is_local = not shown.get("remote_host")
    return facts.version is not None and not facts.predates(RENDERS_SINCE) and is_local


def uses_generic_parser(shown: Json) -> bool:
    """True unless the model is known to have a parser of its own or a Jinja template."""
    has_own = shown.get("parser") or re.search(r"^PARSER \S", str(shown.get("modelfile")), re.M)
    is_harmony = _section(shown, "details").get("family") in ("gptoss", "gpt-oss")
    return not (has_own or is_harmony or "{%" in str(shown.get("template")))


def configured_window(shown: Json) -> int | None:
    match = re.search(r"^num_ctx\s+(\d{1,9})", str(shown.get("parameters")), re.M)
    return int(match[1]) if match else None


def _section(answer: Json, name: str) -> Json:
    section = answer.get(name)
    return section if isinstance(section, dict) else {}


def _size(value: Any) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
