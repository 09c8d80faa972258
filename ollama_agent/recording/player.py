"""Serve a fixture's steps to the requests that match them."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from .._util import jsonio
from .._util.secrets import Secrets
from .._util.text import plural
from ..calling import WORDING
from ..calling.modes import result_in
from ..diffing.change import Change, JsonPath
from ..diffing.jsondiff import NOWHERE, Differ, Place, Profile
from ..errors import AgentError, DefinitionError, FixtureError, ReplayMismatch
from ..formats.endpoints import CHAT, decode_request, response_suffix
from ..quirks.model import ModelInfo
from ..results import Json, RunTools
from ..wire.messages import is_streamed, messages_of
from . import format1
from .fixture import Caller, Fixture, Part, Step
from .manifest import FORMAT, Failure
from .rules import Rules, as_rules
from .secrets import value_today, values_to_names
from .store import Location, load
from .substitute import Substitutes, with_values

THREAD_ADVICE = (
    "If a tool sends it from a thread of its own, start that thread's work through "
    "`contextvars.copy_context().run`, and record again."
)
RESULT_ADVICE = (
    "If that part of the result differs on every run, as a time does, recording again cannot "
    "help: give `ignore` a pattern for it."
)
_CHANGES_SHOWN = 3
_CONTENT_TYPES = {
    "json": "application/json",
    "ndjson": "application/x-ndjson",
    "sse": "text/event-stream",
}


class Playback(NamedTuple):
    """A recorded response. With a `failure`, it breaks off after `body`."""

    status: int
    body: bytes
    content_type: str
    failure: Failure | None


@dataclass
class _Request:
    path: str
    body: bytes
    differ: Differ
    caller: Caller | None = None
    """The call that sends it, if a tool does."""

    @cached_property
    def payload(self) -> Json:
        return decode_request(self.path, self.body)


class Player:
    """Serves each exchange of a fixture once, to the request that matches it.

    Pass it as `replay=`. Runs may share a player, in any order and from any thread. `ignore` has
    the paths and patterns that may differ. `substitute` has today's values for the names that the
    `Recorder` had. With `run_tools`, the tools and the approver run for real; with "reads", only
    the tools that do not write.
    """

    def __init__(
        self,
        fixture: Location | Fixture,
        *,
        ignore: Rules = (),
        substitute: Substitutes | None = None,
        run_tools: RunTools = False,
        how_to_record: str = "",
        secrets: Secrets | None = None,
    ) -> None:
        check_run_tools(run_tools)
        self._secrets = secrets or Secrets()
        self._filled: set[str] = set()
        """The names of the secrets that have today's values in `fixture`."""
        if isinstance(fixture, Fixture):
            recorded = fixture
        else:
            recorded = load(fixture, self._secrets)
            names = (hidden.name for hidden in recorded.secrets)
            self._filled = {name for name in names if value_today(name, self._secrets)}
        self.fixture = with_values(recorded, substitute)
        self.run_tools = run_tools
        self.has_run_write = False
        self.misses: list[AgentError] = []
        self._rules = as_rules(ignore)
        self._differs: dict[Profile, Differ] = {}
        self._finished = [step for step in self.fixture.steps if step.is_finished]
        self._unused = {step.number: step for step in self._finished}
        self._lines = defaultdict[Caller | None, deque[Step]](deque)
        for step in self._finished:
            self._lines[step.caller].append(step)
        self._model_infos = dict.fromkeys(part.record.model_info for part in self.fixture.parts)
        self._resumes = [part for part in self.fixture.parts if part.record.resumes]
        self._lock = threading.Lock()
        path = str(self.fixture.path)
        self._how_to_record = how_to_record or f"record={path!r} (or --record) in place of replay"

    def add_secrets(self, secrets: Secrets) -> None:
        """Know these too, as a run's headers: to match them by name, and to hide them in errors."""
        with self._lock:
            if (known := self._secrets | secrets) is not self._secrets:
                self._secrets = known
                self._differs = {}

    def take(
        self,
        body: bytes,
        sender: Profile,
        path: str = CHAT,
        reuse: bool = False,
        caller: Caller | None = None,
        advice: str = "",
    ) -> Step:
        """Return the step that matches a request. With `reuse`, it may have been served before.

        `advice` goes into the mismatch, if there is one.
        """
        request = _Request(path, body, self._differ(sender, path), caller)
        with self._lock:
            # The indexes miss a match only in rare cases, such as format 1's tool schemas.
            rest = (step for step in self._finished if reuse or step.number in self._unused)
            step = self._first(request, chain(self._likeliest(request, reuse), rest))
            if step is None:
                error = self._explain(request, reuse)
                raise self.miss(type(error)(f"{error}\n{advice}") if advice else error)
            self._unused.pop(step.number, None)
            return step

    @staticmethod
    def play(step: Step, request: bytes | None = None) -> Playback:
        """Return a step's response: whole or streamed as `request` asks, or else as recorded."""
        entry = step.entry
        body = step.playable()
        streamed = step.streamed
        if request and step.is_chat and entry.status == 200:
            streamed = is_streamed(jsonio.decode(request))
            if step.streamed and not streamed:
                body = jsonio.as_lines([step.reply.merged()])
            elif streamed and not (step.streamed or entry.fault or entry.error):
                body = jsonio.as_lines(jsonio.decode_all(body))
        is_json = streamed or (step.is_chat and entry.status == 200) or body.lstrip()[:1] == b"{"
        kind = _CONTENT_TYPES[response_suffix(entry.path, streamed)] if is_json else "text/plain"
        return Playback(entry.status or 0, body, kind, entry.error)

    def would_serve(self, step: Step, other: Step) -> bool:
        """Whether `step` matches the request of a step in another recording."""
        differ = self._differ("agent" if other.part else "client", other.entry.path)
        return bool(self._first(_Request(other.entry.path, other.request_body, differ), [step]))

    def expects(self, body: bytes) -> bool:
        """Whether a step that has not been served matches an agent's request."""
        with self._lock:
            request = _Request(CHAT, body, self._differ("agent"))
            return bool(self._first(request, self._unused.values()))

    def model_info(
        self, first_request: Callable[[ModelInfo], bytes], caller: Caller | None = None
    ) -> ModelInfo:
        """Return that of the recorded run which a new one repeats, or else of the next in line."""
        if len(self._model_infos) == 1:
            return next(iter(self._model_infos))
        with self._lock:
            steps = chain(self._lines[caller], self._unused.values())
            due = (s.part.record.model_info for s in steps if s.part and s.number in self._unused)
            infos = dict.fromkeys([*islice(due, 1), *self._model_infos])
            for info in infos:
                request = _Request(CHAT, first_request(info), self._differ("agent"), caller)
                found = self._first(request, self._likeliest(request))
                if found and found.part and found.part.record.model_info == info:
                    return info
            if infos:
                return next(iter(infos))
            waiting = self._waiting(CHAT)
        first, last = (waiting[0].request(), waiting[-1].request()) if waiting else ({}, {})
        return ModelInfo(logprobs=bool(first.get("logprobs")), keeps_tools="tools" in last)

    def take_resume(self, question: object, decisions: Json) -> Part | None:
        """Return the recorded resume that is most like this one, each only once."""
        with self._lock:
            best = max(
                self._resumes,
                key=lambda p: (p.record.question == question, p.record.decisions == decisions),
                default=None,
            )
            if best:
                self._resumes.remove(best)
            return best

    def check_all_used(self, run: int | None = None) -> None:
        """Raise `ReplayMismatch` if a step, of any run or of this one, was never requested."""
        unused = [
            step
            for step in self._unused.values()
            if (step.is_chat or step.entry.by_client) and not step.entry.nested
            if run in (None, step.entry.run) and not (step.part and step.part.was_stopped)
        ]
        if not unused:
            return
        first = unused[0]
        lines = [
            f"Replay of {self.fixture.path} ended early: step {first.number} was never "
            f"requested ({plural(len(unused), 'exchange')} left unused)."
        ]
        others = (part.steps for part in self.fixture.parts if part is not first.part)
        if any(steps and steps[0].number < first.number < steps[-1].number for steps in others):
            lines.append(f"It was sent in the middle of another run. {THREAD_ADVICE}")
        raise self.mismatch(*lines)

    def pass_over_stopped(self) -> None:
        """Serve no step of a run that its user stopped: it would answer a retry of that run."""
        kept = {n: s for n, s in self._unused.items() if not (s.part and s.part.was_stopped)}
        self._unused = kept or self._unused

    def changes(
        self, path: JsonPath, old: object, new: object, place: Place = NOWHERE
    ) -> list[Change]:
        """Return how two values at this place differ, apart from what is ignored."""
        differ = self._differ("agent")
        if old == new or differ.covers(path):
            return []
        return list(map(self._without_secrets, differ.changes(old, new, path, place)))

    def mismatch(self, *lines: str, may_be_upgrade: bool = True) -> ReplayMismatch:
        """Return an error with these lines, and how to record again."""
        is_old = any(part.record.wording < WORDING for part in self.fixture.parts)
        if may_be_upgrade and (is_old or self.fixture.format < FORMAT):
            lines += (
                "An earlier release of ollama-agent recorded this. If your code has not changed, "
                "the upgrade is the likely cause: see the changelog.",
            )
        return ReplayMismatch("\n".join([*lines, f"To record it again: {self._how_to_record}"]))

    def miss(self, error: AgentError) -> AgentError:
        """Keep `error` in `misses`, so that a test fails even if its code catches it."""
        self.misses.append(error)
        return error

    def _differ(self, sender: Profile, path: str = CHAT) -> Differ:
        profile: Profile = sender if path == CHAT else "other endpoint"
        differs = self._differs  # Another thread's `add_secrets` may replace it.
        if profile not in differs:
            to_names = values_to_names(self.fixture.secrets, self._secrets, self._filled)
            normalise = to_names.text if self.fixture.secrets else str
            differs[profile] = Differ(self._rules, profile, normalise)
        return differs[profile]

    def _without_secrets(self, change: Change) -> Change:
        """Hide secrets before a change is trimmed for showing, which could leave a part of one."""
        old, new = map(self._secrets.hide_in_json, (change.old, change.new))
        if old == new and change.old != change.new:
            change = change._replace(note="one has a secret's value, and the other only its name")
        return change._replace(old=old, new=new)

    def _waiting(self, path: str, caller: Caller | None = None) -> list[Step]:
        """Return the unused steps that a request from the program, or from this call, may mean."""
        unused = [step for step in self._unused.values() if step.entry.path == path]
        if caller:  # Release 0.2.0 noted only that some tool sent a step.
            return [s for s in unused if s.entry.nested and s.caller in (caller, None)]
        return [step for step in unused if not step.entry.nested] or unused

    def _likeliest(self, request: _Request, reuse: bool = False) -> Iterator[Step]:
        """Yield the next in line, those with the same bytes, then those that differ as allowed."""

        def available(steps: Sequence[Step]) -> Iterator[Step]:
            yield from (step for step in steps if step.number in self._unused)
            if reuse:
                yield from reversed(steps)

        line = self._lines[request.caller]
        while line and line[0].number not in self._unused:
            line.popleft()
        if not reuse:
            yield from islice(line, 1)
        yield from available(self._by_body.get(request.body, ()))
        yield from available(self._by_key.get(self._key(request.path, request.payload), ()))

    @cached_property
    def _by_body(self) -> dict[object, list[Step]]:
        return self._grouped(lambda step: step.request_body)

    @cached_property
    def _by_key(self) -> dict[object, list[Step]]:
        return self._grouped(lambda step: self._key(step.entry.path, step.payload()))

    def _grouped(self, key: Callable[[Step], object]) -> dict[object, list[Step]]:
        groups: dict[object, list[Step]] = {}
        for step in self._finished:
            groups.setdefault(key(step), []).append(step)
        return groups

    def _key(self, path: str, payload: Json) -> str:
        return jsonio.digest(self._differ("proxy", path).without_ignored(payload))

    def _first(self, request: _Request, steps: Iterable[Step]) -> Step | None:
        for step in steps:
            if step.entry.path == request.path and (
                step.request_body == request.body or not any(self._changes(step, request))
            ):
                return step
        return None

    def _changes(self, step: Step, request: _Request) -> Iterator[Change]:
        recorded = step.payload()
        sent = request.payload
        if self.fixture.format == 1 and recorded.get("tools") != sent.get("tools"):
            recorded, sent = map(format1.with_property_types, (recorded, sent))
        return request.differ.changes(recorded, sent)

    def _explain(self, request: _Request, reuse: bool) -> AgentError:
        path = self.fixture.path
        count = len(self._finished)
        recorded = [step for step in self._finished if step.entry.path == request.path]
        if request.caller and not self._waiting(request.path, request.caller):
            if self.fixture.outcome == "incomplete":
                return incomplete(path, count)
            return self.mismatch(
                f"Replay of {path} differs at step {request.caller.step}: one of its calls sent a "
                f"request to {request.path} that was not recorded."
            )
        if self._finished and not recorded:
            paths = ", ".join(dict.fromkeys(step.entry.path for step in self._finished))
            line = f"Replay of {path} has no request to {request.path}, only to {paths}."
            return self.mismatch(line, may_be_upgrade=False)
        if not (candidates := recorded if reuse else self._waiting(request.path, request.caller)):
            if self.fixture.outcome == "incomplete":
                return incomplete(path, count)
            return self.mismatch(
                f"Replay of {path} has no step {count + 1}: the run sent one request too many."
            )
        compared = ((list(self._changes(step, request)), step.number) for step in candidates)
        changes, number = min(compared, key=lambda pair: len(pair[0]))
        lines = _describe(path, number, list(map(self._without_secrets, changes)))
        messages = messages_of(request.payload)
        if any(_is_in_result(change, messages) for change in changes):
            lines.append(RESULT_ADVICE)
        has_our_words = number > 1 or "format" in request.payload
        return self.mismatch(*lines, may_be_upgrade=has_our_words)


def check_run_tools(run_tools: object) -> None:
    """Raise unless this is a value that `run_tools` takes."""
    if run_tools not in (False, True, "reads"):
        raise DefinitionError('`run_tools` must be True, False or "reads".')


def incomplete(path: Path, steps: int) -> FixtureError:
    """Return the error for a replay that goes past the end of an interrupted recording."""
    return FixtureError(
        f"{path} is incomplete: its run was interrupted after {plural(steps, 'step')}. "
        "Go on with `ollama-agent fork`, or record it again."
    )


def _is_in_result(change: Change, messages: list[Json]) -> bool:
    match change.path:
        case ("messages", int(at), "content", *_) if at < len(messages):
            return result_in(messages[at]) is not None
    return False


def _describe(path: Path, number: int, changes: list[Change]) -> list[str]:
    shown = changes[:_CHANGES_SHOWN]
    more = f", {len(shown)} of {len(changes)} changes shown" if len(shown) < len(changes) else ""
    title = f"Replay of {path} differs at step {number} (- recorded, + now{more}):"
    return [title, *(line for change in shown for line in change.lines())]
