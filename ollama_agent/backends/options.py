"""The ways of asking for a fixture: keywords on one call, or a scope around a test."""

import os
from typing import TYPE_CHECKING, Literal, Protocol, TypedDict

from ..wire.http import Transport

if TYPE_CHECKING:
    from ..recording.player import Player
    from ..recording.recorder import Recorder

RunTools = bool | Literal["reads"]


class FixtureOptions(TypedDict, total=False):
    record: "str | os.PathLike[str] | Recorder | None"
    """Write a fixture."""
    replay: "str | os.PathLike[str] | Player | None"
    """Play a fixture in place of the server."""


class ForkOptions(FixtureOptions, total=False):
    fork: str | os.PathLike[str] | None
    """Replay this fixture up to step `at`, or as far as it goes, and then go on live."""
    at: int | None
    run_tools: RunTools


class Scope(Protocol):
    """What a test puts in place for every agent and client in the process."""

    @property
    def recorder(self) -> "Recorder | None": ...
    @property
    def player(self) -> "Player | None": ...
    @property
    def transport(self) -> Transport | None: ...
