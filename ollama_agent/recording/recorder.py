"""Write runs and exchanges into a fixture, and leave an old one in place if it says the same."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from .._util import jsonio
from .._util.secrets import Secrets
from .._util.swap import Swap
from ..diffing.align import common_ends
from ..errors import AgentError, FixtureError, OllamaError, Paused, ReplayMismatch
from ..formats.endpoints import CHAT, read_reply, request_suffix, response_suffix
from ..results import Json
from ..wire.messages import messages_of
from ..wire.reply import Reply
from .equivalence import is_equivalent
from .fixture import Fixture
from .folder import Folder
from .manifest import (
    FORMAT,
    Ending,
    Entry,
    Failure,
    Ignored,
    Lookup,
    Manifest,
    Record,
    RunRecord,
    Substitute,
    apply,
)
from .rules import Rules, as_rules
from .secrets import Hider
from .store import MANIFEST, Location, peek
from .substitute import Substitutes, as_texts, with_secrets


class RecorderClosed(FixtureError):
    """A run went on after its recording had been closed."""


class Recorder:
    """Records any number of runs and requests, from any thread, as one fixture.

    Use it in a `with` block and pass it as `record=`. `after` is a fixture whose steps the new one
    starts with. `path` is where the recording is: beside an older fixture, until it replaces that.
    `substitute` names the values that differ between runs. `ignore` has the rules that the fixture
    keeps for `diff` and for recording again, by default those of the older fixture.
    """

    def __init__(
        self,
        path: Location,
        after: Fixture | None = None,
        *,
        substitute: Substitutes | None = None,
        ignore: Rules | None = None,
        secrets: Secrets | None = None,
    ) -> None:
        if ignore is None:
            ignore = earlier.rules if (earlier := after or peek(Path(path))) else ()
        self._manifest: Json = {"format": FORMAT, "outcome": "incomplete"}
        self._manifest["ignore"] = [Ignored.of(rule).as_json() for rule in as_rules(ignore)]
        self._unseen = (after.substitutes if after else {}) | as_texts(substitute)
        self._lock = threading.RLock()
        self._folder = Folder(Path(path), jsonio.encode(self._manifest))
        self._is_closed = False
        self._last_conversation: tuple[int, list[Any]] = 0, []
        self.path = self._folder.path
        self.has_write = False
        self._hider = Hider(secrets or Secrets())
        if after:
            self._copy(with_secrets(after, self._hider.draft_marker))

    def _copy(self, earlier: Fixture) -> None:
        for part in earlier.parts:
            self._last_conversation = self._add("runs", part.record), part.messages
        for step in earlier.steps:
            self.add_request(step.request_body, step.entry)
            if step.is_finished:
                self._write_response(step.number, step.response_body, step.streamed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            outcome = None if error is None else outcome_of(error)
            self._finish(outcome, is_equivalent, waits=isinstance(error, Paused))
        except FixtureError:
            if error is None:
                raise
        if error is not None and self.path != self._folder.target:
            error.add_note(f"The earlier fixture is untouched. This recording is in {self.path}.")

    @property
    def is_unchanged(self) -> bool:
        """Whether closing kept the earlier fixture, because this recording says the same."""
        return self._folder.is_unchanged

    def close(self, outcome: Ending | None = None) -> None:
        """Write the manifest. With no `outcome`, it is the worst among those recorded."""
        self._finish(outcome, is_equivalent)

    def discard(self) -> None:
        """Close, and keep the older fixture, whatever was recorded."""
        self._finish("ok", lambda old, new: True)

    def add_secrets(self, secrets: Secrets) -> None:
        """Hide these from now on, as well as those in the environment."""
        with self._lock:
            self._hider.secrets |= secrets

    def note_given(self, positions: list[int]) -> None:
        """Note which calls got their results from an evaluation's case."""
        self._manifest["given"] = positions

    def _finish(
        self, outcome: Ending | None, is_same: Callable[[Path, Path], bool], waits: bool = False
    ) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            manifest = Manifest.model_validate(self._manifest)
            manifest.outcome = outcome or Fixture(self.path, manifest).worst_outcome
            encoded = self._encoded(manifest)
            self.path = self._folder.finish(encoded, manifest.outcome, is_same, waits)

    def _encoded(self, manifest: Manifest) -> bytes:
        """Return the finished manifest, in which the journal's draft markers become plain ones."""
        listed = [hidden for hidden in manifest.secrets if hidden.file != MANIFEST]
        if len(listed) == len(manifest.secrets):
            return jsonio.encode(manifest.as_json())
        manifest.secrets = []
        body, own = self._hider.finish(MANIFEST, jsonio.encode(manifest.as_json()))
        # Added last, since the list itself holds the markers.
        secrets = jsonio.encode({"secrets": [hidden.as_json() for hidden in (*listed, *own)]})
        return b"".join([memoryview(body)[: -len(b"\n}\n")], b",", secrets.removeprefix(b"{")])

    def add_run(self, run: RunRecord) -> int:
        """Store a run, and return its index. A history that an earlier run left is not repeated."""
        with self._lock:
            earlier, messages = self._last_conversation
            if shared := common_ends(messages, run.history)[0]:
                run.history_from = (earlier, shared)
                run.history = run.history[shared:]
            return self._add("runs", run)

    def end_run(self, index: int, messages: list[Any], last_request: bytes, **fields: Any) -> None:
        """Store how a run ended, and its conversation less what its last request holds."""
        sent = messages_of(jsonio.decode(last_request))
        with self._lock:
            self.update("runs", index, messages=_as_slices(messages, sent), **fields)
            self._last_conversation = index, messages

    def add_lookup(self, lookup: Lookup) -> None:
        """Store a look-up, unless it is there already."""
        self._add_once("lookups", lookup)

    def add_request(self, body: bytes, entry: Entry) -> int:
        """Write a request, and return its step's number."""
        with self._lock:
            self._check_open()
            number = len(self._manifest.get("exchanges", ())) + 1
            name = f"{number:03}.request.{request_suffix(entry.path)}"
            self._write(name, body)
            return self._add("exchanges", entry) + 1

    def add_response(
        self,
        number: int,
        received: Reply,
        started: float | None = None,
        error: Failure | None = None,
    ) -> Reply:
        """Write as much of a response as has come, and return it as its endpoint reads it.

        `error` is what ended it early.
        """
        self._check_open()
        path = self._path_of(number)
        streamed = received.streamed and received.status == 200
        reply = read_reply(path, received.body, received.status, streamed)
        if not (error or received.has_ended or reply.last.get("done")):
            error = Failure(type="Interrupted", message="The caller stopped reading this reply.")
        self._write_response(number, reply.body, streamed)
        self.update(
            "exchanges",
            number - 1,
            status=reply.status,
            seconds=started and round(time.monotonic() - started, 3),
            fault="" if error else str(reply.fault() or ""),
            error=error,
            inherited=received.is_replayed,
        )
        return reply

    def sync(self) -> None:
        """Make all that is recorded survive a power cut."""
        self._check_open()
        self._folder.sync()

    def update(self, kind: str, index: int, /, **fields: Any) -> None:
        """Change the manifest, and note that in the journal. See `manifest.apply`."""
        with self._lock:
            self._check_open()
            line = jsonio.compact([kind, index, fields]).encode()
            if kind != "secrets":
                self._note_substitutes(line)
                line = self._hider.hide(line)
                for hidden in (drafts := self._hider.drafts_in(MANIFEST, line)):
                    self._add_once("secrets", hidden)
                if drafts:
                    fields = jsonio.decode(line)[2]
            self._folder.log(line)
            apply(self._manifest, kind, index, fields)

    def _write_response(self, number: int, body: bytes, streamed: bool) -> None:
        name = f"{number:03}.response.{response_suffix(self._path_of(number), streamed)}"
        self._write(name, body, is_reply=True)

    def _write(self, file: str, body: bytes, is_reply: bool = False) -> None:
        """Write a numbered file without its secrets, and list those."""
        self._note_substitutes(body)
        body, listed = self._hider.finish(file, self._hider.hide(body, is_reply))
        for hidden in listed:
            self._add_once("secrets", hidden)
        self._folder.write(file, body)

    def _note_substitutes(self, body: bytes) -> None:
        """List the substitutes whose values occur for the first time."""
        with self._lock:
            swap = Swap(dict.fromkeys(self._unseen.values(), ""), is_whole=True)
            swap.body(body, joined=())
            seen = {name: value for name, value in self._unseen.items() if value in swap.found}
            self._unseen = {name: v for name, v in self._unseen.items() if name not in seen}
            for name, value in seen.items():
                self._add("substitutes", Substitute(name=name, value=value))

    def _path_of(self, number: int) -> str:
        return str(self._manifest["exchanges"][number - 1].get("path", CHAT))

    def _add(self, kind: str, record: Record) -> int:
        with self._lock:
            index = len(self._manifest.get(kind, ()))
            self.update(kind, index, **record.as_json())
            return index

    def _add_once(self, kind: str, record: Record) -> None:
        with self._lock:
            if record.as_json() not in self._manifest.get(kind, ()):
                self._add(kind, record)

    def _check_open(self) -> None:
        if self._is_closed:
            raise RecorderClosed(f"The recording in {self.path} was closed before this run ended.")


def outcome_of(error: BaseException | None) -> Ending:
    """Return how a run ended. It has `failed` only by an error that a replay raises too."""
    if error is None or isinstance(error, Paused):
        return "ok"
    is_replayable = isinstance(error, AgentError) and not isinstance(
        error, FixtureError | ReplayMismatch
    )
    return "failed" if is_replayable else "incomplete"


def failure_of(error: BaseException) -> Failure:
    """Return an error as a fixture stores it."""
    # Another program's message may hold anything, secrets included.
    message = (
        str(error)
        if isinstance(error, AgentError)
        else f"The program raised {type(error).__name__}."
    )
    is_transient = isinstance(error, OllamaError) and error.transient
    return Failure(type=type(error).__name__, message=message, transient=is_transient)


def _as_slices(messages: list[Json], sent: list[Json]) -> list[tuple[int, int] | Json]:
    """Return `messages`, with each stretch that `sent` has too replaced by its slice there."""
    parts: list[tuple[int, int] | Json] = []
    at = 0
    for message in messages:
        found = next((index for index in range(at, len(sent)) if sent[index] == message), None)
        if found is None:
            parts.append(message)
            continue
        last = parts[-1] if parts else None
        at = found + 1
        if isinstance(last, tuple) and last[1] == found:
            parts[-1] = last[0], at
        else:
            parts.append((found, at))
    return parts
