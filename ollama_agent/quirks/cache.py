"""What an agent's runs have learned about each model of each server."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from .._util.effects import Effects, sleep
from ..errors import OllamaError
from ..results import Json
from ..wire.http import Server
from .model import ModelInfo
from .probe import Probe

_PATIENCE_SECONDS = 60.0

BaseRequest = Callable[[ModelInfo], Json]
"""Returns the fields that a probe of the template shares with a run, so that no model reloads."""


class ModelCache:
    """The `ModelInfo` of each model. Threads and tasks may share it."""

    def __init__(self) -> None:
        self._models: dict[object, ModelInfo] = {}
        self._windows: dict[object, int] = {}
        """Kept apart, since a window can grow for a model whose look-ups failed."""
        self._learning = threading.Lock()

    def known(self, server: Server, model: str) -> ModelInfo | None:
        """Return what has been learned so far, without asking the server."""
        return self._models.get(_key(server, model))

    def remember(self, server: Server, model: str, info: ModelInfo) -> None:
        """Keep what a run has learned from its own requests."""
        key = _key(server, model)
        self._windows[key] = max(info.num_ctx or 0, self._windows.get(key, 0))
        # If a look-up failed, `info` has gaps, which the next run must ask about again.
        if known := self._models.get(key):
            largest = self._windows[key] or None
            self._models[key] = replace(
                info, num_ctx=largest, template=known.template, loses_calling=known.loses_calling
            )

    def get(self, server: Server, model: str, base: BaseRequest | None) -> Effects[ModelInfo]:
        """Ask the server what is not known yet, and with a `base` probe the template too.

        Runs that start together ask once.
        """
        key = _key(server, model)
        # Polled, since blocking on the lock would stall an event loop whose task holds it.
        give_up = time.monotonic() + min(_PATIENCE_SECONDS, server.timeout)
        while (info := self._models.get(key)) is None or (base and _lacks_template(info)):
            is_first = self._learning.acquire(blocking=False)
            try:
                if is_first or time.monotonic() > give_up:
                    info = yield from self._learn(server, model, base)
                    break
                yield from sleep(0.01)
            finally:
                if is_first:
                    self._learning.release()
        window = max(info.num_ctx or 0, self._windows.get(key, 0))
        return replace(info, num_ctx=window or None)

    def _learn(self, server: Server, model: str, base: BaseRequest | None) -> Effects[ModelInfo]:
        probe = Probe(server)
        info = self.known(server, model)
        if info is None:
            info, _ = yield from probe.basics(model)
        if base and _lacks_template(info):
            try:
                info = yield from probe.with_template(info, base(info))
            except OllamaError:
                info = replace(info, can_render=False)
        if not probe.may_know_more_later:
            self._models[_key(server, model)] = info
        return info


def _key(server: Server, model: str) -> object:
    return server.host.url, server.transport, model


def _lacks_template(info: ModelInfo) -> bool:
    return info.can_render and not info.template
