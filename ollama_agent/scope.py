"""One fixture for everything that talks to Ollama while a test runs."""

from collections.abc import Iterable
from pathlib import Path

from . import wiring
from .diff import Rule
from .errors import AgentError, FixtureError, ReplayMismatch
from .fixtures.record import Recorder
from .fixtures.replay import Player
from .fixtures.store import load


class Scope:
    """`record` is "none", "missing" or "all", and `command` records once a mode is added."""

    def __init__(
        self, path: Path, record: str, command: str, ignore: Iterable[Rule], run_tools: bool
    ) -> None:
        self.misses: list[AgentError] = []
        self.recorder: Recorder | None = None
        self._player: Player | None = None
        self._unusable: AgentError | None = None
        self._has_passed = False
        try:
            if record == "all" or (record == "missing" and _is_missing(path)):
                self.recorder = Recorder(path)
            elif not path.exists():
                raise FixtureError(
                    f"There is no fixture at {path}. Record it with: {command}missing"
                )
            else:
                self._player = Player(
                    path, ignore=ignore, run_tools=run_tools, how_to_record=f"{command}all"
                )
                self.misses = self._player.misses
        except FixtureError as error:
            self._unusable = error
            self.misses.append(error)
        self._outer, wiring.ambient = wiring.ambient, self

    @property
    def player(self) -> Player | None:
        if self._unusable:
            raise self._unusable
        return self._player

    def raise_first_miss(self) -> None:
        if self.misses:
            raise self.misses[0]

    def check(self) -> None:
        """The test's own code has passed. Did it also do all that was recorded, and no more?"""
        try:
            if self._player and not self.misses:
                self._player.check_all_used()
        except ReplayMismatch as error:
            self.misses.append(error)
        self.raise_first_miss()
        self._has_passed = True

    def close(self) -> None:
        wiring.ambient = self._outer
        if self.recorder:
            # A test may expect an error, so one that passed has made a good recording.
            is_empty = self.recorder.is_empty
            self.recorder.close("ok" if self._has_passed else "incomplete" if is_empty else None)


def _is_missing(path: Path) -> bool:
    """A recording that went wrong, say with the server down, is not worth keeping."""
    return not path.exists() or not any(path.iterdir()) or load(path).outcome != "ok"
