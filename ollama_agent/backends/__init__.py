"""Choose where a run or a request gets its replies: from the server, a fixture, or both.

The code for fixtures loads only when one is used, so that other programs start faster.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from .._util.effects import Effects
from ..errors import DefinitionError
from ..results import RunTools
from ..wire.http import Transport

if TYPE_CHECKING:
    from ..loop.backend import Job
    from ..recording.player import Player
    from ..recording.recorder import Recorder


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


class Scope:
    """What a test puts in place for every agent and client in the process."""

    def __init__(self, transport: Transport | None = None) -> None:
        self.transport = transport
        self.is_tearing_down = False
        """The test is over, so a replay need not repeat what is sent now."""
        self.is_updating = False
        """It replays and records at once, and goes live where the replay differs."""

    def recorder(self) -> "Recorder | None":
        return None

    def player(self) -> "Player | None":
        return None


active_scope: Scope | None = None


def transport(own: Transport | None) -> Transport | None:
    """Return the transport that a test has put in place, or else `own`."""
    return (active_scope and active_scope.transport) or own


def check_keywords(method: str, given: Mapping[str, object], allowed: type) -> None:
    if unknown := given.keys() - allowed.__annotations__.keys():
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")


def with_backend(live: Any, options: Mapping[str, Any], job: "Job") -> Effects[None]:
    """Do `job` with `live`, a `Server` or a `LiveBackend`, or with fixtures in its place."""
    _check(options)
    replay, fork, run_tools = options.get("replay"), options.get("fork"), options.get("run_tools")
    scope, backend = (not replay and active_scope) or Scope(), live
    if player := replay or scope.player():
        from .replay import replaying

        backend, job = replaying(player, live, run_tools, job, scope.is_updating)
    elif fork:
        from .replay import ForkBackend

        backend = ForkBackend(fork, options.get("at"), live, run_tools)
    for target in filter(None, (scope.recorder(), options.get("record"))):
        from .record import recording

        job = partial(recording, target, live, scope.is_tearing_down, job)
    yield from job(backend)


def _check(options: Mapping[str, Any]) -> None:
    _, replay, fork = places = [options.get(name) for name in ("record", "replay", "fork")]
    if (run_tools := options.get("run_tools")) is not None:
        from ..recording.player import check_run_tools

        check_run_tools(run_tools)
    if "" in places:  # Say from an unset variable. It must not mean "go live".
        raise DefinitionError("A fixture's path is empty. Give a folder, or None.")
    if (fork and replay) or (options.get("at") is not None and not fork):
        raise DefinitionError("Use `replay` alone, or `fork` with an optional `at`.")
    paths = [Path(place).resolve() for place in places if isinstance(place, str | os.PathLike)]
    if len(set(paths)) < len(paths):
        raise DefinitionError("A fixture cannot be recorded over while it plays. Use a new folder.")
