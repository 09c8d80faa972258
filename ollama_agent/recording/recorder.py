"""Write runs and exchanges into a fixture."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from .._util import jsonio
from ..errors import AgentError, FixtureError, OllamaError, Paused, ReplayMismatch
from ..results import Json
from ..wire.messages import messages_of
from ..wire.reply import Reply
from .endpoints import request_suffix, response_suffix
from .folder import Folder
from .manifest import (
    FORMAT,
    CallRecord,
    Entry,
    Failure,
    Lookup,
    Manifest,
    Outcome,
    Record,
    RunRecord,
)
from .store import Fixture, Location, load

Kind = Literal["runs", "exchanges", "lookups"]


class Recorder:
    """Records any number of runs and requests, from any thread, as one fixture.

    Use it in a `with` block and pass it as `record=`. `after` is a fixture whose steps the new one
    starts with. `path` is where the recording is: beside an older fixture, until it replaces that.
    """

    def __init__(self, path: Location, after: Fixture | None = None) -> None:
        self._manifest = Manifest(format=FORMAT)
        self._lock = threading.RLock()
        self._folder = Folder(Path(path), jsonio.encode(self._manifest.as_json()))
        self._is_closed = False
        self._last_conversation: tuple[int, list[Any]] = 0, []
        self.path = self._folder.path
        for run in after.manifest.runs if after else ():
            self._add("runs", run.model_copy())
        if after and (count := len(after.manifest.runs)):
            self._last_conversation = count - 1, after.messages_after(count - 1)
        for exchange in after.exchanges if after else ():
            number = self.add_request(exchange.request_body, exchange.entry.model_copy())
            if exchange.is_finished:
                self._write_response(number, exchange.response_body, exchange.streamed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close(None if error is None else outcome_of(error))
        except FixtureError:
            if error is None:
                raise
        if error is not None and self.path != self._folder.target:
            error.add_note(f"The earlier fixture is untouched. This recording is in {self.path}.")

    @property
    def is_unchanged(self) -> bool:
        """Whether closing kept the earlier fixture, because this recording says the same."""
        return self._folder.is_unchanged

    def close(self, outcome: Outcome | None = None) -> None:
        """Write the manifest. With no `outcome`, it is the worst among those recorded."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed, manifest = True, self._manifest
            manifest.outcome = outcome or self._worst_outcome()
            encoded = jsonio.encode(manifest.as_json())
            self.path = self._folder.finish(encoded, manifest.outcome, _is_same_recording)

    def _worst_outcome(self) -> Outcome:
        outcomes = {run.outcome for run in self._manifest.runs}
        outcomes |= {entry.outcome for entry in self._manifest.exchanges if entry.run is None}
        is_empty = not (self._manifest.exchanges or any(run.paused for run in self._manifest.runs))
        if is_empty or "incomplete" in outcomes:
            return "incomplete"
        return "failed" if "failed" in outcomes else "ok"

    def add_run(self, run: RunRecord) -> int:
        """Return the run's index. A history that an earlier run left is not stored again."""
        with self._lock:
            earlier, messages = self._last_conversation
            pairs = enumerate(zip(messages, run.history, strict=False))
            shared = next(
                (at for at, (a, b) in pairs if a != b), min(len(messages), len(run.history))
            )
            if shared:
                run.history_from, run.history = (earlier, shared), run.history[shared:]
            return self._add("runs", run)

    def end_run(self, index: int, messages: list[Any], last_request: bytes, **fields: Any) -> None:
        """Store how a run ended, and its conversation less what its last request holds."""
        sent = messages_of(jsonio.decode(last_request))
        with self._lock:
            self.update("runs", index, messages=_as_slices(messages, sent), **fields)
            self._last_conversation = index, messages

    def add_lookup(self, lookup: Lookup) -> None:
        """Store a look-up, unless it is there already."""
        with self._lock:
            if lookup not in self._manifest.lookups:
                self._add("lookups", lookup)

    def add_request(self, body: bytes, entry: Entry) -> int:
        """Write a request, and return its step's number."""
        with self._lock:
            self._check_open()
            number, suffix = len(self._manifest.exchanges) + 1, request_suffix(entry.path)
            self._folder.write(f"{number:03}.request.{suffix}", body)
            return self._add("exchanges", entry) + 1

    def add_response(
        self,
        number: int,
        reply: Reply,
        started: float | None = None,
        error: Failure | None = None,
        inherited: bool = False,
    ) -> None:
        """Write as much of a response as has come. `error` is what ended it early."""
        self._check_open()
        if not (error or reply.has_ended or reply.last.get("done")):
            error = Failure(type="Interrupted", message="The caller stopped reading this reply.")
        self._write_response(number, reply.body, reply.streamed and reply.status == 200)
        self.update(
            "exchanges",
            number - 1,
            status=reply.status,
            seconds=started and round(time.monotonic() - started, 3),
            fault="" if error else str(reply.fault() or ""),
            error=error,
            inherited=inherited,
        )

    def set_call(self, kind: Kind, index: int, record: CallRecord) -> None:
        """Store the outcome of a call of an exchange, or of a run that resumed with it."""
        with self._lock:
            self._log("calls" if kind == "exchanges" else "run calls", index, record.as_json())
            owner = getattr(self._manifest, kind)[index]
            others = [call for call in owner.calls if call.index != record.index]
            owner.calls = sorted([*others, record], key=lambda call: call.index)

    def sync(self) -> None:
        """Make all that is recorded survive a power cut."""
        self._check_open()
        self._folder.sync()

    def update(self, kind: Kind, index: int, **fields: Any) -> None:
        """Set fields of a run or an exchange."""
        with self._lock:
            item = getattr(self._manifest, kind)[index]
            vars(item).update(fields)
            self._log(kind, index, item.as_json(*fields))

    def _write_response(self, number: int, body: bytes, streamed: bool) -> None:
        suffix = response_suffix(self._manifest.exchanges[number - 1].path, streamed)
        self._folder.write(f"{number:03}.response.{suffix}", body)

    def _add(self, kind: Kind, item: Record) -> int:
        with self._lock:
            items = getattr(self._manifest, kind)
            self._log(kind, len(items), item.as_json())
            items.append(item)
            return len(items) - 1

    def _log(self, kind: str, index: int, fields: Json) -> None:
        self._check_open()
        self._folder.log(jsonio.compact([kind, index, fields]).encode())

    def _check_open(self) -> None:
        if self._is_closed:
            raise FixtureError(f"The recording in {self.path} was closed before this run ended.")


def outcome_of(error: BaseException | None) -> Outcome:
    """A run has failed if replay can fail in the same way. Anything else only cut it short."""
    if error is None or isinstance(error, Paused):
        return "ok"
    is_replayable = isinstance(error, AgentError) and not isinstance(
        error, FixtureError | ReplayMismatch
    )
    return "failed" if is_replayable else "incomplete"


def failure_of(error: BaseException) -> Failure:
    # Another program's message may hold anything, secrets included.
    message = (
        str(error)
        if isinstance(error, AgentError)
        else f"The program raised {type(error).__name__}."
    )
    is_transient = isinstance(error, OllamaError) and error.transient
    return Failure(type=type(error).__name__, message=message, transient=is_transient)


def _as_slices(messages: list[Json], sent: list[Json]) -> list[tuple[int, int] | Json]:
    parts: list[tuple[int, int] | Json] = []
    at = 0
    for message in messages:
        found = next((index for index in range(at, len(sent)) if sent[index] == message), None)
        if found is None:
            parts.append(message)
            continue
        last, at = parts[-1] if parts else None, found + 1
        if isinstance(last, tuple) and last[1] == found:
            parts[-1] = last[0], at
        else:
            parts.append((found, at))
    return parts


def _is_same_recording(old: Path, new: Path) -> bool:
    from .equivalence import is_equivalent

    with suppress(FixtureError):
        return is_equivalent(load(old), load(new))
    return False
