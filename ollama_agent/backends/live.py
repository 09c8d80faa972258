"""The real server and the real tools."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self, TypeVar

from .._util import jsonio
from .._util.effects import Effects, sleep
from ..errors import ContextOverflow, LimitReached, MalformedCall, OllamaError
from ..loop import inputs, payload
from ..loop.backend import RunStart
from ..loop.config import Config
from ..quirks.model_info import ModelInfo
from ..quirks.probe import Probe
from ..results import Call
from ..tools.calls import IntentHook, Outcome, PendingCall
from ..tools.executor import Executor
from ..tools.writes import unknown_in
from ..wire.http import ChatRequest, ResponseStream, Session
from ..wire.reply import Reply, log_exchange
from .cache import AgentCache

T = TypeVar("T")


class LiveBackend:
    def __init__(self, config: Config, session: Session, cache: AgentCache) -> None:
        self._config = config
        self._session = session
        self._cache = cache
        self._deadline: float | None = None
        self._executor: Executor

    @classmethod
    def for_client(cls, session: Session) -> Self:
        return cls(Config(timeout=session.timeout), session, AgentCache())

    def start(self, run: RunStart) -> Effects[ModelInfo]:
        self.start_tools(run)
        info = yield from self._cache.model_info(self._config, self._session, self._timeout)
        grown_before_pause = run.given.state.model_info.num_ctx
        return replace(info, num_ctx=max(info.num_ctx or 0, grown_before_pause or 0) or None)

    def start_tools(self, run: RunStart) -> None:
        """All of `start` that needs no server."""
        config, given = self._config, run.given
        if config.max_seconds:
            self._deadline = time.monotonic() + config.max_seconds - given.state.seconds
        self._executor = Executor(
            given.state.id,
            given.context,
            config.approve,
            self._cache.unknown_writes,
            unknown_in(given.history, config.toolbox),
            given.decisions is not None,
            config.tool_timeout,
            self._deadline,
        )

    def send(self, request: ChatRequest) -> Effects[ResponseStream]:
        sending = self._session.open("/api/chat", request.body, self._timeout(), request.streamed)
        if self._deadline is None:
            return (yield from sending)
        response = yield from self._in_time(sending)
        return response._replace(read=lambda: self._in_time(response.read()))

    def execute(self, pending: PendingCall, on_intent: IntentHook) -> Effects[Outcome]:
        return self._executor.execute(pending, on_intent)

    def refused(self, index: int, call: Call) -> None:
        """Only a recording keeps these."""

    def add_unknown(self, calls: Iterable[Call]) -> None:
        """Treat these writes as ones that may have been applied."""
        for call in calls:
            if tool := self._config.toolbox.get(call.name):
                self._executor.add_unknown(tool, call)

    def window(self) -> Effects[int | None]:
        return Probe(self._session, self._timeout).window(self._config.model)

    def sleep(self, seconds: float) -> Effects[None]:
        return sleep(min(seconds, self._timeout()))

    def remember(self, info: ModelInfo) -> None:
        self._cache.remember(self._config, self._session, info)

    def warm(self, context: Any) -> Effects[None]:
        """Send the request that a run would begin with, for a one-token reply."""
        config, started = self._config, time.monotonic()
        given = inputs.for_prompt(config, ".", context=context)
        yield from inputs.add_system(config, given)
        info = yield from self._cache.model_info(config, self._session, self._timeout)
        fields = payload.build(config, given.state, replace(info, logprobs=False)).fields
        body = jsonio.encode(fields | {"options": fields.get("options", {}) | {"num_predict": 1}})
        response = yield from self.send(ChatRequest(body, streamed=False))
        reply = Reply(response.status)
        yield from reply.receive(response, lambda chunks: ())
        log_exchange(config.model, body, reply, time.monotonic() - started)
        # A run grows the window, and one token of a call is expected to be unreadable.
        fault = reply.fault(config.model)
        if fault and not isinstance(fault, ContextOverflow | MalformedCall):
            raise fault

    def _timeout(self) -> float:
        if self._deadline is None:
            return self._config.timeout
        return max(0.001, min(self._config.timeout, self._deadline - time.monotonic()))

    def _in_time(self, effects: Effects[T]) -> Effects[T]:
        self._check_time()
        try:
            return (yield from effects)
        except OllamaError:
            self._check_time()
            raise

    def _check_time(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise LimitReached(
                f"Stopped at the time limit of {self._config.max_seconds:g} s. "
                "Raise `max_seconds` to allow more."
            ) from None
