"""What an agent has learned. Its runs, and the agents derived from it, share this."""

import copy
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from .._util.effects import Effects, sleep
from ..loop import payload
from ..loop.config import Config
from ..quirks.model_info import ModelInfo
from ..quirks.probe import Probe, ProbeError
from ..tools.writes import UnknownWrites
from ..wire.http import Session

_PATIENCE_SECONDS = 60.0

Key = tuple[str, object, str]
"""A server's address and transport, and a model."""


class AgentCache:
    def __init__(self) -> None:
        self.unknown_writes = UnknownWrites()
        self._models: dict[Key, ModelInfo] = {}
        self._windows: dict[Key, int] = {}
        self._learning = threading.Lock()

    def without_writes(self) -> Self:
        """A cache that shares what is known about models, and has no unknown writes."""
        other = copy.copy(self)
        other.unknown_writes = UnknownWrites()
        return other

    def known(self, config: Config, session: Session) -> ModelInfo | None:
        return self._models.get(_key(config, session))

    def remember(self, config: Config, session: Session, info: ModelInfo) -> None:
        key = _key(config, session)
        self._windows[key] = max(info.num_ctx or 0, self._windows.get(key, 0))
        # If a look-up failed, `info` has gaps, which the next run must ask about again.
        if known := self._models.get(key):
            largest = self._windows[key] or None
            self._models[key] = replace(info, num_ctx=largest, template=known.template)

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
        window = max(info.num_ctx or 0, self._windows.get(key, 0))
        return replace(info, num_ctx=min(window, config.max_context) or None)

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


def _key(config: Config, session: Session) -> Key:
    return session.host.url, session.transport, config.model


def _lacks_template(config: Config, info: ModelInfo) -> bool:
    return config.adapt and bool(config.toolbox) and info.can_render and not info.template


def _base(config: Config, info: ModelInfo) -> dict[str, object]:
    return {"model": config.model, **payload.base_fields(config, info)}
