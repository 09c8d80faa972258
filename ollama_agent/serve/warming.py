"""Load a model while someone is still typing."""

import asyncio
import time
from typing import Any

from .._util import log
from ..agent import Agent

IDLE_SECONDS = 240
"""A little less than the five minutes for which Ollama keeps a model loaded."""


class Warmer:
    """Warms an agent only if it is idle, so that callers cannot keep the model busy this way.

    It also keeps a warm-up from displacing a conversation in the server's prompt cache.
    """

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._last_used: dict[Agent, float] = {}

    def watch(self, agent: Agent, task: asyncio.Task[Any]) -> None:
        """Count `task` as use of the agent."""

        def ended(task: asyncio.Task[Any]) -> None:
            self._running.discard(task)
            self._last_used[agent] = time.monotonic()

        self._running.add(task)
        task.add_done_callback(ended)

    def warm(self, agent: Agent) -> None:
        """Return at once, and warm the agent in the background if it is idle."""
        last_used = self._last_used.get(agent, float("-inf"))
        if not self._running and time.monotonic() - last_used > IDLE_SECONDS:
            self.watch(agent, asyncio.create_task(_quietly_warm(agent)))


async def _quietly_warm(agent: Agent) -> None:
    try:
        await agent.awarm()
    except Exception as error:  # The run that follows reports it to the person who can act on it.
        log.info("warming %r failed: %s", agent.model, error)
