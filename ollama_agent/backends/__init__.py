"""Choose where a run or a request gets its replies: from the server, a fixture, or both.

The code for fixtures loads only when one is used, so that other programs start faster.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from .._util.effects import Effects
from ..errors import DefinitionError, FixtureError, ReplayMismatch
from ..results import RunTools
from ..wire.http import Transport
from .nesting import RunScope

if TYPE_CHECKING:
    from .._util.secrets import Secrets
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

    def player(self, secrets: "Secrets | None" = None) -> "Player | None":
        return None


active_scope: Scope | None = None


def transport(own: Transport | None) -> Transport | None:
    """Return the transport that a test has put in place, or else `own`."""
    return (active_scope and active_scope.transport) or own


def check_keywords(method: str, given: Mapping[str, object], allowed: type) -> None:
    if unknown := given.keys() - allowed.__annotations__.keys():
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")


def with_backend(live: Any, run: RunScope, options: Mapping[str, Any], job: "Job") -> Effects[None]:
    """Do `job` with `live`, a `Server` or a `LiveBackend`, or with fixtures in its place."""
    _check(options)
    source, fork, run_tools = options.get("replay"), options.get("fork"), options.get("run_tools")
    call = run.outer if run.outer and not run.outer.has_ended else None
    outer_replay: Any = run.parent.replay if run.parent else None
    # Inside a call, a test's fixture comes through the outer run, unless that has its own.
    scope, backend = (not (source or call) and active_scope) or Scope(), live
    player = source or scope.player(run.secrets)
    is_shared = outer_replay and (not player or player is outer_replay.player)
    if player or is_shared:
        from .replay import Replay, replaying

        replay = outer_replay if is_shared else Replay(player, run_tools, scope.is_updating)
        backend, job = replaying(replay, live, run, job)
    elif fork:
        from .replay import ForkBackend

        backend = ForkBackend.at(fork, options.get("at"), live, run_tools)
    outer_recorders = run.outer.run.recorders if run.outer else {}
    targets = dict.fromkeys([scope.recorder(), *outer_recorders, options.get("record")])
    for target in filter(None, targets):
        from .record import recording

        job = partial(recording, target, live, run, scope.is_tearing_down, job)
    try:
        yield from job(backend)
    except (ReplayMismatch, FixtureError) as error:
        if call and (is_shared or not (source or options.get("record"))):
            call.error = error
        elif run.held_by and is_shared:
            run.held_by.error = error
        raise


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
