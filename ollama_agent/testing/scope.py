"""One fixture for everything that talks to Ollama while a test runs."""

import threading
from collections.abc import Iterable
from pathlib import Path

from .. import backends
from ..backends import Scope
from ..errors import AgentError, FixtureError, ReplayMismatch
from ..recording.jsondiff import Rule
from ..recording.player import Player
from ..recording.recorder import Recorder
from ..recording.store import load, peek
from ..results import RunTools


class FixtureScope(Scope):
    """Replays or records a test's fixture. A test that sends nothing needs none, and makes none.

    `record` is "none", "missing" or "all". `command` records the test, once a mode is appended.
    """

    def __init__(
        self, path: Path, record: str, command: str, ignore: Iterable[Rule], run_tools: RunTools
    ) -> None:
        super().__init__()
        self.misses: list[AgentError] = []
        self._path = path
        self._lock = threading.Lock()
        self._is_recording = self._has_passed = False
        self._recorder: Recorder | None = None
        self._player: Player | None = None
        self._unusable = FixtureError(
            f"There is no fixture at {path}. Record it with: {command}missing"
        )
        try:
            self._is_recording = record == "all" or (record == "missing" and _is_missing(path))
            if path.exists() and not self._is_recording:
                self._player = Player(
                    path, ignore=ignore, run_tools=run_tools, how_to_record=f"{command}all"
                )
                self.misses = self._player.misses
        except FixtureError as error:
            self._unusable = error
        self._outer, backends.active_scope = backends.active_scope, self

    def player(self) -> Player | None:
        if not (self._player or self._is_recording):
            self.misses.append(self._unusable)
            raise self._unusable
        return self._player

    def recorder(self) -> Recorder | None:
        with self._lock:
            if self._is_recording and self._recorder is None:
                self._recorder = Recorder(self._path)
            return self._recorder

    def check(self) -> None:
        """Check that a test whose own code has passed did all that was recorded, and no more."""
        try:
            if self._player and not self.misses:
                self._player.check_all_used()
        except ReplayMismatch as error:
            self.misses.append(error)
        self._has_passed = not self.misses

    def close(self) -> None:
        """End the scope. A recording is good if its test passed, which may expect an error."""
        backends.active_scope = self._outer
        is_outdated = self._has_passed and self._path.exists()
        if recorder := self.recorder() if is_outdated else self._recorder:
            recorder.close("ok" if self._has_passed else "failed")


def is_format_1(path: Path) -> bool:
    """Whether release 0.1.0 recorded a good fixture here."""
    fixture = peek(path)
    return bool(fixture and fixture.format == 1 and fixture.outcome == "ok")


def _is_missing(path: Path) -> bool:
    """Whether there is no good fixture. One that went wrong is not worth keeping."""
    return not path.exists() or not any(path.iterdir()) or load(path).outcome != "ok"
