"""One fixture for everything that talks to Ollama while a test runs."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .. import backends
from .._util.secrets import Secrets
from ..backends import Scope
from ..errors import AgentError, FixtureError, ReplayMismatch
from ..recording.player import Player
from ..recording.recorder import Recorder
from ..recording.rules import Rule
from ..recording.store import load, peek
from ..results import RunTools


class Marked(NamedTuple):
    """What a test's markers say. It may add to `substitute` until its first request."""

    ignore: list[Rule]
    substitute: dict[str, object]
    run_tools: RunTools


class FixtureScope(Scope):
    """Replays or records a test's fixture. A test that sends nothing needs none, and makes none.

    `record` is a value of `--ollama-record`. `command` records the test, once one is appended.
    """

    def __init__(self, path: Path, record: str, command: str, marked: Marked) -> None:
        super().__init__()
        self.path = path
        self.marked = marked
        self._command = command
        self._lock = threading.Lock()
        self.has_failed = False
        """Set by pytest's reports, since a `unittest` test or a subtest fails without raising."""
        self._has_passed = False
        self._named: dict[str, object] | None = None
        self._recorder: Recorder | None = None
        self._player: Player | None = None
        self._failures: list[AgentError] = []
        self._is_recording = record == "all" or (record != "none" and _is_missing(path))
        # A test whose writes run cannot be replayed first and recorded afterwards.
        if record == "changed" and marked.run_tools is True and not self._is_recording:
            self.is_updating = self._is_recording = _is_readable(path)
        self._outer = backends.active_scope
        backends.active_scope = self

    @property
    def misses(self) -> list[AgentError]:
        """What fails the test, even if its code has caught it."""
        mismatches = self._player.misses if self._player and not self.is_updating else []
        return mismatches + self._failures

    @property
    def is_used(self) -> bool:
        """Whether anything has asked for the fixture, to play it or to record it."""
        return self._named is not None

    @property
    def differs(self) -> bool:
        return any(isinstance(miss, ReplayMismatch) for miss in self.misses)

    @property
    def has_written(self) -> bool:
        """Whether a write has really run, which running the test again would repeat."""
        player, recorder = self._player, self._recorder
        return bool((player and player.has_run_write) or (recorder and recorder.has_write))

    def player(self, secrets: Secrets | None = None) -> Player | None:
        with self._lock:
            try:
                self._check_names()
                if self._player is None and (self.is_updating or not self._is_recording):
                    self._player = self._open(secrets)
            except FixtureError as error:
                self._failures.append(error)
                raise
            return self._player

    def _check_names(self) -> None:
        if self._named is None:
            self._named = dict(self.marked.substitute)
        if late := self.marked.substitute.keys() - self._named.keys() - {"TMP_PATH"}:
            raise FixtureError(
                f"`ollama_substitute` got {min(late)} after the first request. Add it earlier."
            )

    def _open(self, secrets: Secrets | None) -> Player:
        if not self.path.exists():
            raise FixtureError(
                f"There is no fixture at {self.path}. Record it with: {self._command}missing"
            )
        return Player(
            self.path, **self.marked._asdict(), how_to_record=f"{self._command}all", secrets=secrets
        )

    def recorder(self) -> Recorder | None:
        with self._lock:
            if self._is_recording and self._recorder is None:
                ignore, substitute, _ = self.marked
                self._recorder = Recorder(self.path, ignore=ignore, substitute=substitute)
            return self._recorder

    def fail(self, message: str) -> None:
        """Fail the test with this message, and keep its older fixture."""
        self._failures.append(FixtureError(message))

    def check(self) -> None:
        """Check that a test whose own code has passed did all that was recorded, and no more."""
        has_fixture = self._player or _is_readable(self.path)
        if not self.misses and has_fixture and (player := self.player()):
            try:
                player.check_all_used()
            except ReplayMismatch as error:
                player.miss(error)
        self._has_passed = not self.misses

    def close(self) -> None:
        """End the scope. A recording is good if its test passed, which may expect an error."""
        backends.active_scope = self._outer
        is_good = self._has_passed and not (self.has_failed or self.misses)
        is_outdated = is_good and self.path.exists()
        if recorder := self.recorder() if is_outdated else self._recorder:
            if self.is_updating and self._player and not self._player.misses:
                recorder.discard()
            recorder.close("ok" if is_good else "failed")


def is_format_1(path: Path) -> bool:
    """Whether release 0.1.0 recorded a good fixture here."""
    fixture = peek(path)
    return bool(fixture and fixture.format == 1 and fixture.outcome == "ok")


def _is_readable(path: Path) -> bool:
    with suppress(FixtureError):
        return bool(load(path))
    return False


def _is_missing(path: Path) -> bool:
    """Whether there is no good fixture. One that went wrong is not worth keeping."""
    with suppress(FixtureError):  # A damaged one is reported, and not recorded over.
        return not path.is_dir() or not any(path.iterdir()) or load(path).outcome != "ok"
    return False
