"""The real server and the real tools."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .. import statuses
from .._util import jsonio
from .._util.effects import Clock, Effects, sleep
from .._util.secrets import Secrets
from ..calling.protocol import ParsedReply
from ..errors import DefinitionError
from ..loop.backend import FirstRequest
from ..loop.config import Config
from ..loop.request import base_fields
from ..loop.rounds import BeforeWrite
from ..loop.state import Resume, RunInput
from ..quirks.model import ModelInfo
from ..quirks.probe import Probe
from ..results import Json
from ..tools.calls import CallState, unknown
from ..tools.exceptions import describe
from ..tools.tool import Tool
from ..wire.http import Server
from ..wire.reply import Reply
from ..writes.approval import as_json
from ..writes.ledger import Ledger
from ..writes.write import Write
from .executor import Executor
from .nesting import ActiveCall, RunScope


class RunMode(NamedTuple):
    """How a run is driven. The agents that it delegates to are driven in the same way."""

    is_followed: bool
    """Someone reads its events from a stream."""
    is_streamed: bool
    """Its requests ask for their replies in chunks."""


class DelegatingTool(Tool[..., Any], ABC):
    """A tool whose call is a run of its own, which can pause with the run around it."""

    @abstractmethod
    def delegate(self, call: CallState, outer: "LiveBackend", inside: ActiveCall) -> Effects[None]:
        """End the call with the inner run's answer, or leave it pending with that run's pause."""


class LiveBackend:
    """The `Backend` that sends to the server, and runs calls with an `Executor`."""

    def __init__(
        self,
        config: Config,
        given: RunInput,
        server: Server,
        clock: Clock,
        scope: RunScope,
        mode: RunMode,
    ) -> None:
        self.config = config
        self.given = given
        self.server = server
        self.clock = clock
        self.scope = scope
        self.mode = mode
        self.ledger = Ledger(
            given.state,
            config.toolbox,
            given.context,
            _caller_of(config, given.context, scope.secrets),
            config._runtime.unknown_writes,
            around=scope.outer.writes if scope.outer else None,
            paused=given.resume.reply.calls if given.resume else (),
        )
        self.send = server.send
        self._models = config._runtime.models

    def run(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None = None
    ) -> Effects[None]:
        config, state = self.config, self.given.state
        tool = config.toolbox[call.name]
        active = ActiveCall(
            self.scope, call.snapshot(), state.steps, call.index, self.ledger.inside(call)
        )
        if isinstance(tool, DelegatingTool):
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
            has_failed = (
                call.is_pending or statuses.has_failed(call.status)
            ) and not call.write.approval
            if has_failed and call.write.has_inner_writes and not tool.agent:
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
        config = self.config
        base = self._base_request if config.adapt and config.toolbox else None
        info = yield from self._models.get(self.server, config.model, base)
        window = min(info.num_ctx or 0, config.max_context)
        grown_before_pause = self.given.state.model_info.num_ctx or 0
        return replace(info, num_ctx=max(window, grown_before_pause) or None)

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

    def _base_request(self, info: ModelInfo) -> Json:
        return {"model": self.config.model, **base_fields(self.config, info)}

    def _check_denials(self, resume: Resume) -> None:
        """Refuse to deny a write that another resume has made: the model would hear "Not run"."""
        calls = resume.reply.calls
        decisions = as_json(resume.decisions)
        for call in calls:
            if decisions.get(call.id, True) is not True and call.name in self.config.toolbox:
                made = Write(self.ledger, call, calls[: call.index]).outcome_of_other_resume()
                if made and not statuses.has_failed(made.status):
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
