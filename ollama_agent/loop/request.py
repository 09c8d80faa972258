"""Build a request, send it until it gets one complete reply, and show that as it arrives."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.effects import Effects
from .._util.secrets import Secrets
from ..calling.modes import NATIVE
from ..calling.protocol import Draft, Expected, TextFilter
from ..errors import CallCutOff, ContextOverflow, LogprobsRefused, OllamaError, RunnerCrashed
from ..events import Adjusted, Request, Response, Retry, Text, Thinking
from ..quirks.model import KEEPS_CONTEXT_SINCE, ModelInfo
from ..results import Json
from ..wire.http import HttpRequest, exchange
from ..wire.reply import Reply
from .backend import Backend
from .config import Config
from .phases import PHASES
from .state import RunState
from .window import Remedy, Window

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0


class Outgoing(NamedTuple):
    """A request's payload, and how it differs from the plain one."""

    payload: Json
    adjustments: Sequence[str]


def build(
    draft: Draft, config: Config, state: RunState, info: ModelInfo, streamed: bool
) -> Outgoing:
    """Complete a draft with the fields that do not depend on how tools are called."""
    may_be_call = draft.tools and PHASES[state.phase].demands != "typed answer"
    payload = {
        "model": config.model,
        "messages": draft.messages,
        "tools": draft.tools,
        "format": draft.format,
        "stream": streamed,
        **base_fields(config, info),
        "keep_alive": config.keep_alive,
        "logprobs": True if may_be_call and info.logprobs else None,
    }
    if draft.format and state.calling.skips_thinking:
        payload["think"] = False
    if draft.format and state.calling.needs_thinking:
        payload["think"] = True
    return Outgoing(_present(payload), draft.adjustments)


def base_fields(config: Config, info: ModelInfo) -> Json:
    """Return the fields that all requests share. A change among them could reload the model."""
    options: Json = {"num_ctx": info.num_ctx} if info.num_ctx else {}
    options.update(config.options or {})
    fields = {
        "options": options or None,
        "think": config.think,
        "truncate": False,
        "shift": None if info.allows_shift else False,
    }
    return _present(fields)


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Requester:
    """Sends one run's requests."""

    def __init__(self, config: Config, state: RunState, backend: Backend, secrets: Secrets) -> None:
        self.reply = Reply()
        """The reply that is arriving, or the last one."""
        self.payload: Json = {}
        """The request that it answers."""
        self.relay = TextRelay(NATIVE.text_filter(Expected({})))
        self._config = config
        self._state = state
        self._backend = backend
        self._secrets = secrets
        self._window = Window(config, state, backend)
        self._notes: list[str] = []
        self._has_learned = False

    def request(
        self, outgoing: Callable[[ModelInfo], Outgoing], new_filter: Callable[[], TextFilter]
    ) -> Effects[Reply]:
        """Return a complete reply. `MalformedCall` says that the server rejected the model's."""
        window, retries = self._window, 0
        window.earlier_count = None
        while True:
            payload, adjustments = outgoing(self._state.model_info)
            yield self._announce(adjustments)
            remedy: Remedy | None = None
            try:
                reply = yield from self._exchange(payload, new_filter())
            except ContextOverflow as error:
                remedy = yield from window.room_for_prompt(payload, error)
            except CallCutOff as error:
                remedy = yield from window.room_for_call(payload, error)
            except OllamaError as error:
                if not (isinstance(error, LogprobsRefused) and "logprobs" in payload):
                    yield from self._wait_or_raise(error, retries)
                    retries += 1
                    continue
                reason = "The server refuses `logprobs`; asking without."
                remedy = Remedy(reason, {"logprobs": False})
            else:
                window.was_call_cut = False
                if self._has_learned:  # Only now, since a larger window may not fit in memory.
                    self._backend.remember(self._state.model_info)
                    self._has_learned = False
                if reply.is_cut_off or self._state.model_info.allows_shift:
                    remedy = yield from window.room_for_reply(payload, reply)
            if remedy is None:
                return reply
            yield from self.retry(remedy.reason, **remedy.learned)

    def retry(self, reason: str, is_server_error: bool = False, **learned: Any) -> Effects[None]:
        """Say why the next request is made. `learned` are changes to the `ModelInfo`."""
        if learned:
            self._state.model_info = replace(self._state.model_info, **learned)
            self._has_learned = True
        self._secrets.log.log(logging.WARNING if is_server_error else logging.DEBUG, "%s", reason)
        self._notes.append(reason)
        yield [Retry(reason, is_server_error)]

    def _announce(self, adjustments: Sequence[str]) -> list[Adjusted]:
        new = [reason for reason in adjustments if reason not in self._state.adjustments]
        self._state.adjustments += new
        self._notes += new
        return list(map(Adjusted, new))

    def _exchange(self, payload: Json, text_filter: TextFilter) -> Effects[Reply]:
        state, model = self._state, self._config.model
        if cuts_silently := state.model_info.predates(KEEPS_CONTEXT_SINCE):
            self._window.check_prompt(payload)
        body = jsonio.encode(payload)
        step = state.usage.requests + 1
        self.payload = payload
        self.reply = reply = Reply()
        self.relay = TextRelay(text_filter)
        request = HttpRequest(
            body, model, payload["stream"], relay=self.relay.events, notes=self._notes
        )
        self._notes = []
        yield [Request(step, body)]
        try:
            yield from exchange(self._backend, request, self._secrets, reply)
        finally:
            state.usage += reply.usage
        yield [Response(step, reply.status, reply.body, reply.usage)]
        if fault := reply.fault(model, state.model_info.has_parser):
            raise fault
        if cuts_silently:
            self._window.check_prompt(payload, reply.usage)
        return reply

    def _wait_or_raise(self, error: OllamaError, retries: int) -> Effects[None]:
        # Text that has arrived may have been shown, so only a silent failure is retried.
        has_spoken = self.reply.text or self.reply.thinking
        allowed = 0
        if error.transient:
            allowed = self._config.retries
        elif isinstance(error, RunnerCrashed):  # The request itself may be the cause.
            allowed = min(1, self._config.retries)
        if has_spoken or retries >= allowed:
            raise error
        yield from self.retry(f"{error} Trying again.", is_server_error=True)
        pause = max(_FIRST_PAUSE * 2**retries, self.reply.retry_after)
        yield from self._backend.sleep(min(pause, _LONGEST_PAUSE))


class TextRelay:
    """Turns one reply's chunks into events, holding back what may be a call or reasoning."""

    def __init__(self, text_filter: TextFilter) -> None:
        self._filter = text_filter
        self._shown: list[str] = []
        self._thought = 0

    def events(self, chunks: list[Json]) -> list[object]:
        """Return the events for the chunks that have just arrived."""
        events: list[object] = []
        for chunk in chunks:
            if message := chunk.get("message"):
                if thinking := message.get("thinking"):
                    self._thought += len(thinking)
                    events.append(Thinking(thinking))
                piece = message.get("content")
                if piece and (text := self._filter.take(piece)):
                    self._shown.append(text)
                    events.append(Text(text))
        return events

    def release(self, text: str, thinking: str) -> Iterator[object]:
        """Yield what was held back, now that the reply's text and thinking are known."""
        shown = "".join(self._shown)
        if not text.startswith(shown.rstrip()):
            yield Retry("The text so far held reasoning or a call.")
            shown = ""
        if leaked := thinking[self._thought :]:
            yield Thinking(leaked)
        if rest := text[len(shown) :]:
            yield Text(rest)
