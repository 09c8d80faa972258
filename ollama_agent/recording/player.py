"""Serve a fixture's exchanges to the requests that match them."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from .._util import jsonio
from .._util.text import plural
from ..errors import AgentError, FixtureError, ReplayMismatch
from ..quirks.model_info import ModelInfo
from ..results import Json
from ..tools.schema import with_types
from ..wire.messages import functions_of, messages_of
from .jsondiff import Change, Differ, Rules, as_rules
from .manifest import FORMAT
from .store import Exchange, Fixture, Location, load

CONTROL_FIELDS = ("truncate", "shift", "logprobs")
"""An agent sets these by itself, so an upgrade may change them."""

_CHANGES_SHOWN = 3


class Player:
    """Serves each exchange of a fixture once, to the request that matches it.

    Pass it as `replay=`. Runs may share a player, in any order and from any thread. `ignore` has
    the paths and patterns that may differ. With `run_tools`, the tools and the approver run for
    real; with "reads", only the tools that do not write.
    """

    def __init__(
        self,
        fixture: Location | Fixture,
        *,
        ignore: Rules = (),
        run_tools: bool | Literal["reads"] = False,
        how_to_record: str = "",
    ) -> None:
        self.fixture = fixture if isinstance(fixture, Fixture) else load(fixture)
        self.run_tools = run_tools
        self.misses: list[AgentError] = []
        rules = ["stream", *as_rules(ignore)]
        self._differs = {False: Differ([*rules, *CONTROL_FIELDS]), True: Differ(rules)}
        self._unused = {e.number: e for e in self.fixture.exchanges if e.is_finished}
        self._resumed: set[int] = set()
        self._by_ending: dict[object, list[Exchange]] | None = None
        self._lock = threading.Lock()
        path = str(self.fixture.path)
        self._how_to_record = how_to_record or f"record={path!r} (or --record) in place of replay"

    def take(self, body: bytes, reuse: bool = False, is_hand_built: bool = False) -> Exchange:
        """The exchange for a request. With `reuse`, it may have been served before."""
        with self._lock:
            differ = self._differs[is_hand_built]
            served = [e for e in reversed(self.fixture.exchanges) if e.is_finished] if reuse else []
            exchange = self._match(body, differ) or self._first(body, differ, served)
            if exchange is None:
                nearby = served[::-1] or self._expected() or [*self._unused.values()]
                raise self.miss(self._explain(jsonio.decode(body), differ, nearby))
            self._unused.pop(exchange.number, None)
            return exchange

    def model_info(self, first_request: Callable[[ModelInfo], bytes]) -> ModelInfo:
        """That of the recorded run which a new one repeats, or else of the next in line."""
        runs = self.fixture.manifest.runs
        with self._lock:
            waiting = self._expected() or [*self._unused.values()]
            indexes = dict.fromkeys(e.entry.run for e in self._unused.values())
            infos = dict.fromkeys(runs[at].model_info for at in indexes if at is not None)
            for info in infos:
                if len(infos) == 1:
                    return info
                found = self._match(first_request(info), self._differs[False])
                if (
                    found
                    and found.entry.run is not None
                    and runs[found.entry.run].model_info == info
                ):
                    return info
        if runs:
            return next(iter(infos), runs[0].model_info)
        first, last = (waiting[0].request(), waiting[-1].request()) if waiting else ({}, {})
        return ModelInfo(logprobs=bool(first.get("logprobs")), keeps_tools="tools" in last)

    def resumed_run(self, question: object, decisions: Json) -> int | None:
        """The index of the recorded run that went on from a pause as this one does."""
        with self._lock:
            runs = enumerate(self.fixture.manifest.runs)
            left = {at: run for at, run in runs if run.resumes and at not in self._resumed}
            best = max(
                left,
                key=lambda at: (left[at].question == question, left[at].decisions == decisions),
                default=None,
            )
            if best is not None:
                self._resumed.add(best)
            return best

    def check_all_used(self, run: int | None = None) -> None:
        """Raise `ReplayMismatch` if an exchange, of any run or of this one, was never requested."""
        runs = self.fixture.manifest.runs
        interrupted = {at for at, each in enumerate(runs) if each.outcome == "incomplete"}
        optional = interrupted if self.fixture.outcome == "ok" else set()
        due = (e for e in self._expected() if e.entry.run not in optional)
        if unused := [e for e in due if run is None or e.entry.run == run]:
            raise self.mismatch(
                f"Replay of {self.fixture.path} ended early: step {unused[0].number} was never "
                f"requested ({plural(len(unused), 'exchange')} left unused)."
            )

    def mismatch(self, *lines: str, may_be_upgrade: bool = True) -> ReplayMismatch:
        """An error with these lines, and how to record again."""
        if may_be_upgrade and self.fixture.manifest.format < FORMAT:
            lines += (
                "An earlier release of ollama-agent recorded this. If your code has not changed, "
                "the upgrade is the likely cause: see the changelog.",
            )
        return ReplayMismatch("\n".join([*lines, f"To record it again: {self._how_to_record}"]))

    def miss(self, error: AgentError) -> AgentError:
        """Keep `error` in `misses`, so that a test fails even if its code catches it."""
        self.misses.append(error)
        return error

    def _expected(self) -> list[Exchange]:
        return [e for e in self._unused.values() if not e.entry.nested]

    def _match(self, body: bytes, differ: Differ) -> Exchange | None:
        return self._first(body, differ, self._likeliest_first(body))

    def _likeliest_first(self, body: bytes) -> Iterator[Exchange]:
        """The next in line, then those that end as the request does, then all."""
        yield from islice(self._unused.values(), 1)
        if self._by_ending is None:
            self._by_ending = {}
            for exchange in self._unused.values():
                self._by_ending.setdefault(self._ending(exchange.request()), []).append(exchange)
        alike = self._by_ending.get(self._ending(jsonio.decode(body)), [])
        alike = [exchange for exchange in alike if exchange.number in self._unused]
        exact = [exchange for exchange in alike if exchange.request_body == body]
        yield from chain(exact, alike, self._unused.values())

    def _ending(self, request: Json) -> object:
        messages = messages_of(request)
        said = [
            str(message.get("content")) for message in messages if message.get("role") == "user"
        ]
        return len(messages), hash(self._differs[True].mask("".join(said[-1:])))

    def _first(self, body: bytes, differ: Differ, exchanges: Iterable[Exchange]) -> Exchange | None:
        request = None
        for exchange in exchanges:
            if exchange.request_body == body:
                return exchange
            request = request or jsonio.decode(body)
            if next(self._changes(exchange, request, differ), None) is None:
                return exchange
        return None

    def _changes(self, exchange: Exchange, request: Json, differ: Differ) -> Iterator[Change]:
        recorded = exchange.request()
        if self.fixture.manifest.format == 1 and recorded.get("tools") != request.get("tools"):
            recorded, request = _with_property_types(recorded), _with_property_types(request)
        return differ.changes(recorded, request)

    def _explain(self, request: Json, differ: Differ, candidates: list[Exchange]) -> AgentError:
        path = self.fixture.path
        if not candidates:
            count = sum(exchange.is_finished for exchange in self.fixture.exchanges)
            if self.fixture.outcome == "incomplete":
                return incomplete(path, count)
            return self.mismatch(
                f"Replay of {path} has no step {count + 1}: the run sent one request too many."
            )
        compared = ((list(self._changes(e, request, differ)), e.number) for e in candidates)
        changes, number = min(compared, key=lambda pair: len(pair[0]))
        # A first request holds none of our own text.
        return self.mismatch(*_describe(path, number, changes), may_be_upgrade=number > 1)


def incomplete(path: Path, steps: int) -> FixtureError:
    return FixtureError(
        f"{path} is incomplete: its run was interrupted after {plural(steps, 'step')}. "
        "Go on with `ollama-agent fork`, or record it again."
    )


def _with_property_types(request: Json) -> Json:
    """Format 1 was recorded when a property that takes several types was sent with none."""
    request = copy.deepcopy(request)
    for function in functions_of(request):
        with suppress(KeyError, AttributeError, TypeError):  # Any client may have sent it.
            function["parameters"] = with_types(function["parameters"])
    return request


def _describe(path: Path, number: int, changes: list[Change]) -> list[str]:
    shown = changes[:_CHANGES_SHOWN]
    more = f", {len(shown)} of {len(changes)} changes shown" if shown != changes else ""
    title = f"Replay of {path} differs at step {number} (- recorded, + now{more}):"
    return [title, *(line for change in shown for line in change.lines())]
