"""Play a fixture in place of the server and the tools."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._util import jsonio
from .._util.effects import Steps, ready
from .._util.text import one_line, plural
from ..backends.live import Live
from ..errors import (
    AgentError,
    DefinitionError,
    FixtureError,
    LimitReached,
    OllamaError,
    ReplayMismatch,
)
from ..loop.backend import Link, Post, Start
from ..quirks.probe import Facts
from ..results import Json
from ..tools.calls import Job
from .folder import check_is_latest
from .jsondiff import Change, Differ, Rule
from .manifest import INTERRUPTED, CallRecord
from .store import Exchange, Fixture, Location, load

_CHANGES_SHOWN = 3


class Player:
    """Serves each exchange of a fixture once, to the request that matches it.

    Runs may share a player, in any order and from any thread.
    """

    def __init__(
        self,
        fixture: Location | Fixture,
        *,
        ignore: Iterable[Rule] = (),
        run_tools: bool = False,
        how_to_record: str = "",
    ) -> None:
        self.fixture = fixture if isinstance(fixture, Fixture) else load(fixture)
        self.run_tools = run_tools
        self.misses: list[AgentError] = []
        self._differ = Differ(["stream", *ignore])
        self._unused = {e.number: e for e in self.fixture.exchanges if e.is_finished}
        self._lock = threading.Lock()
        path = str(self.fixture.path)
        self._how_to_record = how_to_record or f"record={path!r} (or --record) in place of replay"

    def take(self, body: bytes, reuse: bool = False) -> Exchange:
        """With `reuse`, a request whose exchanges have all been served gets the last again."""
        with self._lock:
            served = [e for e in reversed(self.fixture.exchanges) if e.is_finished] if reuse else []
            exchange = self._match(body, self._unused.values()) or self._match(body, served)
            if exchange is None:
                raise self.miss(
                    self._explain(
                        jsonio.decode(body),
                        served[::-1] or self._expected() or [*self._unused.values()],
                    )
                )
            self._unused.pop(exchange.number, None)
            return exchange

    def facts_for(self, start: Start) -> Facts:
        """The facts of the recorded run that this one repeats, or else of the next in line."""
        with self._lock:
            openings: dict[int, Exchange] = {}
            for exchange in self._unused.values():
                if exchange.entry.run is not None:
                    openings.setdefault(exchange.entry.run, exchange)
            unused = self._expected()
        runs = self.fixture.manifest.runs
        for run, exchange in openings.items():
            if len(openings) == 1 or self._match(start.first_request(runs[run].facts), [exchange]):
                return runs[run].facts
        if runs:
            return runs[next(iter(openings), 0)].facts
        return Facts(logprobs=not unused or bool(unused[0].request().get("logprobs")))

    def check_all_used(self) -> None:
        runs = self.fixture.manifest.runs
        interrupted = {index for index, run in enumerate(runs) if run.outcome == "incomplete"}
        is_optional = interrupted if self.fixture.outcome == "ok" else set()
        if unused := [e for e in self._expected() if e.entry.run not in is_optional]:
            raise self.mismatch(
                f"Replay of {self.fixture.path} ended early: step {unused[0].number} was never "
                f"requested ({plural(len(unused), 'exchange')} left unused)."
            )

    def mismatch(self, *lines: str) -> ReplayMismatch:
        return ReplayMismatch("\n".join([*lines, f"To record it again: {self._how_to_record}"]))

    def miss(self, error: AgentError) -> AgentError:
        self.misses.append(error)
        return error

    def _expected(self) -> list[Exchange]:
        return [e for e in self._unused.values() if not e.entry.aside]

    def _match(self, body: bytes, exchanges: Iterable[Exchange]) -> Exchange | None:
        request = None
        for exchange in exchanges:
            if exchange.request_body == body:
                return exchange
            request = request or jsonio.decode(body)
            if next(self._differ.changes(exchange.request(), request), None) is None:
                return exchange
        return None

    def _explain(self, request: Json, candidates: list[Exchange]) -> AgentError:
        path = self.fixture.path
        if not candidates:
            count = sum(exchange.is_finished for exchange in self.fixture.exchanges)
            if self.fixture.outcome == "incomplete":
                return incomplete(path, count)
            return self.mismatch(
                f"Replay of {path} has no step {count + 1}: the run sent one request too many."
            )
        compared = (
            (list(self._differ.changes(e.request(), request)), e.number) for e in candidates
        )
        changes, number = min(compared, key=lambda pair: len(pair[0]))
        return self.mismatch(*_describe(path, number, changes))


def incomplete(path: Path, steps: int) -> FixtureError:
    return FixtureError(
        f"{path} is incomplete: its run was interrupted after {plural(steps, 'step')}. "
        "Go on with `ollama-agent fork`, or record it again."
    )


def _describe(path: Path, number: int, changes: list[Change]) -> list[str]:
    more = (
        f", {_CHANGES_SHOWN} of {len(changes)} changes shown"
        if len(changes) > _CHANGES_SHOWN
        else ""
    )
    title = f"Replay of {path} differs at step {number} (- recorded, + now{more}):"
    return [title, *(line for change in changes[:_CHANGES_SHOWN] for line in change.lines())]


def _play(path: Path, exchange: Exchange, post: Post) -> Steps[None]:
    reply = post.reply
    reply.status, reply.streamed, reply.is_replayed = (
        exchange.entry.status or 0,
        exchange.streamed,
        True,
    )
    yield from post.relay(reply.feed(exchange.playable()))
    if broke := exchange.entry.broke:
        if broke == INTERRUPTED:
            raise incomplete(path, exchange.number - 1)
        if broke.type == LimitReached.__name__:
            raise LimitReached(broke.message)
        raise OllamaError(broke.message, transient=broke.transient)
    yield from post.relay(reply.end())


def _settle(jobs: Sequence[Job], records: Iterable[CallRecord]) -> None:
    """Give the waiting calls their recorded results."""
    by_index = {record.index: record for record in records if not record.refused}
    for index, job in enumerate(jobs):
        record = by_index.get(index)
        if job.is_pending and record and record.name == job.call.name:
            job.settle(record.status, record.output, record.content)


class Replaying:
    """A link that never reaches the server. Only with `run_tools` does it reach the tools."""

    def __init__(self, player: Player, live: Link) -> None:
        self._player = player
        self._live = live
        self._exchange: Exchange

    def begin(self, start: Start) -> Steps[Facts]:
        return ready(self._player.facts_for(start))

    def post(self, post: Post) -> Steps[None]:
        self._exchange = self._player.take(post.body)
        return _play(self._player.fixture.path, self._exchange, post)

    def execute(self, jobs: Sequence[Job]) -> Steps[None]:
        if self._player.run_tools:
            return (yield from self._live.execute(jobs))
        fixture, number = self._player.fixture, self._exchange.number
        _settle(jobs, fixture.results(self._exchange))
        if missing := next((job for job in jobs if job.is_pending), None):
            if fixture.outcome == "incomplete":
                raise self._player.miss(incomplete(fixture.path, number))
            raise self._player.miss(
                self._player.mismatch(
                    f"Replay of {fixture.path} differs at step {number}: "
                    f"{one_line(missing.call.name)} would run now, and has no recorded result."
                )
            )
        return None

    def window(self) -> Steps[int | None]:
        return ready(self._exchange.entry.window)

    def pause(self, seconds: float) -> Steps[None]:
        return ready(None)

    def keep(self, facts: Facts) -> None:
        """What a recording says of its server tells us nothing of today's."""

    def end(self, error: BaseException | None) -> None:
        """Whoever owns the player checks that it was used up."""


class Forking:
    """A link that plays a run's first steps, whatever is asked in them, and then goes live."""

    def __init__(self, fixture: Fixture, at: int | None, live: Live, run_tools: bool) -> None:
        self._fixture = fixture
        self._live = live
        self._run_tools = run_tools
        self._current: Exchange | None = None
        self._ahead = iter(fork_prefix(fixture, at))
        self._is_resuming = at is None

    def begin(self, start: Start) -> Steps[Facts]:
        if self._is_resuming:
            check_is_latest(self._fixture.path)
            if self._fixture.run_at(None).question.get("content") != start.task.question["content"]:
                raise DefinitionError(
                    "The prompt is not the recorded one. Say where to fork with `at`."
                )
        return self._live.begin(start)

    def post(self, post: Post) -> Steps[None]:
        self._current = next(self._ahead, None)
        if self._current is None:
            return self._live.post(post)
        return _play(self._fixture.path, self._current, post)

    def execute(self, jobs: Sequence[Job]) -> Steps[None]:
        if self._current:
            records = self._fixture.results(self._current)
            _settle(jobs, (r for r in records if r.status == "unknown" or not self._run_tools))
            self._live.doubt(job for job in jobs if job.call.status == "unknown")
        return self._live.execute(jobs)

    def window(self) -> Steps[int | None]:
        return self._live.window()

    def pause(self, seconds: float) -> Steps[None]:
        return self._live.pause(seconds)

    def keep(self, facts: Facts) -> None:
        self._live.keep(facts)

    def end(self, error: BaseException | None) -> None:
        self._live.end(error)


def fork_prefix(fixture: Fixture, at: int | None) -> list[Exchange]:
    """The complete replies up to step `at`, within the run that the step belongs to."""
    own = fixture.without_asides
    if at == 0 or not own:
        return []
    last = own[-1] if at is None else fixture.step(at)
    return [
        exchange
        for exchange in fixture.exchanges[: last.number]
        if exchange.entry.run == last.entry.run and exchange.reply().is_complete
    ]
