"""The link to a real server and real tools."""

import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from .._util import jsonio
from .._util.effects import Steps, sleep
from ..errors import LimitReached, OllamaError
from ..loop.backend import Post, Start
from ..loop.config import Settings
from ..quirks.probe import Facts, Lookups, Unanswered, can_render
from ..tools.calls import Job
from ..tools.executor import Runner
from ..tools.writes import Doubt, Doubts, identity
from ..wire.http import Session

_PATIENCE_SECONDS = 60.0


class Memory:
    """What an agent has learned. Its runs share this, from any thread or task."""

    def __init__(self, doubts: dict[str, Doubt] | None = None) -> None:
        self.facts: Facts | None = None
        self.learning = threading.Lock()
        self.doubts = {} if doubts is None else doubts


class Live:
    def __init__(self, settings: Settings, session: Session, memory: Memory) -> None:
        self._settings = settings
        self._session = session
        self._memory = memory
        self._doubts = Doubts(memory.doubts)
        self._deadline: float | None = None

    def begin(self, start: Start) -> Steps[Facts]:
        if self._settings.max_seconds:
            self._deadline = time.monotonic() + self._settings.max_seconds
        memory = self._memory
        self._doubts.learn(start.task.history, self._settings.toolbox)
        # Polled, since blocking on the lock would stall an event loop whose task holds it.
        give_up = time.monotonic() + min(_PATIENCE_SECONDS, self._timeout())
        while memory.facts is None:
            is_first = memory.learning.acquire(blocking=False)
            try:
                if is_first or time.monotonic() > give_up:
                    return memory.facts or (yield from self._learn())
                yield from sleep(0.01)
            finally:
                if is_first:
                    memory.learning.release()
        return memory.facts

    def _learn(self) -> Steps[Facts]:
        settings, lookups = self._settings, Lookups(self._session, self._timeout)
        facts, shown = yield from lookups.basics(settings.model)
        if settings.adapt and settings.toolbox and can_render(facts, shown):
            base = {"model": settings.model, **settings.base_payload(facts.num_ctx)}
            schemas = [tool.schema for tool in settings.toolbox.values()]
            with suppress(Unanswered):
                facts = replace(facts, template=(yield from lookups.template(base, schemas)))
        if not lookups.may_know_more_later:
            self._memory.facts = facts
        return facts

    def post(self, post: Post) -> Steps[None]:
        reply, session = post.reply, self._session
        try:
            self._check_time()
            reply.status, reply.retry_after = yield from session.send(
                "/api/chat", post.body, self._timeout()
            )
            while data := (yield from session.read()):
                yield from post.relay(reply.feed(data))
                self._check_time()
                if reply.size > jsonio.MAX_BYTES:
                    limit = f"{jsonio.MAX_BYTES >> 20} MiB"
                    raise OllamaError(f"The reply passed the limit of {limit}. Set `num_predict`.")
        except OllamaError:
            self._check_time()
            raise
        yield from post.relay(reply.end())

    def execute(self, jobs: Sequence[Job]) -> Steps[None]:
        approve, timeout = self._settings.approve, self._settings.tool_timeout
        return Runner(approve, self._doubts, timeout, self._deadline).execute(jobs)

    def doubt(self, jobs: Iterable[Job]) -> None:
        """Treat these writes as ones that may have been applied."""
        for job in jobs:
            if job.tool:
                self._doubts.add(identity(job.tool, job.call.arguments))

    def window(self) -> Steps[int | None]:
        return Lookups(self._session, self._timeout).window(self._settings.model)

    def pause(self, seconds: float) -> Steps[None]:
        return sleep(min(seconds, self._timeout()))

    def keep(self, facts: Facts) -> None:
        known = self._memory.facts or facts
        largest = max(facts.num_ctx or 0, known.num_ctx or 0) or None
        self._memory.facts = replace(facts, num_ctx=largest)

    def end(self, error: BaseException | None) -> None:
        """The session belongs to whoever drives the steps."""

    def _timeout(self) -> float:
        if self._deadline is None:
            return self._settings.timeout
        return max(0.001, min(self._settings.timeout, self._deadline - time.monotonic()))

    def _check_time(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise LimitReached(
                f"Stopped at the time limit of {self._settings.max_seconds:g} s. "
                "Raise `max_seconds` to allow more."
            ) from None
