"""Write what passes through a link into a fixture."""

import dataclasses
import functools
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from .._util import jsonio
from .._util.effects import Steps
from ..errors import AgentError, FixtureError, LimitReached, OllamaError, ReplayMismatch
from ..loop.backend import Link, Post, Start
from ..quirks.probe import Facts
from ..tools.calls import Job
from ..tools.executor import is_aside
from ..wire.reply import Reply
from .folder import Folder
from .manifest import INTERRUPTED, CallRecord, Entry, Failure, Lookup, Manifest, Outcome, RunRecord
from .store import Fixture, Location


class Recorder:
    """Records any number of runs and requests, from any thread, as one fixture.

    `after` is a fixture whose steps the new one starts with.
    """

    def __init__(self, path: Location, after: Fixture | None = None) -> None:
        self._manifest = Manifest()
        self._lock = threading.RLock()
        self._folder = Folder(Path(path), jsonio.encode(_plain(self._manifest)))
        self._is_closed = False
        self.path = self._folder.path
        """Where the recording is: beside an older fixture, until it has replaced that."""
        for run in after.manifest.runs if after else ():
            self.add_run(run)
        for exchange in after.exchanges if after else ():
            number = self.add_request(exchange.request_body, exchange.entry)
            if exchange.is_finished:
                self._folder.write(
                    _response_name(number, exchange.streamed), exchange.response_body
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close(None if error is None else _outcome(error))
        except FixtureError:
            if error is None:
                raise
        if error is not None and self.path != self._folder.target:
            error.add_note(f"The earlier fixture is untouched. This recording is in {self.path}.")

    def close(self, outcome: Outcome | None = None) -> None:
        """Write the manifest. With no `outcome`, it is the worst among those recorded."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed, manifest = True, self._manifest
            manifest.outcome = outcome or self._worst_outcome()
            is_good, has_ended = manifest.outcome == "ok", manifest.outcome != "incomplete"
            self.path = self._folder.finish(jsonio.encode(_plain(manifest)), is_good, has_ended)

    def _worst_outcome(self) -> Outcome:
        if not self._manifest.exchanges:
            return "incomplete"
        outcomes = {run.outcome for run in self._manifest.runs}
        outcomes |= {entry.outcome for entry in self._manifest.exchanges if entry.run is None}
        return (
            "incomplete" if "incomplete" in outcomes else "failed" if "failed" in outcomes else "ok"
        )

    def add_run(self, run: RunRecord) -> int:
        return self._add("runs", run)

    def add_lookup(self, lookup: Lookup) -> None:
        with self._lock:
            if lookup not in self._manifest.lookups:
                self._add("lookups", lookup)

    def add_request(self, body: bytes, entry: Entry) -> int:
        with self._lock:
            self._check_open()
            self._folder.write(f"{len(self._manifest.exchanges) + 1:03}.request.json", body)
            return self._add("exchanges", entry) + 1

    def add_response(
        self, number: int, reply: Reply, started: float | None = None, broke: Failure | None = None
    ) -> None:
        self._check_open()
        if not (broke or reply.has_ended or reply.last.get("done")):
            broke = INTERRUPTED
        self._folder.write(
            _response_name(number, reply.streamed and reply.status == 200), reply.body
        )
        self.update(
            "exchanges",
            number - 1,
            status=reply.status,
            seconds=started and round(time.monotonic() - started, 3),
            fault="" if broke else str(reply.fault() or ""),
            broke=broke,
            inherited=reply.is_replayed,
        )

    def set_call(self, number: int, record: CallRecord) -> None:
        with self._lock:
            # A write is `unknown` from just before it starts, and that must survive a power cut.
            self._log("calls", number - 1, record, sync=record.status == "unknown")
            calls = self._manifest.exchanges[number - 1].calls
            calls[:] = [call for call in calls if call.index != record.index] + [record]
            calls.sort(key=lambda call: call.index)

    def update(self, kind: str, index: int, **fields: Any) -> None:
        with self._lock:
            items = getattr(self._manifest, kind)
            items[index] = dataclasses.replace(items[index], **fields)
            self._log(kind, index, items[index])

    def _add(self, kind: str, item: object) -> int:
        with self._lock:
            items = getattr(self._manifest, kind)
            self._log(kind, len(items), item)
            items.append(item)
            return len(items) - 1

    def _log(self, kind: str, index: int, item: object, sync: bool = False) -> None:
        self._check_open()
        self._folder.log(jsonio.compact([kind, index, _plain(item)]).encode(), sync)

    def _check_open(self) -> None:
        if self._is_closed:
            raise FixtureError(f"The recording in {self.path} was closed before this run ended.")


class Recording:
    """A link that records what passes through another."""

    def __init__(self, recorder: Recorder, inner: Link) -> None:
        self._recorder = recorder
        self._inner = inner
        self._run: int | None = None
        self._number = 0

    def begin(self, start: Start) -> Steps[Facts]:
        facts = yield from self._inner.begin(start)
        remote = [
            {
                "server": t.server,
                "name": t.name,
                "description": t.description,
                "parameters": t.parameters,
                "writes": t.writes,
            }
            for t in start.settings.toolbox.values()
            if t.server
        ]
        task, remote_tools = start.task, jsonio.compact(remote) if remote else ""
        format = jsonio.compact(task.shape.source) if task.shape else ""
        run = RunRecord(task.question, task.history, task.tool_choice, format, facts, remote_tools)
        self._run = self._recorder.add_run(run)
        return facts

    def post(self, post: Post) -> Steps[None]:
        entry = Entry(self._run, notes=list(post.notes), aside=is_aside.get())
        self._number = self._recorder.add_request(post.body, entry)
        started, broke = time.monotonic(), None
        try:
            yield from self._inner.post(post)
        except (OllamaError, LimitReached) as error:
            broke = _failure(error)
            raise
        finally:
            # The response is written when it has ended, so the disk never delays a stream.
            self._recorder.add_response(self._number, post.reply, started, broke)

    def execute(self, jobs: Sequence[Job]) -> Steps[None]:
        for index, job in enumerate(jobs):
            job.watchers.append(functools.partial(self._record_call, index, not job.is_pending))
            if not job.is_pending:
                job.watchers[-1](job)
        return self._inner.execute(jobs)

    def _record_call(self, index: int, refused: bool, job: Job) -> None:
        call, is_json = job.call, not isinstance(job.call.output, str)
        record = CallRecord(
            index,
            call.name,
            call.arguments,
            call.status,
            job.content,
            is_json,
            call.recovered,
            refused,
        )
        self._recorder.set_call(self._number, record)

    def window(self) -> Steps[int | None]:
        window = yield from self._inner.window()
        self._recorder.update("exchanges", self._number - 1, window=window)
        return window

    def pause(self, seconds: float) -> Steps[None]:
        return self._inner.pause(seconds)

    def keep(self, facts: Facts) -> None:
        self._inner.keep(facts)

    def end(self, error: BaseException | None) -> None:
        self._inner.end(error)
        if self._run is not None:
            outcome = "ok" if error is None else _outcome(error)
            failure = _failure(error) if error and outcome == "failed" else None
            # A full disk must not hide the error that ended the run.
            with suppress(*([FixtureError] if error else [])):
                self._recorder.update("runs", self._run, outcome=outcome, error=failure)


def _outcome(error: BaseException) -> Outcome:
    """A run has failed if replay can fail in the same way. Anything else only cut it short."""
    is_replayable = isinstance(error, AgentError) and not isinstance(
        error, FixtureError | ReplayMismatch
    )
    return "failed" if is_replayable else "incomplete"


def _failure(error: BaseException) -> Failure:
    return Failure(
        type(error).__name__, str(error), isinstance(error, OllamaError) and error.transient
    )


def _response_name(number: int, streamed: bool) -> str:
    return f"{number:03}.response.{'ndjson' if streamed else 'json'}"


def _plain(value: Any) -> Any:
    """Records as JSON values, less the empty fields that reading would fill in anyway."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {f.name: _plain(item) for f, item in fields if item or item not in (f.default, [])}
