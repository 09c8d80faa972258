"""Send a request until it gets one complete reply: retries, and a window that grows."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._util import jsonio
from .._util.effects import Effects
from .._util.log import log
from .._util.text import plural
from ..errors import (
    CallCutOff,
    ContextOverflow,
    IncompleteReply,
    LogprobsRefused,
    OllamaError,
    WindowFull,
)
from ..events import Adjusted, Request, Response, Retry
from ..quirks import window as windows
from ..quirks.call_syntax import ToolNames
from ..quirks.model_info import DEFAULT_WINDOW, KEEPS_CONTEXT_SINCE, ModelInfo
from ..quirks.streaming import TextRelay
from ..results import Json
from ..wire.http import ChatRequest
from ..wire.reply import Reply, log_exchange
from .backend import Backend
from .config import Config, option
from .payload import Payload
from .state import RunState

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_SLACK = 8
_FEW_TOKENS = 512
"""A default window is taken to be larger than this, and a call can well be this long."""
_RAISE_LIMITS = "Raise `num_predict` or `num_ctx` in `options`."


class Requester:
    backend: Backend

    def __init__(self, config: Config, state: RunState) -> None:
        self.reply = Reply()
        """The reply that is arriving, or the last one."""
        self.relay = TextRelay({})
        self._config = config
        self._state = state
        self._notes: list[str] = []
        self._retry_after = 0.0
        self._default_window: int | None = None
        self._was_call_cut = False
        self._earlier_count: int | None = None

    def request(self, build: Callable[[ModelInfo], Payload], tools: ToolNames) -> Effects[Reply]:
        """Raises `MalformedCall` if the server rejected what the model wrote."""
        retries, self._earlier_count = 0, None
        while True:
            payload, adjustments = build(self._state.model_info)
            for reason in adjustments:
                yield from self._adjust(reason)
            try:
                reply = yield from self._exchange(payload, tools)
            except ContextOverflow as error:
                yield from self._grow(payload, error.window or (yield from self._window()), error)
            except CallCutOff as error:
                yield from self._make_room_for_call(payload, error)
            except OllamaError as error:
                if isinstance(error, LogprobsRefused) and "logprobs" in payload:
                    self.learn(logprobs=False)
                    yield from self.retry("The server refuses `logprobs`; asking without.")
                else:
                    yield from self._wait_or_raise(error, retries)
                    retries += 1
            else:
                self._was_call_cut = False
                has_overrun = yield from self._has_overrun(reply)
                if reply.is_cut_off or has_overrun:
                    yield from self._make_room_for_reply(payload, reply)
                elif has_overrun is None:
                    self.learn(allows_shift=False)
                    yield from self.retry("The window is not known; asking with `shift` off.")
                else:
                    return reply

    def retry(self, reason: str, is_server_error: bool = False) -> Effects[None]:
        log.log(logging.WARNING if is_server_error else logging.DEBUG, "%s", reason)
        self._notes.append(reason)
        yield Retry(reason, is_server_error)

    def learn(self, **changes: Any) -> None:
        self._state.model_info = replace(self._state.model_info, **changes)
        self.backend.remember(self._state.model_info)

    def _adjust(self, reason: str) -> Effects[None]:
        if reason not in self._state.adjustments:
            self._state.adjustments.append(reason)
            self._notes.append(reason)
            yield Adjusted(reason)

    def _exchange(self, payload: Json, tools: ToolNames) -> Effects[Reply]:
        state, model = self._state, self._config.model
        cuts_silently = state.model_info.predates(KEEPS_CONTEXT_SINCE)
        window = self._asked_window() or DEFAULT_WINDOW
        if cuts_silently and windows.cannot_fit(payload, window):
            raise ContextOverflow("The prompt exceeds the context window.")

        body, step = jsonio.encode(payload), state.usage.requests + 1
        notes, self._notes, self._retry_after = self._notes, [], 0.0
        self.reply, self.relay = Reply(), TextRelay(tools)
        yield Request(step, body)
        started = time.monotonic()
        try:
            response = yield from self.backend.send(ChatRequest(body, payload["stream"], notes))
            self.reply = reply = Reply(response.status, response.streamed)
            self._retry_after = response.retry_after
            yield from reply.receive(response, self.relay.events)
        finally:
            state.usage += self.reply.usage
            log_exchange(model, body, self.reply, time.monotonic() - started)
        yield Response(step, reply.status, reply.body, reply.usage)
        if fault := reply.fault(model, state.model_info.has_parser):
            raise fault
        if cuts_silently and windows.may_be_cut(payload, reply.usage, window, self._earlier_count):
            # A count that fills the window may itself be cut.
            count = reply.usage.prompt_tokens
            self._earlier_count = self._earlier_count or (count if count < window else None)
            version = state.model_info.version
            raise ContextOverflow(f"Ollama {version} may have cut the conversation.")
        return reply

    def _wait_or_raise(self, error: OllamaError, retries: int) -> Effects[None]:
        # Text that has arrived may have been shown, so only a silent failure is retried.
        has_spoken = self.reply.text or self.reply.thinking
        if not error.transient or has_spoken or retries >= self._config.retries:
            raise error
        yield from self.retry(f"{error} Trying again.", is_server_error=True)
        pause = max(_FIRST_PAUSE * 2**retries, self._retry_after)
        yield from self.backend.sleep(min(pause, _LONGEST_PAUSE))

    def _has_overrun(self, reply: Reply) -> Effects[bool | None]:
        """Whether the server dropped the start of the prompt to go on writing. None: unknown."""
        if not self._state.model_info.allows_shift:
            return False
        if window := (yield from self._known_window()):
            return reply.usage.total_tokens >= window
        return False if reply.usage.total_tokens < _FEW_TOKENS else None

    def _make_room_for_reply(self, payload: Json, reply: Reply) -> Effects[None]:
        """A reply is cut off by `num_predict` or by a full window, and only the window is ours."""
        usage, limit = reply.usage, option(self._config, "num_predict")
        what = "was cut off" if reply.is_cut_off else "overran the context window"
        cause = f"The reply {what} after {plural(usage.output_tokens, 'token')}."
        # The window grows once only: a model that never stops would fill every larger one too.
        is_limited = reply.is_cut_off and limit and 0 < limit <= usage.output_tokens
        if not (is_limited or self._state.has_grown_for_reply):
            window = yield from self._window()
            if usage.total_tokens >= window - _SLACK:
                self._state.has_grown_for_reply = True
                return (yield from self._grow(payload, window, WindowFull(cause)))
        raise IncompleteReply(f"{cause} {_RAISE_LIMITS}")

    def _make_room_for_call(self, payload: Json, error: CallCutOff) -> Effects[None]:
        """A call ended early, by a limit or by the model's slip: the server does not say which.

        It is a slip, unless a limit was near or it happens twice in a row.
        """
        window = yield from self._window()
        limit = max(option(self._config, "num_predict") or 0, 0)
        room, has_grown = window - windows.likely_tokens(payload), self._state.has_grown_for_reply
        is_repeated, self._was_call_cut = self._was_call_cut, True
        if not is_repeated and min(room, limit or room) > _FEW_TOKENS:
            raise error
        cause = "The reply was cut off inside a call."
        if limit and (has_grown or limit < room):
            raise IncompleteReply(f"{cause} {_RAISE_LIMITS}") from error
        if has_grown:
            raise error
        self._state.has_grown_for_reply = True
        yield from self._grow(payload, window, WindowFull(cause))

    def _grow(self, payload: Json, window: int, error: ContextOverflow) -> Effects[None]:
        cap, trained = self._config.max_context, self._state.model_info.trained_length
        window = max(window, self._asked_window() or 0)
        size = windows.grown(window, min(cap, trained or cap), payload, error.prompt_tokens)
        if self._state.model_info.has_fixed_window:
            obstacle = "This model's window cannot grow: shorten the input or change the model"
        elif (fixed := option(self._config, "num_ctx")) is not None:
            obstacle = f"`num_ctx` is set to {fixed}: raise or remove it"
        elif size is None and trained and trained <= max(cap, window):
            obstacle = f"This model holds {trained} tokens: shorten the input or change the model"
        elif size is None:
            obstacle = f"The window grows no further than {cap} tokens: raise `max_context`"
        else:
            self.learn(num_ctx=size)
            yield from self.retry(f"The context window grows from {window} to {size} tokens.")
            return
        raise type(error)(f"{error} {obstacle}.", error.prompt_tokens, error.window) from None

    def _asked_window(self) -> int | None:
        info = self._state.model_info
        size = option(self._config, "num_ctx") or info.num_ctx
        return min(size, info.trained_length or size) if size else None

    def _known_window(self) -> Effects[int | None]:
        if asked := self._asked_window():
            return asked
        # Asked in each run, since the server may have restarted with another default.
        self._default_window = self._default_window or (yield from self.backend.window())
        return self._default_window

    def _window(self) -> Effects[int]:
        return (yield from self._known_window()) or DEFAULT_WINDOW
