"""Put a run together: its settings, clock, connection, secrets, backend and loop."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

from . import backends
from ._util.effects import Clock, Effects, is_async, ready
from ._util.secrets import Secrets
from .backends import FixtureOptions, ForkOptions
from .backends.live import LiveBackend, RunMode
from .backends.nesting import RunScope, current
from .errors import AgentError, DefinitionError
from .events import EventHook, RunEnded, RunStarted
from .images import Image, ImageSource
from .loop.backend import Backend
from .loop.config import Config, Settings
from .loop.history import History
from .loop.inputs import add_system, prompt_input
from .loop.run import Run
from .loop.state import RunInput
from .results import Result, RunTools
from .run_settings import RunSettings
from .streams import Work
from .tools.functions import needs_context
from .wire.host import resolve
from .wire.http import Server
from .writes.approval import Approver

WHOLE = RunMode(is_followed=False, is_streamed=False)
FOLLOWED = RunMode(is_followed=True, is_streamed=False)
STREAMED = RunMode(is_followed=True, is_streamed=True)

_PASS_CONTEXT = "Pass one with `context=`."


class ResumeOptions(FixtureOptions, total=False):
    """The keywords of `Agent.resume` and its variants."""

    context: Any
    """Given to every `Context[T]` parameter. It is never sent or recorded."""
    approve: Approver | None
    """In place of the agent's."""
    options: Mapping[str, Any] | None
    """Merged over the agent's."""
    on_event: EventHook | None
    """In place of the agent's."""
    run_tools: RunTools
    """Run the tools of replayed steps for real: all of them, or only the "reads"."""


class RunOptions(ResumeOptions, ForkOptions, RunSettings, total=False):
    """The keywords of `Agent.run` and its variants."""

    history: History | None
    """The `messages` of an earlier result."""
    images: Sequence[ImageSource | Image]
    """Paths or bytes."""


def options_from(settings: RunSettings) -> RunOptions:
    """Return the keywords that give a new run these settings."""
    return cast(RunOptions, dict(settings))


def prepare(
    agent: Config,
    mode: RunMode,
    given: RunInput,
    options: RunOptions,
    outer_clock: Clock | None = None,
) -> Work[Result]:
    """Prepare a run. Nothing happens until a stream drives it, or the run that delegates to it."""
    config = _for_run(agent, given.state.settings, options)
    if given.context is None and config.context_user:
        raise DefinitionError(f"{config.context_user} needs a context. {_PASS_CONTEXT}")
    call = current()
    if call and not (outer_clock or given.resume):  # Those two have their ids already.
        given.state.id = call.next_run_id(given.question["content"])
    run = _PreparedRun(config, mode, given, options, outer_clock)
    is_observed = run.scope.hooks or run.scope.outer
    return Work(run.effects(), run.server, run.so_far, run.scope.report if is_observed else None)


def prepare_warming(config: Config, context: Any) -> Work[None]:
    """Prepare the one request of `Agent.warm`. In a test or a replay, there is none."""
    if context is None and callable(config.system) and needs_context(config.system):
        raise DefinitionError(f"`system` needs a context. {_PASS_CONTEXT}")
    server = server_of(config)
    given = prompt_input(config, ".", None, {"context": context})
    scope = RunScope.of_request(server.host.secrets)

    def effects() -> Effects[None]:
        yield from add_system(config, given)
        live = LiveBackend(config, given, server, Clock(), scope, WHOLE)
        yield from Run(config, given, live, Clock(), scope.secrets, streamed=False).warm()

    is_offline = backends.active_scope or (scope.parent and scope.parent.replay)
    return Work(ready(None) if is_offline else effects(), server, lambda: None)


def server_of(config: Config, clock: Clock | None = None) -> Server:
    """Return an agent's server, with a connection of its own that opens when it is first used."""
    transport = backends.transport(config.transport)
    return Server(backends.host(config.host), config.headers, config.timeout, transport, clock)


def secrets_of(config: Config) -> Secrets:
    """Return the secrets that an agent's runs hide."""
    return _with_secrets_of_tools(resolve(config.host, config.headers).secrets, config)


class _PreparedRun:
    """A `Run` with all that is around it. It tells the hooks and the outer run how it went."""

    def __init__(
        self,
        config: Config,
        mode: RunMode,
        given: RunInput,
        options: RunOptions,
        outer_clock: Clock | None,
    ) -> None:
        self._config = config
        self._mode = mode
        self._given = given
        self._options = options
        self._clock = Clock(config.max_seconds, given.state.seconds, outer_clock)
        self._run: Run | None = None
        self.server = server_of(config, self._clock)
        secrets = _with_secrets_of_tools(self.server.host.secrets, config)
        self.scope = RunScope.of_run(
            given.state.id, secrets, config._runtime.policy, config.on_event, mode.is_followed
        )

    def so_far(self) -> Result:
        if self._run:
            return self._run.result()
        state = self._given.state
        return Result(calls=[*state.calls], messages=[*state.messages], usage=state.usage)

    def effects(self) -> Effects[None]:
        config, state = self._config, self._given.state
        call = self.scope.outer
        used_before = state.usage
        if call:
            self.scope.report(RunStarted(config.model, call.call, call.started_at))
        else:
            self.scope.report(RunStarted(config.model))
        failure = None
        try:
            yield from _require_asyncio()
            self._clock.start()
            if call:
                call.inner_calls[state.id] = state.calls
            live = LiveBackend(
                config, self._given, self.server, self._clock, self.scope, self._mode
            )
            yield from backends.with_backend(live, self._options, self._loop)
        except BaseException as error:
            failure = error
            if isinstance(error, AgentError):
                error.result = self.so_far()
            raise
        finally:
            if call:
                call.usages.append(state.usage - used_before)
            self.scope.report(RunEnded(self.so_far(), failure))

    def _loop(self, backend: Backend) -> Effects[None]:
        config, given = self._config, self._given
        self._run = Run(
            config, given, backend, self._clock, self.scope.secrets, self._mode.is_streamed
        )
        yield from add_system(config, given)
        yield from self._run.effects()


def _for_run(config: Config, settings: RunSettings, options: RunOptions) -> Config:
    """Return the agent's settings, with those that one run has put in their place."""
    changes = Settings()
    if own_options := settings.get("options"):
        changes["options"] = {**(config.options or {}), **own_options}
    if "approve" in options:
        changes["approve"] = options["approve"]
    if "on_event" in options:
        changes["on_event"] = options["on_event"]
    return dataclasses.replace(config, **changes) if changes else config


def _with_secrets_of_tools(secrets: Secrets, config: Config) -> Secrets:
    for tool in config.toolbox.values():
        secrets |= secrets_of(tool.agent) if isinstance(tool.agent, Config) else tool.secrets
    return secrets


def _require_asyncio() -> Effects[None]:
    if (yield from is_async()):
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise DefinitionError(
                "An agent's async methods need asyncio. Under trio, call `run` in a thread."
            ) from None
