"""Serve a fixture's exchanges to the requests that match them."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from .._util import jsonio
from .._util.text import plural
from ..errors import AgentError, DefinitionError, FixtureError, ReplayMismatch
from ..quirks.model_info import ModelInfo
from ..results import Json
from ..tools.schema import with_types
from ..wire.messages import functions_of
from .endpoints import CHAT, decode_request
from .jsondiff import Change, Differ, Rules, as_rules
from .manifest import FORMAT
from .store import Exchange, Fixture, Location, load

CONTROL_FIELDS = ("truncate", "shift", "logprobs")
"""An agent sets these by itself, so an upgrade may change them."""

_CHANGES_SHOWN = 3


@dataclass
class _Request:
    path: str
    body: bytes
    differ: Differ

    @cached_property
    def payload(self) -> Json:
        return decode_request(self.path, self.body)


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
        check_run_tools(run_tools)
        self.fixture = fixture if isinstance(fixture, Fixture) else load(fixture)
        self.run_tools = run_tools
        self.misses: list[AgentError] = []
        rules = as_rules(ignore)
        self._agent_differ = Differ([*rules, "stream", *CONTROL_FIELDS])
        self._client_differ = Differ([*rules, "stream"])
        self._other_differ = Differ(rules)
        self._finished = [e for e in self.fixture.exchanges if e.is_finished]
        self._unused = {e.number: e for e in self._finished}
        self._model_infos = {run.model_info for run in self.fixture.manifest.runs}
        self._resumed: set[int] = set()
        self._lock = threading.Lock()
        path = str(self.fixture.path)
        self._how_to_record = how_to_record or f"record={path!r} (or --record) in place of replay"

    def take(
        self, body: bytes, reuse: bool = False, is_hand_built: bool = False, path: str = CHAT
    ) -> Exchange:
        """The exchange for a request to `path`. With `reuse`, it may have been served before."""
        differ = self._client_differ if is_hand_built else self._agent_differ
        request = _Request(path, body, differ if path == CHAT else self._other_differ)
        with self._lock:
            # The indexes miss a match only in rare cases, such as format 1's tool schemas.
            rest = (e for e in self._finished if reuse or e.number in self._unused)
            exchange = self._first(request, chain(self._likeliest(request, reuse), rest))
            if exchange is None:
                raise self.miss(self._explain(request, reuse))
            self._unused.pop(exchange.number, None)
            return exchange

    def model_info(self, first_request: Callable[[ModelInfo], bytes]) -> ModelInfo:
        """That of the recorded run which a new one repeats, or else of the next in line."""
        if len(self._model_infos) == 1:
            return next(iter(self._model_infos))
        runs = self.fixture.manifest.runs
        with self._lock:
            waiting = self._waiting(CHAT)
            indexes = dict.fromkeys(e.entry.run for e in self._unused.values())
            infos = dict.fromkeys(runs[at].model_info for at in indexes if at is not None)
            for info in infos:
                request = _Request(CHAT, first_request(info), self._agent_differ)
                found = self._first(request, self._likeliest(request))
                if found and (run := found.entry.run) is not None and runs[run].model_info == info:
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
        """Raise `ReplayMismatch` if a chat, of any run or of this one, was never requested."""
        runs = self.fixture.manifest.runs
        interrupted = {at for at, each in enumerate(runs) if each.outcome == "incomplete"}
        optional = interrupted if self.fixture.outcome == "ok" else set()
        due = (e for e in self._expected(CHAT) if e.entry.run not in optional)
        if unused := [e for e in due if run is None or e.entry.run == run]:
            raise self.mismatch(
                f"Replay of {self.fixture.path} ended early: step {unused[0].number} was never "
                f"requested ({plural(len(unused), 'exchange')} left unused)."
            )

    def changes(self, path: tuple[str | int, ...], old: str, new: str) -> list[Change]:
        """How two texts at this place in a request differ, apart from what is ignored."""
        places = (path[:length] for length in range(len(path), 0, -1))  # A rule covers all below.
        return min((list(self._agent_differ.changes(old, new, at)) for at in places), key=len)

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

    def _expected(self, path: str) -> list[Exchange]:
        return [e for e in self._unused.values() if e.entry.path == path and not e.entry.nested]

    def _waiting(self, path: str) -> list[Exchange]:
        return self._expected(path) or [e for e in self._unused.values() if e.entry.path == path]

    def _likeliest(self, request: _Request, reuse: bool = False) -> Iterator[Exchange]:
        """The next in line, those with the same bytes, then those that may differ as allowed."""

        def available(exchanges: Sequence[Exchange]) -> Iterator[Exchange]:
            yield from (e for e in exchanges if e.number in self._unused)
            yield from reversed(exchanges) if reuse else ()

        if not reuse:
            yield from islice(self._unused.values(), 1)
        yield from available(self._by_body.get(request.body, ()))
        yield from available(self._by_key.get(self._key(request.path, request.payload), ()))

    @cached_property
    def _by_body(self) -> dict[object, list[Exchange]]:
        return self._grouped(lambda exchange: exchange.request_body)

    @cached_property
    def _by_key(self) -> dict[object, list[Exchange]]:
        return self._grouped(lambda exchange: self._key(exchange.entry.path, exchange.payload()))

    def _grouped(self, key: Callable[[Exchange], object]) -> dict[object, list[Exchange]]:
        groups: dict[object, list[Exchange]] = {}
        for exchange in self._finished:
            groups.setdefault(key(exchange), []).append(exchange)
        return groups

    def _key(self, path: str, payload: Json) -> str:
        differ = self._agent_differ if path == CHAT else self._other_differ
        return jsonio.digest(differ.without_ignored(payload))

    def _first(self, request: _Request, exchanges: Iterable[Exchange]) -> Exchange | None:
        for exchange in exchanges:
            if exchange.entry.path == request.path and (
                exchange.request_body == request.body
                or next(self._changes(exchange, request), None) is None
            ):
                return exchange
        return None

    def _changes(self, exchange: Exchange, request: _Request) -> Iterator[Change]:
        recorded, sent = exchange.payload(), request.payload
        if self.fixture.manifest.format == 1 and recorded.get("tools") != sent.get("tools"):
            recorded, sent = _with_property_types(recorded), _with_property_types(sent)
        return request.differ.changes(recorded, sent)

    def _explain(self, request: _Request, reuse: bool) -> AgentError:
        path, count = self.fixture.path, len(self._finished)
        recorded = [e for e in self._finished if e.entry.path == request.path]
        if self._finished and not recorded:
            paths = ", ".join(dict.fromkeys(e.entry.path for e in self._finished))
            line = f"Replay of {path} has no request to {request.path}, only to {paths}."
            return self.mismatch(line, may_be_upgrade=False)
        if not (candidates := recorded if reuse else self._waiting(request.path)):
            if self.fixture.outcome == "incomplete":
                return incomplete(path, count)
            return self.mismatch(
                f"Replay of {path} has no step {count + 1}: the run sent one request too many."
            )
        compared = ((list(self._changes(e, request)), e.number) for e in candidates)
        changes, number = min(compared, key=lambda pair: len(pair[0]))
        # A first request holds none of our own text.
        return self.mismatch(*_describe(path, number, changes), may_be_upgrade=number > 1)


def check_run_tools(run_tools: object) -> None:
    if run_tools not in (False, True, "reads"):
        raise DefinitionError('`run_tools` must be True, False or "reads".')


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
