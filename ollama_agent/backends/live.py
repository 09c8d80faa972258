"""The real server and the real tools, and what an agent's runs learn of them."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._util import jsonio
from .._util.effects import Clock, Effects, sleep
from .._util.secrets import Secrets
from ..calling.recovery import ParsedReply
from ..errors import DefinitionError, OllamaError
from ..loop.backend import FirstRequest
from ..loop.config import Config
from ..loop.request import base_fields
from ..loop.rounds import BeforeWrite
from ..loop.state import Resume, RunInput
from ..quirks.model import ModelInfo
from ..quirks.probe import Probe
from ..tools.calls import CallState, unknown
from ..tools.exceptions import describe
from ..wire.http import Server
from ..wire.reply import Reply
from ..writes.approval import as_json
from ..writes.ledger import Ledger
from ..writes.memory import UnknownWrite
from ..writes.write import Write
from .executor import Executor
from .nesting import ActiveCall, RunScope, WritePolicy

_PATIENCE_SECONDS = 60.0


class ModelCache:
    """What has been learned about each model of each server."""

    def __init__(self) -> None:
        self._models: dict[object, ModelInfo] = {}
        self._windows: dict[object, int] = {}
        """Kept apart, since a window can grow for a model whose look-ups failed."""
        self._learning = threading.Lock()

    def known(self, server: Server, model: str) -> ModelInfo | None:
        return self._models.get(_key(server, model))

    def remember(self, server: Server, model: str, info: ModelInfo) -> None:
        key = _key(server, model)
        self._windows[key] = max(info.num_ctx or 0, self._windows.get(key, 0))
        # If a look-up failed, `info` has gaps, which the next run must ask about again.
        if known := self._models.get(key):
            largest = self._windows[key] or None
            self._models[key] = replace(
                info, num_ctx=largest, template=known.template, loses_calling=known.loses_calling
            )

    def get(self, server: Server, config: Config) -> Effects[ModelInfo]:
        """Ask the server what is not known yet. Runs that start together ask once."""
        key = _key(server, config.model)
        # Polled, since blocking on the lock would stall an event loop whose task holds it.
        give_up = time.monotonic() + min(_PATIENCE_SECONDS, server.timeout)
        while (info := self._models.get(key)) is None or _lacks_template(config, info):
            is_first = self._learning.acquire(blocking=False)
            try:
                if is_first or time.monotonic() > give_up:
                    info = yield from self._learn(key, Probe(server), config)
                    break
                yield from sleep(0.01)
            finally:
                if is_first:
                    self._learning.release()
        window = max(info.num_ctx or 0, self._windows.get(key, 0))
        return replace(info, num_ctx=min(window, config.max_context) or None)

    def _learn(self, key: object, probe: Probe, config: Config) -> Effects[ModelInfo]:
        info = self._models.get(key) or (yield from probe.basics(config.model))[0]
        if _lacks_template(config, info):
            base = {"model": config.model, **base_fields(config, info)}
            try:
                info = yield from probe.with_template(info, base)
            except OllamaError:
                info = replace(info, can_render=False)
        if not probe.may_know_more_later:
            self._models[key] = info
        return info


def _key(server: Server, model: str) -> object:
    return server.host.url, server.transport, model


def _lacks_template(config: Config, info: ModelInfo) -> bool:
    return config.adapt and bool(config.toolbox) and info.can_render and not info.template


@dataclass(frozen=True, eq=False, repr=False)
class Runtime:
    """What an agent shares with its copies, and how a front end wants their writes to run."""

    models: ModelCache = field(default_factory=ModelCache)
    unknown_writes: list[UnknownWrite] = field(default_factory=list)
    policy: WritePolicy | None = None


class LiveBackend:
    """The `Backend` that sends to the server, and runs calls with an `Executor`."""

    def __init__(
        self,
        config: Config,
        given: RunInput,
        server: Server,
        clock: Clock,
        runtime: Runtime,
        scope: RunScope,
        method: str,
    ) -> None:
        self.config, self.given, self.scope, self.method = config, given, scope, method
        self.server, self.clock = server, clock
        self.ledger = Ledger(
            given.state,
            config.toolbox,
            given.context,
            _caller_of(config, given.context, scope.secrets),
            runtime.unknown_writes,
            around=scope.outer.writes if scope.outer else None,
            paused=given.resume.reply.calls if given.resume else (),
        )
        self.send = server.send
        self._models = runtime.models

    def run(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None = None
    ) -> Effects[None]:
        config, state = self.config, self.given.state
        tool: Any = config.toolbox[call.name]
        active = ActiveCall(
            self.scope, call.snapshot(), state.steps, call.index, self.ledger.inside(call)
        )
        if tool.agent:
            running = tool.delegate(call, self, active)
        else:
            can_see = state.model_info.has_vision
            executor = Executor(
                self.ledger, config.approve, self.clock, config.tool_timeout, active, can_see
            )
            running = executor.run(call, earlier, before_write)
        try:
            yield from active.around(running)
        finally:
            active.is_abandoned = call.status != "ok"
            state.add_usage_of_call(active.usages)
            call.calls = [each for calls in list(active.inner_calls.values()) for each in calls]
            self.ledger.note_inner_writes(call, active.writes)
            has_failed = call.status in ("failed", "pending") and not call.approval
            if has_failed and call.has_inner_writes and not tool.agent:
                call.end(
                    unknown("it ended after an agent inside it began a write. Do not repeat it.")
                )
        yield active.take_events()
        if isinstance(active.error, DefinitionError) and self.scope.outer:
            self.scope.outer.error = active.error
        if active.error:
            raise active.error

    def start(self, first_request: FirstRequest) -> Effects[ModelInfo]:
        if self.given.resume:
            self._check_denials(self.given.resume)
        info = yield from self._models.get(self.server, self.config)
        grown_before_pause = self.given.state.model_info.num_ctx
        return replace(info, num_ctx=max(info.num_ctx or 0, grown_before_pause or 0) or None)

    def note(self, reply: Reply, parsed: ParsedReply) -> None:
        """Do nothing: only a recording keeps this."""

    def refused(self, call: CallState) -> None:
        """Do nothing: only a recording keeps this."""

    def window(self) -> Effects[int | None]:
        return Probe(self.server).window(self.config.model)

    def sleep(self, seconds: float) -> Effects[None]:
        return sleep(min(seconds, self.server.timeout))

    def remember(self, info: ModelInfo) -> None:
        self._models.remember(self.server, self.config.model, info)

    def _check_denials(self, resume: Resume) -> None:
        """Refuse to deny a write that another resume has made: the model would hear "Not run"."""
        calls, decisions = resume.reply.calls, as_json(resume.decisions)
        for call in calls:
            if decisions.get(call.id, True) is not True and call.name in self.config.toolbox:
                made = Write(self.ledger, call, calls[: call.index]).outcome_of_other_resume()
                if made and made.status != "failed":
                    raise DefinitionError(
                        f"An earlier resume of this state has run {call.name} (`{made.status}`), "
                        "so it cannot be denied. Resume with `True` to go on from that outcome."
                    )


def _caller_of(config: Config, context: Any, secrets: Secrets) -> str | None:
    """Return a digest of the caller's id, or None if the application names nobody."""
    try:
        caller = config.caller(context) if config.caller else None
        return None if caller is None else jsonio.digest(jsonio.compact(caller))
    except Exception as error:
        if context is None:  # As on the command line.
            return None
        cause = describe(error, secrets)
        raise DefinitionError(
            f"`caller` gave no id ({cause}). Return a string, a number or a tuple."
        ) from error
