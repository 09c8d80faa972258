"""What an agent has learned. Its runs, and the agents derived from it, share this."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from .._util import jsonio
from .._util.effects import Effects, sleep
from ..loop import payload
from ..loop.config import Config
from ..quirks import template
from ..quirks.model_info import ModelInfo
from ..quirks.probe import Probe, ProbeError
from ..quirks.template import Template
from ..tools.writes import UnknownWrites
from ..wire.http import Session

_PATIENCE_SECONDS = 60.0
_MOST_TOOL_SETS = 256

Key = tuple[str, object, str]
"""A server's address and transport, and a model."""


class AgentCache:
    def __init__(self) -> None:
        self.unknown_writes = UnknownWrites()
        self._models: dict[Key, ModelInfo] = {}
        self._for_tools: dict[tuple[Key, str], Template] = {}
        self._learning = threading.Lock()

    def known(self, config: Config, session: Session) -> ModelInfo | None:
        return self._models.get(_key(config, session))

    def remember(self, config: Config, session: Session, info: ModelInfo) -> None:
        known = self.known(config, session) or replace(info, template=None)
        largest = max(info.num_ctx or 0, known.num_ctx or 0) or None
        self._models[_key(config, session)] = replace(
            info, num_ctx=largest, template=known.template
        )

    def model_info(
        self, config: Config, session: Session, timeout: Callable[[], float]
    ) -> Effects[ModelInfo]:
        """Ask the server what is not known yet. Runs that start together ask once."""
        probe, key = Probe(session, timeout), _key(config, session)
        # Polled, since blocking on the lock would stall an event loop whose task holds it.
        give_up = time.monotonic() + min(_PATIENCE_SECONDS, timeout())
        while (info := self._models.get(key)) is None or _lacks_template(config, info):
            is_first = self._learning.acquire(blocking=False)
            try:
                if is_first or time.monotonic() > give_up:
                    info = yield from self._learn(config, key, probe)
                    break
                yield from sleep(0.01)
            finally:
                if is_first:
                    self._learning.release()
        info = replace(info, num_ctx=info.num_ctx and min(info.num_ctx, config.max_context))
        if config.adapt and config.toolbox and info.template and info.template.forgets_tools:
            return (yield from self._with_tools(config, key, probe, info, info.template))
        return info

    def _learn(self, config: Config, key: Key, probe: Probe) -> Effects[ModelInfo]:
        info = self._models.get(key) or (yield from probe.basics(config.model))[0]
        if _lacks_template(config, info):
            try:
                info = replace(info, template=(yield from probe.template(_base(config, info))))
            except ProbeError:
                info = replace(info, can_render=False)
        if not probe.may_know_more_later:
            self._models[key] = info
        return info

    def _with_tools(
        self, config: Config, key: Key, probe: Probe, info: ModelInfo, found: Template
    ) -> Effects[ModelInfo]:
        tools = template.tool_entries(found, list(config.toolbox.values()))
        name = key, jsonio.digest(tools)
        if name not in self._for_tools:
            if len(self._for_tools) >= _MOST_TOOL_SETS:
                self._for_tools.clear()
            with suppress(ProbeError):
                self._for_tools[name] = yield from probe.template_for(
                    found, _base(config, info), tools
                )
        return replace(info, template=self._for_tools.get(name, found))


def _key(config: Config, session: Session) -> Key:
    return session.host.url, session.transport, config.model


def _lacks_template(config: Config, info: ModelInfo) -> bool:
    return config.adapt and bool(config.toolbox) and info.can_render and not info.template


def _base(config: Config, info: ModelInfo) -> dict[str, object]:
    return {"model": config.model, **payload.base_fields(config, info)}
